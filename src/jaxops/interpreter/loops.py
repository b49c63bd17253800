"""While, in three lowerings: `lax.scan` for a known count or bound, `lax.while_loop`, and a Python loop."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.errors import CancelledError
from jaxops.interpreter import tracing
from jaxops.interpreter.branches import by_value
from jaxops.interpreter.growth import Growth
from jaxops.interpreter.scans import scan, up_to
from jaxops.interpreter.tracing import Region, Run
from jaxops.ir import Node, Program, Ref, invariants, trips, walk
from jaxops.ir.analysis import is_pure
from jaxops.kernels.array.slicing import Span, window_along
from jaxops.kernels.bounded import (
    Bounded,
    holds_bounded,
    in_form,
    is_padded,
    largest_shape,
    most_of,
    varying_axes,
)
from jaxops.kernels.checks import Outgrown, check
from jaxops.kernels.context import Context, NeedsBound, NeedsHost, current
from jaxops.kernels.control.packed_list import PackedList, Same
from jaxops.kernels.control.predicates import truth
from jaxops.kernels.control.tensor_list import TensorList
from jaxops.kernels.run_time_sizes import spare_the_cpu
from jaxops.kernels.symbols import Sizes, has_symbols, is_symbolic, smaller, spread, surely_at_most
from jaxops.kernels.values import (
    Array,
    Cell,
    Value,
    Variant,
    as_data,
    dereferenced,
    is_traced,
    to_device,
    widened,
)

# A bound above this is a safety net, not a size: it is too large to scan over or to allocate for.
_LARGEST_BOUND = 100_000
# How far a pure function unrolls a loop that cannot be traced as one.
_LONGEST_UNROLLING = 1000


def run_loop(node: Node, inputs: list[Value], context: Context, run: Run) -> list[Value]:
    fixed = invariants(node)
    values = [given if keep else value for given, value, keep in zip(inputs, by_value(node, inputs), fixed)]
    folds = node.fold and node.constant and not node.host and not any(map(has_symbols, values))
    folds = folds and Bounded not in map(type, values)
    if not context.tracing or folds:
        return _python_loop(node, values, run)
    try:
        results, writes = _traced(node, values, context, run)
    except NeedsHost as error:
        if not context.differentiable:
            raise
        return _python_loop(node, values, run, unrolling_for=error)
    if context.differentiable and _is_better_unrolled(node, values, [results, list(writes.values())]):
        with contextlib.suppress(NeedsHost), context.rehearsal() as journal:
            results = _python_loop(node, values, run, unrolling_for=NeedsHost("it has too many steps"))
            writes = {cell: cell.content for cell in journal}
    for cell, content in writes.items():
        cell.value = content
    return results


class _Again(Exception):
    """The loop has to be traced from the start, with what the first step has shown."""


@dataclasses.dataclass
class _Shown:
    growing: set[int]  # the variables whose shapes change, and so say nothing about the number of steps
    limit: int | None  # of its steps, where it has none of its own
    streams_writes: bool = True


def _traced(node: Node, values: list[Any], context: Context, run: Run) -> tuple[list[Any], dict[Cell, Any]]:
    changing = [not fixed for fixed in invariants(node)]
    shown = _Shown(
        {at for at, value in enumerate(values) if changing[at] and is_padded(value)}, context.max_iterations
    )
    while True:
        with contextlib.suppress(_Again), context.rehearsal() as journal:
            try:
                results = _TracedLoop(node, values, context, run, shown).results()
            except NeedsBound:
                if shown.limit is not None or (guess := context.guessed_steps or context.max_size) is None:
                    raise
                shown.limit, context.used_bounds, context.used_guessed_steps = guess, True, True
                continue
            if context.used_guessed_steps:
                arrays = [leaf for leaf in jax.tree.leaves(results) if is_traced(leaf)]
                spare_the_cpu(max((math.prod(largest_shape(x)) for x in arrays), default=0), 2**25)
            return results, {cell: cell.content for cell in journal}


def _is_better_unrolled(node: Node, values: list[Any], results: Any) -> bool:
    """Whether its results have sizes that may only seem to depend on data, and follow from its counter."""
    if not holds_bounded(results) or holds_bounded(values):
        return False
    return not any(inner.call and inner.call.device for inner in walk([node]))


def _holds(node: Node, values: list[Value], run: Run) -> Array:
    return truth(as_data(dereferenced(run(node.bodies[0], values)[0])))


def _python_loop(
    node: Node, values: list[Value], run: Run, unrolling_for: NeedsHost | None = None
) -> list[Value]:
    fixed, steps = invariants(node), 0
    while True:
        current().store.require_open()
        going = _holds(node, values, run)
        if is_traced(going) or (unrolling_for and steps == _LONGEST_UNROLLING):
            raise unrolling_for or NeedsHost("its condition is computed at run time")
        if not going:
            return values
        results = run(node.bodies[1], values)
        results = by_value(node, [None if keep else result for result, keep in zip(results, fixed)])
        values = [value if keep else result for value, result, keep in zip(values, results, fixed)]
        steps += 1


class _TracedLoop:
    """The carry is a list: whether to go on, the variables that change, and the cells that are written."""

    def __init__(self, node: Node, values: list[Any], context: Context, run: Run, shown: _Shown) -> None:
        self.shown = shown
        self.node, self.values, self.context, self.run = node, list(values), context, run
        self.changing = [index for index, fixed in enumerate(invariants(node)) if not fixed]
        self.cells: list[Cell] = []
        self.reads: dict[Node, Array] = {}  # the items that a node reads, one per step
        self.writes: list[trips.Stream] = []
        self.stopped: Any = None  # whether it was ended from outside

    def results(self) -> list[Value]:
        going = _holds(self.node, self.values, self.run)
        if not is_traced(going) and not going:
            return self.values
        self.counters, bound, self.exact, stated = trips.count_trips(
            self.node, self.values, self._peek, self.context.ranges
        )
        limit = self.shown.limit
        bound, stated = (each if self.exact or _is_a_size(each) else None for each in (bound, stated))
        capped = not self.exact and limit is not None and (bound is None or not surely_at_most(bound, limit))
        self.bound = smaller(*(each for each in (bound, limit) if each is not None)) if capped else bound
        if self.bound is None and self.context.reversible:
            raise NeedsHost("its gradient needs a bound on the number of steps; max_iterations gives one")
        if self.exact:
            self._find_streams()
        # A search that breaks early often has a generous limit, so what grows goes by a smaller guess.
        guess = self.context.guessed_steps or self.context.max_size
        self.room = self.bound  # the steps to allocate for
        if stated is None and limit is None and bound is not None and guess:
            self.room = bound if surely_at_most(bound, guess) else None
        self.growth = Growth(self.context, self.room, self.exact)
        entering, leaving, step = self._settle([np.asarray(going) if not is_traced(going) else going])
        template = tracing.sample_of(entering)

        def advance(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            (after, written), writes = step(*carry, *items)
            after = [*after, *(writes[cell] for cell in self.cells)]
            arrays = [leaf for leaf in written if isinstance(leaf, jax.Array)]
            return tracing.arrays_for(template, list(map(widened, after, template))), arrays

        carry, stacked = self._iterate(advance, tracing.arrays_for(template, entering))
        going, *finals = self.growth.finished(tracing.filled(tracing.sample_of(leaving), carry))
        for index, value in zip(self.changing, finals):
            self.values[index] = value
        for cell, content in zip(self.cells, finals[len(self.changing) :]):
            cell.value = content
        if self.stopped is not None:
            check(~self.stopped, "the loop was stopped", error=CancelledError)
        if self.exact:
            self._finish_exact(step.result[1], stacked)
        elif capped:
            option = "max_size" if self.context.max_iterations is None else "max_iterations"
            check(~going, f"it needs more than {option}={{}} steps", limit, error=Outgrown)
        return self.values

    def _peek(self, program: Program, refs: list[Ref]) -> list[Any]:
        part = trips.slice_of(program, refs)
        if part is None or any(_used(part, index) for index in self.shown.growing):
            return [None] * len(refs) if len(refs) < 2 else [self._peek(program, [ref])[0] for ref in refs]
        sample = tracing.sample_of([_as_carried(self.values[index], lists=False) for index in self.changing])
        traced = tracing.trace(self.context, lambda carried: self.run(part, self._with(carried)), sample)
        uses_list = any(isinstance(self.values[i], Variant) and _used(part, i) for i in self.changing)
        return [
            value if isinstance(value, np.ndarray | Sizes | Bounded) and not uses_list else None
            for value in traced.result
        ]

    def _with(self, carried: list[Value]) -> list[Value]:
        values = list(self.values)
        for index, value in zip(self.changing, carried):
            values[index] = value
        return values

    def _indices(self, stream: trips.Stream) -> np.ndarray | None:
        """The positions that a stream visits, if they are known and within the list."""
        items = self.values[stream.variable]
        if not isinstance(items, TensorList) or not isinstance(items.length, int) or is_symbolic(self.bound):
            return None
        assert self.bound is not None
        if stream.counter is None:
            fits = items.max_size < 0 or items.length + self.bound <= items.max_size
            return items.length + np.arange(self.bound) if fits else None
        counter = self.counters.get(stream.counter)
        if counter is None or counter.step == 0 or is_symbolic(counter.start):
            return None
        indices = counter.values(self.bound)
        grows = stream.node.attrs.get("resize_if_index_out_of_bounds")
        return indices if indices.min() >= 0 and (grows or indices.max() < items.length) else None

    def _span(self, stream: trips.Stream) -> Span | None:
        """The same for a symbolic number of steps or of items, if they are sure to be within the list."""
        items = self.values[stream.variable]
        if not isinstance(items, TensorList) or is_traced(items.length):
            return None
        assert self.bound is not None
        if not is_symbolic(self.bound, items.length):
            return None
        if stream.counter is None:
            fits = items.max_size < 0 or surely_at_most(self.bound, items.max_size)
            return Span(0, self.bound) if fits and items.length == 0 else None
        counter = self.counters.get(stream.counter)
        if counter is None or counter.step == 0:
            return None
        span = Span(counter.start, self.bound, counter.step)
        if stream.node.op == "TensorListSetItem":  # the rows then make the whole new list
            grows = stream.node.attrs["resize_if_index_out_of_bounds"] and surely_at_most(
                items.length, self.bound
            )
            whole = span in (Span(0, self.bound), Span(self.bound - 1, self.bound, -1))
            return span if whole and (grows or items.length == self.bound) else None
        ends = span.start, span.start + (span.length - 1) * span.step
        inside = surely_at_most(0, ends[span.step < 0]) and surely_at_most(
            ends[span.step > 0] + 1, items.length
        )
        return span if inside else None

    def _find_streams(self) -> None:
        """Lists that are walked in step with a counter become scan's `xs` and `ys`, for a linear gradient."""
        reads, writes = trips.streams(self.node)
        for stream in reads:
            indices, items = self._indices(stream), self.values[stream.variable]
            if holds_bounded(items):
                continue
            if indices is not None and items.is_packed:
                self.reads[stream.node] = to_device(items.gather(indices, None))
            elif (span := self._span(stream)) and items.is_packed and items.columns:
                rows = to_device(items.stacked(None))
                self.reads[stream.node] = window_along(rows.shape, 0, span).read(rows, jnp)
        writes = writes if self.shown.streams_writes else []
        self.writes = [stream for stream in writes if self._indices(stream) is not None or self._span(stream)]
        streamed = {stream.variable for stream in self.writes}
        self.changing = [index for index in self.changing if index not in streamed]

    def _step(self, given: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        (going, *carried), items = given
        for cell, content in zip(self.cells, carried[len(self.changing) :]):
            cell.value = content
        written: dict[Node, Any] = {}

        def write(node: Node) -> Any:
            return lambda inputs: [written.update({node: dereferenced(inputs[-1])}) or inputs[0]]

        overrides = {stream.node: write(stream.node) for stream in self.writes}
        overrides |= {node: lambda _, item=item: [item] for node, item in zip(self.reads, items)}
        with self._counters_in_range(carried):
            results = self.run(self.node.bodies[1], self._with(carried), overrides)
        if Bounded in map(type, written.values()):
            self.shown.streams_writes = False
            raise _Again
        results = by_value(self.node, [r if i in self.changing else None for i, r in enumerate(results)])
        after = [going, *(results[index] for index in self.changing)]
        carried = self.growth.stepped([going, *carried], after)[1:]
        if (
            growing := {index for at, index in enumerate(self.changing, 1) if at in self.growth}
            - self.shown.growing
        ):
            self.shown.growing |= growing
            raise _Again
        if not self.exact or not all(map(is_pure, self.node.bodies[0].nodes)):
            going = _holds(self.node, self._with(carried), self.run)
        code = self.context.code
        if not self.exact and code in self.cells:
            going = going & (code.value == 0)  # after a failed check, the loop might never end
        return [np.asarray(going) if not is_traced(going) else going, *carried], [
            written[stream.node] for stream in self.writes
        ]

    @contextlib.contextmanager
    def _counters_in_range(self, carried: list[Any]) -> Iterator[None]:
        """Within a step, a size that comes from a counter has a bound."""
        ranges = self.context.ranges
        self.context.ranges = dict(ranges)
        for index, value in zip(self.changing, carried):
            if (counter := self.counters.get(index)) and self.bound is not None:
                with contextlib.suppress(NeedsHost):  # the number of steps may be a symbol with no bound
                    ends = counter.start, counter.start + counter.step * (self.bound - 1)
                    self.context.ranges[id(value)] = (
                        min(-most_of(-end) for end in ends),
                        max(map(most_of, ends)),
                    )
        try:
            yield
        finally:
            self.context.ranges = ranges

    def _settle(self, carry: list[Any]) -> tuple[list[Any], list[Any], Region]:
        """Trace the step until it keeps the carry's structure. Also gives the carry's form on leaving."""
        carry += [_as_carried(self.values[index]) for index in self.changing]
        items = [jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for rows in self.reads.values()]
        for _ in range(12):
            sample = tracing.sample_of(carry)
            step = tracing.trace(self.context, self._step, (sample, items))
            new = [cell for cell in step.writes if cell not in self.cells]
            self.cells += new
            carry += [_as_carried(cell.content) for cell in new]
            after = [*step.result[0], *(step.writes[cell] for cell in self.cells)]
            grown = self.growth.widened(carry)
            # The shapes that a list saves for a gradient keep their bounds if it takes them in one form only.
            waits = _form(grown) != _form(carry)
            forms = [
                value.for_loop(like, self.room)
                if isinstance(value, Variant)
                and at not in self.growth
                and not (waits and _saves_shapes(like))
                else (value, value)
                for at, (value, like) in enumerate(zip(grown, after))
            ]
            carry, leaving = [form[0] for form in forms], [form[1] for form in forms]
            for value, like in zip(tracing.sample_of(carry), after):
                if not isinstance(value, Variant):
                    tracing.joined(value, like, "the values of a loop variable before and after a step")
            is_same = not (new or self.growth.needs_tracing)
            if is_same and _form(carry) == _form(sample):
                return carry, leaving, step
        raise NeedsHost("a list that it carries keeps changing its structure")

    def _iterate(self, advance: Any, carry: list[Any]) -> tuple[list[Any], list[Any]]:
        def stepped(carry: list[Any]) -> list[Any]:
            return advance(carry, [])[0]

        if self.context.stop and self._may_be_endless():
            return self._until_stopped(stepped, carry, self.context.stop), []
        if self.exact:
            return scan(advance, carry, list(self.reads.values()), self.bound)
        if self.bound is None or not self.context.differentiable:
            return jax.lax.while_loop(lambda carry: carry[0], stepped, carry), []
        return up_to(self.bound, stepped, carry), []

    def _may_be_endless(self) -> bool:
        is_long = self.bound is None or (isinstance(self.bound, int) and self.bound > _LARGEST_BOUND)
        return is_long and not (self.reads or self.writes or self.context.differentiable)

    def _until_stopped(self, stepped: Any, carry: list[Any], stop: Any) -> list[Any]:
        """A loop that closing the session, or Ctrl-C, can end."""

        def going(steps: Any, carry: list[Any]) -> Any:
            return steps < self.bound if self.exact else carry[0]

        def advance(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
            return state[0] + 1, stop(state[0] + 1), stepped(state[2])

        start = to_device(np.int64(0)), np.False_, carry
        steps, _, carry = jax.lax.while_loop(lambda at: going(at[0], at[2]) & ~at[1], advance, start)
        self.stopped = going(steps, carry)
        return carry

    def _finish_exact(self, written: list[Any], stacked: list[Any]) -> None:
        assert self.bound is not None
        arrays = iter(stacked)
        for stream, item in zip(self.writes, written):
            items, span = self.values[stream.variable], self._span(stream)
            if (
                not tracing.is_slot(item)
                and (span or isinstance(item, Sizes))
                and items.length == 0
                and stream.counter is None
            ):
                self.values[stream.variable] = PackedList.of_copies(items, item, self.bound)
                continue
            rows = next(arrays) if tracing.is_slot(item) else spread(as_data(item), (self.bound, *item.shape))
            if span:
                self.values[stream.variable] = items.with_rows(rows if span.step > 0 else jnp.flip(rows, 0))
            else:
                self.values[stream.variable] = items.scatter(self._indices(stream), rows)
        for index, counter in self.counters.items():
            self.values[index] = counter.after(self.bound)


def _is_a_size(bound: int | None) -> bool:
    return bound is not None and not surely_at_most(_LARGEST_BOUND + 1, bound)


def _form(carry: list[Any]) -> Any:
    return jax.tree.flatten(tracing.sample_of(carry))


def _saves_shapes(value: Any) -> bool:
    if not isinstance(value, PackedList) or not value.dtype.is_numeric or value.dtype.is_inexact:
        return False
    return holds_bounded(value) or Same in map(type, value.columns or ())


def _used(program: Program, index: int) -> bool:
    return any((program.args[index], 0) in node.inputs for node in program.nodes)


def _as_carried(value: Value | None, lists: bool = True) -> Value:
    if value is None:
        raise NeedsHost("it initialises a variable")
    if is_padded(value):
        return in_form(value, varying_axes(value), largest_shape(value))
    if type(value) is Bounded:
        return value.as_data()
    return value.carried() if lists and isinstance(value, Variant) else value
