"""Clustering, SDCA and word2vec."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_library

from jaxops import raw_ops

from oracle import agree, assert_same, floats, ints, row, strings, table, tf1

POINTS = floats(30, 3)


def problem(count, loss_type, **changes):
    return {
        "sparse_example_indices": [np.arange(count).repeat(2), np.arange(count)],
        "sparse_feature_indices": [np.tile([7, 3], count), np.arange(count) % 2],
        "sparse_feature_values": [floats(2 * count)],
        "dense_features": [floats(count, 2)],
        "example_weights": floats(count, low=0.5),
        "example_labels": np.float32(np.arange(1, count + 1) % 2),
        "sparse_indices": [np.int64([7, 5, 3]), np.int64([0, 1])],
        "sparse_weights": [floats(3) / 4, floats(2) / 4],
        "dense_weights": [floats(2, seed=1) / 4],
        "example_state_data": np.full((count, 4), 0.25 * (count == 1), np.float32),
        **{"loss_type": loss_type, "l1": 0.1, "l2": 2.0, "num_loss_partitions": 2, "num_inner_iterations": 2},
        **changes,
    }


test_ops = table(
    *(
        row(
            "KmeansPlusPlusInitialization",
            points=POINTS,
            num_to_sample=6,
            seed=5,
            num_retries_per_sample=tries,
        )
        for tries in (0, 2, -1)
    ),
    row(
        "KmeansPlusPlusInitialization", points=POINTS, num_to_sample=31, seed=1, num_retries_per_sample=0
    ).fails(),
    row("KMC2ChainInitialization", distances=floats(5000, low=0), seed=-3),
    row("NearestNeighbors", points=POINTS, centers=floats(4, 3), k=2),
    row("NearestNeighbors", points=POINTS, centers=floats(2, 3), k=5),
    row("NearestNeighbors", points=POINTS, centers=floats(2, 2), k=1).fails(),
    row("SdcaFprint", input=strings(["", "abc", "x" * 200])),
    row("SdcaOptimizerV2", **problem(1, "hinge_loss", example_labels=[2.0])).fails(),
)


@pytest.mark.parametrize("loss", ["logistic", "squared", "hinge", "smooth_hinge", "poisson"])
def test_one_sdca_step(loss):
    """TensorFlow visits the examples in a random order, so only one can be compared exactly."""

    def build():  # TensorFlow overwrites the state that it is given, so each op has its own
        first = tf.raw_ops.SdcaOptimizer(**problem(1, f"{loss}_loss", adaptative=True))
        return [list(first), list(tf.raw_ops.SdcaOptimizerV2(**problem(1, f"{loss}_loss")))]

    agree(build)


@pytest.mark.parametrize("adaptive", [False, True])
def test_sdca_converges_to_tensorflows_weights(adaptive):
    def trained(op, adaptive):
        given = problem(6, "logistic_loss", adaptive=adaptive, num_loss_partitions=1)
        for _ in range(60):
            given["example_state_data"], *deltas = op(**given)
            for name, changes in zip(("sparse_weights", "dense_weights"), deltas):
                given[name] = [np.add(*pair) for pair in zip(given[name], changes)]
        return np.concatenate(given["sparse_weights"] + given["dense_weights"])

    assert_same(trained(raw_ops.SdcaOptimizerV2, adaptive), trained(tf.raw_ops.SdcaOptimizerV2, False), 1e-3)


def variable(value):
    return tf1.Variable(value, use_resource=False)


def test_shrink():
    def build():
        weights = [variable(floats(5)), variable(floats(2))]
        shrink = tf.raw_ops.SdcaShrinkL1(weights=[w._ref() for w in weights], l1=1.0, l2=2.0)
        return [tf1.global_variables_initializer(), shrink, weights]

    agree(build)


def retired(op, **arguments):
    """TensorFlow has no builder for these, but still runs them in an old graph."""
    tf.import_graph_def(tf1.GraphDef(versions={"producer": 18}))
    return op_def_library.apply_op(op, **arguments)


def test_skipgram(tmp_path):
    # The counts differ, as TensorFlow leaves the order of ties to its sort.
    words = np.random.default_rng(0).permutation(np.arange(12).repeat(np.arange(1, 13) * 2))
    (tmp_path / "text").write_text(" ".join(f"w{word}" for word in words))

    def build():
        return [
            list(
                retired(
                    "Skipgram",
                    filename=str(tmp_path / "text"),
                    batch_size=1700,
                    window_size=4,
                    min_count=5,
                    subsample=0.02,
                )
            )
        ] * 3

    agree(build)


def test_negative_sampling():
    def build():
        w_in, w_out = variable(floats(3, 4)), variable(floats(3, 4, seed=1))
        batch = {"examples": ints(5, high=3), "labels": [0, 2, 1, 0, 2], "lr": 0.1, "num_negative_samples": 2}
        # Only one word can be drawn, so the result does not depend on the stream.
        train = retired("NegTrain", w_in=w_in._ref(), w_out=w_out._ref(), vocab_count=[0, 9, 0], **batch)
        return [tf1.global_variables_initializer(), train, [w_in, w_out]]

    agree(build)
