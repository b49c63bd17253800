"""Starts the network of a loop's later steps while the host still works on this one.

In an image pyramid, each step runs a network and then picks boxes on the host. The network's input follows
from a few cheap values, such as a scale, and not from what the earlier steps found. Those values are the
loop's *lead*. It is worked out some steps ahead, and the network is launched for each of them.

The loop itself still runs step by step, with every error and effect in its place. A step takes a result that
was started for it only if the inputs and variables prove to be the same, and no check has failed.
"""

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxops import ir
from jaxops.errors import OpError
from jaxops.executor.buckets.launch import Paddings
from jaxops.executor.call_list import CallList
from jaxops.executor.partition import written_cells
from jaxops.interpreter.evaluate import evaluate
from jaxops.ir import Kind, Node, Program, Ref
from jaxops.ir.trips import slice_of
from jaxops.kernels.binder import SMALL
from jaxops.kernels.context import current
from jaxops.kernels.control.predicates import truth
from jaxops.kernels.traits import PRODUCT
from jaxops.kernels.values import size_of

if TYPE_CHECKING:
    from jaxops.executor.device_stage import Running
    from jaxops.executor.plan import CompiledStage

STEPS = 8  # that are started ahead at most
_BYTES = 2**26  # of results that wait for their step, past which no more are started
_MISSES = 6  # steps in a row that could not be started, after which a run stops trying
_FEW_NODES = 64  # in a lead, which is worked out twice


class Lead:
    """What decides a stage's inputs in each step of a loop, and whether that step comes."""

    def __init__(self, loop: Node, stage: "CompiledStage", test: Program, step: Program, used: list[int]):
        """step: gives the stage's inputs, and then the next values of the loop variables in `used`."""
        self.stage, self.is_sound, self._used = stage, True, used
        self._changing = [at for at, fixed in enumerate(ir.invariants(loop)) if at in used and not fixed]
        self._test, self._step = map(_bound, (test, step))

    def goes_on(self, values: list[Any]) -> bool:
        return all(size_of(values[at], np.inf) <= SMALL for at in self._changing) and bool(
            truth(self._test(values)[0])
        )

    def step(self, values: list[Any]) -> tuple[list[Any], list[Any]]:
        """The stage's inputs, and the loop variables for the next step, as far as they are needed."""
        results, after = self._step(values), list[Any]([None] * len(values))
        count = len(results) - len(self._used)
        for at, value in zip(self._used, results[count:]):
            after[at] = value
        return results[:count], after


def _bound(program: Program) -> Callable[[list[Any]], list[Any]]:
    calls = CallList(program.nodes, [(arg, 0) for arg in program.args], program.results, current())
    return lambda values: calls.run(values, current(), evaluate)


def find_lead(loop: Node, stages: Sequence["CompiledStage"]) -> Lead | None:
    """For the first of the body's stages that holds a network, writes nothing, and has a cheap lead."""
    condition, body = loop.bodies
    if not (test := _cheap_part(condition, condition.results)):
        return None
    for stage in stages:
        nodes = list(ir.walk(stage.segment.nodes))
        has_effects = any(node.writes for node in nodes) or written_cells(stage.segment.nodes)
        may_be_endless = any(node.kind is Kind.LOOP for node in nodes)
        if has_effects or may_be_endless or not any(node.has(PRODUCT) for node in nodes):
            continue
        used, more = list[int](), _variables(test)
        while step := _cheap_part(body, stage.segment.inputs + [body.results[at] for at in used]):
            if not (more := (more | _variables(step)) - set(used)):
                return Lead(loop, stage, test, step, used)
            used += sorted(more)
    return None


def _cheap_part(program: Program, results: list[Ref]) -> Program | None:
    if (part := slice_of(program, results)) is None:
        return None
    working = [node for node in part.nodes if node.inputs and not node.forwards]
    is_light = all(
        node.call and (node.call.numpy_capable or node.call.kernel.light) and not node.host
        for node in working
    )
    is_cheap = is_light and len(working) <= _FEW_NODES and not any(node.has(PRODUCT) for node in working)
    return part if is_cheap else None


def _variables(part: Program) -> set[int]:
    read = {node for node, _ in part.results} | {other for node in part.nodes for other, _ in node.inputs}
    return {at for at, arg in enumerate(part.args) if arg in read}


class Started:
    """A stage that was launched before its step."""

    def __init__(self, lead: Lead, inputs: list[Any], running: "Running") -> None:
        self.stage, self.running, self._lead, self._inputs = lead.stage, running, lead, inputs

    def outputs_for(self, inputs: Sequence[Any]) -> list[Any] | None:
        """None if the stage has to run in the usual way."""
        if all(map(_is_same, inputs, self._inputs)) and self.running.is_current():
            return self.running.outputs()
        self._lead.is_sound = False  # or every step might do its work twice
        return None


def _is_same(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, np.ndarray | jax.Array) and isinstance(b, np.ndarray | jax.Array)):
        return a is b
    return a.shape == b.shape and a.tobytes() == b.tobytes()


class RunAhead:
    """One run of a loop."""

    def __init__(self, lead: Lead, paddings: Paddings | None) -> None:
        self._lead, self._paddings, self._queue = lead, paddings, collections.deque[Started]()
        self._next: list[Any] | None = None  # the loop variables of the first step that is not started
        self._misses = 0

    def started_for(self, values: Sequence[Any]) -> Started | None:
        """For the step that now begins, with these loop variables."""
        lead, queue = self._lead, self._queue
        if not lead.is_sound or self._misses >= _MISSES:
            return None
        if not queue:
            self._next = list(values)
        while self._next is not None and self._has_room():
            now, self._next = self._next, None
            try:
                inputs, after = lead.step(now)
                if running := lead.stage.start(inputs, self._paddings):
                    queue.append(Started(lead, inputs, running))
                    self._next = after if lead.goes_on(after) else None
            except OpError:  # it is raised in its turn, if that comes
                break
        self._misses = 0 if queue else self._misses + 1
        return queue.popleft() if queue else None

    def _has_room(self) -> bool:
        return len(self._queue) < STEPS and sum(each.running.bytes for each in self._queue) < _BYTES
