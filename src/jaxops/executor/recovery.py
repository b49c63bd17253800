"""What happens when a run does not go through. Every retry is here, and none repeats an effect.

| What went wrong | What runs again |
|---|---|
| A check failed in a compiled stage | That stage, node by node, to say on what value |
| A compiled loop gave up early | That stage, compiled to let the loop run on |
| A compiled loop outgrew the guess at its bound | That stage, with a larger guess |
| An id was missing from a sparse lookup | That stage, without the guess that none is |
| A node would not trace | That stage, with the node on the host |
| A size that depends on data would not trace, or outgrew a guess | That stage, with the host finding it |
| Ctrl-C, or memory ran out | Nothing. The run's writes are undone |

A compiled stage has no effect but its writes, and it makes none unless it succeeds.
"""

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxops.errors import CancelledError, InternalError, OpError, ResourceExhaustedError
from jaxops.executor.buckets.launch import Paddings
from jaxops.executor.device_stage import BoundOutgrown, CheckFailed, LoopStopped
from jaxops.executor.host_stage import interpret
from jaxops.executor.partition import Segment
from jaxops.executor.stage_program import Untraceable, WrongGuess
from jaxops.interrupts import uninterrupted
from jaxops.ir.analysis import owned_cells
from jaxops.kernels.store import Store
from jaxops.kernels.undo import ON_FAILURE, UndoLog
from jaxops.kernels.values import Cell, Resource, Variant, detached

if TYPE_CHECKING:
    from jaxops.executor.plan import CompiledStage, Plan
    from jaxops.executor.run_ahead import Started


class Attempt(NamedTuple):
    """What the stages of one run share."""

    undo: UndoLog | None = None
    joins: bool = False  # whether several hosts take part (see `across_hosts`)
    paddings: Paddings | None = None
    started: "Started | None" = None  # for the current step of a loop (see `run_ahead`)


def run_plan(plan: "Plan", inputs: list[Any]) -> list[Any]:
    """A Session's run. After Ctrl-C, or running out of memory, the variables are those of a whole step."""
    if plan.keeps_values:
        inputs = [*map(detached, inputs)]
    attempt = Attempt(UndoLog(), plan.joins_hosts(inputs), Paddings())
    precision = jax.default_matmul_precision
    ON_FAILURE.set([])  # a run has a context of its own
    try:
        # An interrupt can skip the end of a stage's `with`. These put JAX's settings back all the same.
        with jax.enable_x64(jax.enable_x64.value), precision(precision.value):
            return plan.run(inputs, attempt)
    except BaseException as error:
        # After any other error, what earlier stages wrote stays written, as in TensorFlow.
        if not isinstance(error, OpError) or isinstance(error, ResourceExhaustedError):
            assert attempt.undo is not None
            attempt.undo.undo()
        for release in ON_FAILURE.get():
            release()
        raise


def run_compiled(
    stage: "CompiledStage", inputs: list[Any], attempt: Attempt, final: bool, arrays: bool = False
) -> list[Any]:
    """A compiled stage's outputs, by whichever way gives them. The arguments are `DeviceStage.run`'s."""
    while True:
        try:
            return stage.device.run(inputs, attempt.undo, final, arrays, attempt.paddings)
        except LoopStopped:
            stage.store.require_open()
            stage.device.let_loops_run_on()
        except CheckFailed as failure:
            if isinstance(failure, BoundOutgrown) and stage.device.guess_again(failure.guesses):
                continue
            if isinstance(failure, BoundOutgrown) and stage.device.program.used_bounds:
                return stage.without(None).run([*map(detached, inputs)], attempt, final)
            # The code says only that a check failed. The same nodes, run one by one, say on what value, or
            # get past what only a compiled program cannot do, such as outgrow a buffer.
            return _node_by_node(stage.segment, stage.store, [*map(detached, inputs)], attempt.undo)
        except WrongGuess as failure:
            stage.device.guess_again(failure.guesses)
        except Untraceable as untraceable:
            return stage.without(untraceable.node).run([*map(detached, inputs)], attempt, final)


def _node_by_node(segment: Segment, store: Store, inputs: list[Any], undo: UndoLog | None) -> list[Any]:
    """It is slow and will probably fail, so it works on copies of the cells, which no other thread sees."""
    specs = owned_cells(segment.nodes)
    if not any(isinstance(x, Resource | Variant) or x.dtype.kind == "O" for x in inputs):
        with store.lock:
            before = {cell: cell.content for cell in map(store.cell, specs.values())}
        drafts = {cell.name: cell.holding(content) for cell, content in before.items()}
        outputs = interpret(segment, store, inputs, cells=drafts)
        changed = [cell for cell, content in before.items() if drafts[cell.name].stored is not content]
        with uninterrupted(), store.lock:
            is_current = not changed or all(cell.stored is content for cell, content in before.items())
            if is_current and not any(isinstance(x, Cell) and x.name in drafts for x in outputs):
                for cell in changed:
                    cell.write(drafts[cell.name].stored, undo)
                return outputs
    with store.lock if specs or any(node.writes for node in segment.nodes) else contextlib.nullcontext():
        return interpret(segment, store, inputs, undo)


def reported(error: Exception, store: Store) -> OpError:
    """Any failure of a run as an OpError."""
    if isinstance(error, OpError) and (isinstance(error, CancelledError) or not store.closed):
        return error
    if store.closed:  # its variables and queues went from under the run
        found: OpError = CancelledError("the session was closed")
    elif isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "ut of memory" in str(error):
        found = ResourceExhaustedError(f"out of memory: {error}")
    else:
        found = InternalError(f"{type(error).__name__}: {error}")
    found.__cause__ = error
    return found
