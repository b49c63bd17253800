"""Constant weights move into the branches and loops that use them."""

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops.passes import lower

from oracle import assert_same, floats, imported, tf1, tf_session


@pytest.mark.parametrize("moved", [True, False])
@pytest.mark.parametrize("on_host", [True, False])
def test_a_loop_and_a_branch_give_the_same_with_their_own_weights(moved, on_host, monkeypatch):
    with tf.Graph().as_default() as graph:
        x, w, b = (
            tf1.placeholder(tf.float32, [2, 40], "x"),
            tf.constant(floats(40, 40)),
            tf.constant(floats(40)),
        )

        def step(i, h, kept):
            h = tf.cond(i % 2 > 0, lambda: tf.tanh(h @ w), lambda: h + b + kept)
            return tf.strings.to_number(tf.strings.as_string(i), tf.int32) + 1 if on_host else i + 1, h, kept

        _, h, kept = tf.while_loop(lambda i, *_: i < 4, step, [0, x, b])
        same = tf.cond(x[0, 0] > 0, lambda: w, lambda: -w)
    found = []

    def sink(program, original=lower.sink_constants):
        found.append(moved and original(program))
        return found[-1]

    monkeypatch.setattr(lower, "sink_constants", sink)
    fetches = [h.name, kept.name, same.name]
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for feed in floats(2, 40), -floats(2, 40):
            for got, want in zip(ours.run(fetches, {"x:0": feed}), theirs.run(fetches, {"x:0": feed})):
                np.testing.assert_allclose(got, want, atol=1e-4)
        assert_same(ours.run(w.name), floats(40, 40))
    assert found[0] == moved
