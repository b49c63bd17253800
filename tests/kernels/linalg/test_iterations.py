"""The decompositions that devices other than the CPU use."""

import jax
import numpy as np
import pytest

from jaxops.kernels.linalg.iterations import jacobi_svd, schur_eig

from oracle import assert_same, floats


def _awkward(size, dtype):
    """Random, of rank 1, zero, a cycle, a Jordan block, tiny and huge."""
    a, eye = floats(size, size, dtype=dtype), np.eye(size)
    kinds = [a, np.outer(a[0], a[1]), a * 0, np.roll(eye, 1, 0), eye + np.eye(size, k=1), a * 1e-25, a * 1e25]
    return np.stack(kinds).astype(dtype)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "full"),
    [(7, 5, np.float32, True), (6, 6, np.complex128, False), (2, 1, np.float32, False)],
)
def test_svd(rows, columns, dtype, full):
    batch = _awkward(rows, dtype)[..., :columns]
    with jax.enable_x64(True):
        results = map(np.asarray, jax.jit(jax.vmap(lambda a: jacobi_svd(a, full)))(batch))
    for a, u, s, v in zip(batch, *results):
        scale = np.abs(a).max() or 1
        assert_same(s / scale, np.linalg.svd(a / scale, compute_uv=False))
        assert_same((u[:, :columns] * s) @ v.T.conj() / scale, a / scale)
        assert_same(u.T.conj() @ u, np.eye(rows if full else columns, dtype=dtype))
        assert_same(v.T.conj() @ v, np.eye(columns, dtype=dtype))


@pytest.mark.parametrize(("size", "dtype"), [(9, np.float32), (6, np.complex128), (2, np.float64)])
def test_eig(size, dtype):
    batch = _awkward(size, dtype)
    with jax.enable_x64(True):
        results = map(np.asarray, jax.jit(jax.vmap(schur_eig))(batch))
    for a, values, vectors in zip(batch, *results):
        scale = np.abs(a).max() or 1
        assert_same(a / scale @ vectors, vectors * (values / scale))
        assert_same(np.linalg.norm(vectors, axis=0), np.ones(size, values.real.dtype))
        distances = np.abs(np.linalg.eigvals(a / scale)[:, None] - values / scale)
        assert distances.min(1).max() < 1e-4
