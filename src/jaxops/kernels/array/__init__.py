"""Ops that move, select and reshape elements."""
