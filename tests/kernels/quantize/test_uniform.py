import jax
import numpy as np
from tensorflow.core.util.quantization import uniform_quant_ops_attr_pb2

from jaxops import raw_ops

from oracle import floats, ints, row, table

WORDS = ints(8, 3, low=-5000, high=5000)
LHS, RHS = (ints(*shape, dtype=np.int8, low=-128, high=128) for shape in [(4, 5), (5, 3)])
IMAGES, FILTER = (ints(*shape, dtype=np.int8, low=-128, high=128) for shape in [(2, 3, 4, 2), (2, 3, 1, 4)])
NHWC = uniform_quant_ops_attr_pb2.UniformQuantizedConvolutionDimensionNumbersAttr(
    input_feature_dimension=3,
    input_spatial_dimensions=[1, 2],
    kernel_input_feature_dimension=2,
    kernel_output_feature_dimension=3,
    kernel_spatial_dimensions=[0, 1],
    output_feature_dimension=3,
    output_spatial_dimensions=[1, 2],
).SerializeToString()


def affine(prefix, channels=0, axis=-1, bits=8):
    shape, seed = (channels,) if channels else (), len(prefix)
    named = {
        "scales": floats(*shape, low=0.01, high=0.3, seed=seed),
        "zero_points": ints(*shape, low=-9, seed=seed),
        "quantization_axis": axis,
        "quantization_min_val": -(2 ** (bits - 1)),
        "quantization_max_val": 2 ** (bits - 1) - 1,
    }
    return {prefix + name: value for name, value in named.items()}


DOT = {"lhs": LHS, "rhs": RHS, **affine("lhs_"), **affine("rhs_", 3, 1), "Tin": "qint8", "Tout": "qint32"}
DOT |= affine("output_", bits=12)
HYBRID = {"Trhs": "qint8", "Tout": "float32"}
# The first row is all zero, and the zero points of the others lie between two codes.
EXAMPLES = np.float32([[0] * 5, [-1, 1, 0.3, 0, 0.1], [-127.5, 127.5, 3, 0, 9], [-0.5, 254.5, 7, 0, 9]])

test_uniform = table(
    row("UniformQuantize", input=floats(8, 3) * 9, **affine("", 3, 1), Tout="qint8"),
    row("UniformQuantize", input=floats(8, 3), **affine("", 3, 0), Tout="qint8").fails(),
    row("UniformDequantize", input=WORDS, **affine("", 8, 0, 32), Tin="qint32", Tout="float32"),
    row(
        "UniformRequantize",
        input=WORDS // 50,
        **affine("input_", bits=32),
        **affine("output_", 3, 1),
        Tin="qint32",
        Tout="qint8",
    ),
    row(
        "UniformQuantizedAdd",
        lhs=WORDS,
        rhs=WORDS[0],
        **affine("lhs_", 3, 1, 32),
        **affine("rhs_", 3, 0, 32),
        **affine("output_", 3, 1, 14),
        T="qint32",
    ),
    row(
        "UniformQuantizedClipByValue",
        operand=WORDS,
        min=np.int32([-99, 0, 9]),
        max=np.int32([99, 900, 0]),
        **affine("", 3, 1, 32),
        T="qint32",
    ),
    row("UniformQuantizedDot", **DOT),
    row("UniformQuantizedDot", **DOT | {"lhs_scales": np.float32(0)}).fails(),
    row("UniformQuantizedDotHybrid", lhs=EXAMPLES, rhs=RHS, **affine("rhs_", 3, 1), **HYBRID),
    row(
        "UniformQuantizedConvolution",
        **DOT | {"lhs": IMAGES, "rhs": FILTER} | affine("rhs_", 4, 3),
        padding="SAME",
        window_strides=[2, 1],
        lhs_dilation=[1, 2],
        rhs_dilation=[2, 1],
        feature_group_count=2,
        dimension_numbers=NHWC,
    ),
    row(
        "UniformQuantizedConvolutionHybrid",
        lhs=floats(4, 3, 2, 4),
        rhs=FILTER,
        **affine("rhs_"),
        **HYBRID,
        padding="EXPLICIT",
        explicit_padding=[1, 0, 2, 1],
        batch_group_count=2,
    ),
)


def test_a_stochastic_cast_is_unbiased_and_saturates():
    @jax.jit
    def cast(seed):
        key, counter = raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        x = np.float32([[2.25, -0.1, 7, 300, -np.inf, np.nan]] * 2000)
        return raw_ops.StochasticCastToInt(input=x, key=key, counter=counter, alg=1, Tout=np.int8)

    first, second = (np.asarray(cast(np.int32([n, 2]))) for n in range(2))
    assert [np.unique(column).tolist() for column in first.T] == [[2, 3], [-1, 0], [7], [127], [-128], [0]]
    np.testing.assert_allclose(first.mean(0)[:2], [2.25, -0.1], atol=0.03)
    assert (first != second).any()
