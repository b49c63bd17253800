import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import ops
from jaxops.errors import InvalidArgumentError
from jaxops.schema.tensors import compatible

from oracle import assert_same, floats

X, IMAGE, Z = floats(4, 6), floats(4, 4, 4, 4), floats(2, 3, 4, dtype=np.complex64)
IDS, PAIRS = np.int32([2, 0, 3, 2]), [[1, 1], [0, 2]]
MASK = np.array([True, False, True, True])

# The input, our expression, and TensorFlow's if it is spelled otherwise.
CASES = [
    (IMAGE, lambda x: x.batch_to_space(2, PAIRS), lambda x: tf.batch_to_space(x, [2, 2], PAIRS)),
    (IMAGE, lambda x: x.batch_to_space_nd([2, 1], PAIRS), lambda x: tf.batch_to_space(x, [2, 1], PAIRS)),
    (X, lambda x: x.boolean_mask(MASK), lambda x: tf.boolean_mask(x, MASK)),
    (X, lambda x: x.boolean_mask(x > 0), lambda x: x[x > 0]),
    (X, lambda x: x.cast("int32"), lambda x: tf.cast(x, tf.int32)),
    (X, lambda x: x.check_numerics(), tf.identity),
    (IMAGE, lambda x: x.depth_to_space(2), lambda x: tf.nn.depth_to_space(x, 2)),
    (X, lambda x: x.expand_dims(-1), lambda x: tf.expand_dims(x, -1)),
    (X, lambda x: x.gather(IDS, axis=1), lambda x: tf.gather(x, IDS, axis=1)),
    (X, lambda x: x.gather_nd(PAIRS), lambda x: tf.gather_nd(x, PAIRS)),
    (np.int32([2, 0, 1]), lambda x: x.invert_permutation(), tf.math.invert_permutation),
    (IDS, lambda x: x.list_diff([0], "int64"), lambda x: tf.compat.v1.setdiff1d(x, [0], tf.int64)),
    (Z, lambda x: x.matrix_transpose(True), tf.linalg.adjoint),
    (IDS, lambda x: x.one_hot(4), lambda x: tf.one_hot(x, 4)),
    (IDS, lambda x: x.one_hot(5, 7, axis=0), lambda x: tf.one_hot(x, 5, 7, axis=0)),
    (IDS, lambda x: x.one_hot(5, data_type=bool), lambda x: tf.one_hot(x, 5, True, False)),
    (X, lambda x: x.pad(PAIRS), lambda x: tf.pad(x, PAIRS)),
    (X, lambda x: x.pad(PAIRS, "reflect"), lambda x: tf.pad(x, PAIRS, "REFLECT")),
    (X, lambda x: x.pad(PAIRS, constant_values=3), lambda x: tf.pad(x, PAIRS, constant_values=3)),
    (X, lambda x: x.prevent_gradient("no").stop_gradient(), tf.identity),
    (X, lambda x: x.reshape([ops.shape(x)[0], -1, 2]), lambda x: tf.reshape(x, [4, 3, 2])),
    (X, lambda x: x.reverse(1), lambda x: tf.reverse(x, [1])),
    (X, lambda x: x.reverse_sequence(IDS, 1), lambda x: tf.reverse_sequence(x, IDS, 1, 0)),
    (np.int32(PAIRS), lambda x: x.scatter_nd([1.0, 2], [2, 3]), lambda x: tf.scatter_nd(x, [1.0, 2], [2, 3])),
    (IDS, lambda x: x.sequence_mask(), tf.sequence_mask),
    (np.int64(IDS), lambda x: x.sequence_mask(5, "float32"), lambda x: tf.sequence_mask(x, 5, tf.float32)),
    (X, lambda x: x.slice(slice(1, None), -1), lambda x: x[1:, -1]),
    (IMAGE, lambda x: x[None, ::-2, ..., 1, 1:3], None),
    (IDS, lambda x: [x[x[0]], x[x[1] : x[2]]], None),
    (IMAGE, lambda x: x.space_to_batch(2, PAIRS), lambda x: tf.space_to_batch(x, [2, 2], PAIRS)),
    (IMAGE, lambda x: x.space_to_batch_nd([3, 2], PAIRS), lambda x: tf.space_to_batch(x, [3, 2], PAIRS)),
    (IMAGE, lambda x: x.space_to_depth(2), lambda x: tf.nn.space_to_depth(x, 2)),
    (X, lambda x: x.split([1, -1, 2], 1), lambda x: tf.split(x, [1, -1, 2], 1)),
    (X, lambda x: x.split_evenly(2), lambda x: tf.split(x, 2)),
    (X[:1, :, None], lambda x: [x.squeeze(), x.squeeze([2])], lambda x: [x[0, :, 0], x[..., 0]]),
    (X, lambda x: x.tile([2, 1]), lambda x: tf.tile(x, [2, 1])),
    (Z, lambda x: x.transpose(), tf.transpose),
    (Z, lambda x: x.transpose([1, 0, 2], True), lambda x: tf.transpose(x, [1, 0, 2], True)),
    (IDS, lambda x: x.unique(0), tf.unique),
    (IDS, lambda x: x.unique_with_counts(), tf.unique_with_counts),
    (X, lambda x: x.unstack(4), tf.unstack),
    (MASK, lambda x: x.where(), tf.where),
    (X, lambda x: [1 - x * 2 + x / 3, -(abs(x) ** 0.5), 2**x, x // 0.7, x % 0.7, X + x], None),
    (X, lambda x: [x @ X.T, X.T @ x, x[None] @ X.T], None),
    (IDS, lambda x: [x / 2, 7 / (x + 1), ~x, x & 1, x | 4, x ^ 3], None),
    (X, lambda x: [(x < 0) & (x >= -1), ~(x <= 1) | (x > 0), (x > 0) ^ (x > 1)], None),
    (Z, abs, None),
    (np.array([b"a", b"b"], object), lambda x: (x + "c")[::-1], None),
]


@pytest.mark.parametrize("known", ["shape", "all but the first size", "nothing"])
def test_methods_give_tensorflows_results(scope, both, known):
    feeds, fetches, wanted = {}, [], []
    for value, ours, theirs in CASES:
        shape = {"shape": value.shape, "nothing": None}.get(known, (None, *value.shape[1:]))
        x = ops.placeholder(scope, dtype=value.dtype, shape=shape)
        feeds[x] = value
        fetches += tf.nest.flatten(ours(x))
        wanted += tf.nest.flatten((theirs or ours)(tf.constant(value)))
    for fetch, got, want in zip(fetches, both(fetches, feeds), wanted, strict=True):
        assert_same(got, want.numpy())
        assert fetch.dtype == want.dtype and compatible(fetch.shape, tuple(want.shape)), fetch


def test_indexing_adds_one_strided_slice(scope):
    ops.constant(IMAGE, scope)[1:, None, ..., 0]
    assert [op.op_type for op in scope.graph.operations if op.op_type != "Const"] == ["StridedSlice"]


def test_operators_build_in_the_name_scope_of_the_newest_input(scope):
    x = ops.constant(1.0, scope.new_sub_scope("first"))
    w = jaxops.Variable(2.0, scope.new_sub_scope("second").with_op_name("w"))
    assert (x * w).name == "second/Mul:0"


def test_misuse_is_explained(scope):
    x = ops.constant(X, scope)
    with pytest.raises(TypeError, match="cond"):
        bool(x > 0)
    with pytest.raises(TypeError, match="unstack"):
        list(x)
    for misuse in (
        lambda: x[[0, 1]],
        lambda: x[0.5],
        lambda: x.boolean_mask([True]),
        lambda: x.pad(PAIRS, "wrap"),
    ):
        with pytest.raises(InvalidArgumentError):
            misuse()
