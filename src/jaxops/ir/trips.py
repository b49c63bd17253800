"""Reads a loop's counters, its number of steps, and the lists that it walks in step with a counter."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops import ir
from jaxops.ir import Kind, Node, Program, Ref, invariants
from jaxops.ir.analysis import is_pure
from jaxops.kernels.bounded import Bounded, is_tensor
from jaxops.kernels.symbols import Sizes, larger, smaller, steps_in, tensor_of
from jaxops.kernels.values import is_traced
from jaxops.schema import dtypes

# `counter OP limit` holds while `direction * counter < direction * limit + inclusive`.
_COMPARISONS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}

# The values of some tensors of a program; None for those that may change from step to step.
Peek = Callable[[Program, list[Ref]], list[Any]]
# The least and the most that some run-time integers can be, by their ids.
Ranges = Mapping[int, tuple[float, float]]


class Counter(NamedTuple):
    start: int  # like the number of steps, it may be symbolic
    step: int
    dtype: np.dtype

    def after(self, trips: int) -> np.ndarray | Sizes:
        return tensor_of([self.start + self.step * trips], (), self.dtype)

    def values(self, trips: int) -> np.ndarray:
        return self.start + self.step * np.arange(trips)


class Trips(NamedTuple):
    counters: dict[int, Counter]  # by loop variable
    bound: int | None  # the loop takes at most this many steps
    exact: bool
    stated: int | None  # the bound that its condition states outright, with no `break` or estimate


class _Count(NamedTuple):
    """The steps for which one comparison holds."""

    most: int
    is_exact: bool
    is_estimated: bool


def _is_integer(value: Any) -> bool:
    return is_tensor(value) and value.shape == () and value.dtype.kind in "iu"


def _is_known_integer(value: Any) -> bool:
    return isinstance(value, np.ndarray | Sizes) and _is_integer(value)


def _number(value: np.ndarray | Sizes) -> int:
    return value.entries.item() if isinstance(value, Sizes) else int(value)


def count_trips(loop: Node, inputs: Sequence[Any], peek: Peek, ranges: Ranges) -> Trips:
    condition, body = loop.bodies
    found = {at: step for at, step in increments(body).items() if _is_integer(inputs[at])}
    steps = {
        at: (sign * int(step), step.dtype)
        for (at, (sign, _)), step in zip(found.items(), peek(body, [ref for _, ref in found.values()]))
        if _is_known_integer(step) and isinstance(step, np.ndarray)
    }
    variables, fixed = {(arg, 0): at for at, arg in enumerate(condition.args)}, invariants(loop)

    def steps_within(tested: Ref, against: Ref, direction: int, inclusive: int) -> _Count | None:
        if (at := variables.get(tested)) is None or at not in steps or steps[at][0] * direction <= 0:
            return None
        given = variables.get(ir.source(against))
        (limit,) = [inputs[given]] if given is not None and fixed[given] else peek(condition, [against])
        first, last = _extreme(inputs[at], -direction, ranges), _extreme(limit, direction, ranges)
        if first is None or last is None:
            return None
        is_known = _is_known_integer(inputs[at]) and _is_known_integer(limit)
        count = steps_in(direction * (last - first) + inclusive, abs(steps[at][0]))
        is_estimated = not _is_known_integer(inputs[at]) or is_traced(limit)
        return _Count(larger(count, 0 if is_known else 1), is_known, is_estimated)

    bounds, stated, exact = [], [], True
    for term in conjuncts(condition.results[0]):
        counts = [count for test in _implied(term) if (count := steps_within(*test))]
        is_plain = term[0].op in _COMPARISONS
        bounds += [count.most for count in counts]
        stated += [count.most for count in counts if is_plain and not count.is_estimated]
        if counts:
            exact = exact and is_plain and counts[0].is_exact
        else:
            (value,) = peek(condition, [term])
            exact = exact and isinstance(value, np.ndarray) and value.shape == () and bool(value)
    counters = {at: Counter(_number(inputs[at]), *steps[at]) for at in steps if _is_known_integer(inputs[at])}
    bound, outright = (smaller(*each) if each else None for each in (bounds, stated))
    return Trips(counters, bound, exact and bool(bounds), outright)


def _extreme(value: Any, direction: int, ranges: Ranges) -> int | None:
    """The most that an integer can be, or the least."""
    if not _is_integer(value):
        return None
    if _is_known_integer(value):
        return _number(value)
    ends = value.ranges[0] if type(value) is Bounded else ranges.get(id(value), (-math.inf, math.inf))
    return int(ends[direction > 0]) if math.isfinite(ends[direction > 0]) else None


def _implied(term: Ref) -> Iterator[tuple[Ref, Ref, int, int]]:
    """The comparisons that hold if this test does. AutoGraph makes an If of `a and b`, and of a `break`."""
    yield from comparisons(term)
    node, port = term
    if node.kind is not Kind.BRANCH or not node.op.endswith("If"):
        return
    outer = {(arg, 0): ir.source(ref) for body in node.bodies for arg, ref in zip(body.args, node.inputs[1:])}
    otherwise, then = (ir.source(body.results[port]) for body in node.bodies)
    is_false = otherwise[0].op == "Const" and not otherwise[0].attrs["value"].any()
    if not is_false and outer.get(otherwise) != ir.source(node.inputs[0]):
        return
    for each in conjuncts(node.inputs[0]):
        yield from _implied(each)
    for each in conjuncts(then):
        yield from _implied(outer[each]) if each in outer else ()
        for tested, against, *rest in _implied(each):
            limit = ir.source(against)
            if tested in outer and (limit in outer or limit[0].op == "Const"):
                yield outer[tested], outer.get(limit, limit), rest[0], rest[1]


def increments(body: Program) -> dict[int, tuple[int, Ref]]:
    """The variables that gain or lose something each step, with the sign and that tensor."""
    found = {}
    for index, (arg, result) in enumerate(zip(body.args, body.results)):
        node, _ = ir.source(result)
        if node.op in ("Add", "AddV2", "Sub"):
            left, right = map(ir.source, node.inputs)
            if left == (arg, 0):
                found[index] = -1 if node.op == "Sub" else 1, right
            elif right == (arg, 0) and node.op != "Sub":
                found[index] = 1, left
    return found


def comparisons(term: Ref) -> Iterator[tuple[Ref, Ref, int, int]]:
    """Each way to read a test: a counter, its limit, the direction, and whether it is inclusive."""
    node = term[0]
    if node.op in _COMPARISONS:
        (left, right), (direction, inclusive) = node.inputs, _COMPARISONS[node.op]
        yield ir.source(left), right, direction, inclusive
        yield ir.source(right), left, -direction, inclusive


def conjuncts(ref: Ref) -> Iterator[Ref]:
    """The tests that must all hold for this one to."""
    todo = [ref]
    while todo:
        ref = ir.source(todo.pop())
        if ref[0].op == "LogicalAnd":
            todo += ref[0].inputs
        else:
            yield ref


def slice_of(program: Program, results: list[Ref]) -> Program | None:
    """The part of a program that computes these tensors, if it has no effects."""
    nodes = ir.ancestors([node for node, _ in results], lambda node: [other for other, _ in node.inputs])
    nodes = [node for node in nodes if node.kind is not Kind.ARG]
    return Program(program.args, results, [], nodes) if all(n.call and is_pure(n) for n in nodes) else None


class Stream(NamedTuple):
    """A node that reads or writes one item of a list per step."""

    node: Node
    variable: int  # the loop variable that holds the list
    counter: int | None  # the one that holds the index; None for a push


def streams(loop: Node) -> tuple[list[Stream], list[Stream]]:
    """The reads of lists that the loop leaves alone, and the writes to lists that it does not read."""
    condition, body = loop.bodies
    variable = {(arg, 0): index for index, arg in enumerate(body.args)}
    fixed = invariants(loop)
    uses = ir.uses(body)
    tested = {producer for node in condition.nodes for producer, _ in node.inputs}
    reads, writes = [], []
    for node in body.nodes:
        if node.tapes or node.op not in ("TensorListGetItem", "TensorListSetItem", "TensorListPushBack"):
            continue
        handle, counter = ir.source(node.inputs[0]), variable.get(ir.source(node.inputs[1]))
        is_push = node.op == "TensorListPushBack"
        if handle not in variable or (counter is None and not is_push):
            continue
        index = variable[handle]
        if node.attrs["element_dtype"] in (dtypes.variant, dtypes.string):
            continue
        if node.op == "TensorListGetItem":
            reads += [Stream(node, index, counter)] if fixed[index] else []
        elif (
            ir.source(body.results[index]) == (node, 0)
            and uses[handle] == uses[node, 0] == 1
            and condition.args[index] not in tested
        ):
            writes.append(Stream(node, index, None if is_push else counter))
    return reads, writes
