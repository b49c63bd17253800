"""A TPU emulates 64-bit arithmetic, so kernels index in 32 bits even in a stage that has x64 on."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.extend.core import jaxprs_in_params

from jaxops import raw_ops

from oracle import agree, floats, tf1

X, IMAGES, AT = floats(3, 4), floats(2, 9, 9, 1), [2, 0, 2]
POOL = {"ksize": [1, 9, 9, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
COMPARISONS = {"eq", "lt", "le", "ge"}
MOVES = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "slice"}

# Each takes an index vector of three entries, and calls `ops`, which are ours or TensorFlow's.
INDEXED = {
    "GatherV2": lambda ops, at: ops.GatherV2(params=X, indices=at, axis=1),
    "GatherNd": lambda ops, at: ops.GatherNd(params=X, indices=at[:, None]),
    "TensorScatterAdd": lambda ops, at: ops.TensorScatterAdd(tensor=X, indices=at[:, None], updates=X),
    "OneHot": lambda ops, at: ops.OneHot(indices=at, depth=3, on_value=1.0, off_value=0.0),
    "UnsortedSegmentSum": lambda ops, at: ops.UnsortedSegmentSum(data=X, segment_ids=at, num_segments=3),
    "SparseSegmentSum": lambda ops, at: ops.SparseSegmentSum(data=X, indices=at, segment_ids=[0, 0, 1]),
    "CrossEntropy": lambda ops, at: ops.SparseSoftmaxCrossEntropyWithLogits(features=X, labels=at)[0],
    "InTopKV2": lambda ops, at: ops.InTopKV2(predictions=X, targets=at, k=at[0]),
    "ReverseSequence": lambda ops, at: ops.ReverseSequence(input=X, seq_lengths=at, seq_dim=1),
    "InvertPermutation": lambda ops, at: ops.InvertPermutation(x=at),
}
OTHERS = {
    "Slice": lambda ops, at: ops.Slice(input=X, begin=at[:2], size=np.array([1, 2], at.dtype)),
    "DenseBincount": lambda ops, at: ops.DenseBincount(input=at, size=at.dtype.type(3), weights=X[:, 0]),
    "ArgMax": lambda ops, at: ops.ArgMax(input=at * np.float32(1), dimension=0),
    "MatrixBandPart": lambda ops, at: ops.MatrixBandPart(input=X, num_lower=at[0], num_upper=at[1]),
    "MatrixDiag": lambda ops, at: ops.MatrixDiag(diagonal=at.astype(np.float32)),
    "MaxPoolWithArgmax": lambda ops, at: ops.MaxPoolWithArgmax(input=IMAGES * at[0].astype("f"), **POOL),
}


def wide_primitives(jaxpr):
    found = set()
    for equation in jaxpr.eqns:
        if inner := list(jaxprs_in_params(equation.params)):
            found = found.union(*map(wide_primitives, inner))
        if any(x.aval.dtype.itemsize == 8 for x in [*equation.invars, *equation.outvars]):
            is_call = inner and not equation.primitive.name.startswith("scatter")
            found |= set() if is_call else {equation.primitive.name}
    return found - MOVES


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("name", INDEXED | OTHERS)
def test_64_bits_serve_only_to_check_a_wide_index(name, dtype):
    with jax.enable_x64(True):
        program = jax.make_jaxpr(lambda at: (INDEXED | OTHERS)[name](raw_ops, at))(np.array(AT, dtype))
    loop_counter = {"add"} if name == "MaxPoolWithArgmax" else set()
    assert wide_primitives(program.jaxpr) - loop_counter <= (COMPARISONS if dtype is np.int64 else set())


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_past_32_bits_does_not_wrap_into_range(name):
    def build():
        at = tf1.placeholder(tf.int64, [3])
        result = INDEXED[name](tf.raw_ops, at)
        return [(result, {at: [2, 0, last]}) for last in (1, 1 + 2**32, 1 - 2**32)]

    agree(build)
