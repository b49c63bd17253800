"""What the machinery itself costs: start-up, a call, planning, tracing and memory over many calls."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops import ops


def _best(first: Callable[[], Any], second: Callable[[], Any], rounds: int) -> tuple[float, float]:
    def seconds(function: Callable[[], Any]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    times = [(seconds(first), seconds(second)) for _ in range(rounds)]
    return min(pair[0] for pair in times), min(pair[1] for pair in times)


def _chain(length: int, layer: Callable[..., Any]) -> bytes:
    scope = jaxops.Scope.new_root_scope()
    x = ops.placeholder(scope.with_op_name("x"), dtype=np.float32, shape=[4, 4]).output()
    for _ in range(length):
        x = layer(x, scope)
    ops.identity(x, scope.with_op_name("y"))
    return scope.graph.as_graph_def().SerializeToString()


def _dense(x: Any, scope: jaxops.Scope) -> Any:
    return ops.tanh(ops.mat_mul(x, np.eye(4, dtype=np.float32), scope), scope).output()


def measure() -> Iterator[tuple[str, float, float]]:
    """What is compared, and the two figures."""
    import tensorflow as tf

    def importing(name: str) -> Callable[[], Any]:
        return lambda: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)

    yield "`import jaxops` over `import jax`", *_best(importing("jaxops"), importing("jax"), 9)

    tiny, feeds = _chain(1, _dense), {"x:0": np.ones((4, 4), np.float32)}
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(tiny), name="")
    ours, theirs = jaxops.Session(jaxops.load_graph(tiny)), tf.compat.v1.Session(graph=graph)

    def calls(session: Any, count: int = 1000) -> Callable[[], Any]:
        return lambda: all(session.run("y:0", feeds).size for _ in range(count))

    yield "A warm `Session.run` of a tiny graph over TensorFlow's", *_best(calls(ours), calls(theirs), 9)

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    calls(ours, 10_000)()
    yield (
        "Peak memory after 10,000 more calls over before",
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        before,
    )

    def planning(length: int) -> Callable[[], Any]:
        data = _chain(length, lambda x, scope: ops.neg(x, scope).output())
        return lambda: jaxops.Session(jaxops.load_graph(data)).explain("y:0", feeds)

    yield "Loading and planning 100,000 nodes over 10,000", *_best(planning(100_000), planning(10_000), 3)

    def tracing(length: int) -> Callable[[], Any]:
        graph = jaxops.load_graph(_chain(length, _dense))
        return lambda: jax.make_jaxpr(f := jaxops.convert(graph, inputs="x", outputs="y"))(
            f.state, feeds["x:0"]
        )

    yield "Converting and tracing 2,000 layers over 200", *_best(tracing(2000), tracing(200), 3)
