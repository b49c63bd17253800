"""A loop on the host starts the network of its later steps early, and no result or error shows it."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.executor import run_ahead

from oracle import floats, imported, tf1, tf_session


def pyramid(weights=None, after_step=None, picked=None):
    """Counts the bright places of a picture at ever smaller sizes. Its strings keep the loop on the host."""
    image, least = (
        tf1.placeholder(tf.float32, [1, None, None, 3], "x"),
        tf1.placeholder(tf.float32, [], "least"),
    )
    sides = tf.cast(tf.shape(image)[1:3], tf.float32)

    def step(number, scale, found):
        small = tf.image.resize(image, tf.cast(sides * scale, tf.int32))
        filters = tf.constant(floats(3, 3, 3, 4)) if weights is None else weights
        scores = tf.nn.conv2d(small, filters if picked is None else filters * picked(number), 1, "SAME")
        total = tf.strings.to_number(tf.strings.as_string(tf.reduce_mean(tf.abs(scores)), precision=5))
        with tf.control_dependencies([after_step(number, total)] if after_step else []):
            return number + 1, scale * 0.75, tf.concat([found, [total]], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([]), tf.TensorShape([None])]
    start = [0, 1.0, tf.zeros([0])]
    return tf.while_loop(lambda _, scale, __: scale > least, step, start, shapes, parallel_iterations=1)[2]


def requests(count, least=0.2):
    rng = np.random.default_rng(0)
    return [{"x:0": floats(1, *rng.integers(20, 33, 2), 3, seed=n), "least:0": least} for n in range(count)]


@pytest.fixture
def taken(monkeypatch):
    """For each launch that was started ahead, whether its step took the result."""
    found, original = [], run_ahead.Started.outputs_for

    def noting(started, inputs):
        found.append((outputs := original(started, inputs)) is not None)
        return outputs

    monkeypatch.setattr(run_ahead.Started, "outputs_for", noting)
    return found


def agree(build, feeds):
    with tf.Graph().as_default() as graph:
        fetch, start = build().name, tf1.global_variables_initializer().name
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for session in theirs, ours:
            session.run(start)
        for each in feeds:
            np.testing.assert_allclose(ours.run(fetch, each), theirs.run(fetch, each), 1e-4, strict=True)


@pytest.mark.parametrize("steps", [0, 2, run_ahead.STEPS])
def test_the_results_are_the_same_however_far_it_runs_ahead(monkeypatch, taken, steps):
    monkeypatch.setattr(run_ahead, "STEPS", steps)
    agree(pyramid, [*requests(6), *requests(1, least=2), *requests(2, least=0.9)])
    assert all(taken) and (len(taken) > 20 if steps else not taken)


def test_a_variable_that_is_only_read_does_not_prevent_it(taken):
    agree(lambda: pyramid(tf.Variable(floats(3, 3, 3, 4))), requests(5))
    assert taken and all(taken)


def test_a_step_sees_what_the_one_before_it_wrote(taken):
    def build():
        weights = tf.Variable(floats(3, 3, 3, 4))
        return pyramid(weights, lambda _, total: weights.assign(weights / total))

    agree(build, requests(5))
    assert taken.count(False) <= 1  # after which it stops trying


def test_a_failed_check_is_raised_in_its_own_step(taken):
    with tf.Graph().as_default() as graph:
        done, factors = tf.Variable(0), tf1.placeholder(tf.float32, [None], "factors")

        def count(_, total):
            return done.assign_add(tf.cast(total >= 0, tf.int32))

        fetch = pyramid(after_step=count, picked=lambda number: tf.gather(factors, number)).name
    with jaxops.Session(imported(graph)) as session:
        for number, feeds in enumerate(requests(6)):
            session.run(done.initializer.name)
            feeds["factors:0"] = np.ones(4 if number == 5 else 6 + number % 2)
            if number < 5:
                assert len(session.run(fetch, feeds)) == 6
        with pytest.raises(errors.InvalidArgumentError, match=r"4 is not in \[0, 4\)"):
            session.run(fetch, feeds)
        assert session.run("Variable/Read/ReadVariableOp:0") == 4
    assert taken[-1] is False


def test_threads_have_each_their_own_steps_and_a_refilled_picture_is_padded_anew(monkeypatch, taken):
    monkeypatch.setattr("jaxops.executor.buckets.launch._WORTH_KEEPING", 0)
    with tf.Graph().as_default() as graph:
        fetch = pyramid().name
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:

        def serve(feeds):
            for _ in range(3):
                feeds["x:0"] *= 2
                np.testing.assert_allclose(ours.run(fetch, feeds), theirs.run(fetch, feeds), 1e-4)

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(serve, requests(6)))
    assert taken and all(taken)
