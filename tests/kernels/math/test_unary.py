import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops import raw_ops

from oracle import assert_same, bfloat16, floats, ints, row, table

x, unit, z = floats(5), floats(5, low=0.1, high=0.9), floats(4, dtype=np.complex64)
halves = np.float32([-2.5, -0.5, 0, 0.5, 1.5, 2.4, np.inf, np.nan])

test_smooth = table(
    *[row(op, x=x) for op in ["Neg", "Square", "Inv", "Reciprocal", "Exp", "Expm1", "Sin", "Cos", "Tan"]],
    *[row(op, x=x) for op in ["Atan", "Sinh", "Cosh", "Tanh", "Asinh"]],
    *[row(op, x=unit) for op in ["Sqrt", "Log", "Log1p", "Asin", "Acos", "Atanh"]],
    row("Acosh", x=unit + 1),
    row("Rsqrt", x=unit).grad(),
    row("Sigmoid", x=np.float32([-100, -1, 0, 100])).grad(),
    row("Sigmoid", x=x.astype(bfloat16)),
    row("Tanh", x=z).grad(),
)

test_corners = table(
    *[row(op, x=halves) for op in ["Floor", "Ceil", "Rint", "Round", "Sign"]],
    row("Round", x=ints(3)),
    row("Sign", x=np.complex64([0, 3 - 4j])),
    row("Abs", x=np.float32([-1, 0, 2])).grad(),
    row("Abs", x=np.int8([-128, -1])),
)

test_gradient_ops = table(
    *[row(op, y=z, dy=z[::-1]) for op in ["TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "InvGrad"]],
    row("ReciprocalGrad", y=x, dy=unit).grad(),
    row("SqrtGrad", y=np.float32([0, 0]), dy=np.float32([0, 1])),
    row("TanhGrad", y=x, dy=x[:2]).fails(),
)


@pytest.mark.parametrize("op", ["Sqrt", "Rsqrt", "Reciprocal"])
def test_a_pole_that_is_masked_out_spoils_no_gradient(op):
    def masked(ops, x):
        return getattr(ops, op)(x=x) * np.float32([0, 1])

    point, variable = np.float32([0, 4]), tf.Variable([0.0, 4.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = masked(tf.raw_ops, variable)
        slope = inner.gradient(y, variable)
    gradient = jax.grad(lambda x: masked(raw_ops, x).sum())
    assert_same(jax.jit(jax.vmap(gradient))(point[None])[0], slope)
    assert_same(jax.jit(jax.jacfwd(gradient))(point)[1, 1], outer.gradient(slope, variable)[1])
