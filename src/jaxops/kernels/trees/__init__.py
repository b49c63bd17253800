"""The ops of the boosted-trees Estimators. TensorFlow has dropped their kernels; the reference is 2.8.4."""
