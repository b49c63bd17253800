"""Recurrent layers and connectionist temporal classification."""
