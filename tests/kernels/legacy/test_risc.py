"""TensorFlow runs no Risc op, so each is compared with the ordinary op that it names."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import raw_ops

from oracle import assert_same, built, floats, row, table, tf1

X, Y, POSITIVE = floats(2, 3), floats(2, 3, seed=1), floats(2, 3, low=0.5)
Z, IMAGE, SQUARE = floats(2, 3, dtype=np.complex64), floats(1, 5, 5, 2), np.float32([[4, 1], [1, 3]])
P, Q = np.array([True, True, False]), np.array([True, False, False])
UNARY = {"Abs": tf.abs, "Ceil": tf.math.ceil, "Cos": tf.cos, "Exp": tf.exp, "Floor": tf.floor}
UNARY |= {"IsFinite": tf.math.is_finite, "Neg": tf.negative, "Sign": tf.sign}
BINARY = {"Add": tf.add, "Div": tf.divide, "Max": tf.maximum, "Min": tf.minimum, "Mul": tf.multiply}
BINARY |= {"Rem": tf.truncatemod, "Sub": tf.subtract}
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 1, 1]}

test_risc = table(
    *(row(f"Risc{name}", x=X).like(twin) for name, twin in UNARY.items()),
    *(row(f"Risc{name}", x=X, y=Y).like(twin) for name, twin in BINARY.items()),
    row("RiscLog", x=POSITIVE).like(tf.math.log),
    row("RiscPow", x=POSITIVE, y=Y).like(tf.pow).grad(),
    row("RiscUnary", x=X, op_type="ABL").like(tf.abs),
    row("RiscBinaryArithmetic", x=X, y=Y, op_type="MIN").like(tf.minimum),
    row("RiscBinaryComparison", x=X, y=Y, op_type="GE").like(tf.greater_equal),
    row("RiscLogicalAnd", x=P, y=Q).like(tf.logical_and),
    row("RiscLogicalOr", x=P, y=Q).like(tf.logical_or),
    row("RiscLogicalNot", x=P).like(tf.logical_not),
    row("RiscReal", input=Z).like(tf.math.real),
    row("RiscImag", input=Z).like(tf.math.imag),
    row("RiscFft", input=Z).like(tf.signal.fft),
    row("RiscBitcast", x=X, DstT=np.int32).like(lambda x: tf.bitcast(x, tf.int32)),
    row("RiscCast", x=X, DstT=np.int32).like(lambda x: tf.cast(x, tf.int32)),
    row("RiscBroadcast", input=X, shape=[2, 2, 3]).like(tf.broadcast_to),
    row("RiscCholesky", input=SQUARE).like(tf.linalg.cholesky),
    row("RiscTriangularSolve", matrix=SQUARE, rhs=X).like(tf.linalg.triangular_solve),
    row("RiscConcat", values=[X, Y], axis=1).like(tf.concat),
    row("RiscDot", a=X, b=Y, transpose_b=True).like(lambda a, b: a @ tf.transpose(b)),
    row("RiscGather", params=X, indices=[2, 0], axis=1).like(lambda x, at, axis: tf.gather(x, at, axis=axis)),
    row("RiscPad", input=X, paddings=[[1, 0], [0, 2]], constant_values=7.0).like(
        lambda x, paddings, fill: tf.pad(x, paddings, constant_values=fill)
    ),
    row("RiscReduce", tensor=X, axis=[1], reduce_type="MEAN").like(tf.reduce_mean),
    row("RiscReduce", tensor=X, axis=0, reduce_type="SUM").like(tf.reduce_sum),
    row("RiscReshape", tensor=X, shape=[3, -1]).like(tf.reshape),
    row("RiscReverse", tensor=X, axis=[1]).like(tf.reverse),
    row("RiscScatter", indices=[[2], [0]], updates=X, shape=[4, 3]).like(tf.scatter_nd),
    row("RiscShape", input=X).like(tf.shape),
    row("RiscSlice", input=X, begin=[1, 1], size=[1, 2]).like(tf.slice),
    row("RiscSort", input=X, axis=0, direction="DESCENDING").like(lambda x, _: tf.sort(x, 0, "DESCENDING")),
    row("RiscSqueeze", input=IMAGE).like(tf.squeeze),
    row("RiscTranspose", x=X, perm=[1, 0]).like(tf.transpose),
    row(
        "RiscConv", input=IMAGE, filter=floats(2, 2, 2, 3), strides=[1, 2, 1, 1], dilations=[1, 1, 2, 1]
    ).like(lambda x, w: tf.nn.conv2d(x, w, 1, "VALID", dilations=[1, 2])[:, ::2]),
    row("RiscPool", value=IMAGE, pooling_type="AVG", **WINDOW).like(
        lambda x: tf.nn.avg_pool(x, padding="VALID", **WINDOW)
    ),
    row("RiscPool", value=IMAGE, pooling_type="MAX", **WINDOW).like(
        lambda x: tf.nn.max_pool(x, padding="VALID", **WINDOW)
    ),
)


def test_operands_are_not_broadcast():
    with pytest.raises(jaxops.errors.InvalidArgumentError, match="shape"):
        raw_ops.RiscAdd(x=X, y=X[:1])


def test_random_uniform_draws_the_stream_of_its_seed():
    for _ in range(2):
        wanted = raw_ops.RandomUniform(shape=[2, 3], dtype=np.float32, seed=731)
        assert_same(raw_ops.RiscRandomUniform(shape=[2, 3], seed=731), wanted)


@pytest.mark.parametrize("mode", [lambda f: f, jax.jit])
def test_condition_and_while(mode):
    def f(x):
        (grown,) = raw_ops.RiscWhile(input=[x], cond=lambda x: [x < 10], body=lambda x: [x * 2])
        branches = {"func_true": lambda x: [-x], "func_false": lambda x: [x + 1], "DstT": np.float32}
        return raw_ops.RiscCondition(pred=x > 2, input_true=grown, input_false=x, **branches)

    assert [mode(f)(np.float32(x)) for x in (3, 1)] == [-12, 2]


def test_a_check_inside_a_loop_reaches_the_session():
    def build():
        def traced(f):
            concrete = tf.function(f, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
            concrete.add_to_graph()
            return tf1.AttrValue(func={"name": concrete.name})

        x = tf1.placeholder(tf.int32, [])
        attrs = {"cond": traced(lambda x: x < 5), "body": traced(lambda x: x + 3 // x)}
        attrs["T"] = tf1.AttrValue(list={"type": [tf.int32.as_datatype_enum]})
        return x, tf1.get_default_graph().create_op("RiscWhile", [x], [tf.int32], attrs=attrs).outputs[0]

    graph, (x, y) = built(build)
    with jaxops.Session(graph) as session:
        assert session.run(y, {x: 7}) == 7
        with pytest.raises(jaxops.errors.InvalidArgumentError, match="zero"):
            session.run(y, {x: 0})
