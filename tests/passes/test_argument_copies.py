"""The control edges that tie TensorFlow 1's constants to a loop or a branch go, and no others do."""

import pytest
import tensorflow as tf

import jaxops
from jaxops import ir
from jaxops.passes import lower

from oracle import agree, assert_same, floats, imported, tf1, tf_session

pytestmark = [
    pytest.mark.usefixtures("control_flow"),
    pytest.mark.parametrize("control_flow", [1], indirect=True),
]


@pytest.mark.parametrize("dropped", [True, False])
def test_masks_within_a_loop_and_a_branch(monkeypatch, dropped):
    def step(at, total):
        mask = x > tf.cast(at, tf.float32) / 4

        def masked():
            return tf.reduce_sum(tf.boolean_mask(x, mask) * tf.boolean_mask(x + 1, mask))

        return at + 1, total + tf.cond(at % 2 > 0, masked, lambda: 0.5)

    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [None, 3], "x")
        fetch = tf.while_loop(lambda at, _: at < 5, step, [0, 0.0])[1].name
    assert {"Enter", "Switch"} <= {op.type for op in graph.get_operations()}
    if not dropped:
        monkeypatch.setattr(lower, "drop_argument_copies", lambda _: None)
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for rows in (5, 0, 2):
            feeds = {"x:0": floats(rows, 3)}
            assert_same(ours.run(fetch, feeds), theirs.run(fetch, feeds))
        nodes = ours._prepare((fetch,), ("x:0",)).plan._nodes
        assert sum(node.op == "Where" for node in ir.walk(nodes)) == (1 if dropped else 2)


def test_a_copy_that_waits_for_an_effect_still_does():
    def build():
        variable, limit = tf1.Variable(0), tf1.placeholder(tf.int32, [])

        def step(at):
            with tf.control_dependencies([variable.assign_add(at), tf.debugging.assert_less(at, limit)]):
                waiting = tf.identity(at)
            with tf.control_dependencies([waiting]):
                return at + tf.constant(1)

        loop = tf.while_loop(lambda at: at < 4, step, [0], parallel_iterations=1)
        return [variable.initializer, (loop, {limit: 9}), variable.value(), (loop, {limit: 2})]

    agree(build)


def test_a_reference_variable_is_read_in_each_step():
    def build():
        variable = tf1.Variable(1.0, use_resource=False)

        def step(at, total):
            with tf.control_dependencies([total]):
                doubled = tf1.assign(variable, tf.identity(variable._ref()) * 2)
            return at + 1, total + doubled

        loop = tf.while_loop(lambda at, _: at < 3, step, [0, 0.0], parallel_iterations=1)
        return [variable.initializer, loop, variable._ref()]

    agree(build)
