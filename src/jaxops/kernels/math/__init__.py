"""Arithmetic, comparisons, reductions, matrix products, segments and special functions."""
