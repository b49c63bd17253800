"""Removing, from a finished tree, the splits that did more harm than good."""

import numpy as np

from jaxops.kernels import require
from jaxops.kernels.trees.tree import logits_of, split_of
from jaxops.schema.messages import Message


def _splits_from_the_top(nodes: Message) -> list[tuple[int, tuple[int, int]]]:
    found, reached = [], [0]
    for index in reached:  # it grows
        if split := split_of(nodes[index]):
            children = split.left_id, split.right_id
            is_tree = len(reached) + 2 <= len(nodes) and all(0 < child < len(nodes) for child in children)
            require(is_tree, f"the nodes do not form a tree: {index} has the children {children}")
            found.append((index, children))
            reached += children
    return found


def prune(tree: Message, metadata: Message, size: int) -> None:
    """Merge leaves whose split has a negative gain, and record where each cached node is now."""
    nodes = tree.nodes
    merged: dict[int, tuple[int, np.ndarray]] = {}  # by node: its parent, and what takes its logits there
    for index, children in reversed(_splits_from_the_top(nodes)):
        node = nodes[index]
        if node.metadata.gain < 0 and all(nodes[child].HasField("leaf") for child in children):
            before = logits_of(node) if node.metadata.HasField("original_leaf") else np.float32(0)
            merged |= {child: (index, before - logits_of(nodes[child])) for child in children}
            node.leaf.CopyFrom(node.metadata.original_leaf)
            node.leaf.SetInParent()
            node.ClearField("metadata")
    if not merged:
        return
    new_ids = {old: new for new, old in enumerate(i for i in range(len(nodes)) if i not in merged)}
    for old in range(len(nodes)):
        at, change = old, np.zeros(size, np.float32)
        while at in merged:
            at, step = merged[at]
            change += step
        metadata.post_pruned_nodes_meta.add(new_node_id=new_ids[at], logit_change=change.tolist())
    for old in sorted(merged, reverse=True):
        del nodes[old]
    for split in filter(None, map(split_of, nodes)):
        split.left_id, split.right_id = new_ids.get(split.left_id, 0), new_ids.get(split.right_id, 0)
