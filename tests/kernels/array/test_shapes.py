import jax
import numpy as np

from jaxops import raw_ops

from oracle import floats, row, strings, table

test_reading = table(
    row("Shape", input=floats(2, 0, 3)),
    row("Shape", input=strings([["a"]]), out_type=np.int64),
    row("ShapeN", input=[floats(2, 3), floats()], out_type=np.int64),
    row("Size", input=floats(2, 3), out_type=np.int64),
    row("Rank", input=floats(2, 3)),
    row("EnsureShape", input=floats(2, 3), shape=[None, 3]).grad(),
    row("EnsureShape", input=floats(2, 3), shape=[None, 4]).fails(),
)

test_reshaping = table(
    row("Reshape", tensor=floats(2, 6), shape=[3, -1]).grad(),
    row("Reshape", tensor=floats(0, 6), shape=[0, -1, 2]),
    row("Reshape", tensor=floats(0, 6), shape=[-1, 4]),
    row("Reshape", tensor=strings(["a"]), shape=np.int64([])),
    row("Reshape", tensor=floats(2, 6), shape=[5, -1]).fails(),
    row("Reshape", tensor=floats(2, 6), shape=[-2, 6]).fails(),
    row("ExpandDims", input=floats(2, 3), dim=-1).grad(),
    row("ExpandDims", input=strings("a"), dim=[0]),
    row("ExpandDims", input=floats(2), dim=2).fails(),
    row("Squeeze", input=floats(1, 2, 1)).grad(),
    row("Squeeze", input=floats(1, 2, 1), squeeze_dims=[-1, 2]),
    row("Squeeze", input=floats(1, 2), squeeze_dims=[1]).fails(),
)

test_shape_arithmetic = table(
    row("BroadcastArgs", s0=[2, 1, 0], s1=[3, 1]),
    row("BroadcastArgs", s0=[2], s1=[3]).fails(),
    row("BroadcastGradientArgs", s0=[2, 1, 1, 5], s1=[3, 1, 1]),
    row("BroadcastGradientArgs", s0=[1, 2], s1=[1, 2]),
    row("BroadcastGradientArgs", s0=np.int64([]), s1=np.int64([1, 0])),
    row("ConcatOffset", concat_dim=-1, shape=[[2, 3], [2, 5], [2, 1]]),
    row("ConcatOffset", concat_dim=0, shape=[[2, 3], [2, 5]]).fails(),
)


def test_shape_arithmetic_stays_known_in_a_trace():
    def flatten(x):
        shape = raw_ops.Shape(input=x)
        batch = raw_ops.StridedSlice(input=shape, begin=[0], end=[1], strides=[1], shrink_axis_mask=1)
        return raw_ops.Reshape(tensor=x, shape=raw_ops.Pack(values=[batch, -1]))

    assert jax.jit(flatten)(floats(2, 3, 4)).shape == (2, 12)
