"""About how long a trace takes at any sizes, so that bounds can be chosen by what their padding costs."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxops.padded.sizes import Dim, as_tuple, is_symbolic, value_of

_PRODUCTS = 16  # multiplications, in the time that it takes to write one element
_FREE = frozenset(["broadcast_in_dim", "convert_element_type", "iota", "reshape", "squeeze", "slice"])


class Work:
    """A sum of products of sizes, whose unit is the time to write one element."""

    def __init__(self, jaxpr: Any) -> None:
        self._terms = collections.defaultdict[tuple[str, ...], float](float)
        self._add_all(jaxpr.jaxpr, [])
        sizes = sorted({size for term in self._terms for size in term})
        self._sizes = as_tuple(sizes)
        self._factors = np.array(list(self._terms.values()))
        self._powers = np.array([[*map(term.count, sizes)] for term in self._terms], float)

    def __call__(self, symbols: Mapping[str, int]) -> float:
        sizes = np.maximum(value_of(self._sizes, symbols), 0)
        return 1.0 + float(self._factors @ (sizes**self._powers).prod(-1)) if self._terms else 1.0

    def _add(self, sizes: Sequence[Dim], factor: float = 1) -> None:
        term = tuple(sorted(str(size) for size in sizes if is_symbolic(size)))
        self._terms[term] += factor * math.prod(size for size in sizes if not is_symbolic(size))

    def _add_all(self, jaxpr: Any, times: list[Dim]) -> None:
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            if inner := list(core.jaxprs_in_params(params)):
                for each in inner:
                    self._add_all(each, [*times, params["length"]] if name == "scan" else times)
                continue
            shapes = [getattr(var.aval, "shape", ()) for var in equation.outvars if name not in _FREE]
            if name in ("dot_general", "conv_general_dilated"):
                operands = [var.aval.shape for var in equation.invars]
                self._add([*times, *shapes[0], *_summed(name, params, operands[1])], 1 / _PRODUCTS)
                shapes += operands
            elif name.startswith("scatter") or name == "dynamic_update_slice":  # these write in place
                shapes = [equation.invars[1 + name.startswith("scatter")].aval.shape]
            for shape in shapes:
                self._add([*times, *shape])


def _summed(name: str, params: Mapping[str, Any], second: Sequence[Dim]) -> list[Dim]:
    """The sizes over which a product sums, from the shape of its second operand."""
    numbers = params["dimension_numbers"]
    return [second[axis] for axis in (numbers[0][1] if name == "dot_general" else numbers.rhs_spec[1:])]
