"""Lets a trace hold the host ops whose result's size depends on data.

    Where (host) -> Gather -> Mean      becomes      Where (device, up to its bound) -> Gather -> Mean

The node keeps its host kernel, for concrete values and for a Session that finds the host faster.
"""

import dataclasses
from collections.abc import Container
from typing import Any

from jaxops import ir
from jaxops.ir import Kind, Node, Program, Ref
from jaxops.ir.analysis import sized_by_host_data
from jaxops.kernels import registry
from jaxops.kernels.array.selection_on_device import stitched
from jaxops.kernels.binder import Call
from jaxops.kernels.sparse import when_full
from jaxops.schema import dtypes


def use_device_forms(program: Program, after_host_ops: bool, among: Container[Node] | None = None) -> None:
    """Without `after_host_ops`, what follows a host op's sparse result stays on the host.

    among: the nodes to consider, if not all.
    """
    uneven = set() if after_host_ops else sized_by_host_data(program.nodes, _must_be_on_host)
    for node in program.nodes:
        if among is not None and node not in among:
            continue
        for body in node.bodies if node.kind is not Kind.DATAFLOW else ():
            use_device_forms(body, after_host_ops)
        if node.call and uneven.isdisjoint(node.inputs) and _has_device_form(node):
            node.call.device = Call(registry.device_forms[node.op], node.call.attrs, node.call.name)
            node.call.device.counts_a_longest_row = node.op == "Where" and _is_sequence_mask(node.inputs[0])
            if node.op == "SparseFillEmptyRows":
                _offer_forms_when_full(node)
            if after_host_ops and node.call.kernel.op.endswith("DynamicStitch"):
                _stitch_whole(node)


def _offer_forms_when_full(filling: Node) -> None:
    """To the ops of a lookup of ids that came as a dense tensor, with -1 for one that is missing."""
    chain, pending = {filling}, [filling.inputs[0]]
    while pending:
        node = _behind(pending.pop(), "SparseReshape", "Reshape")
        if node.op == "GatherV2":
            pending += node.inputs[:2]
        elif node.op == "Where" and _tests_for_missing(node.inputs[0]):
            chain.add(node)
        else:
            return
    for node in chain:
        if node.call and (device := node.call.device):
            kernel = dataclasses.replace(device.kernel, function=when_full.FORMS[node.op])
            node.call.when_full = Call(kernel, device.attrs, device.name)


def _tests_for_missing(mask: Ref) -> bool:
    test = _behind(mask)
    if test.op == "LogicalAnd":
        return all(map(_tests_for_missing, test.inputs))
    if test.op not in ("NotEqual", "GreaterEqual", "Greater"):
        return False
    return _number((_behind(test.inputs[1], "Cast"), 0)) == (-1 if test.op == "NotEqual" else 0)


def _must_be_on_host(node: Node) -> bool:
    return bool(node.call and node.call.host) and not _has_device_form(node)


def _has_device_form(node: Node) -> bool:
    if node.call is None or (callable(node.call.kernel.host) and not node.call.host):
        return False
    lists = (dtypes.variant, dtypes.resource) if node.call.kernel.light else ()
    if not all(x and (x.is_numeric or x in lists) for x in (*map(ir.dtype_of, node.inputs), *node.dtypes)):
        return False
    needs_values = node.call.host or any(given.role is registry.Role.STATIC for given in node.call.inputs)
    return bool(needs_values and registry.device_form(node.op))


def _behind(ref: Ref, *ops: str) -> Node:
    """The node that makes a tensor, looking through these ops."""
    while (node := ir.source(ref)[0]).op in ops:
        ref = node.inputs[0]
    return node


def _is_sequence_mask(ref: Ref) -> bool:
    """Whether it is `range(max(lengths)) < lengths[:, None]`, as in `tf.repeat`."""
    less = _behind(ref, "Reshape", "Cast")
    if less.op != "Less" or (steps := _behind(less.inputs[0])).op != "Range":
        return False
    longest = _behind(steps.inputs[1], "Cast")
    while longest.op == "Maximum" and 0 in (numbers := [*map(_number, longest.inputs)]):
        longest = _behind(longest.inputs[1 - numbers.index(0)], "Cast")
    lengths = _behind(less.inputs[1], "Cast", "ExpandDims")
    is_longest = longest.op == "Max" and _behind(longest.inputs[0], "Cast") is lengths
    return is_longest and [_number(steps.inputs[at]) for at in (0, 2)] == [0, 1]


def _stitch_whole(node: Node) -> None:
    """Stitching by all the parts of one `range(n)` gives n rows, however the data has split it."""
    parts = [*map(ir.source, node.inputs[: len(node.inputs) // 2])]
    split = parts[0][0]
    if split.op != "DynamicPartition" or set(parts) != {(split, port) for port in range(len(split.dtypes))}:
        return
    numbers, _ = ir.source(split.inputs[0])
    if numbers.op == "Range" and [_number(numbers.inputs[at]) for at in (0, 2)] == [0, 1] and not node.tapes:

        def stitch(whole: Any, *given: Any) -> list[Any]:
            return [stitched(given[: len(parts)], given[len(parts) :], lambda _: whole.shape[0])]

        whole = ir.apply(node, stitch, [split.inputs[0], *node.inputs], node.dtypes)
        whole.control = node.control
        node.become(whole)


def _number(ref: Ref) -> Any:
    return None if (value := ir.constant_value(ref)) is None else value.tolist()
