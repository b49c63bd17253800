"""Resizing, cropping, colour and the other image ops."""
