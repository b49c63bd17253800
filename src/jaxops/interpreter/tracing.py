"""Traces a branch or a loop's body once, to learn what it returns and which cells it writes.

A sample stands for a value: it has the value's structure, with a ShapeDtypeStruct for each traced leaf.
Known arrays, cells and other objects are in it as they are.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.extend
import numpy as np

from jaxops.ir import Node, Program
from jaxops.kernels.context import Context, NeedsHost
from jaxops.kernels.symbols import Sizes
from jaxops.kernels.values import Cell, HasShape, Value, device_dtype, next_serial, to_device

Overrides = Mapping[Node, Callable[[list[Value]], list[Value]]]


class Run(Protocol):
    def __call__(
        self, program: Program, args: Sequence[Value], overrides: Overrides | None = None
    ) -> list[Value]: ...


def is_slot(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def is_numeric(leaf: object) -> bool:
    return (
        is_slot(leaf)
        or isinstance(leaf, jax.Array | Sizes)
        or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind != "O")
    )


def slot(leaf: HasShape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, device_dtype(leaf.dtype))


def sample_of(value: Any) -> Any:
    """A sample in which every numeric leaf, known or not, is a slot."""
    return jax.tree.map(lambda leaf: slot(leaf) if is_numeric(leaf) else leaf, value)


def filled(sample: Any, arrays: Sequence[Any] | Iterator[Any]) -> Any:
    """The value that has these arrays in the sample's slots."""
    remaining = iter(arrays)
    return jax.tree.map(lambda leaf: next(remaining) if is_slot(leaf) else leaf, sample)


def arrays_for(sample: Any, value: Any) -> list[Any]:
    """The leaves of a value that belong in the sample's slots."""
    pairs = zip(jax.tree.leaves(sample), jax.tree.leaves(value), strict=True)
    return [to_device(leaf) for wanted, leaf in pairs if is_slot(wanted)]


def same_known(a: object, b: object) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a is b or (a.shape == b.shape and bool(np.array_equal(a, b)))
    return a == b if isinstance(a, Sizes) else a is b and not is_slot(a)


def joined(a: Any, b: Any, what: str) -> Any:
    """The sample that stands for both of two samples of one structure."""
    if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1:
        raise NeedsHost(f"{what} differ in structure")

    def join(x: Any, y: Any) -> Any:
        if same_known(x, y):
            return x
        if not (is_numeric(x) and is_numeric(y)):
            raise NeedsHost(f"{what} are different strings or resources")
        if slot(x) != slot(y):
            raise NeedsHost(f"{what} have the shapes {list(x.shape)} and {list(y.shape)}")
        return slot(x)

    return jax.tree.map(join, a, b)


@dataclasses.dataclass
class Region:
    result: Any  # a sample
    writes: dict[Cell, Any]  # a sample of the last value of each cell written
    _replay: Callable[..., list[Any]]

    def __call__(self, *arrays: Any) -> tuple[Any, dict[Cell, Any]]:
        """The result and the writes for these arguments, without tracing the kernels again."""
        result, contents = filled((self.result, list(self.writes.values())), self._replay(*arrays))
        return result, dict(zip(self.writes, contents))


def trace(context: Context, function: Callable[[Any], Any], sample: Any = ()) -> Region:
    """Trace a function of a value like the sample. Every cell is left as it was."""
    found: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        start, was_conditional = next_serial(), context.conditional
        context.conditional = True
        try:
            with context.rehearsal() as journal:
                result = function(filled(sample, arrays))
                writes = {cell: cell.content for cell in journal if cell.serial < start}
        finally:
            context.conditional = was_conditional
        value = (result, list(writes.values()))
        leaves = jax.tree.leaves(value)
        if any(isinstance(leaf, Cell) and leaf.serial > start for leaf in leaves):
            raise NeedsHost("a TensorArray or stack that is created inside it is used outside")
        result, contents = jax.tree.map(lambda x: slot(x) if isinstance(x, jax.Array) else x, value)
        found[:] = result, dict(zip(writes, contents))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    jaxpr = jax.make_jaxpr(flat)(*filter(is_slot, jax.tree.leaves(sample)))
    return Region(found[0], found[1], jax.extend.core.jaxpr_as_fun(jaxpr))
