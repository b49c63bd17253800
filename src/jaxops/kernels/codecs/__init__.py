"""Encoding and decoding images and sound."""
