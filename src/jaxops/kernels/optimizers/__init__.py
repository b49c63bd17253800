"""The ops that apply one step of an optimiser to a variable and its slots."""
