import numpy as np
import pytest
import tensorflow as tf

from jaxops import ops
from jaxops.errors import InvalidArgumentError

from oracle import floats, imported, tf1


def conv(x, channels):
    return ops.conv2d(x, floats(3, 3, channels, 5), strides=[1, 2, 2, 1], padding="VALID")


@pytest.mark.parametrize(
    ("shapes", "build", "expected"),
    [
        ([(None, 3), (5, 3)], lambda a, b: a + b, (5, 3)),
        ([(None, 1), (1, None)], lambda a, b: a + b, (None, None)),
        ([None, (3, 4)], ops.mat_mul, (None, 4)),
        ([(None, 7, 2, 3), (3, 4)], lambda a, b: a @ b, (None, 7, 2, 4)),
        ([(None, 9, 9, 3)], lambda x: conv(x, 3), (None, 4, 4, 5)),
        ([(None, 513, 513, 3)], lambda x: conv(x, 3), (None, 256, 256, 5)),
        ([(None, None, None, 3)], lambda x: conv(x, 3), (None, None, None, 5)),
        ([(2, None, None, 3)], lambda x: conv(x, 3), (2, None, None, 5)),
        ([(None, 4, 6)], lambda x: x.reshape([-1, 24]), (None, 24)),
        ([(None, 4, 6)], lambda x: x.reshape([ops.shape(x)[0], ops.shape(x)[1] * 6]), (None, 24)),
        ([(None, 4)], lambda x: x[:2, 1:], (None, 3)),
        ([(None, 4)], lambda x: ops.sum(x, 1, keep_dims=True), (None, 1)),
        ([(None, 4), (2, None)], lambda a, b: ops.concat_v2([a, b], 0), (None, 4)),
        ([(None, 4)], lambda x: x.tile([2, 2]).pad([[0, 1], [1, 1]]), (None, 10)),
        ([(None, 4)], lambda x: ops.top_kv2(x, 2), (None, 2)),
        ([(None, 1)], lambda x: x.squeeze(), None),
        ([(3, 3)], ops.cholesky, (3, 3)),
        ([(3, 2)], lambda x: x.where(), (None, 2)),
        ([(3, 2)], lambda x: ops.as_string(x).tile([2, 1]), (6, 2)),
    ],
)
def test_static_shapes(scope, shapes, build, expected):
    assert (
        build(*(ops.placeholder(scope, dtype="float32", shape=shape) for shape in shapes)).shape == expected
    )


@pytest.mark.parametrize(
    ("shapes", "build"),
    [
        ([(None, 3), (None, 4)], lambda a, b: a + b),
        ([(None, 3), (4, None)], lambda a, b: a @ b),
        ([(None, 9, 9, 3)], lambda x: conv(x, 2)),
        ([(None, 5)], lambda x: x.reshape([3, 4])),
        ([(None, 5)], lambda x: x[:, 5]),
        ([(None, 5)], lambda x: ops.mean(x, 2)),
        ([(None, 5), (None, 4)], lambda a, b: ops.concat_v2([a, b], 0)),
        ([(2, 3)], ops.cholesky),
        ([()], lambda x: ops.fill([2, -1], x)),
    ],
)
def test_a_sure_mismatch_is_refused_and_adds_nothing(scope, shapes, build):
    inputs = [ops.placeholder(scope, dtype="float32", shape=shape) for shape in shapes]
    before = scope.graph.as_graph_def()
    with pytest.raises(InvalidArgumentError, match=r"node '\w+' .*the inputs have shapes \["):
        build(*inputs)
    assert scope.graph.as_graph_def() == before


def test_shapes_in_a_deep_loaded_graph_with_a_loop(control_flow):
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(np.float32, [None, 3])
        for _ in range(1100):
            x = -x
        y = tf1.while_loop(lambda y: y[0, 0] < 1, lambda y: [y + 1], [x], return_same_structure=False)
    loaded = imported(graph)
    assert loaded.tensor(y.name).shape in (None, (None, 3))
    assert loaded.tensor(x.name).shape == (None, 3)
