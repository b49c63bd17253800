"""Random programs give the same results and leave the same state in every way of running them.

A program is a list of statements, each of which turns a vector into the next. Values stay small and whole,
so that no rounding can send two runs down different branches.
"""

import io

import jax
import numpy as np
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.executor.wiring import new_store
from jaxops.interpreter.evaluate import evaluate
from jaxops.ir.effects import order_effects
from jaxops.kernels.context import Context
from jaxops.kernels.values import dereferenced
from jaxops.passes.lower import _structured
from jaxops.passes.read import Reader
from jaxops.port import checking, porting
from jaxops.runtime.converting import source_of

from oracle import assert_same, imported, tf1, tf_session

SIZE = 4


class World:
    """The state that statements use."""

    def __init__(self, use_resource):
        self.variables = [
            tf1.Variable(np.float32(values), name=name, use_resource=use_resource)
            for name, values in (("a", [1, 2, 3, 4]), ("b", [0, 5, 0, 1]))
        ]
        self.queue = tf.queue.FIFOQueue(8, tf.float32, [[SIZE]])
        self.start = tf.group(tf1.global_variables_initializer(), self.queue.enqueue_many([tf.eye(2, SIZE)]))


def after(effect, make):
    with tf.control_dependencies([effect]):
        return make()


def index(x, at):
    return tf.cast(x[at % SIZE], tf.int32) % SIZE


def scatter(world, x, k):
    variable = world.variables[k % 2]
    return after(tf1.scatter_update(variable, [index(x, k)], x[:1]), lambda: x + variable.read_value())


def read_then_write(world, x, k):
    before = world.variables[k % 2].read_value() + 1
    return after(after(before, lambda: world.variables[k % 2].assign(x)), lambda: x + before)


def masked_update(world, x, k):
    return tf.tensor_scatter_nd_update(x, tf.where(x > k), tf.boolean_mask(x, x > k) * 2 + 1)


def masked_then_padded(world, x, k):
    kept = tf.cumsum(tf.boolean_mask(x, x > k))
    return tf.ensure_shape(tf.pad(kept, [[0, SIZE - tf.size(kept)]], constant_values=1), [SIZE])


def mask(x, k):
    """Full, mixed or empty, since the elements are 0 to 6."""
    return x > [-1, 2, 6][k % 3]


def partitioned(world, x, k):
    sides = tf.cast(mask(x, k), tf.int32)
    (low, high), places = (tf.dynamic_partition(each, sides, 2) for each in (x, tf.range(SIZE)))
    return tf.dynamic_stitch(places, [tf.reverse(low, [0]), high * 2])


def suppressed(world, x, k):
    kept = tf.boolean_mask(x, mask(x, k))
    boxes = tf.stack([kept, kept * 0, kept + 3, kept * 0 + 1], 1)
    return x + tf.reduce_sum(tf.gather(kept, tf.image.non_max_suppression(boxes, kept, 3, 0.3)))


def best(world, x, k):
    count = tf.reduce_sum(tf.cast(mask(x, k), tf.int32))
    return x + tf.reduce_sum(tf.cumsum(tf.math.top_k(x, count).values))


def sparse_rows(world, x, k):
    places = tf.where(tf.reshape(mask(x, k), [2, 2]))
    sparse = tf.SparseTensor(places, tf.boolean_mask(x, mask(x, k)), [2, 2])
    return x + tf.reshape(tf.sparse.to_dense(tf.sparse.fill_empty_rows(sparse, 5.0)[0]), [SIZE])


def listed(world, x, k):
    def step(i, total, items):
        return i + 1, total + x[i], items.write(SIZE - 1 - i, total * k)

    items = tf.TensorArray(tf.float32, SIZE, element_shape=[])
    return tf.while_loop(lambda i, *_: i < SIZE, step, (0, 1.0, items))[2].stack()


PLAIN = {
    "arithmetic": lambda world, x, k: tf.roll(x, k, 0) * 3 + tf.range(SIZE, dtype=tf.float32),
    "gather": lambda world, x, k: x + tf.gather(x, tf.cast(x, tf.int32) % SIZE) + x[index(x, k)],
    "list": listed,
    "read": lambda world, x, k: x + world.variables[k % 2].read_value(),
    "add": lambda world, x, k: after(world.variables[k % 2].assign_add(x), lambda: x + 1),
    "scatter": scatter,
    "read, then write": read_then_write,
}
MASKS = {
    "masked sum": lambda world, x, k: x + tf.reduce_sum(tf.boolean_mask(x, x > k) + 1),
    "masked maximum": lambda world, x, k: x + tf.maximum(tf.reduce_max(tf.boolean_mask(x, x < k)), -1),
    "masked update": masked_update,
    "masked, then padded": masked_then_padded,
    "partition": partitioned,
    "suppress": suppressed,
    "top k": best,
    "sparse rows": sparse_rows,
    "unique": lambda world, x, k: x + tf.reduce_sum(tf.unique(x).y + k),
}
QUEUES = {
    "rotate": lambda world, x, k: after(world.queue.enqueue([x]), world.queue.dequeue) + x,
    "queue size": lambda world, x, k: x + tf.cast(world.queue.size(), tf.float32),
}
STATEMENTS = PLAIN | MASKS | QUEUES


def run(world, program, x):
    for statement in program:
        with tf.control_dependencies([x]):
            x = tf.ensure_shape(step(world, x, *statement) % 7, [SIZE])
    return x


def step(world, x, kind, k, *blocks):
    arms = [lambda block=block: run(world, block, tf.identity(x)) for block in blocks]
    if kind == "if":
        return tf.cond(x[k % SIZE] > 2, *arms)
    if kind == "switch":
        return tf.switch_case(index(x, k), arms)
    if kind in ("repeat", "while"):
        going = (lambda i, y: i < k % 4) if kind == "repeat" else (lambda i, y: (i < 3) & (y[k % SIZE] > 1))
        return tf.while_loop(
            going, lambda i, y: (i + 1, run(world, blocks[0], y)), (0, x), parallel_iterations=1
        )[1]
    return STATEMENTS[kind](world, x, k)


def programs(kinds, depth=2):
    numbers = st.integers(0, 6)
    statements = st.tuples(st.sampled_from(sorted(kinds)), numbers)
    if depth:
        block = programs(kinds, depth - 1)
        statements |= st.tuples(st.sampled_from(["if", "switch"]), numbers, block, block)
        statements |= st.tuples(st.sampled_from(["repeat", "while"]), numbers, block)
    return st.lists(statements, min_size=1, max_size=3)


def interpreted(graph, store, fetches, targets=(), feeds=None):
    """Node by node, on the host, with no pass but those that give calls, branches and loops their form."""
    feeds = feeds or {}
    ends = [*map(graph.tensor, feeds)], [*map(graph.tensor, fetches)], [*map(graph.operation, targets)]
    program = _structured(Reader(graph, _structured, None, None).main(*ends))
    order_effects(program)
    with Context(store, store.cells).active():
        return [np.array(dereferenced(x)) for x in evaluate(program, [*feeds.values()])]


def check(program, inputs, version, is_pure):
    (tf1.disable_control_flow_v2 if version == 1 else tf1.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as theirs:
            world = World(use_resource=version == 2 or "switch" in str(program))
            y = run(world, program, tf1.placeholder(tf.float32, [SIZE], "x"))
            fetches = [y.name, *(after(y, lambda v=v: v.read_value() + 0).name for v in world.variables)]
    finally:
        tf1.enable_control_flow_v2()
    graph, store, start = imported(theirs), new_store(), world.start.name
    with tf_session(theirs) as reference, jaxops.Session(graph) as session:
        reference.run(start), session.run(start), interpreted(graph, store, [], [start])
        if is_pure:
            f = jaxops.convert(session, inputs=["x:0"], outputs=fetches)
            compiled, state = jax.jit(f), f.state
            ported = porting.port(source_of(session, ["x:0"], fetches, ())[0], ["x"], fetches, {})
            model, weights = checking.imported(ported.module.source, "."), ported.module.arrays
            plain, held = jax.jit(model.apply), model.load_state(io.BytesIO(checking.packed_arrays(weights)))
        for x in np.float32(inputs):
            wanted = np.stack(reference.run(fetches, {"x:0": x}))
            assert_same(np.stack(interpreted(graph, store, fetches, feeds={"x:0": x})), wanted)
            assert_same(np.stack(session.run(fetches, {"x:0": x})), wanted)
            if is_pure:
                results, state = compiled(state, x)
                assert_same(np.stack(results), wanted)
                outputs, held = plain(held, x=x)
                assert_same(np.stack([outputs[name] for name in fetches]), wanted)


INPUTS = st.lists(st.lists(st.integers(0, 6), min_size=SIZE, max_size=SIZE), min_size=3, max_size=3)
VERSIONS = st.sampled_from([1, 2])  # of TensorFlow's control flow and variables


@settings(max_examples=12)
@given(programs(PLAIN | MASKS), INPUTS, VERSIONS)
@example([(kind, 1) for kind in MASKS], [[0, 1, 2, 0], [3, 6, 4, 5], [5, 0, 3, 1]], 2)
@example([(kind, k) for kind in ("partition", "suppress", "top k") for k in (0, 2)], [[5, 0, 3, 1]], 1)
def test_pure_programs(program, inputs, version):
    check(program, inputs, version, is_pure=True)


@settings(max_examples=10)
@given(programs(STATEMENTS), INPUTS, VERSIONS)
@example([("if", 3, [("read", 0)], [("switch", 3, [("rotate", 0)], [("read", 0)])])], [[0, 1, 1, 1]], 1)
def test_programs_with_masks_and_queues(program, inputs, version):
    check(program, inputs, version, is_pure=False)
