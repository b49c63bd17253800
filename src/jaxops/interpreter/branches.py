"""If and Case: a Python branch on a known selector, else `lax.switch`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops.interpreter import tracing
from jaxops.interpreter.tracing import Region, Run
from jaxops.ir import Node, Program
from jaxops.kernels.bounded import common_form, is_tensor
from jaxops.kernels.context import Context
from jaxops.kernels.control.predicates import selected
from jaxops.kernels.values import Array, Value, Variant, as_data, dereferenced, is_traced, widened
from jaxops.schema import dtypes


def by_value(node: Node, values: Sequence[Any]) -> list[Value]:
    """A structured node's outputs, with aliases of reference variables read. None stays None."""
    return [
        value if index in node.refs or dtype is dtypes.resource else dereferenced(value)
        for index, (value, dtype) in enumerate(zip(values, node.dtypes))
    ]


def run_branch(node: Node, inputs: list[Value], context: Context, run: Run) -> list[Value]:
    index = selected(as_data(dereferenced(inputs[0])), node.op, len(node.bodies))

    def results(body: Program, _: Any = ()) -> list[Value]:
        return by_value(node, run(body, inputs[1:]))

    if not is_traced(index):
        return results(node.bodies[int(index)])
    branches = [tracing.trace(context, functools.partial(results, body)) for body in node.bodies]
    return switch(index, branches, context)


def switch(index: Array, branches: Sequence[Region], context: Context) -> list[Value]:
    """The results of the branch with this number. Its writes are made."""
    count = len(branches[0].result)
    cells = list(dict.fromkeys(cell for branch in branches for cell in branch.writes))

    def outcome(branch: Region) -> list[Value]:
        result, writes = branch()
        return [*result, *(writes.get(cell, cell.content) for cell in cells)]

    samples = [[*b.result, *(b.writes.get(cell, cell.content) for cell in cells)] for b in branches]

    def widen(value: Any, like: Any) -> Value:
        if context.bounded and is_tensor(value) and is_tensor(like) and value.shape != like.shape:
            context.used_bounds = True
            return common_form(value, like)
        return widened(value, like)

    def conformed(branch: Region, _: Any = ()) -> list[Value]:
        return [functools.reduce(widen, likes, value) for value, *likes in zip(outcome(branch), *samples)]

    shapes = samples
    differ = any(len({getattr(value, "shape", None) for value in sides}) > 1 for sides in zip(*samples))
    if differ or any(isinstance(value, Variant) for sample in samples for value in sample):
        shapes = [tracing.trace(context, functools.partial(conformed, branch)).result for branch in branches]
    template = functools.reduce(lambda a, b: tracing.joined(a, b, "the results of its branches"), shapes)

    def arm(branch: Region) -> Callable[[], list[Value]]:
        return lambda: tracing.arrays_for(template, conformed(branch))

    values = tracing.filled(template, jax.lax.switch(index, [arm(branch) for branch in branches]))
    for cell, content in zip(cells, values[count:]):
        cell.value = content
    return values[:count]
