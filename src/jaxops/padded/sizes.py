"""What a symbolic size can be at most, and what it is at run time."""

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Dim = Any  # an int, or one of JAX's symbolic dimensions, such as `floordiv(n + 1, 2)`
Shape = Sequence[Dim]

_MOST_TRIED = 2**16  # combinations of sizes, to find an expression's exact range


class Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: int


_FUNCTIONS = {"__builtins__": {}, "floordiv": operator.floordiv, "mod": operator.mod}


def is_symbolic(dim: Dim) -> bool:
    return jax.export.is_symbolic_dim(dim)


@functools.lru_cache(4096)
def compiled(expression: str) -> types.CodeType:
    """JAX shows a dimension's structure only as text, which is Python but for its powers."""
    return compile(expression.replace("^", "**"), "<size>", "eval")


def as_tuple(sizes: Iterable[Any]) -> str:
    """One expression for several, which is quicker to work out than each alone."""
    return f"({''.join(f'{size},' for size in sizes)})"


def value_of(expression: str, symbols: Mapping[str, Any], maximum: Any = max, minimum: Any = min) -> Any:
    return eval(compiled(expression), {**_FUNCTIONS, "max": maximum, "min": minimum}, symbols)


@dataclasses.dataclass(frozen=True)
class Interval:
    """Arithmetic that gives a range that is sure to hold the result, if not the tightest."""

    low: int
    high: int

    @classmethod
    def of(cls, x: "Interval | int") -> "Interval":
        return x if isinstance(x, Interval) else cls(x, x)

    def _corners(self, other: "Interval | int", function: Any) -> "Interval":
        other = self.of(other)
        found = [function(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        return Interval(min(found), max(found))

    def __add__(self, other: Any) -> "Interval":
        return self._corners(other, int.__add__)

    def __mul__(self, other: Any) -> "Interval":
        return self._corners(other, int.__mul__)

    def __neg__(self) -> "Interval":
        return self * -1

    def __sub__(self, other: Any) -> "Interval":
        return self + -other

    def __rsub__(self, other: Any) -> "Interval":
        return -self + other

    def __pow__(self, power: int) -> "Interval":
        return math.prod([self] * power)  # type: ignore[return-value]

    def __floordiv__(self, other: Any) -> "Interval":
        other = self.of(other)
        if other.low <= 0 <= other.high:
            most = max(-self.low, self.high)
            return Interval(-most, most)
        return self._corners(other, int.__floordiv__)

    def __mod__(self, other: Any) -> "Interval":
        other = self.of(other)
        if self.low == self.high and other.low == other.high != 0:
            return self.of(self.low % other.low)
        return Interval(min(other.low + 1, 0), max(other.high - 1, 0))

    def __rfloordiv__(self, other: int) -> "Interval":
        return self.of(other) // self

    def __rmod__(self, other: int) -> "Interval":
        return self.of(other) % self

    __radd__, __rmul__ = __add__, __mul__


def interval_of(expression: str, symbols: Mapping[str, Interval]) -> Interval:
    def either(function: Any) -> Any:
        return lambda a, b: Interval.of(a)._corners(b, function)

    return Interval.of(value_of(expression, symbols, either(max), either(min)))


@functools.lru_cache(4096)
def range_of(expression: str, ranges: tuple[tuple[str, Range], ...]) -> Range:
    used = {name: each for name, each in ranges if name in compiled(expression).co_names}
    if math.prod(high - low + 1 for low, high in used.values()) <= _MOST_TRIED:
        grid = np.ix_(*(np.arange(low, high + 1) for low, high in used.values()))
        with np.errstate(all="ignore"):
            values = value_of(expression, dict(zip(used, grid)), np.maximum, np.minimum)
        return Range(int(np.min(values)), int(np.max(values)))
    found = interval_of(expression, {name: Interval(*each) for name, each in used.items()})
    return Range(found.low, found.high)


class Sizes:
    """The symbols of one padded program: the range of each, and its value at run time."""

    def __init__(self, ranges: Mapping[str, Range], values: Mapping[str, Any]) -> None:
        self._ranges, self._values = tuple(ranges.items()), dict(values)

    def define(self, symbol: str, value: Any) -> None:
        self._values[symbol] = value

    def range(self, dim: Dim) -> Range:
        return range_of(str(dim), self._ranges) if is_symbolic(dim) else Range(int(dim), int(dim))

    def bound(self, dim: Dim) -> int:
        """How long an axis of this size is stored."""
        return max(self.range(dim).high, 0)

    def bounds(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.bound, shape))

    def value(self, dim: Dim, dtype: Any = np.int32) -> Any:
        if not is_symbolic(dim):
            return np.asarray(dim, dtype)
        names = compiled(str(dim)).co_names
        symbols = {name: jnp.asarray(value, dtype) for name, value in self._values.items() if name in names}
        return value_of(str(dim), symbols, jnp.maximum, jnp.minimum)
