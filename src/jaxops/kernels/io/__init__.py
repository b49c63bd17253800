"""Ops that read and write files. Every one goes through the store, which confines it."""
