import jax
import numpy as np
import pytest
import tensorflow as tf

from oracle import floats, ints, row, table

nan, inf = np.nan, np.inf
SAME = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
LARGE = {"ksize": [1, 6, 5, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
VOLUME = {"ksize": [1, 2, 3, 2, 1], "strides": [1, 1, 2, 2, 1], "padding": "SAME"}
TILES = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 3, 1], "padding": "VALID"}
TRIPLES = {"ksize": [1, 1, 3, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
x, dy = floats(2, 5, 4, 2), floats(2, 3, 4, 2)
x3, dy3 = floats(1, 3, 4, 3, 2).round(), floats(1, 3, 2, 2, 2)
tied = x.round()
odd = np.float32([[nan, 1, 2], [1, nan, 2], [2, 1, nan], [nan] * 3, [-inf] * 3]).reshape(5, 1, 3, 1)
y, argmax = (t.numpy() for t in tf.nn.max_pool_with_argmax(tied, **SAME))
y3 = tf.nn.max_pool3d(x3, **VOLUME).numpy()
in_batch = argmax + np.int64([0, 40]).reshape(2, 1, 1, 1)


def channels_first(pool):
    return lambda x: tf.transpose(pool(tf.transpose(x, [0, 2, 3, 1]), [3, 2], [2, 1], "SAME"), [0, 3, 1, 2])


def vectorised(x):
    planes = tf.reshape(tf.transpose(x, [0, 1, 4, 2, 3]), [1, 8, 5, 4])
    return tf.transpose(
        tf.reshape(channels_first(tf.nn.max_pool2d)(planes), [1, 2, 4, 3, 4]), [0, 1, 3, 4, 2]
    )


FIRST = {"ksize": [1, 1, 3, 2], "strides": [1, 1, 2, 1], "padding": "SAME"}

test_mean = table(
    row("AvgPool", value=x, **SAME).grad(),
    # When a window is larger than the input, TensorFlow's gradient is not that of its own result.
    row("AvgPool", value=x, **LARGE),
    row("AvgPool", value=floats(1, 7, 6, 2), **LARGE).grad(),
    row("AvgPool", value=x.astype(np.float16), ksize=[1, 5, 4, 1], strides=[1, 1, 1, 1], padding="VALID"),
    row("AvgPool", value=x, data_format="NCHW", **FIRST).like(channels_first(tf.nn.avg_pool2d)),
    row("AvgPool", value=x[:0], **SAME),
    row("AvgPool", value=x, ksize=[2, 1, 1, 1], strides=[1, 1, 1, 1], padding="SAME").fails(),
    row("AvgPool3D", input=x3, **VOLUME).grad(),
    row("AvgPoolGrad", orig_input_shape=x.shape, grad=dy, **SAME).grad(),
    row("AvgPool3DGrad", orig_input_shape=x3.shape, grad=dy3, **VOLUME),
)

test_maximum = table(
    row("MaxPool", input=tied, **SAME).grad(),
    row("MaxPool", input=tied, **LARGE).grad(),
    *[  # some elements of the window then lie in the padding wherever it is
        row("MaxPool", input=floats(1, *sides, 2), ksize=[1, 5, 4, 1], strides=[1, 3, 2, 1], padding="SAME")
        for sides in [(1, 1), (2, 3), (4, 2), (7, 8)]
    ],
    row("MaxPool", input=odd, **TRIPLES).grad(),
    row("MaxPool", input=ints(1, 4, 4, 2, dtype=np.int8, low=-9), **SAME),
    row(
        "MaxPool", input=x, **SAME | {"padding": "EXPLICIT"}, explicit_paddings=[0, 0, 2, 1, 0, 1, 0, 0]
    ).grad(),
    row(
        "MaxPool", input=x, **SAME | {"padding": "EXPLICIT"}, explicit_paddings=[0, 0, 3, 1, 0, 1, 0, 0]
    ).fails(),
    row("MaxPool", input=x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="SAME"),
    row("MaxPool", input=x, ksize=[1, 2, 1, 2], strides=[1, 1, 1, 2], padding="SAME").fails(),
    row("MaxPool", input=x, data_format="NCHW", **FIRST).like(channels_first(tf.nn.max_pool2d)).grad(),
    row("MaxPool", input=floats(1, 2, 5, 4, 4), data_format="NCHW_VECT_C", **FIRST).like(vectorised),
    row("MaxPool", input=tied, **TILES).grad(),
    row("MaxPool", input=tied, **TILES | {"padding": "SAME"}).grad(),
    row("MaxPool", input=odd, **TRIPLES | {"strides": [1, 1, 3, 1]}).grad(),
    row("MaxPoolV2", input=x, **SAME),
    row("MaxPool3D", input=x3, **VOLUME).grad(),
    row("MaxPool3D", input=x3, **VOLUME | {"ksize": [1, 3, 4, 3, 1]}).grad(),
    row("MaxPoolWithArgmax", input=tied, **SAME).grad(),
    row("MaxPoolWithArgmax", input=tied, include_batch_in_index=True, **LARGE),
    row("MaxPoolWithArgmax", input=x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="SAME"),
    row("MaxPoolWithArgmax", input=odd, **TRIPLES),
)

test_gradients_of_the_maximum = table(
    row("MaxPoolGrad", orig_input=tied, orig_output=y, grad=dy, **SAME).grad(),
    row("MaxPoolGrad", orig_input=np.int32(tied), orig_output=np.int32(y), grad=ints(*y.shape), **SAME),
    row("MaxPoolGrad", orig_input=tied, orig_output=y, grad=x, **SAME).fails(),
    row("MaxPoolGradV2", orig_input=tied, orig_output=y, grad=dy, **SAME),
    row("MaxPool3DGrad", orig_input=x3, orig_output=y3, grad=dy3, **VOLUME),
    row("MaxPoolGradGrad", orig_input=tied, orig_output=y, grad=x, **SAME).grad(),
    row("MaxPoolGradGradV2", orig_input=tied, orig_output=y - 1, grad=x, **SAME),
    row("MaxPool3DGradGrad", orig_input=x3, orig_output=y3, grad=floats(*x3.shape), **VOLUME),
    row("MaxPoolGradWithArgmax", input=tied, grad=dy, argmax=argmax, **SAME),
    row("MaxPoolGradWithArgmax", input=tied, grad=dy, argmax=in_batch, include_batch_in_index=True, **SAME),
    row(
        "MaxPoolGradGradWithArgmax", input=tied, grad=x, argmax=in_batch, include_batch_in_index=True, **SAME
    ).like(lambda x, grad, argmax: tf.gather(tf.reshape(grad, [-1]), argmax)),
)


@pytest.mark.parametrize(
    "case",
    [
        row("AvgPool", value=x, **SAME).grad(),
        row("MaxPool", input=tied, **SAME).grad(),
        row("MaxPool", input=odd, **TRIPLES),
        row("MaxPoolGrad", orig_input=tied, orig_output=y, grad=dy, **SAME),
    ],
    ids=lambda case: case.op,
)
def test_the_path_for_accelerators(case, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *inputs, cpu, default: default(*inputs))
    case.check()
