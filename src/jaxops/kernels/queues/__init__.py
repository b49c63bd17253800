"""Containers through which threads hand tensors to each other."""
