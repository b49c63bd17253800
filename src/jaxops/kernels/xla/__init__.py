"""XLA's own operations, as jax2tf and `tf2xla.python.xla` put them in graphs."""
