"""The time to build a graph of 100,000 nodes, here and in TensorFlow: `python benchmarks/building.py`."""

import gc
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxops
from jaxops import ops

NODES = 100_000


def _ours(layer: Callable[[Any, Any, jaxops.Scope], Any], count: int) -> int:
    scope = jaxops.Scope.new_root_scope()
    x = ops.placeholder(scope, dtype=np.float32, shape=[None, 8])
    w = ops.constant(np.eye(8, dtype=np.float32), scope)
    for _ in range(count):
        x = layer(x, w, scope)
    return len(scope.graph.operations)


def _theirs(layer: Callable[[Any, Any, Any], Any], count: int) -> int:
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x, w = tf.compat.v1.placeholder(tf.float32, [None, 8]), tf.constant(np.eye(8, dtype=np.float32))
        for _ in range(count):
            x = layer(x, w, tf.raw_ops)
    return len(graph.get_operations())


def _timed(build: Callable[..., int], layer: Callable[..., Any], nodes: int) -> float:
    per_layer = build(layer, 2) - build(layer, 1)  # this also pays for the imports
    gc.collect()
    start = time.perf_counter()
    build(layer, nodes // per_layer)
    return time.perf_counter() - start


def _by_operators(x: Any, w: Any, _: Any) -> Any:
    return (x @ w) * 0.5 + x


def measure(nodes: int = NODES) -> list[tuple[str, float, float]]:
    """For each way of building: its label, our seconds, and TensorFlow's."""
    layers = {
        "op functions": (
            lambda x, w, scope: ops.relu(ops.add_v2(ops.mat_mul(x, w, scope), x, scope), scope),
            lambda x, w, raw: raw.Relu(features=raw.AddV2(x=raw.MatMul(a=x, b=w), y=x)),
        ),
        "operators": (_by_operators, _by_operators),
    }
    return [
        (f"build {nodes:,} nodes with {label}", _timed(_ours, ours, nodes), _timed(_theirs, theirs, nodes))
        for label, (ours, theirs) in layers.items()
    ]


if __name__ == "__main__":
    for label, ours, theirs in measure():
        print(f"{label}: {ours:.1f} s, TensorFlow {theirs:.1f} s, {theirs / ours:.1f} times as fast")
