"""Lets a traced kernel read a host resource, by giving it a `Snapshot` in place of the handle."""

import contextlib

from jaxops.compiler import ir
from jaxops.compiler.analysis import is_pure
from jaxops.compiler.ir import Kind, Node, Ref
from jaxops.errors import OpError
from jaxops.kernels.context import Context
from jaxops.kernels.store import Store
from jaxops.kernels.values import Resource, Snapshot, unboxed
from jaxops.schema import dtypes

_TAKEN = "the host hands over what its resource holds"
_NOT_READY = "its resource is not created yet, or reaches it as an argument"


def take_snapshots(node: Node, store: Store, frozen: bool) -> bool:
    """With `frozen` they are taken now, where that is possible. Otherwise the host takes them in each run."""
    assert node.call is not None
    wanted = [at for at, port in enumerate(node.call.inputs) if port.kind and issubclass(port.kind, Snapshot)]
    for index in wanted:
        handle = node.inputs[index]
        taken = _taken_now(node, handle, store) if frozen else None
        node.inputs[index] = taken or _taken_in_each_run(node, handle, _NOT_READY if frozen else _TAKEN), 0
    return bool(wanted)


def _taken_now(node: Node, handle: Ref, store: Store) -> Node | None:
    maker, port = ir.source(handle)
    if maker.call is None or not maker.call.host or maker.inputs:
        return None
    with contextlib.suppress(OpError):  # it may be the same run that creates the resource
        snapshot = maker.call(Context(store, {}, on_host=True), [])[port].snapshot()
        taken = ir.apply(node, lambda: [snapshot], [], [dtypes.variant], light=True)
        copies = ir.ancestors([handle[0]], lambda other: [source for source, _ in other.inputs])
        taken.control = [other for copy in copies for other in copy.control]
        return taken
    return None


def _taken_in_each_run(node: Node, handle: Ref, reason: str) -> Node:
    def take(value: object) -> list[object]:
        return [resource.snapshot() if isinstance(resource := unboxed(value), Resource) else value]

    taken = ir.apply(node, take, [handle], [dtypes.variant], host=reason)
    # Whatever changes the resource before the node runs must do so before the snapshot is taken.
    before = ir.ancestors(node.predecessors(), lambda other: other.predecessors() if is_pure(other) else ())
    taken.control = [other for other in before if other.kind is not Kind.ARG and not is_pure(other)]
    return taken
