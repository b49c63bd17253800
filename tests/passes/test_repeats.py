"""What a graph computes twice is computed once, unless the two might differ."""

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.passes import lower

from oracle import agree, assert_same, floats, imported, tf1, tf_session


@pytest.mark.parametrize("merged", [True, False])
def test_masks_and_near_repeats(monkeypatch, merged):
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [None, 3], "x")
        masked = [tf.boolean_mask(each, x[:, 0] > 0) for each in (x, x * 2, x * 2)]
        near = [1 / (x * 0 * 0.0), 1 / (x * 0 * -0.0), tf.cumsum(x), tf.cumsum(x, reverse=True), x - 1, 1 - x]
        fetches = [each.name for each in masked + near]
    if not merged:
        monkeypatch.setattr(lower, "merge_repeats", lambda _: None)
    feeds = {"x:0": floats(5, 3)}
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        found = ours.run(fetches, feeds)
        for got, want in zip(found, theirs.run(fetches, feeds), strict=True):
            assert_same(got, want)
        assert not np.shares_memory(found[1], found[2])
        plan = ours._prepare(tuple(fetches), ("x:0",)).plan
        assert sum(node.op == "Where" for node in plan._nodes) == (1 if merged else 3)


def test_draws_and_reads_of_a_variable_stay_apart():
    def build():
        variable = tf1.Variable([1.0, 2.0], use_resource=False)
        before = tf.square(variable._ref())
        with tf.control_dependencies([before]):
            changed = tf1.assign_add(variable, [1.0, 1.0])
        with tf.control_dependencies([changed]):
            after = tf.square(variable._ref())
        return before, after, tf.random.uniform([3], seed=1), tf.random.uniform([3], seed=2)

    agree(build)


def test_a_repeat_that_waits_for_a_check_still_does():
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [], "x")
        with tf.control_dependencies([tf.debugging.assert_positive(x)]):
            checked = tf.identity(x)
        fetch = (tf.sqrt(x) + tf.sqrt(checked)).name
    with jaxops.Session(imported(graph)) as session:
        assert session.run(fetch, {"x:0": 4}) == 4
        with pytest.raises(errors.InvalidArgumentError):
            session.run(fetch, {"x:0": -4})
