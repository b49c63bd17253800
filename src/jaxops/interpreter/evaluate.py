"""The evaluator: applies a program's nodes in order, to concrete values or under a trace."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.interpreter import small_sizes, tape
from jaxops.interpreter.branches import run_branch
from jaxops.interpreter.dataflow import run_dataflow
from jaxops.interpreter.estimates import Estimate, Estimator
from jaxops.interpreter.loops import run_loop
from jaxops.interpreter.replicas import run_replicas
from jaxops.interpreter.sizing import ranges_of_inputs, with_sizes
from jaxops.interpreter.tracing import Overrides, Run
from jaxops.ir import Kind, Node, Program, Ref
from jaxops.ir.analysis import owned_cells
from jaxops.kernels.context import Context, current
from jaxops.kernels.failures import located
from jaxops.kernels.values import Value


def evaluate(program: Program, args: Sequence[Value], overrides: Overrides | None = None) -> list[Value]:
    """A program's results, in the active context. `overrides` computes some nodes in another way.

    If the arguments' shapes are symbolic, a result may be a `Sizes`, which `to_device` makes into an array.
    """
    values = {(arg, 0): value for arg, value in zip(program.args, args)}
    run_nodes(program.nodes, values, evaluate, overrides)
    return [values[ref] for ref in program.results]


def run_nodes(
    nodes: Iterable[Node], values: dict[Ref, Value], run: Run, overrides: Overrides | None = None
) -> None:
    """Add the nodes' outputs to `values`. `run` evaluates the programs within them."""
    context = current()
    ranges = context.ranges
    try:
        _run_nodes(nodes, values, run, overrides, context)
    finally:
        context.ranges = ranges


def _run_nodes(
    nodes: Iterable[Node], values: dict[Ref, Any], run: Run, overrides: Overrides | None, context: Context
) -> None:
    ranges = context.ranges
    for node in nodes:
        inputs = [values[ref] for ref in node.inputs]
        if context.bounded and node.call and node.inputs:
            context.estimate = functools.partial(_estimate, node, values, context)
            if node.static:
                inputs = with_sizes(node, inputs, values, context)
        if context.bounded and node.call is None:
            context.ranges = ranges | ranges_of_inputs(node, values, context)
        if node.tapes:
            with _alone_with_variables(node, context):
                recorded = _recorded(node, len(node.tapes), context, inputs)
            values.update(((node, port), value) for port, value in recorded.items())
            continue
        outputs = (
            overrides[node](inputs)
            if overrides and node in overrides
            else apply_node(node, inputs, context, run)
        )
        if context.observer:
            context.observer(node, inputs, outputs)
        for index, value in enumerate(outputs):
            values[node, index] = value


def _estimate(node: Node, values: dict[Ref, Any], context: Context, index: int) -> Any:
    entries = Estimator(values, context).entries(node.inputs[index])
    return entries if entries.size else np.array(Estimate.exactly(0), object)


def _alone_with_variables(node: Node, context: Context) -> contextlib.AbstractContextManager[Any]:
    """A node that is traced on the host puts tracers in the session's own cells, which no thread may see."""
    uses_cells = not context.tracing and (node.reads or node.writes or owned_cells([node]))
    return context.store.lock if uses_cells else contextlib.nullcontext()


def _recorded(node: Node, order: int, context: Context, inputs: list[Value]) -> tape.Outputs:
    if not order:
        return dict(enumerate(apply_node(node, inputs, context, evaluate)))
    inner = functools.partial(_recorded, node, order - 1, context)
    outputs, recording = tape.record(inner, inputs, node.tapes[order - 1], context)
    return {**outputs, -order: recording}


def apply_node(node: Node, inputs: list[Value], context: Context, run: Run) -> list[Value]:
    """The outputs of one node that records no tape."""
    if node.call is not None:
        if not inputs and node.name in context.constants and node.op == "Const":
            return [context.constants[node.name]]
        if node.op == "Identity":
            return inputs
        if context.tracing and inputs:
            with jax.named_scope(node.name):  # for profiles, and for the compiler's messages
                return small_sizes.applied(node.call, inputs, context, node.fold and node.constant)
        if node.writes and not node.bodies:  # a dataset's function locks for itself, on whichever thread
            with context.store.lock:
                return node.call(context, inputs, True)
        return node.call(context, inputs, not context.tracing or (node.fold and node.constant))
    try:
        if node.kind is Kind.BRANCH:
            return run_branch(node, inputs, context, run)
        if node.kind is Kind.LOOP:
            return run_loop(node, inputs, context, run)
        if node.kind is Kind.REPLICAS:
            with _alone_with_variables(node, context):
                return run_replicas(node, inputs, context, evaluate)
        (body,) = node.bodies
        if node.kind is Kind.CALL:
            return run(body, inputs[len(inputs) - len(body.args) :])
        return run_dataflow(body, inputs, lambda inner, given: apply_node(inner, given, context, evaluate))
    except Exception as error:
        raise located(error, node.name, node.op, inputs)  # noqa: B904 (it sets the cause)
