"""Drops the `Unique` of `embedding_lookup_sparse`, which saves traffic to a server but costs a sort.

ids -> Unique -> Gather -> SparseSegmentSum(rows, Unique:1, segments)
ids ----------> Gather -> SparseSegmentSum(rows, Range, segments)
"""

import numpy as np

from jaxops import ir
from jaxops.ir import Node, Program, Ref


def drop_needless_uniques(program: Program) -> None:
    """For a program that has been pruned."""
    uses, replacements = ir.uses(program), dict[Ref, Ref]()
    for node in program.nodes:
        for body in node.bodies if node.kind is not ir.Kind.DATAFLOW else ():
            drop_needless_uniques(body)
        if not (node.call and node.op.startswith("SparseSegment")) or "Grad" in node.op:
            continue
        rows, numbers = map(ir.source, node.inputs[:2])
        (gather, _), (unique, port) = rows, numbers
        if unique.op != "Unique" or port != 1 or not _gathers_rows(gather) or unique.problem:
            continue
        ids = ir.source(gather.inputs[1])
        if ids == (unique, 0) and uses[rows] == uses[numbers] == uses[ids] == 1:
            replacements |= _every_element(unique)
    if replacements:
        program.replace(replacements, program.nodes)
        program.sort()


def _gathers_rows(node: Node) -> bool:
    if node.op == "GatherV2":
        axis = ir.constant_value(node.inputs[2])
        if axis is None or axis.tolist() != 0:
            return False
    return node.op in ("Gather", "GatherV2", "ResourceGather") and not node.attrs.get("batch_dims")


def _every_element(unique: Node) -> dict[Ref, Ref]:
    (ids,), name, dtype = unique.inputs, unique.name, unique.attrs["out_idx"]
    zero, one = ((ir.make("Const", name, value=np.array(n, dtype.numpy), dtype=dtype), 0) for n in (0, 1))
    size = ir.make("Size", name, [ids], T=unique.attrs["T"], out_type=dtype), 0
    return {
        (unique, 0): (ir.identity(name, ids, unique.control), 0),
        (unique, 1): (ir.make("Range", name, [zero, size, one], unique.control, Tidx=dtype), 0),
    }
