"""Turns a host stage's shape arithmetic into formulas on Python's own tuples and numbers.

The reshape within `tf.boolean_mask` takes nine nodes to work out its shape, each with a NumPy call:

    Concat(Shape(x)[:0], Pack(Prod(Shape(x)[:2])), Shape(x)[2:])

As a formula, that is one call. A node that no formula covers, or whose formula fails, runs as any other.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops import ir
from jaxops.interpreter.evaluate import evaluate, run_nodes
from jaxops.ir import Node, Ref
from jaxops.schema import dtypes

_MOST_NODES = 64  # behind one formula, which works out a shared one as often as it is used
_FEW = 8  # elements of a constant
_ARRAYS = np.ndarray, jax.Array

Shapes = dict[Ref, tuple[int, ...]]


class Formula(NamedTuple):
    value: Callable[[Shapes], Any]
    is_vector: bool  # which is a tuple. Otherwise it is a number
    nodes: tuple[Node, ...]  # that it stands for, each after its inputs

    @property
    def sources(self) -> list[Ref]:
        """The tensors whose shapes it reads."""
        return list(dict.fromkeys(node.inputs[0] for node in self.nodes if node.op == "Shape"))

    def bound(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """From the values of its sources to the outputs of its last node."""
        value, sources, last = self.value, self.sources, self.nodes[-1]
        dtype = last.dtypes[0] and last.dtypes[0].numpy

        def call(arrays: Sequence[Any]) -> Sequence[Any]:
            shapes = {ref: x.shape for ref, x in zip(sources, arrays) if isinstance(x, _ARRAYS)}
            try:
                return [np.array(value(shapes), dtype)]
            except (LookupError, OverflowError):  # the kernels know more, or say what is wrong
                values = dict(zip(sources, arrays))
                run_nodes(dict.fromkeys(self.nodes), values, evaluate)
                return [values[last, 0]]

        return call


def formulas(nodes: Sequence[Node]) -> dict[Node, Formula]:
    """For each node that follows from the shapes of some tensors in a simple way."""
    found: dict[Node, Formula] = {}
    for node in nodes:
        if node.call is None or len(node.dtypes) != 1 or node.dtypes[0] not in (dtypes.int32, dtypes.int64):
            continue
        parts = [found[other] for other, _ in node.inputs if other in found]
        if node.op == "Shape":
            parts = []
        elif len(parts) < len(node.inputs):
            continue
        behind = (*(each for part in parts for each in part.nodes), node)
        if len(behind) <= _MOST_NODES and (rule := _rule(node, parts)):
            found[node] = Formula(*rule, behind)
    return {node: formula for node, formula in found.items() if formula.sources}


def only_in_formulas(found: dict[Node, Formula], nodes: Sequence[Node], outputs: Sequence[Ref]) -> set[Node]:
    """Those with a formula whose values are needed by other formulas alone, which work them out again."""
    parts, read = set[Node](), {node for node, _ in outputs}
    for node in nodes:
        (parts if node in found and node.op != "Shape" else read).update(other for other, _ in node.inputs)
    return (parts & found.keys()) - read


def _rule(node: Node, parts: list[Formula]) -> tuple[Callable[[Shapes], Any], bool] | None:
    values, are_vectors = [part.value for part in parts], [part.is_vector for part in parts]
    last = ir.constant_value(node.inputs[-1]) if node.inputs else None
    is_first_axis = last is not None and last.tolist() in (0, -1, [0], [-1])
    match node.op:
        case "Shape" if not ir.is_ref(node.inputs[0]):  # a variable may change before the formula's turn
            return operator.itemgetter(node.inputs[0]), True
        case "Const" if (array := node.attrs["value"]).ndim <= 1 and array.size <= _FEW:
            constant = tuple(array.tolist()) if array.ndim else array.item()
            return (lambda _: constant), bool(array.ndim)
        case "Identity":
            return values[0], are_vectors[0]
        case "StridedSlice" if are_vectors[0] and (index := _index(node)) is not None:
            return (lambda shapes: values[0](shapes)[index]), isinstance(index, slice)
        case "Prod" if are_vectors[0] and is_first_axis and not node.attrs["keep_dims"]:
            return (lambda shapes: math.prod(values[0](shapes))), False
        case "Pack" if not any(are_vectors) and node.attrs["axis"] == 0:
            return (lambda shapes: tuple([value(shapes) for value in values])), True
        case "ConcatV2" if all(are_vectors[:-1]) and is_first_axis:
            return (lambda shapes: sum([value(shapes) for value in values[:-1]], ())), True
    return None


def _index(node: Node) -> int | slice | None:
    """What a StridedSlice takes of a vector, if that is an element or a run of them."""
    bounds, attrs = [*map(ir.constant_value, node.inputs[1:])], node.attrs
    numbers = [bound.item() for bound in bounds if bound is not None and bound.shape == (1,)]
    if len(numbers) < 3 or numbers[2] != 1 or attrs["ellipsis_mask"] or attrs["new_axis_mask"]:
        return None
    if attrs["shrink_axis_mask"] & 1:
        return numbers[0]
    return slice(
        None if attrs["begin_mask"] & 1 else numbers[0], None if attrs["end_mask"] & 1 else numbers[1]
    )
