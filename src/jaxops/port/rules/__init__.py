"""How each op is spelled in plain JAX. `scripts/check_port.py` tests these rules against recorded cases."""

from jaxops.port.rules import array, lists, math, nn, variables
from jaxops.port.rules.table import RULES, apply

# The rules whose results are known at trace time.
STATIC = ("Shape", "ShapeN", "Size", "Rank", "Range", "BroadcastGradientArgs", "TensorListLength")

__all__ = ["RULES", "STATIC", "apply", "array", "lists", "math", "nn", "variables"]
