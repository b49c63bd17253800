"""An ensemble as arrays, in the form that a compiled prediction takes."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxops.kernels import Array, Snapshot
from jaxops.kernels.trees.tree import Nodes, Tree


def _padded(array: np.ndarray) -> np.ndarray:
    """To a power of two, so that a growing ensemble is seldom compiled anew."""
    length = max(64, 1 << (len(array) - 1).bit_length())
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Forest(Snapshot):
    nodes: Nodes  # of all the trees, with the trees' weights in their logits
    roots: Array
    depths: Array
    count: Array  # of the trees

    @classmethod
    def of(cls, trees: Sequence[Tree], weights: np.ndarray) -> "Forest":
        roots = np.cumsum([0, *(len(tree.nodes.sizes) for tree in trees)], dtype=np.int32)
        size = max((tree.nodes.logits.shape[1] for tree in trees), default=1)
        parts = [Nodes(*(np.zeros((0, *shape), dtype) for shape, dtype in _layout(size)))]
        for tree, root, weight in zip(trees, roots, weights):
            splits = tree.nodes.splits + np.array([0, 0, 0, 0, root, root], np.int32)
            parts.append(
                tree.nodes._replace(splits=splits, logits=weight * tree.nodes.padded_logits(size, np))
            )
        nodes = Nodes(*(_padded(np.concatenate(field)) for field in zip(*parts)))
        depths = np.array([tree.depth for tree in trees], np.int32)
        return cls(nodes, _padded(roots[:-1]), _padded(depths), np.array(len(trees), np.int32))


def _layout(size: int) -> list[tuple[tuple[int, ...], type]]:
    return [((6,), np.int32), ((), np.bool_), ((), np.int32), ((size,), np.float32)]
