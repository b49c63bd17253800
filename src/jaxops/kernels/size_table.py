"""Brings the sizes of several `Bounded` tensors, and of an enclosing trace, under one set of symbols."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import padded
from jaxops.kernels.bounded import Bounded, Dim, Symbol, most_of, outer_size, renamed, spelt
from jaxops.kernels.context import Context
from jaxops.kernels.flat_sizes import is_intricate
from jaxops.kernels.symbols import is_symbolic, tensor_of
from jaxops.kernels.values import Array
from jaxops.padded.sizes import compiled, range_of, value_of

_LONGEST = 120  # characters of a size's expression, past which it becomes a symbol of its own


class SizeTable:
    """The symbols of one application, named s0, s1 and so on.

    flat: each size of a tensor becomes a symbol of its own, which forgets how it was computed.
    """

    def __init__(self, context: Context, flat: bool = False) -> None:
        self._flat = flat
        context.scope = context.scope or jax.export.SymbolicScope()
        self.scope, self.outer = context.scope, padded.ENCLOSING.get()
        self.symbols: dict[str, Symbol] = {}
        self.values: dict[str, Any] = {}
        self.ranges: dict[str, padded.Range] = {}
        self.defined: dict[str, Array] = {}  # by the kernel, with their values within its trace
        self._names: dict[Any, str] = {}
        self._shortened: dict[str, str] = {}

    def add(self, symbol: Symbol, value: Any = None) -> str:
        if (key := _key(symbol, value)) not in self._names:
            self._names[key] = name = f"s{len(self._names)}"
            self.symbols[name], self.ranges[name] = symbol, padded.Range(1, symbol.most)
            if symbol.outer:
                value = jnp.asarray(outer_size(symbol.outer[0]) - symbol.outer[1], np.int32)
            if value is not None:
                self.values[name] = value
        return self._names[key]

    def knows(self, tensor: Bounded) -> bool:
        """Whether it has every symbol of the tensor."""
        return all(key in self._names for key in map(_key, tensor.symbols, tensor.values))

    def range(self, size: Any) -> padded.Range:
        return range_of(str(size), tuple(self.ranges.items()))

    def value(self, size: Any) -> Any:
        """At run time."""
        return value_of(str(size), self.values, jnp.maximum, jnp.minimum)

    def parsed(self, dim: Dim) -> Any:
        return dim if isinstance(dim, int) else _parsed(dim, self.scope)

    def dims_of(self, tensor: Bounded) -> list[Any]:
        names = [*map(self.add, tensor.symbols, tensor.values)]
        dims = [renamed(dim, lambda name: names[int(name[1:])]) for dim in tensor.dims]
        return [
            self.parsed(self._short(dim, 0) if self._flat and isinstance(dim, str) else dim) for dim in dims
        ]

    def inner(self, size: Any) -> Any:
        """A size of the enclosing trace, in this table's symbols."""

        def shifted(name: str) -> str:
            assert self.outer is not None
            low, high = self.outer.ranges[name]
            return f"({self.add(Symbol(high - low + 1, (name, low - 1)))} + {low - 1})"

        most_of(size)  # which refuses one with no bound
        return self.parsed(renamed(str(size), shifted)) if is_symbolic(size) else size

    def tensor(self, array: Array | None, sizes: Sequence[Any], shape: Sequence[Any], dtype: Any) -> Any:
        """A result as the interpreter holds it: its padded array and true shape, or else its entries."""
        dims = [self._short(str(size)) if is_symbolic(size) else int(size) for size in sizes]
        used: dict[str, str] = {}
        local = tuple(renamed(dim, lambda name: used.setdefault(name, f"s{len(used)}")) for dim in dims)
        symbols = tuple(self.symbols[name] for name in used)
        if all(symbol.outer for symbol in symbols):
            outer = [*map(self._outer, dims)]
            if array is None:
                return tensor_of(outer, shape, dtype)
            extra = [(0, size - bound, 0) for size, bound in zip(outer, array.shape)]
            return lax.pad(array, jnp.zeros((), dtype), extra) if symbols else array
        values = tuple(None if self.symbols[name].outer else self.values[name] for name in used)
        known = tuple(shape if array is None else (dim if isinstance(dim, int) else None for dim in local))
        return Bounded(array, values, symbols, local, known, np.dtype(dtype))

    def _outer(self, dim: Dim) -> Any:
        given = {name: outer_size(s.outer[0]) - s.outer[1] for name, s in self.symbols.items() if s.outer}
        return dim if isinstance(dim, int) else value_of(dim, given, jax.core.max_dim, jax.core.min_dim)

    def _short(self, expression: str, longest: int = _LONGEST) -> Dim:
        """A size in its simplest form. JAX may not see that it is the same whatever the symbols are."""
        low, high = self.range(expression)
        if low == high:
            return low
        if len(expression) <= longest and not is_intricate(expression, most_calls=3):  # the next op adds some
            return expression
        if expression not in self._shortened:
            value = self.value(expression) - (low - 1)
            self._shortened[expression] = spelt(self.add(Symbol(high - low + 1), value), low, high)
        return self._shortened[expression]


def _key(symbol: Symbol, value: Any) -> Any:
    return symbol.outer or (id(value) if value is not None else object(), symbol.most)


@functools.lru_cache(1024)
def _parsed(expression: str, scope: Any) -> Any:
    symbols = set(compiled(expression).co_names) - {"floordiv", "mod", "max", "min"}
    given = {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in symbols}
    return value_of(expression, given, jax.core.max_dim, jax.core.min_dim)
