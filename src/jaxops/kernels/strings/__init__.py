"""Ops on strings, which are bytes in object arrays and always run on the host."""
