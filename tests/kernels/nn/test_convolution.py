import jax
import pytest
import tensorflow as tf

from jaxops import raw_ops

from oracle import assert_same, bfloat16, floats, ints, row, table

ONES = [1, 1, 1, 1]
SAME = {"strides": [1, 2, 2, 1], "padding": "SAME"}
EXPLICIT = {"strides": [1, 2, 2, 1], "padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 1, 0, 3, 0, 0]}
VOLUME = {"strides": [1, 2, 1, 2, 1], "padding": "SAME"}
x, w, dy = floats(2, 5, 6, 4), floats(3, 2, 4, 2), floats(2, 3, 3, 2)
x3, w3, dy3 = floats(1, 3, 4, 5, 2), floats(2, 3, 2, 2, 3), floats(1, 2, 4, 3, 3)
BORDER = [[0, 0], [1, 2], [2, 0], [0, 0]]


def channels_first(x, w):
    return tf.transpose(tf.nn.conv2d(tf.transpose(x, [0, 2, 3, 1]), w, [2, 1], "SAME"), [0, 3, 1, 2])


def in_two_groups(x, w):
    halves = zip(tf.split(x, 2, -1), tf.split(w, 2, -1))
    return tf.concat([tf.nn.conv2d(*half, **SAME) for half in halves], -1)


test_forward = table(
    row("Conv2D", input=x, filter=w, **SAME).grad(),
    row("Conv2D", input=x, filter=w, **EXPLICIT).grad(),
    row("Conv2D", input=x, filter=w, strides=ONES, padding="SAME", dilations=[1, 2, 3, 1]),
    row("Conv2D", input=x, filter=floats(1, 1, 4, 3), strides=ONES, padding="VALID").grad(),
    row("Conv2D", input=x, filter=floats(1, 1, 4, 3), **SAME).grad(),
    row("Conv2D", input=x[..., :3], filter=floats(3, 3, 3, 10), **SAME).grad(),
    row("Conv2D", input=x[..., :1], filter=floats(5, 4, 1, 28), **EXPLICIT).grad(),
    row("Conv2D", input=x[..., :3], filter=floats(3, 3, 3, 32), **SAME).grad(),
    row("Conv2D", input=x, filter=floats(5, 6, 4, 3), strides=ONES, padding="VALID").grad(),
    row("Conv2D", input=x[:, :3, :3], filter=floats(3, 3, 4, 40), strides=ONES, padding="VALID").grad(),
    row("Conv2D", input=x[:1], filter=floats(3, 2, 4, 16), **EXPLICIT).grad(),
    row("Conv2D", input=x, filter=floats(2, 2, 2, 6), **SAME).like(in_two_groups).grad(),
    row("Conv2D", input=x, filter=floats(2, 2, 1, 8), **SAME),
    row(
        "Conv2D", input=x, filter=floats(2, 2, 5, 3), strides=[1, 1, 2, 1], padding="SAME", data_format="NCHW"
    )
    .like(channels_first)
    .grad(),
    row("Conv2D", input=ints(1, 4, 4, 2), filter=ints(2, 2, 2, 3), **SAME),
    row("Conv2D", input=x.astype(bfloat16), filter=w.astype(bfloat16), **SAME).tol(0.1),
    row("Conv2D", input=x[:0], filter=w, **SAME),
    row("Conv2D", input=x, filter=floats(2, 2, 3, 2), **SAME).fails(),
    row("Conv2D", input=x, filter=floats(8, 2, 4, 2), strides=ONES, padding="VALID").fails(),
    row("Conv3D", input=x3, filter=w3, **VOLUME).grad(),
    row("Conv3D", input=x3, filter=w3, strides=[1] * 5, padding="SAME", dilations=[1, 2, 1, 3, 1]).like(
        lambda x, w: tf.nn.convolution(x, w, padding="SAME", dilations=[2, 1, 3])
    ),
    row("Conv", input=floats(2, 1, 4, 4, 4), filter=w, batch_dims=2, **SAME),
    row("Conv", input=x3, filter=w3, **VOLUME),
    row("Conv", input=x, filter=floats(2, 2, 2, 6), groups=2, **SAME).like(in_two_groups),
    row("Conv", input=x, filter=floats(2, 2, 2, 6), **SAME).fails(),
    row("DepthwiseConv2dNative", input=x, filter=w, **SAME).grad(),
    row("DepthwiseConv2dNative", input=x.astype(float), filter=w[..., :1].astype(float), **EXPLICIT).grad(),
    row("DepthwiseConv2dNative", input=x, filter=w, strides=ONES, padding="SAME", dilations=[1, 2, 3, 1])
    .like(lambda x, w: tf.nn.depthwise_conv2d(x, w, ONES, "SAME", dilations=[2, 3]))
    .grad(),
    row("DepthwiseConv2dNative", input=x, filter=floats(12, 11, 4, 1), **SAME),
    row("DepthwiseConv2dNative", input=x, filter=floats(2, 2, 2, 1), **SAME).fails(),
    # Given several images, TensorFlow's fused kernels convolve the first one each time.
    row("FusedPadConv2D", input=x[:1], paddings=BORDER, filter=w, mode="REFLECT", **SAME),
    row(
        "FusedResizeAndPadConv2D",
        input=x[:1],
        size=[7, 4],
        paddings=BORDER,
        filter=w,
        mode="SYMMETRIC",
        **SAME,
    ),
    row(
        "FusedResizeAndPadConv2D",
        input=x[:1],
        size=[7, 4],
        paddings=BORDER,
        filter=w,
        mode="REFLECT",
        resize_align_corners=True,
        **SAME,
    ),
)

test_gradient_ops = table(
    row("Conv2DBackpropInput", input_sizes=x.shape, filter=w, out_backprop=dy, **SAME).grad(),
    row("Conv2DBackpropInput", input_sizes=[5, 6], filter=w, out_backprop=dy, **SAME),
    row(
        "Conv2DBackpropInput",
        input_sizes=x.shape,
        filter=ints(3, 2, 4, 2),
        out_backprop=ints(2, 3, 3, 2),
        **SAME,
    ),
    row("Conv2DBackpropInput", input_sizes=[2, 9, 6, 4], filter=w, out_backprop=dy, **SAME).fails(),
    row("Conv2DBackpropFilter", input=x, filter_sizes=w.shape, out_backprop=dy, **SAME).grad(),
    row("Conv2DBackpropFilter", input=x[:0], filter_sizes=w.shape, out_backprop=dy[:0], **SAME),
    row("Conv2DBackpropInputV2", input=x, filter=w, out_backprop=dy, **SAME).like(
        lambda x, w, dy: tf.nn.conv2d_transpose(dy, w, x.shape, **SAME)
    ),
    row("Conv2DBackpropFilterV2", input=x, filter=w, out_backprop=dy, **SAME).like(
        lambda x, w, dy: tf.compat.v1.nn.conv2d_backprop_filter(x, w.shape, dy, **SAME)
    ),
    row("Conv3DBackpropInput", input=x3, filter=w3, out_backprop=dy3, **VOLUME),
    row("Conv3DBackpropFilter", input=x3, filter=w3, out_backprop=dy3, **VOLUME),
    row("Conv3DBackpropInputV2", input_sizes=x3.shape, filter=w3, out_backprop=dy3, **VOLUME),
    row("Conv3DBackpropFilterV2", input=x3, filter_sizes=w3.shape, out_backprop=dy3, **VOLUME),
    row(
        "DepthwiseConv2dNativeBackpropInput",
        input_sizes=x.shape,
        filter=w,
        out_backprop=floats(2, 3, 3, 8),
        **SAME,
    ).grad(),
    row(
        "DepthwiseConv2dNativeBackpropFilter",
        input=x,
        filter_sizes=w.shape,
        out_backprop=floats(2, 3, 3, 8),
        **SAME,
    ).grad(),
)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x + 1, w - 1)),
        lambda f: jax.grad(lambda x, w: (jax.grad(f, 1)(x, w) ** 2).sum(), (0, 1)),
        lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(x[:, None], w),
    ],
    ids=["forward", "twice", "per_example"],
)
def test_depthwise_under_transforms_equals_the_grouped_convolution(transform):
    def ours(x, w):
        return (raw_ops.DepthwiseConv2dNative(input=x, filter=w, **SAME) ** 2).mean()

    def grouped(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, w.reshape(3, 2, 1, 8), (2, 2), "SAME", None, None, numbers, 4)
        return (y**2).mean()

    jax.tree.map(assert_same, jax.jit(transform(ours))(x, w), jax.jit(transform(grouped))(x, w))


def test_depthwise_is_a_convolution_on_a_tpu_only():
    traced = jax.jit(lambda x, w: raw_ops.DepthwiseConv2dNative(input=x, filter=w, **SAME)).trace(x, w)
    programs = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "tpu")]
    assert ["stablehlo.convolution" in program for program in programs] == [False, True]


@pytest.mark.parametrize(
    ("op", "shape", "filter"),
    [("DepthwiseConv2dNative", x.shape, w.shape), ("Conv2D", (2, 48, 48, 64), (3, 3, 64, 64))],
)
def test_a_repeated_eager_gradient_compiles_nothing(op, shape, filter, caplog):
    images = floats(*shape)
    gradient = jax.grad(
        lambda w: getattr(raw_ops, op)(input=images, filter=w, strides=ONES, padding="SAME").sum()
    )
    with jax.log_compiles():
        gradient(floats(*filter))
        assert "Compiling" in caplog.text
        caplog.clear()
        gradient(floats(*filter))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "case",
    [
        row("DepthwiseConv2dNative", input=x, filter=w, **EXPLICIT).grad(),
        row("Conv3D", input=x3, filter=w3, **VOLUME).grad(),
    ],
    ids=lambda case: case.op,
)
def test_the_path_for_accelerators(case, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *inputs, cpu, default: default(*inputs))
    case.check()
