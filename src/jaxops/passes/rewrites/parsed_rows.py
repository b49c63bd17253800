"""Parses straight into dense rows, where every sparse feature is made dense at once, as in TFX's models.

indices, values, shape = ParseExample(records)
x = SparseToDense(indices, shape, values, 0)            ->      x, y = ParseExample(records)
y = SparseToDense(indices, [shape[0], 1], values, 0)
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops import ir
from jaxops.ir import Node, Program, Ref
from jaxops.kernels.array.arguments import require_rank
from jaxops.kernels.parsing.examples import PARSES, DenseRows, parse_into_rows


def parse_rows_densely(program: Program) -> None:
    for parse in [node for node in program.nodes if node.op in ("ParseExample", "ParseExampleV2")]:
        if parse.call and not parse.attrs.get("ragged_value_types"):
            found = {node: rows for node in program.nodes if (rows := _rows(node, parse))}
            if found:
                _replace(program, parse, found)


def _rows(node: Node, parse: Node) -> DenseRows | None:
    """What a node makes of one of the sparse features, if it is a SparseToDense of nothing else."""
    if node.op != "SparseToDense" or node.call is None:
        return None
    (origin, at), shape, values = map(ir.source, node.inputs[:3])
    count, default = len(parse.attrs["sparse_types"]), ir.constant_value(node.inputs[3])
    if origin is not parse or at >= count or values != (parse, count + at) or default is None or default.ndim:
        return None
    own, pack = (parse, 2 * count + at), shape[0]
    if shape == own:
        return DenseRows(at, None, default)
    if pack.op != "Pack" or len(pack.inputs) != 2 or pack.attrs["axis"] or not _is_first(pack.inputs[0], own):
        return None
    width = ir.constant_value(pack.inputs[1])
    return None if width is None or width.ndim or width < 0 else DenseRows(at, int(width), default)


def _is_first(ref: Ref, vector: Ref) -> bool:
    """Whether it is `vector[0]`."""
    node, _ = ir.source(ref)
    if node.op != "StridedSlice" or ir.source(node.inputs[0]) != vector:
        return False
    masks = [node.attrs[f"{name}_mask"] for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")]
    bounds = [
        value if (value := ir.constant_value(each)) is None else value.tolist() for each in node.inputs[1:]
    ]
    return masks == [0, 0, 0, 0, 1] and bounds == [[0], [1], [1]]


def _replace(program: Program, parse: Node, found: dict[Node, DenseRows]) -> None:
    """Unless something else needs a sparse output."""
    assert parse.call is not None
    spans, rows, first_dense = parse.call.spans, [*found.values()], 3 * len(parse.attrs["sparse_types"])
    types = [dtype.numpy for dtype in parse.attrs["sparse_types"]]

    def parsed(*inputs: Any) -> Sequence[np.ndarray]:
        ports: list[Any] = [inputs[span] for span in spans]
        serialized, names, sparse_keys, dense_keys, *ragged, defaults = ports
        if parse.op == "ParseExample":
            require_rank(serialized, "serialized", 1, 1)
        keys = sparse_keys, dense_keys, ragged[0] if ragged else ()
        return parse_into_rows(serialized, names, keys, types, defaults, parse.attrs["dense_shapes"], rows)

    olds = [*((node, 0) for node in found), *((parse, at) for at in range(first_dense, len(parse.dtypes)))]
    fused = ir.apply(parse, parsed, parse.inputs, [*map(ir.dtype_of, olds)], host=PARSES)
    fused.control = parse.control
    replacements = {old: (fused, port) for port, old in enumerate(olds)}

    def before(node: Node) -> list[Node]:
        return [replacements.get(ref, ref)[0] for ref in node.inputs] + node.control

    needed = ir.ancestors([*(replacements.get(x, x)[0] for x in program.results), *program.effects], before)
    if parse not in needed and not any(node.control for node in {*program.nodes} - {*needed, parse}):
        program.replace(replacements, needed)
        program.sort()
