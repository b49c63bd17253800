"""Random ops, on TensorFlow's CPU streams."""
