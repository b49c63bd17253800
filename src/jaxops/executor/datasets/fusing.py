"""Compiles the resizing of a photo and the small steps after it as one program.

In NumPy, each of `resize -> flip -> add -> divide` is a pass over the pixels, and hands the GIL to another
thread. Only steps that XLA rounds exactly as TensorFlow does are taken, so no result changes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.errors import OpError
from jaxops.executor.datasets.rows import Rows, row_of
from jaxops.interpreter.evaluate import evaluate, run_nodes
from jaxops.ir import Kind, Node, Ref
from jaxops.kernels.context import Context
from jaxops.kernels.image import host_resizing
from jaxops.kernels.store import Store
from jaxops.kernels.traits import RESHAPES
from jaxops.schema import dtypes

_MOVING = ("Const", "Identity", "NoOp", "ReverseV2")
_EXACT = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "ClipByValue", "Cast")


def starts_a_chain(node: Node) -> bool:
    return node.op == "ResizeBilinear" and node.inputs[1][0].op == "Const"


def can_follow(node: Node, before: Node) -> bool:
    is_known = all(node.inputs[index][0].op == "Const" for index in node.static)
    on_numbers = all((dtype := source.dtypes[port]) and dtype.is_numeric for source, port in node.inputs)
    if not (before.dtypes == (dtypes.float32,) and len(node.dtypes) == 1 and is_known and on_numbers):
        return False
    if node.kind is Kind.BRANCH:
        return all(inner.op in _MOVING for body in node.bodies for inner in body.nodes)
    return node.op in _EXACT or node.op in _MOVING or node.has(RESHAPES)


class Chain:
    """A resize, and nodes that each read the one before. Only the last one's result is wanted."""

    def __init__(self, links: Sequence[tuple[Node, list[Ref]]], apart: Callable[..., list[Any]]) -> None:
        """links: each node with its inputs. apart: does what `apply` does, node by node."""
        self._links, self._apart, resize = links, apart, links[0][0]
        self._grid = resize.attrs["align_corners"], resize.attrs["half_pixel_centers"]
        self._program: Any = None
        self._is_possible = True
        own = {(node, 0) for node, _ in links}
        others = list(dict.fromkeys(ref for _, refs in links[1:] for ref in refs if ref not in own))
        self._constants = [ref for ref in others if ref[0].op == "Const"]
        self._operands = [ref for ref in others if ref[0].op != "Const"]
        self.inputs = [*links[0][1], *self._operands, *self._constants]

    def _traced(self, store: Store, known: Sequence[Any], photo: host_resizing.Photo, *operands: Any) -> Any:
        size, *constants = known
        result = host_resizing.resized(photo, size)
        values = dict(zip([*self._operands, *self._constants], [*operands, *constants]))
        with Context(store, {}, tracing=True).active():
            for (before, _), (node, refs) in zip(self._links, self._links[1:]):
                values[before, 0] = result
                given = {own: values[ref] for own, ref in zip(node.inputs, refs)}
                run_nodes([node], given, evaluate)
                result = photo.across.rounded(given[node, 0]) if node.op == "Mul" else given[node, 0]
        return result

    def _launched(self, context: Context, inputs: list[Any], count: int) -> list[jax.Array] | None:
        """All photos are launched before the first is waited for."""
        images, size, *operands = inputs[: 2 + len(self._operands)]
        photos = [row_of(images, row) for row in range(count)]
        if not all(isinstance(photo, np.ndarray) and host_resizing.suits(photo, size) for photo in photos):
            return None
        if self._program is None:
            known = [size, *inputs[2 + len(operands) :]]
            self._program = host_resizing.compiled(functools.partial(self._traced, context.store, known))
        return [
            self._program(
                host_resizing.laid_out(photo, size, *self._grid), *(row_of(x, row) for x in operands)
            )
            for row, photo in enumerate(photos)
        ]

    def apply(self, context: Context, inputs: list[Any], count: int) -> list[Any]:
        try:
            if self._is_possible and (launched := self._launched(context, inputs, count)):
                return [Rows(list(map(np.asarray, launched)))]
        except (OpError, TypeError):  # as when the bodies of a branch give different shapes
            self._is_possible = False
        return [self._apart(context, dict(zip(self.inputs, inputs)), count)]
