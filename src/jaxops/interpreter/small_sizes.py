"""Applies a kernel that has to know whether a size is 0 or 1, where that size depends on data.

A bucket never holds sizes of 0 and 1, so many kernels trace with a symbol only if it is at least 2. A mask
may keep any number of rows. Such a node therefore becomes a branch, which takes the least size apart:

    roll(x[n]), n from 0 to 8    ->    if n > 0: roll(x[m]), m from 1 to 8    else: roll(x[0])

Either side may be split again. The result's shape is then written in terms of n, as the inputs' are.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.errors import OpError
from jaxops.interpreter import tracing
from jaxops.interpreter.branches import switch
from jaxops.kernels.binder import Call
from jaxops.kernels.bounded import Bounded, Symbol, is_padded, is_tensor, renamed, spelt, stored
from jaxops.kernels.checks import Outgrown, check
from jaxops.kernels.context import Context, NeedsHost
from jaxops.kernels.failures import first_cause, located
from jaxops.kernels.size_table import SizeTable
from jaxops.kernels.symbols import NeedsExactSizes, is_symbolic, larger
from jaxops.padded.site import fitted

_USUAL = 2  # the least size that a bucket holds


def applied(
    call: Call, inputs: list[Any], context: Context, fold: bool = False, splits: int = 4
) -> list[Any]:
    """The node's outputs, from a plain call if that traces. Each of the splits may double the traces."""
    try:
        return call(context, inputs, fold)
    except NeedsHost as refusal:
        if not splits or not isinstance(refusal.__cause__, NeedsExactSizes):
            raise
        table = SizeTable(context)
        sizes = [size for x in inputs if type(x) is Bounded for size in table.dims_of(x)]
        small = [size for size in sizes if is_symbolic(size) and 0 <= table.range(size).low < _USUAL]
        if not small:
            raise
        reason = str(first_cause(refusal))
        size = min(small, key=lambda size: (str(size) not in reason, table.range(size).low))
        try:
            return _Split(table, size).applied(call, inputs, context, splits - 1)
        except NeedsHost as error:
            raise located(error, call.name, call.label)  # noqa: B904 (it keeps its cause)


class _Split:
    """A size, as its least value or else as a new symbol for the rest of its range."""

    def __init__(self, table: SizeTable, size: Any) -> None:
        self._table, self._size = table, size
        self._least, most = table.range(size)
        self._excess = table.value(size) - self._least
        self._name = table.add(Symbol(most - self._least), jnp.maximum(self._excess, 1))
        self._more = table.parsed(spelt(self._name, self._least + 1, most))

    def applied(self, call: Call, inputs: list[Any], context: Context, splits: int) -> list[Any]:
        shapes = dict[Any, list[list[Any] | None]]()

        def side(size: Any, _: Any = ()) -> list[Any]:
            outputs = applied(call, [self._with(size, x) for x in inputs], context, splits=splits)
            shapes[size] = [*map(self._shape, outputs)]
            return outputs

        usual = tracing.trace(context, functools.partial(side, self._more))  # most refusals end here
        try:
            least = tracing.trace(context, functools.partial(side, self._least))
        except OpError as error:
            # A refusal to trace does not show that the input is wrong, so it must not pass unseen.
            kind = Outgrown if isinstance(error, NeedsHost) else type(error)
            message = "it cannot take a size of {}: {}"
            check(self._excess > 0, message, self._least, first_cause(error), error=kind)
            least = None
        if least is None:  # what was traced before the check would overwrite its error code
            return [*map(self._respelt, side(self._more), shapes[self._more])]
        outputs = switch(jnp.asarray(self._excess > 0, np.int32), [least, usual], context)
        return [
            self._respelt(output, shape) if shape and other and self._given(0, shape) == other else output
            for output, shape, other in zip(outputs, shapes[self._more], shapes[self._least])
        ]

    def _with(self, size: Any, x: Any) -> Any:
        if type(x) is not Bounded or self._size not in (dims := self._table.dims_of(x)):
            return x
        dims = [size if dim == self._size else dim for dim in dims]
        array = None if x.array is None else fitted(x.array, self._bounds(dims))
        return self._table.tensor(array, dims, x.shape, x.dtype)

    def _bounds(self, shape: Sequence[Any]) -> list[int]:
        return [self._table.range(size).high for size in shape]

    def _shape(self, x: Any) -> list[Any] | None:
        """A result's shape in the table's symbols. None if the kernel made a size of its own for it."""
        if type(x) is Bounded:
            return self._table.dims_of(x) if is_padded(x) and self._table.knows(x) else None
        return [*map(self._table.inner, x.shape)] if is_tensor(x) else None

    def _given(self, excess: Any, shape: Sequence[Any]) -> list[Any] | None:
        """A shape of the usual side, for this excess of the size over its least value, if it has one."""

        def new(name: str) -> str:
            return f"({excess})" if name == self._name else name

        try:
            return [larger(self._table.parsed(renamed(str(size), new)), 0) for size in shape]
        except (jax.errors.InconclusiveDimensionOperation, ZeroDivisionError):  # it divides by the size
            return None

    def _respelt(self, x: Any, shape: Sequence[Any] | None) -> Any:
        if not shape or not (dims := self._given(self._size - self._least, shape)):
            return x
        return self._table.tensor(fitted(stored(x), self._bounds(dims)), dims, (), x.dtype)
