"""Sparse features that are made dense at once are parsed straight into rows."""

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.passes import lower

from oracle import assert_same, imported, tf1, tf_session

KINDS = {
    "i": ("int64_list", tf.int64, -1),
    "f": ("float_list", tf.float32, 0.5),
    "s": ("bytes_list", tf.string, "?"),
}
RNG = np.random.default_rng(0)


def records(count, least, most):
    def example():
        numbers = {key: RNG.integers(9, size=RNG.integers(least, most + 1)).tolist() for key in KINDS}
        numbers["s"] = [b"w%d" % number for number in numbers["s"]]
        features = {
            key: {KINDS[key][0]: {"value": value}} for key, value in numbers.items() if value or key == "i"
        }
        return tf.train.Example(features={"feature": features}).SerializeToString()

    return np.array([example() for _ in range(count)], object)


def parsing(width, first_version=False):
    """The graph, its dense results and a sparse one."""
    with tf.Graph().as_default() as graph:
        given = {"serialized": tf1.placeholder(tf.string, None, "records"), "dense_defaults": [[1.0]]}
        given |= {"names": tf.constant([], tf.string), "sparse_keys": [*KINDS], "dense_keys": ["d"]}
        given |= {"sparse_types": [dtype for _, dtype, _ in KINDS.values()], "dense_shapes": [[1]]}
        if first_version:
            found = tf.raw_ops.ParseExample(**given)
        else:
            ragged = {
                "ragged_keys": tf.constant([], tf.string),
                "ragged_value_types": [],
                "ragged_split_types": [],
            }
            found = tf.raw_ops.ParseExampleV2(**given, num_sparse=3, **ragged)
        dense = [
            tf.raw_ops.SparseToDense(
                sparse_indices=indices,
                output_shape=shape if width is None else tf.stack([shape[0], width]),
                sparse_values=values,
                default_value=tf.constant(default, dtype),
            ).name
            for indices, values, shape, (_, dtype, default) in zip(*found[:3], KINDS.values())
        ]
    return graph, [*dense, found[3][0].name], found[0][0].name


@pytest.mark.parametrize("way", ["rows", "turned off", "an index is fetched"])
@pytest.mark.parametrize("width, first_version", [(None, False), (1, False), (3, True), (None, True)])
def test_rows_are_tensorflows(width, first_version, way, monkeypatch):
    if way == "turned off":
        monkeypatch.setattr(lower, "parse_rows_densely", lambda program: None)
    graph, fetches, sparse = parsing(width, first_version)
    fetches += [sparse] * (way == "an index is fetched")
    most = width or 4
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for counts in (1, 0, 0), (1, 1, 1), (0, 0, 0), (5, 0, most), (70, 0, most), (70, most, most):
            feeds = {"records:0": records(*counts)}
            for got, want in zip(ours.run(fetches, feeds), theirs.run(fetches, feeds), strict=True):
                assert_same(got, want)
        assert ("SparseToDense" in ours.explain(fetches, feeds)) == (way != "rows")


@pytest.mark.parametrize("width", [None, 2])
def test_one_message_and_rows_that_are_too_long(width):
    graph, fetches, _ = parsing(width)
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for feeds in {"records:0": records(1, 2, 2)[0]}, {"records:0": records(4, 3, 3)}:
            if width is None:
                for got, want in zip(ours.run(fetches, feeds), theirs.run(fetches, feeds), strict=True):
                    assert_same(got, want)
                continue
            with pytest.raises(tf.errors.InvalidArgumentError):
                theirs.run(fetches, feeds)
            with pytest.raises(errors.InvalidArgumentError, match=r"the feature '[ifs]'"):
                ours.run(fetches, feeds)
