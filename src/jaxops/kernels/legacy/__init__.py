"""Ops that few graphs hold: retired, experimental, or made for TensorFlow's own runtime."""
