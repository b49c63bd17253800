"""Sizes that are symbols, as under `jax.export`, and tensors that hold them.

A size is an int or one of JAX's symbolic dimensions, such as `2*b + 1`. Arithmetic works on both. Comparing
does not always: `b > 4` raises unless the constraints of the symbol's scope decide it, and `b == 4` is False
even though b may turn out to be 4. So a kernel compares sizes with the functions here:

    surely_at_most(size, 64)              to choose an algorithm; False where it cannot be decided
    require(at_most(k, size), "...")      to refuse an input; a run-time check where it cannot be decided
    larger(size - 2, 0)                   in place of `max`
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.errors import UnimplementedError
from jaxops.kernels.flat_sizes import extreme, floor_divided
from jaxops.schema.tensors import object_array

_PLAIN = frozenset([int, type(None)])  # host ops ask of every size, so the usual answer must be quick


class NeedsExactSizes(UnimplementedError):
    """A node cannot be traced with symbolic sizes, or was traced on an assumption that they do not meet."""


class DistinctSymbols(NeedsExactSizes):
    """Two sizes meet that have to be equal, but were given separate symbols. `sizes` holds the two."""

    sizes: tuple[int, ...] = ()


def is_symbolic(*sizes: Any) -> bool:
    """Whether any of these is a symbolic dimension."""
    return not _PLAIN.issuperset(map(type, sizes)) and any(map(jax.export.is_symbolic_dim, sizes))


def surely_at_most(low: int, high: int) -> bool:
    """Whether `low <= high`, whatever values the symbols take."""
    try:
        return bool(low <= high)
    except jax.errors.InconclusiveDimensionOperation:
        return False


@dataclasses.dataclass(frozen=True)
class Undecided:
    """A condition that depends on the values of symbols: none of these sizes is negative."""

    slacks: tuple[int, ...]

    def __and__(self, other: "Truth") -> "Truth":
        return Undecided(self.slacks + other.slacks) if isinstance(other, Undecided) else other and self

    __rand__ = __and__

    def __bool__(self) -> bool:
        raise jax.errors.InconclusiveDimensionOperation(f"it cannot decide if {self.slacks[0]} >= 0")

    def __jax_array__(self) -> jax.Array:
        return functools.reduce(operator.and_, [jnp.asarray(slack) >= 0 for slack in self.slacks])


Truth = bool | Undecided


def at_most(low: int, high: int) -> Truth:
    if type(low) is type(high) is int:
        return low <= high
    if surely_at_most(low, high):
        return True
    if not is_symbolic(low, high) or surely_at_most(high + 1, low):
        return False
    return Undecided((high - low,))


def equal(a: int, b: int) -> Truth:
    if a == b:
        return True
    return at_most(a, b) & at_most(b, a)


def larger(*sizes: int) -> int:
    return functools.reduce(functools.partial(extreme, "max"), sizes) if is_symbolic(*sizes) else max(sizes)


def smaller(*sizes: int) -> int:
    return functools.reduce(functools.partial(extreme, "min"), sizes) if is_symbolic(*sizes) else min(sizes)


def steps_in(length: int, step: int) -> int:
    """`ceil(length / step)`. JAX knows two sizes for equal only if they are spelt alike, so use this one."""
    return floor_divided(length - 1, step) + 1


def as_number(size: int, dtype: Any) -> Any:
    """A size as a scalar to compute with: from NumPy, or at run time if it is symbolic."""
    if is_symbolic(size):
        return jnp.asarray(size).astype(jax.dtypes.canonicalize_dtype(dtype))
    return np.dtype(dtype).type(size)


def spread(value: Any, shape: Sequence[int]) -> Any:
    """A value broadcast to a shape. It stays known if it can, which takes a shape without symbols."""
    stays_known = not isinstance(value, jax.Array) and not is_symbolic(*shape)
    return np.broadcast_to(value, shape) if stays_known else jnp.broadcast_to(value, shape)


@dataclasses.dataclass(frozen=True)
class Ratio:
    """A size over a positive int, as in `ceil(length / 4)` before it is rounded."""

    numerator: int
    denominator: int = 1

    def as_number(self, dtype: Any) -> Any:
        top, bottom = (as_number(part, dtype) for part in (self.numerator, self.denominator))
        return top / jax.lax.optimization_barrier(bottom)  # or XLA would multiply by the reciprocal


class Sizes:
    """A small tensor that is known at trace time except for its symbols, as `Shape` gives.

    Ops that move elements or do integer arithmetic keep it so. A `Static` input gets its `entries`.
    Any other input gets it as a JAX array, unless its annotation names this class.
    """

    def __init__(self, entries: np.ndarray, dtype: np.dtype) -> None:
        self.entries = entries  # an object array of sizes and, if the type is a float, ratios
        self.dtype = dtype
        self.shape, self.ndim, self.size = entries.shape, entries.ndim, entries.size

    @property
    def is_whole(self) -> bool:
        return not any(isinstance(x, Ratio) for x in self.entries.flat)

    def __jax_array__(self) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        numbers = [
            x.as_number(dtype) if isinstance(x, Ratio) else as_number(x, dtype) for x in self.entries.flat
        ]
        return jnp.stack(numbers).reshape(self.shape) if self.ndim else numbers[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sizes) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, *self.entries.flat

    def __repr__(self) -> str:
        return f"Sizes({self.entries.tolist()}, {self.dtype})"


def tensor_of(sizes: Iterable[int | Ratio], shape: Sequence[int], dtype: Any) -> np.ndarray | Sizes:
    """A tensor of these sizes, in row-major order. It is a plain NumPy array if none is symbolic."""
    entries = object_array((x if isinstance(x, Ratio) or is_symbolic(x) else int(x) for x in sizes), shape)
    if is_symbolic(*(x.numerator if isinstance(x, Ratio) else x for x in entries.flat)):
        return Sizes(entries, np.dtype(dtype))
    if any(isinstance(x, Ratio) for x in entries.flat):
        return np.array([x.numerator / x.denominator for x in entries.flat], dtype).reshape(entries.shape)
    return entries.astype(np.int64).astype(dtype)


def has_symbols(value: Any) -> bool:
    """Whether a tensor holds symbols, or has some in its shape."""
    return type(value) is Sizes or (isinstance(value, jax.core.Tracer) and is_symbolic(*value.shape))
