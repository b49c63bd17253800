"""Saving and restoring tensors."""
