"""tf.data: datasets, which describe sequences, and the iterators that run them."""
