"""TensorFlow's vocabulary: messages, dtypes, tensors, attributes and OpDefs. Nothing here needs JAX."""
