"""Cuts a program into stages that alternate between host and device."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from jaxops import ir
from jaxops.executor.call_list import CallList
from jaxops.executor.host_nodes import floats, host_nodes
from jaxops.ir import Node, Ref
from jaxops.ir.analysis import is_pure, owned_cells
from jaxops.ir.effects import blocks
from jaxops.kernels.registry import Role
from jaxops.kernels.traits import PRODUCT


@dataclass
class Segment:
    """The nodes of one stage, and the tensors that cross its border."""

    on_host: bool
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Ref] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    calls: CallList | None = None  # once it has run on the host

    @functools.cached_property
    def is_pure(self) -> bool:
        return all(map(is_pure, self.nodes))


def _cuts(nodes: Sequence[Node], host: set[Node], bounded: bool) -> set[tuple[Node, int]]:
    """The inputs that must be computed, and brought to the host, before their node can be traced.

    What follows a size that depends on data is not among them, since the trace finds a bound for it.
    """
    cuts, with_bounds = set[tuple[Node, int]](), set[Node]()
    for node in nodes:
        if node in host:
            continue
        producers = [producer for producer, _ in node.inputs]
        if bounded and (
            (node.call and node.call.device and node.call.host) or not with_bounds.isdisjoint(producers)
        ):
            with_bounds.add(node)
        cuts |= {
            (node, at) for at in node.static if not (producers[at].likely or producers[at] in with_bounds)
        }
    return cuts


def _is_heavy(node: Node) -> bool:
    return node.call is None or not node.call.numpy_capable or node.has(PRODUCT)


def _earliest(nodes: Sequence[Node], host: set[Node], cuts: set[tuple[Node, int]]) -> dict[Node, int]:
    """Even levels are the host's, odd ones the device's."""
    level: dict[Node, int] = {}
    last_access = last_wait = 0
    for node in nodes:
        least = max((level.get(other, 0) for other in node.control), default=0)
        for index, (producer, _) in enumerate(node.inputs):
            least = max(least, level.get(producer, 0) + ((node, index) in cuts))
        if node.writes:
            least = max(least, last_access)
        if blocks(node):  # those that may wait for each other share a stage, or keep their order
            least = last_wait = max(least + least % 2, last_wait)
        only_orders = node.op == "NoOp" or (node.forwards and least > 0)
        level[node] = least + (least % 2 == (node in host) and (node in host or not only_orders))
        if node.reads or node.writes:
            last_access = max(last_access, level[node])
    return level


def _postpone(nodes: Sequence[Node], level: dict[Node, int], cuts: set[tuple[Node, int]]) -> None:
    """Move device work to the last device stage that is early enough, so that less crosses a border.

    Heavy work joins only other heavy work. A stage without any can then run in NumPy, at any shape.
    """
    final = max(level.values(), default=0)
    heavy = sorted({level[node] for node in nodes if _is_heavy(node) and level[node] % 2})
    latest: dict[Node, int] = {}
    next_write = final
    for node in reversed(nodes):
        if level[node] % 2 and not node.writes:
            limit = min(latest.get(node, final), next_write if node.reads else final)
            allowed = heavy if _is_heavy(node) else [limit - (limit % 2 == 0)]
            level[node] = max([level[node], *(each for each in allowed if each <= limit)])
        if node.writes:
            next_write = min(next_write, level[node])
        for other in node.control:
            latest[other] = min(latest.get(other, final), level[node])
        for index, (other, _) in enumerate(node.inputs):
            latest[other] = min(latest.get(other, final), level[node] - ((node, index) in cuts))


def partition(
    nodes: Sequence[Node],
    results: Sequence[Ref],
    demoted: Collection[Node],
    in_loop: bool,
    bounded: bool,
) -> list[Segment]:
    """bounded: whether a device stage may hold sizes that depend on data. See `host_nodes` for the others."""
    fetched = {node for node, _ in results}
    floating = {node for node in nodes if floats(node)}
    placed = [node for node in nodes if node not in floating]
    host = host_nodes(placed, demoted, in_loop)
    level = _earliest(placed, host, cuts := _cuts(placed, host, bounded))
    if len(set(level.values())) > 1:
        _postpone(placed, level, cuts)
    segments = {number: Segment(on_host=number % 2 == 0) for number in sorted({0, *level.values()})}
    members: dict[int, dict[Node, None]] = {number: {} for number in segments}
    members[0] = dict.fromkeys(ir.ancestors(node for node in nodes if node in floating and node in fetched))
    inputs: dict[int, dict[Ref, None]] = {number: {} for number in segments}
    leaving = dict.fromkeys(results)
    for node in placed:
        number = level[node]
        for ref in node.inputs:
            if ref[0] in floating:
                members[number] |= dict.fromkeys(ir.ancestors([ref[0]]))
            elif level.get(ref[0]) != number:
                inputs[number][ref] = leaving[ref] = None
        members[number][node] = None
    for ref in leaving:
        if ref[0] in level or ref[0] in floating:
            segments[level.get(ref[0], 0)].outputs.append(ref)
    for number, segment in segments.items():
        segment.nodes, segment.inputs = list(members[number]), list(inputs[number])
    return [segment for segment in segments.values() if segment.nodes]


def written_cells(nodes: Sequence[Node]) -> set[str]:
    """The names of the owned cells that these nodes seem to write. It is a guess, used only for donation."""
    names = {name for name, spec in owned_cells(nodes).items() if spec.role == "rng"}
    for node in nodes:
        for index, ref in enumerate(node.inputs if node.writes else ()):
            if node.call is None or node.call.inputs[index].role is Role.WRITE:
                call = ir.source(ref)[0].call
                names |= {call.owned.name} if call and call.owned else set()
    return names
