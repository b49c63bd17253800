"""A host stage's shape arithmetic gives the same as formulas as it does node by node."""

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.executor import call_list

from oracle import assert_same, imported, tf1, tf_session


def words():
    return tf.strings.length(tf1.placeholder(tf.string, None, "x"))


@pytest.mark.parametrize("as_formulas", [True, False])
def test_shape_arithmetic(monkeypatch, as_formulas):
    with tf.Graph().as_default() as graph:
        x = tf.ensure_shape(words(), [None] * 3)
        shape, wide = tf.shape(x), tf.shape(x, tf.int64)
        sizes = [
            shape[-1],
            shape[1:],
            shape[:0],
            shape[-2:7],
            shape[::-1],
            shape[None],
            tf.reduce_prod(wide[:2]),
            tf.reduce_prod(shape[:0]),
            tf.reduce_prod(shape, keepdims=True),
            tf.stack([shape[0], 4, tf.identity(shape[2])]),
            tf.stack([shape, shape]),
            tf.concat([shape[2:], [-1], shape], 0),
            tf.shape(shape[1:]),
        ]
        fetches = [tf.strings.as_string(each).name for each in [*sizes, tf.boolean_mask(x, x[..., 0] > 1)]]
        fetches += [sizes[1].name, sizes[6].name]
    found = []

    def formulas(nodes, original=call_list.formulas):
        found.extend(made := original(nodes) if as_formulas else {})
        return made

    monkeypatch.setattr(call_list, "formulas", formulas)
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for sides in (2, 3, 4), (1, 5, 2), (0, 2, 1), (3, 0, 2):
            feeds = {"x:0": np.resize(np.array([b"a", b"bcd", b"ef"], object), sides)}
            for got, want in zip(ours.run(fetches, feeds), theirs.run(fetches, feeds), strict=True):
                assert_same(got, want)
    assert {node.op for node in found} >= (
        {"Shape", "StridedSlice", "Prod", "Pack"} if as_formulas else set()
    )


def test_a_size_that_is_not_there_is_the_error_of_its_node():
    with tf.Graph().as_default() as graph:
        third = tf.strided_slice(tf.shape(words()), [2], [3], shrink_axis_mask=1, name="third")
        fetch = tf.strings.as_string(tf.stack([third, 1])).name
    with jaxops.Session(imported(graph)) as session:
        assert session.run(fetch, {"x:0": [[[b"a", b"b"]]]}).tolist() == [b"2", b"1"]
        with pytest.raises(errors.InvalidArgumentError, match="third"):
            session.run(fetch, {"x:0": [b"a"]})
