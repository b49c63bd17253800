"""Ops on variables, both resources and references."""
