import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops.kernels.values import PADDING_INDEX

from oracle import agree, assert_same, floats, ints, strings, tf1

START = floats(4, 2)
COMBINATIONS = ["Update", "Add", "Sub", "Min", "Max"]


def writes(op, start, *calls, **attrs):
    """Compare a variable after each call, whose inputs are fed, of an op that writes it."""

    def build():
        resource = op.startswith("Resource")
        variable = tf1.Variable(start, use_resource=resource)
        target = variable.handle if resource else variable._ref()
        name = "resource" if resource and "Nd" not in op and "Slice" not in op else "ref"
        steps = [variable.initializer]
        for call in calls:
            values = {
                key: np.int32(value) if isinstance(value, list) else value for key, value in call.items()
            }
            fed = {key: tf1.placeholder(tf.constant(value).dtype) for key, value in values.items()}
            write = getattr(tf.raw_ops, op)(**{name: target}, **fed, **attrs)
            steps += [(write, {fed[key]: value for key, value in values.items()}), variable.read_value()]
        return steps

    return agree(build)


@pytest.mark.parametrize("prefix", ["", "Resource"])
@pytest.mark.parametrize("how", [*COMBINATIONS, "Mul", "Div"])
def test_scatter(prefix, how):
    writes(
        f"{prefix}Scatter{how}",
        START,
        {"indices": [[3, 0], [3, 3]], "updates": floats(2, 2, 2)},
        {"indices": [1, 1], "updates": np.float32(3)},
        {"indices": [4], "updates": floats(1, 2)},
        {"indices": [0], "updates": floats(2)},
    )


@pytest.mark.parametrize("prefix", ["", "Resource"])
@pytest.mark.parametrize("how", COMBINATIONS)
def test_scatter_nd(prefix, how):
    writes(
        f"{prefix}ScatterNd{how}",
        START,
        {"indices": [[3, 0], [1, 1], [3, 0]], "updates": floats(3)},
        {"indices": [2], "updates": floats(1, 2)},
        {"indices": [[0, 2]], "updates": floats(1)},
    )


def test_stray_indices_can_be_ignored():
    call = {"indices": [[9], [1]], "updates": floats(2, 2)}
    writes("ResourceScatterNdAdd", START, call, bad_indices_policy="IGNORE")


def test_integers_divide_toward_zero_and_not_by_it():
    calls = {"indices": [1, 1], "updates": [2, -2]}, {"indices": [0], "updates": [0]}
    assert isinstance(writes("ResourceScatterDiv", [7, -19], *calls)[3], jaxops.errors.InvalidArgumentError)


@pytest.mark.parametrize("op", ["ResourceScatterNdAdd", "ResourceScatterNdSub"])
def test_booleans_are_combined(op):
    writes(op, [True, False, False], {"indices": [[0], [1], [1], [2]], "updates": np.ones(4, bool)})


def test_strings_are_scattered():
    writes("ResourceScatterUpdate", strings(["a", "b"]), {"indices": [1, 1], "updates": strings(["c", "d"])})


@pytest.mark.parametrize("op", ["StridedSliceAssign", "ResourceStridedSliceAssign"])
def test_slice_assignment(op):
    window = {"begin": [3, 1], "end": [0, 2], "strides": [-2, 1]}
    values = floats(2), floats(), floats(3)
    writes(op, START, *[{**window, "value": value} for value in values], shrink_axis_mask=2)


def test_gathers():
    def build():
        variable = tf1.Variable(floats(2, 3, 2), use_resource=True)
        indices = tf1.placeholder(tf.int32)
        given = {"resource": variable.handle, "indices": indices, "dtype": tf.float32}
        rows, points = tf.raw_ops.ResourceGather(**given), tf.raw_ops.ResourceGatherNd(**given)
        return [
            variable.initializer,
            ([rows, points], {indices: [[1, 0], [0, 1]]}),
            (tf.raw_ops.ResourceGather(**given, batch_dims=1), {indices: ints(2, 4, high=3)}),
            (rows, {indices: [2]}),
            (points, {indices: [[0, 3]]}),
        ]

    agree(build)


@pytest.mark.parametrize("place", [np.asarray, jax.numpy.asarray])
def test_padding_writes_no_row(place):
    ops = jaxops.raw_ops
    variable = ops.VarHandleOp(dtype=np.float32, shape=[2], shared_name="padded scatter")
    ops.AssignVariableOp(resource=variable, value=place(np.float32([1, 2])))
    ops.ResourceScatterAdd(resource=variable, indices=[1, PADDING_INDEX], updates=np.float32([5, 7]))
    assert_same(ops.ReadVariableOp(resource=variable, dtype=np.float32), np.float32([1, 7]))
