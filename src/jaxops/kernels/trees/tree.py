"""One tree: its message, and the same nodes as arrays through which a whole batch moves at once."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops.kernels import Array, NumPyLike
from jaxops.schema.messages import Message, message_class

_LEAST = np.iinfo(np.int32).min


def new_message(name: str, **fields: object) -> Message:
    return message_class(f"tensorflow.boosted_trees.{name}")(**fields)


def split_of(node: Message) -> Message | None:
    """TensorFlow's schema has a third kind, the dense split, which none of its ops makes or follows."""
    kind = node.WhichOneof("node")
    return getattr(node, kind) if kind in ("bucketized_split", "categorical_split") else None


def logits_of(node: Message) -> np.ndarray:
    """A leaf's value, or the one that a split had as a leaf. A root may have had none."""
    if not node.HasField("leaf") and not node.metadata.HasField("original_leaf"):
        return np.zeros(0, np.float32)
    leaf = node.leaf if node.HasField("leaf") else node.metadata.original_leaf
    return np.array(leaf.vector.value if leaf.HasField("vector") else [leaf.scalar], np.float32)


def new_leaf(logits: np.ndarray) -> Message:
    # Adding zero clears the sign of a zero, which TensorFlow 2.8 does not serialise in a scalar field.
    if len(logits) == 1:
        return new_message("Leaf", scalar=float(logits[0]) + 0.0)
    return new_message("Leaf", vector={"value": logits.tolist()})


class Nodes(NamedTuple):
    """A row per node. An example goes left if its bucket is in [low, high], whatever the default direction.

    A leaf is its own child, and so is a node that cannot be followed.
    """

    splits: Array  # feature, dimension, low, high, left, right
    is_leaf: Array
    sizes: Array  # the number of logits
    logits: Array  # padded with zeros

    def routes(self, widths: Sequence[int], xp: NumPyLike) -> Array:
        """Column, low, high, left and right, for features of these widths that lie side by side."""
        feature, dimension = self.splits[:, 0], self.splits[:, 1]
        within = xp.clip(feature, 0, len(widths) - 1)
        starts, sizes = xp.asarray(np.cumsum([0, *widths]), np.int32), xp.asarray(widths, np.int32)
        exists = ((feature == within) & (dimension >= 0) & (dimension < sizes[within]))[:, None]
        column = xp.where(exists, (starts[within] + dimension)[:, None], 0)
        children = xp.where(exists, self.splits[:, 4:], xp.arange(len(feature), dtype=np.int32)[:, None])
        return xp.concatenate([column, self.splits[:, 2:4], children], axis=1)

    def padded_logits(self, size: int, xp: NumPyLike) -> Array:
        return xp.pad(self.logits[:, :size], [(0, 0), (0, max(size - self.logits.shape[1], 0))])


def descend(routes: Array, buckets: Array, at: Array, xp: NumPyLike) -> Array:
    """Each example's node, one level further down."""
    column, low, high, left, right = routes[at].T
    bucket = xp.take_along_axis(buckets, column[:, None], axis=1)[:, 0]
    return xp.where((low <= bucket) & (bucket <= high), left, right)


def _row(node: Message, index: int, count: int) -> list[int]:
    split = split_of(node)
    if split is None or not (0 <= split.left_id < count and 0 <= split.right_id < count):
        return [0, 0, 0, 0, index, index]
    bounds = (_LEAST, split.threshold) if node.HasField("bucketized_split") else (split.value, split.value)
    return [split.feature_id, split.dimension_id, *bounds, split.left_id, split.right_id]


class Tree:
    """Its message never changes. A tree that grows is a new one."""

    def __init__(self, message: Message) -> None:
        self.message = message

    def __len__(self) -> int:
        return len(self.message.nodes)

    @functools.cached_property
    def nodes(self) -> Nodes:
        nodes = list(self.message.nodes) or [new_message("Node")]
        values = [logits_of(node) for node in nodes]
        sizes = np.array([len(value) for value in values], np.int32)
        logits = np.zeros((len(nodes), sizes.max()), np.float32)
        logits[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(values)
        splits = np.array([_row(node, index, len(nodes)) for index, node in enumerate(nodes)], np.int32)
        return Nodes(splits, np.array([node.HasField("leaf") for node in nodes]), sizes, logits)

    @functools.cached_property
    def depth(self) -> int:
        """The most steps from the root to a leaf. With a cycle, as many as there are nodes."""
        children, level = self.nodes.splits[:, 4:], np.zeros(1, np.int32)
        for depth in range(len(children)):
            below = children[level]
            level = np.unique(below[below != level[:, None]])
            if not len(level):
                return depth
        return len(children)
