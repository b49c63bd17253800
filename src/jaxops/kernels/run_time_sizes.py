"""Applies a kernel where sizes depend on data.

The kernel is traced alone, with symbolic sizes, and that trace is evaluated on the padded arrays (see
`jaxops.padded`). So a kernel needs no code for padding: one that traces with symbolic sizes takes `Bounded`
inputs too. One whose result's size depends on data says so with `run_time_size`:

    count = run_time_size(keep.sum(), at_most=keep.size)     # a symbolic size
    return first_rows(compacted, count)
"""

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits, padded
from jaxops.errors import OpError, ResourceExhaustedError
from jaxops.kernels.bounded import Bounded, Symbol, most_of, spelt, stored
from jaxops.kernels.checks import Outgrown, check, without_conditions
from jaxops.kernels.context import Context, NeedsHost, current
from jaxops.kernels.failures import first_cause
from jaxops.kernels.flat_sizes import TooIntricate
from jaxops.kernels.size_table import SizeTable
from jaxops.kernels.symbols import NeedsExactSizes, Sizes, has_symbols, is_symbolic, tensor_of
from jaxops.kernels.values import Array, Variant, is_traced, next_serial, to_device
from jaxops.padded.sizes import Sizes as Bounds

_USELESS = 2**24  # a bound past this is no better than none


class NeedsBounds(Exception):
    """A kernel that was called plainly has to be called again, through `apply`."""


class Unbounded(NeedsHost):
    """A size has no bound, so it needs `max_size`."""


_TABLE = contextvars.ContextVar[SizeTable | None]("jaxops_table", default=None)


def _bound_for(context: Context, at_most: float) -> int:
    """The graph's own bound if it has one, and otherwise the user's."""
    if not context.bounded:
        raise NeedsHost("a size depends on a tensor that is computed at run time")
    context.used_bounds = True
    if at_most > _USELESS and context.max_size is None:
        advice = "" if context.guesses else "; give convert a max_size="
        raise Unbounded(f"a size depends on data, and the graph sets no bound on it{advice}")
    return max(int(at_most if at_most <= _USELESS else context.max_size or 0), 0)


def _held_to(count: Array, low: int, bound: int, at_most: float) -> Array:
    """A run-time size, as the value of its symbol."""
    whose = "max_size={}" if bound < at_most else "its bound of {}"
    check(
        count <= min(bound, jnp.iinfo(count.dtype).max),
        f"a size that depends on data is over {whose}",
        bound,
        error=Outgrown,
    )
    return jnp.clip(count, low, min(bound, jnp.iinfo(count.dtype).max)).astype(np.int32) - (low - 1)


def run_time_size(count: Array, at_most: Any = math.inf, guess: Any = None) -> Any:
    """A symbolic size whose value is this scalar, which must not be negative.

    at_most: a number or a size that it cannot exceed. Without one, the user has to give `max_size`.
    guess: a bound that usually holds, which a Session then tries.
    """
    if not is_traced(count):
        return int(count)
    if (table := _TABLE.get()) is None:
        raise NeedsBounds
    at_most = most_of(at_most) if is_symbolic(at_most) else at_most
    is_guessed = at_most > _USELESS and guess is not None and current().guesses
    bound = _bound_for(current(), most_of(guess) if is_guessed else at_most)
    name = table.add(Symbol(bound + 1))
    table.defined[name] = padded.define(name, _held_to(count, 0, bound, at_most))
    return table.parsed(spelt(name, 0, bound))


def estimated(index: int) -> Any:
    """How large the elements of one of the current node's inputs can be: an `Estimate`."""
    if (estimate := current().estimate) is None:
        raise NeedsHost("a size depends on a tensor that is computed at run time")
    return functools.reduce(operator.or_, estimate(index).flat)


def first_rows(array: Array, count: Any, axis: int = 0) -> Array:
    """So many elements along an axis, for a count from `run_time_size` that is at most its length."""
    extra = [(0, count - size if at == axis else 0, 0) for at, size in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), extra)


def size_of(count: Array, low: float, at_most: float, context: Context) -> Bounded:
    """Outside a kernel, a run-time scalar as a tensor of one size."""
    refusal = None
    try:
        bound = _bound_for(context, at_most)
    except NeedsHost as error:
        if context.provisional is None or context.conditional:
            raise
        bound, refusal = context.provisional, error
    low = int(min(max(low, 0), bound))
    check(count >= low, "a size that is computed at run time is {}, below {}", count, low, error=Outgrown)
    value = _held_to(count, low, bound, at_most)
    if refusal:
        refusal.node, refusal.op_type = context.node, context.op_type
        context.unproven[id(value)] = refusal, value
    return Bounded(
        None, (value,), (Symbol(bound - low + 1),), (spelt("s0", low, bound),), (), np.dtype(np.int32)
    )


def packed(entries: Sequence[Any], shape: Sequence[int], dtype: Any, context: Context) -> Any:
    """A tensor of sizes, each an int, a size of the current trace, or a tensor of one size."""
    table = SizeTable(context)
    sizes = [table.dims_of(each)[0] if type(each) is Bounded else table.inner(each) for each in entries]
    return table.tensor(None, sizes, shape, dtype)


def spare_the_cpu(work: int, most: int) -> None:
    """Refuse work on so much padding that a Session does better to find the true size on the host."""
    if work > most and current().spares_cpu:
        raise NeedsHost("the bound on its size is so loose that a trip to the host is faster")


def apply(function: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], context: Context) -> list[Any]:
    """A kernel's outputs, where its inputs or outputs may be `Bounded`."""
    try:
        return _applied(function, inputs, context, SizeTable(context))
    except NeedsHost as error:
        if not isinstance(first_cause(error), TooIntricate):
            raise
    return _applied(function, inputs, context, SizeTable(context, flat=True))


def _applied(
    function: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], context: Context, table: SizeTable
) -> list[Any]:
    values = [*map(_without_ratios, inputs)]
    arrays, likes, results = dict[int, Array](), list[Any](), list[Any]()
    for at, value in enumerate(values):
        if type(value) is Bounded and value.array is None:
            values[at] = tensor_of(table.dims_of(value), value.shape, value.dtype)  # type: ignore[arg-type]
        elif type(value) is Sizes:
            values[at] = tensor_of(map(table.inner, value.entries.flat), value.shape, value.dtype)
        elif type(value) is Bounded or has_symbols(value):
            shape = table.dims_of(value) if type(value) is Bounded else [*map(table.inner, value.shape)]
            arrays[at] = stored(value)
            likes.append(jax.ShapeDtypeStruct(shape, arrays[at].dtype))

    def traced(*given: Array) -> list[Array]:
        start, replaced = next_serial(), dict(zip(arrays, given))
        _TABLE.set(table)
        with (
            padded.Symbols(table.scope, table.ranges).active(),
            without_conditions(),
            context.rehearsal() as journal,
        ):
            outputs = function([replaced.get(at, value) for at, value in enumerate(values)])
            outputs = [*map(_without_ratios, outputs)]
            writes = {cell: cell.content for cell in journal if cell.serial < start}
        results[:] = outputs, writes
        leaves = jax.tree.leaves((outputs, list(writes.values())))
        return [*table.defined.values(), *filter(is_traced, leaves)]

    try:
        jaxpr = contextvars.copy_context().run(jax.make_jaxpr(traced), *likes)
        sizes = Bounds(table.ranges, {})
        for aval in jaxpr.out_avals:
            limits.check_tensor_size(sizes.bounds(aval.shape), aval.dtype.itemsize)
            spare_the_cpu(math.prod(sizes.bounds(aval.shape)) * is_symbolic(*aval.shape), 2**23)
        found = iter(padded.step(jaxpr, list(arrays.values()), table.ranges, table.values))
    except (NeedsExactSizes, padded.NoRule, ResourceExhaustedError) as error:
        reason = error.message if isinstance(error, OpError) else error
        raise NeedsHost(f"its sizes depend on data, and {reason}") from error
    table.values |= {name: next(found) for name in table.defined}

    def outer(leaf: Any) -> Any:
        if type(leaf) is Sizes:
            return table.tensor(None, [*leaf.entries.flat], leaf.shape, leaf.dtype)
        return table.tensor(next(found), leaf.shape, (), leaf.dtype) if is_traced(leaf) else leaf

    outputs, writes = results
    if any(map(_keeps_sizes, [*outputs, *writes.values()])) or any(map(has_symbols, writes.values())):
        raise NeedsHost("it stores a tensor whose size depends on data")
    outputs, contents = jax.tree.map(outer, (outputs, list(writes.values())))
    for cell, content in zip(writes, contents):
        cell.value = content
    return outputs


def _without_ratios(value: Any) -> Any:
    """A `Bounded` holds only whole sizes, so `h / 4` becomes a number that is computed at run time."""
    return to_device(value) if type(value) is Sizes and not value.is_whole else value


def _keeps_sizes(value: Any) -> bool:
    """Whether it is a list or the like, which would note the symbols of a trace that has ended."""
    return isinstance(value, Variant) and any(map(has_symbols, jax.tree.leaves(value)))
