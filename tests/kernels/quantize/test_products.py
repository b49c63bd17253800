"""The fused ops have no plain kernel in TensorFlow, so they are compared with float ops on their codes."""

import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops import raw_ops
from jaxops.schema import opdefs

from op_coverage import compared_with
from oracle import assert_same, floats, ints, row, table

IMAGES = ints(1, 4, 4, 2, dtype=np.uint8, high=256)
FILTER = ints(2, 2, 2, 2, dtype=np.int8, low=-127, high=128)
A, B = ints(3, 4, dtype=np.uint8, high=256), ints(2, 4, dtype=np.int8, low=-127, high=128)
WINDOW = {"strides": [1, 2, 2, 1], "padding": "SAME"}
RANGES = {"min_input": -1.0, "max_input": 1.0, "min_filter": -0.3, "max_filter": 0.8}
PLAIN = {"input": IMAGES[:, 1:], **RANGES, **WINDOW, "Tinput": "quint8", "Tfilter": "quint8"}
MATRICES = {"a": A, "b": B.view(np.uint8), "min_a": -1.0, "max_a": 5.0, "min_b": 0.5, "max_b": 2.0}

test_plain = table(
    row("QuantizedConv2D", **PLAIN, filter=FILTER.view(np.uint8)),
    row("QuantizedConv2D", **PLAIN, filter=FILTER.view(np.uint8)[:, :, :1]).fails(),
    row("QuantizedMatMul", **MATRICES, T1="quint8", T2="quint8", transpose_b=True),
    row("QuantizedMatMul", **MATRICES, T1="quint8", T2="quint8").fails(),
)


def fused(op, **changes):
    spec, convolves, depthwise = opdefs.get(op), "Conv" in op, "Depthwise" in op
    names, channels, signed = [port.name for port in spec.inputs], 4 if depthwise else 2, "Signed" in op
    reach = floats(channels, low=0.5, high=1)
    summand = ints(1, 2, 2, 2, dtype=np.int8, low=-99 * signed, high=99).view(np.int8 if signed else np.uint8)
    offered = {
        **{"input": IMAGES, "filter": FILTER, "min_input": 0.0, "max_input": 2.0, **WINDOW},
        **{"min_filter": -reach, "max_filter": reach, "Tinput": "quint8", "Tfilter": "qint8"},
        **{"a": A, "b": B, "min_a": -0.5, "max_a": 2.0, "min_b": -0.7, "max_b": 0.7, "transpose_b": True},
        **{"T1": "quint8", "T2": "qint8", "bias": floats(channels)},
        **{"min_freezed_output": -3.0, "max_freezed_output": 3.0, "min_summand": -1.0, "max_summand": 1.0},
        "summand": summand if "min_summand" in names else floats(1, 2, 2, 2),
        "Tsummand": "qint8" if signed else "quint8",
    }
    arguments = {name: value for name, value in offered.items() if name in (*names, *spec.attrs)} | changes

    def reference():
        given = {name: tf.constant(np.float64(arguments[name])) for name in names}
        if convolves:
            convolve = tf.nn.depthwise_conv2d if depthwise else tf.nn.conv2d
            pads = (
                np.reshape(changes["padding_list"], (4, 2)).tolist() if "padding_list" in changes else "SAME"
            )
            step = stated = 2 / 255 * given["max_filter"] / 127
            total = convolve(given["input"], given["filter"], WINDOW["strides"], pads) * step
        else:
            stated = tf.constant(2.5 / 255 * 0.7 / 127, tf.float64)
            scaled = changes.get("input_quant_mode") == "SCALED"
            step, a = (stated * 2 / 2.5, given["a"]) if scaled else (stated, given["a"] - 0.5 * 255 / 2.5)
            total = tf.matmul(a, given["b"], transpose_b=True) * step
        total += given.get("bias", 0) * (step if "Tbias" in changes else 1)
        total += given.get("summand", 0) / ((127 if signed else 255) if "min_summand" in given else 1)
        total = tf.nn.relu(total) if "Relu" in op else total
        if op.endswith("Dequantize"):
            return tf.cast(total, tf.float32)
        if op.endswith("Requantize"):
            dtype = tf.int8 if convolves and "Relu" not in op else tf.uint8
            return tf.saturate_cast(tf.round(total * dtype.max / 3), dtype), -3 * tf.ones([]), 3 * tf.ones([])
        return tf.cast(tf.round(total / step), tf.int32), *[
            tf.cast(stated * n, tf.float32) for n in (-(2**31), 2**31)
        ]

    return pytest.param(op, arguments, reference, id=op)


WORDS = {"bias": np.int32([-9000, 7000]), "Tbias": "qint32"}

FUSED = (
    fused("QuantizedConv2DPerChannel"),
    fused("QuantizedConv2DAndRelu", padding_list=[0, 0, 1, 0, 2, 1, 0, 0]),
    fused("QuantizedConv2DAndRequantize"),
    fused("QuantizedConv2DAndReluAndRequantize"),
    fused("QuantizedConv2DWithBias"),
    fused("QuantizedConv2DWithBiasAndRelu"),
    fused("QuantizedConv2DWithBiasAndRequantize", **WORDS),
    fused("QuantizedConv2DWithBiasAndReluAndRequantize"),
    fused("QuantizedConv2DWithBiasSumAndRelu"),
    fused("QuantizedConv2DWithBiasSumAndReluAndRequantize"),
    fused("QuantizedConv2DWithBiasSignedSumAndReluAndRequantize"),
    fused("QuantizedDepthwiseConv2D"),
    fused("QuantizedDepthwiseConv2DWithBias"),
    fused("QuantizedDepthwiseConv2DWithBiasAndRelu"),
    fused("QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize"),
    fused("QuantizedMatMulWithBias", **WORDS, input_quant_mode="SCALED"),
    fused("QuantizedMatMulWithBiasAndRelu"),
    fused("QuantizedMatMulWithBiasAndDequantize", Toutput="float32"),
    fused("QuantizedMatMulWithBiasAndRequantize"),
    fused("QuantizedMatMulWithBiasAndReluAndRequantize"),
)


@pytest.mark.parametrize(("op", "arguments", "reference"), FUSED)
def test_fused(op, arguments, reference):
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    with compared_with("equivalent"):
        results = jax.jit(lambda arrays: getattr(raw_ops, op)(**arguments | arrays))(arrays)
    for got, want in zip(jax.tree.leaves(results), tf.nest.flatten(reference()), strict=True):
        assert_same(got, want)
