"""TensorFlow's operations on JAX."""

from jaxops import errors, raw_ops

__all__ = ["errors", "raw_ops"]
