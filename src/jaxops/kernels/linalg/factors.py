"""The Cholesky, LU and QR factorisations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.kernels import Array, check, kernel
from jaxops.kernels.array.arguments import require_same_shape
from jaxops.kernels.linalg.matrices import adjoint_of, diagonal, identity_like, matrices, square


@jax.jit
def hermitian(a: Array) -> Array:
    """The Hermitian matrices that have these lower triangles."""
    below = jnp.tril(a, -1)
    return below + adjoint_of(below) + jnp.where(identity_like(a).astype(bool), a.real, 0)


# Only the lower triangle is read, yet TensorFlow shares the gradient between both.
_symmetrically = jax.custom_jvp(hermitian)
_symmetrically.defjvps(lambda change, _, a: (change + adjoint_of(change)) / 2)


@kernel("Cholesky", "BatchCholesky")
def cholesky(input: Array) -> Array:
    """A matrix that is not positive definite gives NaN."""
    return lax.linalg.cholesky(_symmetrically(square(input)), symmetrize_input=False)


@kernel("CholeskyGrad", "BatchCholeskyGrad")
def cholesky_grad(l: Array, grad: Array) -> Array:
    l = jnp.tril(square(l, "l"))
    require_same_shape(grad.shape, l.shape, "grad")
    middle = hermitian(l.mT @ jnp.tril(grad)) / 2
    right = lax.linalg.triangular_solve(l, middle, left_side=False, lower=True)
    return lax.linalg.triangular_solve(l, right, left_side=True, lower=True, transpose_a=True)


@jax.jit
def _complex_lu(a: Array) -> tuple[Array, Array]:
    """LAPACK ranks complex pivots by |re| + |im|, and TensorFlow by modulus."""
    index = jnp.arange(len(a))

    def eliminate(at: Array, state: Any) -> Any:
        pivot = jnp.argmax(jnp.where(index >= at, jnp.abs(state[0][:, at]), -1))
        a, order = (x.at[at].set(x[pivot]).at[pivot].set(x[at]) for x in state)
        column = jnp.where(index > at, a[:, at] / jnp.where(a[at, at] == 0, 1, a[at, at]), 0)
        a -= jnp.outer(column, jnp.where(index > at, a[at], 0))
        return a.at[:, at].set(jnp.where(index > at, column, a[:, at])), order

    return lax.fori_loop(0, len(a), eliminate, (a, index))


def check_invertible(pivots: Array) -> None:
    check((pivots != 0).all(-1), "matrix{at} is not invertible")


@kernel("Lu")
def lu(input: Array) -> tuple[Array, Array]:
    a = square(input)
    if a.dtype.kind == "c" and a.size:
        packed, order = jnp.vectorize(_complex_lu, signature="(n,n)->(n,n),(n)")(a)
    else:
        packed, _, order = lax.linalg.lu(a)
    check_invertible(diagonal(packed))
    return packed, order


@kernel("Qr")
def qr(input: Array, *, full_matrices: bool) -> tuple[Array, Array]:
    a = matrices(input)
    rows, columns = a.shape[-2:]
    if rows >= columns:
        return lax.linalg.qr(a, full_matrices=full_matrices and rows > columns)
    # The leading square decides Q, and has a derivative in every version of JAX.
    q, r = lax.linalg.qr(a[..., :rows], full_matrices=False)
    return q, jnp.concatenate([r, adjoint_of(q) @ a[..., rows:]], -1)
