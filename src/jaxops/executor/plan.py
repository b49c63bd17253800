"""A program as a sequence of stages, which a Session runs."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops import ir
from jaxops.errors import InvalidArgumentError
from jaxops.executor import recovery
from jaxops.executor.across_hosts import batch_origins, joined_stage_inputs, joining_sources
from jaxops.executor.blocking import run_concurrently
from jaxops.executor.buckets.launch import Paddings
from jaxops.executor.buckets.tightening import AFTER_A_STAGE, FOR_FEEDS, IN_A_LOOP
from jaxops.executor.call_list import Getter, getter
from jaxops.executor.device_stage import DeviceStage, Running
from jaxops.executor.host_device import default_device, on_host_device
from jaxops.executor.host_stage import interpret
from jaxops.executor.hosts import is_on_mesh, on_host
from jaxops.executor.in_numpy import InNumPy
from jaxops.executor.partition import Segment, partition, written_cells
from jaxops.executor.recovery import Attempt
from jaxops.executor.run_ahead import Lead, RunAhead, find_lead
from jaxops.interpreter.evaluate import evaluate
from jaxops.ir import Kind, Node, Program, Ref
from jaxops.ir.effects import may_wait_for_each_other
from jaxops.kernels.context import CURRENT
from jaxops.kernels.store import Store
from jaxops.kernels.values import is_traced, to_host
from jaxops.schema import dtypes

_ONLY_READ = ("HashTableV2", "LookupTableFindV2")  # stateful by their OpDefs
_AS_IT_IS = contextlib.nullcontext()
_ALONE = Attempt()  # for a plan that is no part of a Session's run


class HostStage:
    """Runs its nodes in Python. The bodies of its branches and loops are plans of their own."""

    def __init__(self, segment: Segment, store: Store, in_loop: bool) -> None:
        self.segment, self.store = segment, store
        self._read = {ref for node in segment.nodes if node.call for ref in node.inputs}  # not just passed on
        self._schedule = run_concurrently if may_wait_for_each_other(segment.nodes) else None
        self.plans = {
            body: Plan.of(body, store, in_loop=in_loop or node.kind is Kind.LOOP, nested=True)
            for node in segment.nodes
            if node.kind in (Kind.BRANCH, Kind.LOOP)
            for body in node.bodies
        }
        loops = [node for node in segment.nodes if node.kind is Kind.LOOP and store.placement is None]
        self._loops = {node.bodies[1]: node for node in loops}
        self._is_plain = not (self.plans or self._schedule or store.placement)
        self._leads: dict[Program, tuple[list[CompiledStage], Lead | None]] = {}

    def _run_ahead(self, body: Program, attempt: Attempt) -> RunAhead | None:
        stages = list(self.plans[body].compiled_stages())  # which change when one falls back
        if body not in self._leads or self._leads[body][0] != stages:
            self._leads[body] = stages, find_lead(self._loops[body], stages)
        lead = self._leads[body][1]
        return RunAhead(lead, attempt.paddings) if lead else None

    def run(self, inputs: list[Any], attempt: Attempt = _ALONE, final: bool = True) -> list[Any]:
        if self._is_plain:
            with on_host_device():
                return interpret(self.segment, self.store, inputs, attempt.undo)

        def run_body(program: Program, args: Sequence[Any], overrides: Any = None) -> list[Any]:
            plan = self.plans.get(program)
            if plan is None:
                return evaluate(program, args)
            if program in self._loops and program not in loops:
                loops[program] = self._run_ahead(program, attempt)
            # Its own device stages belong where the caller's do.
            with _AS_IT_IS if default_device() is chosen else jax.default_device(chosen):
                if ahead := loops.get(program):
                    return plan.run(args, attempt._replace(started=ahead.started_for(args)), final=False)
                return plan.run(args, attempt, final=False)

        chosen, overrides, loops = default_device(), None, dict[Program, RunAhead | None]()
        if self.store.placement:
            inputs = [
                on_host(x) if ref in self._read and is_on_mesh(x) else x
                for ref, x in zip(self.segment.inputs, inputs)
            ]
        if attempt.joins:
            overrides = joining_sources(self.store.placement, self.segment.nodes)
        with on_host_device():
            return interpret(
                self.segment,
                self.store,
                inputs,
                attempt.undo,
                run=run_body,
                schedule=self._schedule,
                overrides=overrides,
            )


class CompiledStage:
    """A device stage, with the ways out: NumPy for trifles, and the host for a node that will not trace."""

    def __init__(
        self, segment: Segment, store: Store, in_loop: bool, among_others: bool, bounded: bool
    ) -> None:
        self._bounded = bounded
        self.segment, self.store, self._in_loop = segment, store, in_loop
        self.fallback: Plan | None = None
        self._among_others = among_others
        self.in_numpy = InNumPy(segment.nodes, among_others)
        self.is_trivial = self.in_numpy.always

    @functools.cached_property
    def device(self) -> DeviceStage:
        pace = IN_A_LOOP if self._in_loop else AFTER_A_STAGE if self._among_others else FOR_FEEDS
        return DeviceStage(self.segment, self.store, self._bounded, pace)

    def run(self, inputs: list[Any], attempt: Attempt = _ALONE, final: bool = True) -> list[Any]:
        if self.fallback:
            return self.fallback.run(inputs, attempt, final)
        started = attempt.started
        if started and started.stage is self and (outputs := started.outputs_for(inputs)) is not None:
            return outputs
        if self._is_for_numpy(inputs):
            return interpret(self.segment, self.store, inputs, attempt.undo)
        if self.device.programs.why_not and self.device.program.used_bounds:
            return self.without(None).run(inputs, attempt, final)  # which may let the rest have buckets
        if attempt.joins and self._among_others:
            inputs = joined_stage_inputs(self.store.placement, inputs)
        return recovery.run_compiled(self, inputs, attempt, final)

    def _is_for_numpy(self, inputs: list[Any]) -> bool:
        return self.is_trivial or self.in_numpy.takes(inputs, lambda: self.device.programs.exact_compilations)

    def start(self, inputs: list[Any], paddings: Paddings | None) -> Running | None:
        """Launch the program without waiting for it, if that is all that `run` would do."""
        return None if self.fallback or self._is_for_numpy(inputs) else self.device.start(inputs, paddings)

    def without(self, node: Node | None) -> "Plan":
        """From now on, the stage is a plan that does not try to trace this node as it stands."""
        segment, bounded = self.segment, self._bounded and not self.device.program.used_bounds
        if node is None or bounded != self._bounded:
            demoted = [
                each for each in segment.nodes if any(n.call and n.call.device for n in ir.walk([each]))
            ]
            why = f"{node.name!r} ({node.label}) cannot be compiled: {node.untraceable}" if node else None
            for each in demoted:
                if each is not node:
                    each.untraceable = "a size depends on data" + (f", and {why}" if why else "")
        else:
            demoted = [] if _withdraw_guesses(segment.nodes) else [node]
        self.fallback = fallback = Plan(
            segment.nodes,
            segment.inputs,
            segment.outputs,
            self.store,
            demoted,
            self._in_loop,
            True,
            bounded,
        )
        return fallback


def _withdraw_guesses(nodes: Sequence[Node]) -> bool:
    """Make static inputs that were only likely to be known end a stage. Says whether there were any."""
    members = set(nodes)
    needed = {node.inputs[index][0] for node in nodes for index in node.static} & members
    guessed = [node for node in needed if node.likely and not node.constant]
    for node in guessed:
        node.likely = False
    return bool(guessed)


class Plan:
    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Ref],
        results: Sequence[Ref],
        store: Store,
        demoted: Collection[Node] = (),
        in_loop: bool = False,
        nested: bool = False,
        bounded: bool = True,
    ) -> None:
        """bounded: whether a compiled stage may hold sizes that depend on data."""
        self.inputs, self.results, self.store, self._nodes = inputs, results, store, nodes
        segments = partition(nodes, results, demoted, in_loop, bounded)
        self.stages = [
            HostStage(segment, store, in_loop)
            if segment.on_host
            else CompiledStage(segment, store, in_loop, nested or len(segments) > 1, bounded)
            for segment in segments
        ]
        writers = (stage for stage in reversed(self.stages) if _writes(stage.segment.nodes))
        self._last_writer = next(writers, None)

    @functools.cached_property
    def keeps_values(self) -> bool:
        """Whether a fed array, or a view of one, might outlive the run, as in a variable or a queue."""
        return any(
            node.writes
            or dtypes.variant in node.dtypes
            or (node.host and node.call and node.call.spec.is_stateful and node.op not in _ONLY_READ)
            for node in ir.walk(self._nodes)
        )

    def joins_hosts(self, args: Sequence[Any]) -> bool:
        """Whether all the hosts of a mesh take part in a run with these feeds (see `across_hosts`)."""
        if self.store.placement is None or self.store.placement.hosts is None:
            return False
        fed = {node for (node, _), value in zip(self.inputs, args) if np.ndim(value)}
        return self._uses_devices or any(node.kind is not Kind.ARG or node in fed for node in self._origins)

    @functools.cached_property
    def _origins(self) -> set[Node]:
        return batch_origins(self._nodes, self.results)

    @functools.cached_property
    def _uses_devices(self) -> bool:
        return any(
            any(plan._uses_devices for plan in stage.plans.values())
            if isinstance(stage, HostStage)
            else not stage.is_trivial
            for stage in self.stages
        )

    def compiled_stages(self) -> Iterator[CompiledStage]:
        """Those that now run, apart from any within its branches and loops."""
        for stage in self.stages:
            if isinstance(stage, CompiledStage):
                yield from stage.fallback.compiled_stages() if stage.fallback else [stage]

    @classmethod
    def of(cls, program: Program, store: Store, in_loop: bool = False, nested: bool = False) -> "Plan":
        args = [(arg, 0) for arg in program.args]
        return cls(program.nodes, args, program.results, store, (), in_loop, nested)

    @functools.cached_property
    def _wiring(self) -> tuple[list[tuple[HostStage | CompiledStage, Getter]], Getter, int]:
        """Picks each stage's inputs, and the results, from a list of so many arguments and outputs."""
        refs = [*self.inputs, *(ref for stage in self.stages for ref in stage.segment.outputs)]
        places = {ref: at for at, ref in enumerate(refs)}
        steps = [(stage, getter([places[ref] for ref in stage.segment.inputs])) for stage in self.stages]
        return steps, getter([places[ref] for ref in self.results]), len(refs)

    def run(self, args: Sequence[Any], attempt: Attempt = _ALONE, final: bool = True) -> list[Any]:
        """final: nothing that comes after this plan, in the same run, writes a cell."""
        values, (steps, results, count) = list(args), self._wiring
        for stage, inputs in steps:
            self.store.require_open()
            completes = final and stage is self._last_writer
            values += stage.run(list(inputs(values)), attempt, completes)
            if completes and attempt.undo:
                attempt.undo.forget()
        assert len(values) == count
        return list(results(values))


def _writes(nodes: Sequence[Node]) -> bool:
    return any(node.writes for node in nodes) or bool(written_cells(nodes))


class Subroutine:
    """A function attribute, as a kernel gets it: traced inside a trace, and otherwise run as a plan."""

    def __init__(self, program: Program, store: Store) -> None:
        self.program, self._store = program, store
        self.input_dtypes = [arg.dtypes[0] for arg in program.args]
        self.output_dtypes = [ir.dtype_of(ref) for ref in program.results]

    @functools.cached_property
    def _plan(self) -> Plan:
        return Plan.of(self.program, self._store, nested=True)

    def __call__(self, *args: Any) -> list[Any]:
        if len(args) != len(self.input_dtypes):
            raise InvalidArgumentError(
                f"the function takes {len(self.input_dtypes)} arguments, not {len(args)}"
            )
        context = CURRENT.get()
        if context is not None and (context.tracing or any(map(is_traced, jax.tree.leaves(args)))):
            return evaluate(self.program, args)
        return [to_host(value) for value in self._plan.run(args)]
