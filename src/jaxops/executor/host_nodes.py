"""Chooses the nodes of a plan that run on the host.

Some must. Small work on what those made stays there too, where a new shape costs no compilation. But hundreds
of such nodes, as an Estimator's feature columns have, are quicker as part of the program that follows them.
So are those before a network that bring it no new sizes.
"""

from collections.abc import Collection, Sequence

from jaxops import ir
from jaxops.ir import Kind, Node, Ref
from jaxops.ir.analysis import sized_by_host_data
from jaxops.kernels.registry import Role
from jaxops.kernels.traits import ELEMENTWISE, PRODUCT
from jaxops.kernels.values import Cell
from jaxops.schema import dtypes

_MANY = 100  # nodes


def floats(node: Node) -> bool:
    """Constants and variable handles cost nothing, so each stage that wants one has its own."""
    while node.op == "Identity" and node.constant and not node.control:
        node = node.inputs[0][0]
    if node.inputs or node.control or node.call is None:
        return False
    return node.op == "Const" or (node.call.kernel.light and node.call.owned is not None)


def _uses_lists(node: Node) -> bool:
    return node.call is not None and (
        dtypes.variant in (*node.call.input_dtypes, *node.dtypes)
        or any(port.kind not in (None, Cell) for port in node.call.inputs)
    )


def _makes_strings_from_shapes(node: Node, shaped: set[Node]) -> bool:
    """A trace could work them out, but only for exact shapes."""
    return node in shaped and dtypes.string in node.dtypes


def _may_follow(node: Node) -> bool:
    if node.call is None or not node.call.numpy_capable or node.tapes:
        return False
    return node.call.kernel.light or not any(
        port.role in (Role.READ, Role.WRITE) for port in node.call.inputs
    )


def host_nodes(nodes: Sequence[Node], demoted: Collection[Node], in_loop: bool) -> set[Node]:
    """`demoted` nodes go to the host whatever they are; with `in_loop`, so do all that use a list."""
    must, followers, shaped = set[Node](), set[Node](), set[Node]()
    for node in nodes:
        if node.constant and any(other in shaped or not other.constant for other, _ in node.inputs):
            shaped.add(node)
        uses_lists = in_loop and _uses_lists(node)
        if node.host or node in demoted or uses_lists or _makes_strings_from_shapes(node, shaped):
            must.add(node)
        elif _may_follow(node):
            sources = [other for other, _ in node.inputs if other.kind is not Kind.ARG and not floats(other)]
            from_host = [
                other in must or other in followers
                for other in sources
                if node.constant or not other.constant
            ]
            if all(from_host) and (from_host or (node.constant and node not in shaped)):
                followers.add(node)
    return must | _staying(nodes, must, followers) | _views(nodes, must)


def _views(nodes: Sequence[Node], must: set[Node]) -> set[Node]:
    """Reshapes for the host, of what it gets anyway. NumPy makes a view where a program would copy."""
    on_host = {ref for node in must if node.call for ref in node.inputs}
    elsewhere = {ref for node in nodes if node not in must or not node.call for ref in node.inputs}
    return {
        node
        for node in nodes
        if node.op == "Reshape" and _may_follow(node) and floats(node.inputs[1][0])
        if on_host >= {node.inputs[0], (node, 0)} and (node, 0) not in elsewhere
    }


def _staying(nodes: Sequence[Node], must: set[Node], followers: set[Node]) -> set[Node]:
    """Those of the followers that gain nothing by being compiled."""
    uneven = sized_by_host_data(nodes, must.__contains__)
    needed = _feeding(must | {n for n in followers if not uneven.isdisjoint(n.inputs)}, followers)
    free = {node for node in followers - needed if not (node.constant or node.forwards)}
    readers = [
        node
        for node in nodes
        if not (node in must or node in followers or node.constant or node.forwards)
        and any(other in free for other, _ in node.inputs)
    ]
    if len(free) >= _MANY and readers:
        return needed
    is_network = any(node.has(PRODUCT) and node not in must for node in nodes)
    leaving = _adding_no_sizes(nodes, followers - needed, readers) if is_network else set()
    # Shape arithmetic that no host node needs is left for a trace, which has to know it.
    return _feeding(must | {node for node in followers - leaving if not node.constant}, followers)


def _adding_no_sizes(nodes: Sequence[Node], movable: set[Node], readers: Sequence[Node]) -> set[Node]:
    """Those that read only tensors whose sizes reach the device anyway, such as a mask of ids."""

    def same_size(node: Node) -> list[Ref]:
        return node.inputs if node in movable and (node.has(ELEMENTWISE) or node.forwards) else []

    given = {ref for node in readers for ref in node.inputs}
    behind = ir.ancestors({node for node, _ in given}, lambda node: [other for other, _ in same_size(node)])
    reaching, found = given.union(*map(same_size, behind)), set[Node]()
    for node in filter(movable.__contains__, nodes):
        data = [(at, ref) for at, ref in enumerate(node.inputs) if not ref[0].constant]
        if all((ref in reaching or ref[0] in found) and at not in node.static for at, ref in data):
            found.add(node)
    return found


def _feeding(nodes: set[Node], among: set[Node]) -> set[Node]:
    """These nodes, and those of `among` that feed them."""
    return set(ir.ancestors(nodes, lambda node: filter(among.__contains__, node.predecessors())))
