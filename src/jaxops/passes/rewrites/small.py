"""Small rewrites that let more of a graph compile, or compile less often.

SparseSegmentSum(x, rows, ids)              SparseSegmentSumWithNumSegments(x, rows, ids, Max(ids) + 1)
Bincount(x, Minimum(8, Maximum(8, n)))      Bincount(x, 8)
LookupTableFind(table, numbers)             a search in a sorted array, once the table is initialised
Const, after a Mul                          Const, after only the effects that the Mul waits for
"""

from typing import TYPE_CHECKING, cast

import numpy as np

from jaxops import ir
from jaxops.ir import Node, Program, Ref
from jaxops.ir.analysis import effects_among
from jaxops.kernels.context import Context
from jaxops.kernels.store import Store
from jaxops.passes.rewrites.snapshots import take_snapshots

if TYPE_CHECKING:
    from jaxops.kernels.lookup.tables import Table

_SPARSE_SEGMENTS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


def rewrite(program: Program, store: Store, after_host_ops: bool, around: tuple[Node, ...] = ()) -> None:
    changed = False
    for node in program.nodes:
        if node.kind is not ir.Kind.DATAFLOW:
            for body in node.bodies:
                rewrite(body, store, after_host_ops, (node, *around))
        if node.call and node.op in _SPARSE_SEGMENTS:
            changed |= _count_segments(node)
        elif node.call and node.op == "LookupTableFindV2":
            changed |= _table_on_device(node, store, after_host_ops)
        elif node.call and node.op in ("Bincount", "DenseBincount"):
            changed |= _fixed_bin_count(node)
        elif node.call and node.op == "TensorListSetItem":
            changed |= _append(node)
        elif node.op == "Const" and node.control:
            changed |= _waits_for_effects_only(node)
        elif node.call:
            changed |= take_snapshots(node, store, frozen=after_host_ops, around=around)
    if changed:
        program.sort()


def _count_segments(node: Node) -> bool:
    """Only the number of segments decides a shape, so the ids need not join the compile key."""
    ids, dtype = node.inputs[2], node.attrs["Tsegmentids"]

    def constant(value: int) -> Ref:
        return ir.make("Const", node.name, value=np.array(value, dtype.numpy), dtype=dtype), 0

    last = ir.make("Max", node.name, [ids, constant(0)], T=dtype, Tidx=dtype), 0
    count = ir.make("AddV2", node.name, [last, constant(1)], T=dtype), 0
    count = ir.make("Maximum", node.name, [count, constant(0)], T=dtype), 0
    attrs = {**node.attrs, "Tnumsegments": dtype}
    node.become(ir.make(f"{node.op}WithNumSegments", node.name, [*node.inputs, count], node.control, **attrs))
    return True


def _append(node: Node) -> bool:
    """`items.write(items.size(), x)` is a push, whose place need not be found at run time."""
    length, _ = ir.source(node.inputs[1])
    is_at_end = length.op == "TensorListLength" and ir.source(length.inputs[0]) == ir.source(node.inputs[0])
    if is_at_end := is_at_end and node.attrs["resize_if_index_out_of_bounds"]:
        dtype = node.attrs["element_dtype"]
        node.become(
            ir.make("TensorListPushBack", node.name, node.inputs[::2], node.control, element_dtype=dtype)
        )
    return is_at_end


def _fixed_bin_count(node: Node) -> bool:
    """With equal minlength and maxlength, as in a multi-hot encoding, the size is clamped to a constant."""

    def bound(ref: Ref) -> int | None:
        value = ir.constant_value(ref)
        return int(value) if value is not None and value.shape == () and value.dtype.kind == "i" else None

    outer, _ = ir.source(node.inputs[1])
    if outer.op != "Minimum" or outer.problem or (inner := ir.source(outer.inputs[1])[0]).op != "Maximum":
        return False
    if inner.problem or (most := bound(outer.inputs[0])) is None or bound(inner.inputs[0]) != most:
        return False
    node.inputs[1] = outer.inputs[0]
    return True


def _table_on_device(node: Node, store: Store, after_host_ops: bool) -> bool:
    """An initialised table of numbers will never change, so it becomes a search in a sorted array."""
    handle, _ = ir.source(node.inputs[0])
    if handle.op != "HashTableV2" or not handle.call or not store.resources:
        return False
    if not all(dtype and dtype.is_numeric for dtype in map(ir.dtype_of, node.inputs[1:])):
        return False
    if not after_host_ops and any(n.call and n.call.host for n in ir.ancestors([node.inputs[1][0]])):
        return False
    (table,) = handle.call(Context(store, {}, on_host=True), [])
    if find := cast("Table", table).on_device():
        searched = ir.apply(node, lambda keys, default: [find(keys, default)], node.inputs[1:], node.dtypes)
        searched.control = node.control
        node.become(searched)
    return find is not None


def _waits_for_effects_only(node: Node) -> bool:
    """Gradient code orders its constants after other tensors, which must not make those tensors needed."""
    if all(other.op == "NoOp" or other.forwards for other in node.control):
        return False  # the order of an inlined call or a branch
    node.control = effects_among(node.control)
    return True
