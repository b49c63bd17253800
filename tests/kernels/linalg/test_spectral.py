"""The vectors' phases are arbitrary, so these compare what does not depend on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import assert_same, floats, row, table

A, Z = floats(2, 3, 3, dtype=np.float64), floats(2, 3, 3, dtype=np.complex128)


def _values(op, unused, **attrs):
    """TensorFlow leaves the outputs that it does not compute as uninitialised scalars."""
    return lambda x: [getattr(tf.raw_ops, op)(input=x, **attrs)[0], *[tf.zeros((), x.dtype)] * unused]


_EIGH, _SVD = _values("SelfAdjointEigV2", 1, compute_v=False), _values("Svd", 2, compute_uv=False)

test_values = table(
    row("SelfAdjointEigV2", input=Z, compute_v=False).like(_EIGH),
    row("SelfAdjointEigV2", input=np.float32(A), compute_v=False).like(_EIGH).grad(),
    row("SelfAdjointEigV2", input=A * np.nan).fails(),
    row("SelfAdjointEigV2", input=floats(0, 0)),
    row("BatchSelfAdjointEigV2", input=A, compute_v=False).like(_EIGH),
    row("SelfAdjointEig", input=np.diag(np.float32([2, 3, 1]))),
    row("BatchSelfAdjointEig", input=np.diag(np.float32([2, 3, 1]))[None]),
    row("Eig", input=Z, compute_v=False, Tout=Z.dtype).like(_values("Eig", 1, Tout=tf.complex128)).grad(),
    row("Eig", input=A * np.nan, Tout=Z.dtype).fails(),
    row("Eig", input=floats(0, 0), Tout=np.complex64),
    row("Svd", input=floats(2, 4), compute_uv=False).like(_SVD).grad(),
    row("Svd", input=np.float32([[1, np.inf], [0, 1]])),
    row("Svd", input=floats(0, 2), full_matrices=True),
    row("BatchSvd", input=A, compute_uv=False).like(_SVD),
)


@pytest.mark.parametrize(
    ("op", "a", "attrs"),
    [
        ("SelfAdjointEigV2", Z, {}),
        ("SelfAdjointEigV2", np.eye(3), {}),
        ("Eig", Z, {"Tout": np.complex128}),
        ("Svd", Z[:, :2], {}),
        ("Svd", A[..., :2], {"full_matrices": True}),
    ],
)
def test_vectors_and_their_gradients(op, a, attrs):
    def loss(ops, xp, x):
        parts = [xp.abs(part) ** 2 for part in getattr(ops, op)(input=x, **attrs)]
        total = tf.reduce_sum if xp is tf else jnp.sum
        return sum(total(part * floats(*part.shape, dtype=np.float64)) for part in parts)

    x = tf.constant(a)
    with tf.GradientTape() as tape:
        tape.watch(x)
        want = loss(tf.raw_ops, tf, x)
    with jax.enable_x64(True):
        got, gradient = jax.jit(jax.value_and_grad(lambda x: loss(jaxops.raw_ops, jnp, x)))(a)
    assert_same(got, want)
    assert_same(np.conj(gradient), tape.gradient(want, x))


@pytest.mark.parametrize(
    ("op", "attrs"), [("Svd", {}), ("Eig", {"Tout": np.complex64}), ("MatrixSquareRoot", {})]
)
def test_the_tpu_gets_the_portable_path(op, attrs):
    with jax.enable_x64(True):
        traced = jax.jit(lambda x: getattr(jaxops.raw_ops, op)(input=x, **attrs)).trace(np.float32(A))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text
    assert "lapack" not in text and "@Eigh" not in text
