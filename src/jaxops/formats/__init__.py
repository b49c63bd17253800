"""TensorFlow's file formats. Nothing here needs JAX."""
