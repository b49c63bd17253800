"""Quantisation: simulated in floats, with ranges, and with scales and zero points."""
