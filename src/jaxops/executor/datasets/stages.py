"""Runs a stage of a dataset's function, on one element or on many, without compiling for each shape."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops.caches import BoundedCache
from jaxops.executor.datasets.batch_rules import has_rule, reads_only_shapes, vectorised
from jaxops.executor.datasets.draws import Turn, drawing
from jaxops.executor.datasets.fusing import Chain, can_follow, starts_a_chain
from jaxops.executor.datasets.mapped import Mapped
from jaxops.executor.datasets.rows import Grouped, Rows, grouped_by, parts_of, row_of
from jaxops.executor.in_numpy import runs_in_numpy
from jaxops.executor.partition import Segment
from jaxops.executor.plan import CompiledStage, HostStage, Plan
from jaxops.ir import Kind, Node, Ref
from jaxops.kernels.context import Context
from jaxops.kernels.control.predicates import selected
from jaxops.kernels.failures import located
from jaxops.kernels.store import Store
from jaxops.kernels.traits import RESHAPES
from jaxops.kernels.values import to_host
from jaxops.schema import dtypes

# A compilation is paid for by this many elements of one shape.
_RECURRING = 200
_SHAPES_COUNTED = 1000
_LEAST_BATCH = 16
_VIEWS = ("Slice", "StridedSlice")  # like reshapes, they copy nothing in NumPy

_AT_ONCE = contextlib.nullcontext()

Apply = Callable[[Context, list[Any], int], list[Any]]  # from inputs for a number of rows to outputs


def _branches_in_numpy(node: Node) -> bool:
    inner = (other for body in node.bodies for other in body.nodes)
    return node.kind is Kind.BRANCH and all(
        runs_in_numpy(other) or _branches_in_numpy(other) for other in inner
    )


def holds_lists(nodes: Sequence[Node]) -> bool:
    """Lists and gradients' tapes are laid out for one compiled program."""
    return any(node.tapes or dtypes.variant in node.dtypes for node in nodes)


def _choice(node: Node, selector: Any) -> int:
    try:
        return int(selected(selector, node.op, len(node.bodies)))
    except Exception as error:
        raise located(error, node.name, node.op)  # noqa: B904 (it sets the cause)


class _Step(NamedTuple):
    node: Node
    apply: Apply
    inputs: list[Ref]
    draws: list[Node]  # itself, if it does
    may_wait: bool  # until the end, if its inputs are large


class ByNode:
    """Applies each node to all the elements before the next. Only what NumPy cannot do is compiled.

    What follows from large values, such as photos, is put off, and then done an element at a time so that it
    stays in the cache. Nothing but a draw has an effect here, so only data orders the nodes.
    """

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], store: Store):
        self._inputs, self._store, self._steps = inputs, store, list[_Step]()
        urgent, copied = set(drawing(nodes)), dict[Ref, Ref]()
        for node in reversed(nodes):
            urgent.update([other for other, _ in node.inputs] if node in urgent else ())
        for node in sorted(nodes, key=lambda node: node not in urgent):  # a thread may wait for these draws
            given = [copied.get(ref, ref) for ref in node.inputs]
            if node.op == "Identity":
                copied[node, 0] = given[0]
            elif node.op != "NoOp":
                is_cheap = reads_only_shapes(node) or node.has(RESHAPES) or node.op in _VIEWS
                may_wait = node not in urgent and not is_cheap
                self._steps.append(_Step(node, self._step(node), given, drawing([node]), may_wait))
        self._outputs = [copied.get(ref, ref) for ref in outputs]
        self._fused = set[Node]()
        for step in [step for step in self._steps if starts_a_chain(step.node)]:
            self._fuse(step)

    def _fuse(self, resize: _Step) -> None:
        """Make one step of a resize and those after it that nothing else reads."""
        steps = [resize]
        while (ref := (steps[-1].node, 0)) not in self._outputs:
            readers = [step for step in self._steps if ref in step.inputs]
            if len(readers) != 1 or readers[0].node in self._fused or not can_follow(readers[0].node, ref[0]):
                break
            steps += readers
        self._fused.add(last := steps[-1].node)

        def apart(context: Context, values: dict[Ref, Any], count: int) -> Any:
            for node, apply, refs, _, _ in steps:
                (values[node, 0],) = apply(context, [values[ref] for ref in refs], count)
            return values[last, 0]

        chain = Chain([(step.node, step.inputs) for step in steps], apart)
        fused = _Step(last, chain.apply, chain.inputs, [], False)
        self._steps = [fused if x.node is last else x for x in self._steps if x not in steps[:-1]]

    def _step(self, node: Node) -> Apply:
        if runs_in_numpy(node) and not drawing([node]):
            return vectorised(node)
        if node.kind is Kind.BRANCH and not any(holds_lists(body.nodes) for body in node.bodies):
            bodies = [
                ByNode(x.nodes, [(arg, 0) for arg in x.args], x.results, self._store) for x in node.bodies
            ]
            return functools.partial(self._branch, node, bodies)
        constants = list(dict.fromkeys(other for other, _ in node.inputs if other.op == "Const"))
        outputs = [(node, port) for port in range(len(node.dtypes))]
        plan = Plan([*constants, node], node.inputs, outputs, self._store, nested=True)
        stages = [Stage(stage, self._store, divisible=False) for stage in plan.stages]

        def alone(_: Context, inputs: list[Any], count: int) -> list[Any]:
            values = dict(zip(node.inputs, inputs))
            for stage in stages:
                results = stage.run_many([values[ref] for ref in stage.segment.inputs], count, Turn())
                values.update(zip(stage.segment.outputs, results))
            return [values[ref] for ref in outputs]

        return alone

    @staticmethod
    def _branch(
        node: Node, bodies: list["ByNode"], context: Context, inputs: list[Any], count: int
    ) -> list[Any]:
        """Each body runs on the rows that choose it."""
        if count == 1 and not any(isinstance(x, Rows) for x in inputs):
            body = bodies[_choice(node, inputs[0])]
            values = _for_one(context, body._steps, dict(zip(body._inputs, inputs[1:])))
            return [values[ref] for ref in body._outputs]
        chosen = grouped_by(_choice(node, row_of(inputs[0], row)) for row in range(count))
        if len(chosen) == 1:
            return bodies[next(iter(chosen))]._run(context, inputs[1:], count)
        groups = list(chosen.values())
        columns = [parts_of(value, groups) for value in inputs[1:]]
        results = [
            bodies[index]._run(context, parts, len(rows))
            for index, rows, *parts in zip(chosen, groups, *columns)
        ]
        return [Rows(Grouped(groups, parts).items) for parts in zip(*results)]

    def run(self, inputs: Sequence[Any], count: int, turn: Turn) -> list[Any]:
        with Context(self._store, self._store.cells, on_host=True).active() as context, jax.enable_x64(True):
            return self._run(context, inputs, count, turn)

    def _run(
        self, context: Context, inputs: Sequence[Any], count: int, turn: Turn | None = None
    ) -> list[Any]:
        values, later = dict(zip(self._inputs, inputs)), list[_Step]()
        for step in self._steps:
            node, apply, refs, draws, may_wait = step
            given = [values.get(ref) for ref in refs]
            if any(x is None or (may_wait and isinstance(x, Rows) and x.is_large) for x in given):
                later.append(step)
                continue
            with turn.at(draws) if turn and draws else _AT_ONCE:
                values.update(((node, port), x) for port, x in enumerate(apply(context, given, count)))
        if later:
            needed = {ref for step in later for ref in step.inputs if ref in values}
            results: dict[Ref, list[Any]] = {ref: [] for ref in self._outputs if ref not in values}
            for row in range(count):
                own = _for_one(context, later, {ref: row_of(values[ref], row) for ref in needed})
                for ref, items in results.items():
                    items.append(own[ref])
            values.update((ref, Rows(items)) for ref, items in results.items())
        return [values[ref] for ref in self._outputs]


def _for_one(context: Context, steps: list[_Step], values: dict[Ref, Any]) -> dict[Ref, Any]:
    for node, apply, refs, _, _ in steps:
        for port, value in enumerate(apply(context, [values[ref] for ref in refs], 1)):
            values[node, port] = row_of(value, 0)
    return values


class Stage:
    def __init__(self, stage: HostStage | CompiledStage, store: Store, divisible: bool = True) -> None:
        """divisible: whether its nodes may run one by one, each on many elements."""
        self.segment: Segment = stage.segment
        self._stage, self._store = stage, store
        nodes = self.segment.nodes
        self._is_host = isinstance(stage, HostStage) or stage.is_trivial
        self._in_numpy, self._draws = all(map(runs_in_numpy, nodes)), drawing(nodes)
        self._has_rules = self._in_numpy and (self._is_host or all(map(has_rule, nodes)))
        self._whole = self._is_host or holds_lists(nodes)
        self._divisible = divisible and (self._has_rules or not holds_lists(nodes))
        static = {node.inputs[index] for node in nodes for index in node.static}
        self._static = [ref in static for ref in self.segment.inputs]
        self._seen = BoundedCache[Any, int](_SHAPES_COUNTED)

    @functools.cached_property
    def _piecemeal(self) -> Plan:
        """Only the nodes that NumPy cannot do are compiled, and only for the shapes that reach them."""
        segment = self.segment
        on_host = [node for node in segment.nodes if runs_in_numpy(node) or _branches_in_numpy(node)]
        plan = Plan(segment.nodes, segment.inputs, segment.outputs, self._store, on_host, nested=True)
        for stage in plan.stages:
            if isinstance(stage, HostStage):
                stage.plans.clear()  # so that the branches are interpreted too
        return plan

    @functools.cached_property
    def _by_node(self) -> ByNode:
        return ByNode(self.segment.nodes, self.segment.inputs, self.segment.outputs, self._store)

    @functools.cached_property
    def _mapped(self) -> Mapped:
        return Mapped(self.segment, self._store, self._static)

    def _count(self, inputs: Sequence[Any], elements: int) -> int:
        key = tuple(
            to_host(value).tobytes() if static else getattr(value, "shape", None)
            for value, static in zip(inputs, self._static)
        )
        count = (self._seen.get(key) or 0) + elements
        self._seen.put(key, count)
        return count

    def run(self, inputs: list[Any]) -> list[Any]:
        if (
            self._whole
            or not self._divisible
            or self._count(inputs, 1) > _RECURRING
            or (len(self._seen) == 1 and not self._in_numpy)
        ):
            return self._stage.run(inputs)
        return self._piecemeal.run(inputs)

    def _is_worth_mapping(self, inputs: list[Any], count: int) -> bool:
        varying = [value for value in inputs if isinstance(value, Rows)]
        if self._is_host or not all(x.is_even for x in varying):
            return False
        if not self._divisible and any(x.is_large for x in varying):
            return False
        if self._draws:  # either way compiles, and shapes that vary would do so again and again here
            return self._count([row_of(x, 0) for x in inputs], count) > _RECURRING or len(self._seen) == 1
        return count >= _LEAST_BATCH and self._count([row_of(x, 0) for x in inputs], count) > _RECURRING

    def run_many(self, inputs: list[Any], count: int, turn: Turn) -> list[Any]:
        """Its inputs and outputs are Rows, or shared by all the elements."""
        if self._divisible and (self._has_rules or self._draws):
            return self._by_node.run(inputs, count, turn)
        if not (self._draws or any(isinstance(value, Rows) for value in inputs)):
            return list(map(to_host, self.run(inputs)))
        with turn.at(self._draws):
            if self._is_worth_mapping(inputs, count) and (outputs := self._mapped.run(inputs, count)):
                return outputs
            if self._divisible and (
                self._is_host or not all(x.is_even for x in inputs if isinstance(x, Rows))
            ):
                return self._by_node.run(inputs, count, turn)
            rows = [[*map(to_host, self.run([row_of(x, row) for x in inputs]))] for row in range(count)]
        return [Rows(column) for column in zip(*rows)]
