"""Ragged tensors, as flat values and the splits of each level of rows."""
