"""Ops that read tensors out of serialised data."""
