"""Runs a stage's nodes one by one, in Python, on concrete values."""

from collections.abc import Callable
from typing import Any

import jax

from jaxops.executor.call_list import CallList, can_be_listed
from jaxops.executor.executables import make_room
from jaxops.executor.partition import Segment
from jaxops.interpreter.evaluate import Overrides, evaluate, run_nodes
from jaxops.interpreter.numerics import matmul_precision
from jaxops.interpreter.tracing import Run
from jaxops.kernels.context import CURRENT, Context
from jaxops.kernels.store import Store
from jaxops.kernels.undo import UndoLog
from jaxops.kernels.values import Cell


def interpret(
    segment: Segment,
    store: Store,
    inputs: list[Any],
    undo: UndoLog | None = None,
    *,
    run: Run = evaluate,
    schedule: Callable[..., None] | None = None,
    overrides: Overrides | None = None,
    cells: dict[str, Cell] | None = None,
) -> list[Any]:
    """The stage's outputs. If a node fails, the stage's own writes are undone.

    undo: the log of the whole run.
    schedule: takes the place of `run_nodes`.
    cells: stand-ins for the store's.
    """
    make_room()
    outer = CURRENT.get()
    is_nested = outer is not None and outer.on_host and outer.store is store and jax.enable_x64.value
    if outer and is_nested and segment.calls and segment.is_pure and not (schedule or overrides):
        return segment.calls.run(inputs, outer, run)  # it has nothing to undo
    log = UndoLog(undo)
    context = Context(store, store.cells if cells is None else cells, on_host=True, undo=log)

    def outputs() -> list[Any]:
        if not (schedule or overrides) and (calls := _listed(segment, context)):
            return calls.run(inputs, context, run)
        values = dict(zip(segment.inputs, inputs))
        (schedule or run_nodes)(segment.nodes, values, run, overrides)
        return [values[ref] for ref in segment.outputs]

    try:
        CURRENT.set(context)
        if is_nested:
            return outputs()  # within another host stage, which has made the settings
        with jax.enable_x64(True), matmul_precision(store.precision):
            return outputs()
    except BaseException:
        log.undo()
        raise
    finally:
        CURRENT.set(outer)


def _listed(segment: Segment, context: Context) -> CallList | None:
    if segment.calls is None and can_be_listed(segment.nodes):
        segment.calls = CallList(segment.nodes, segment.inputs, segment.outputs, context)
    return segment.calls
