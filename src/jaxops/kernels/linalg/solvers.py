"""Dense linear systems and inverses."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.kernels import Array, Offset, check, kernel
from jaxops.kernels.array.arguments import require_rank, require_same_shape
from jaxops.kernels.linalg.factors import check_invertible
from jaxops.kernels.linalg.matrices import adjoint_of, diagonal, identity_like, matrices, square
from jaxops.kernels.linalg.spectral import pseudo_inverse


@jax.jit
def _solve(a: Array, b: Array) -> tuple[Array, Array]:
    """The solution and the pivots, from one factorisation: the compiler merges the two."""
    return jnp.linalg.solve(a, b), diagonal(lax.linalg.lu(lax.stop_gradient(a))[0])


@kernel("MatrixSolve", "BatchMatrixSolve")
def solve(matrix: Array, rhs: Array, *, adjoint: bool) -> Array:
    a, b = square(matrix, "matrix"), matrices(rhs, "rhs")
    require_same_shape(b.shape, a.shape[:-1] + b.shape[-1:], "rhs")
    if not b.size:
        return b
    solution, pivots = _solve(adjoint_of(a) if adjoint else a, b)
    check_invertible(pivots)
    return solution


@kernel("MatrixInverse", "BatchMatrixInverse")
def inverse(input: Array, *, adjoint: bool) -> Array:
    return solve(input, jnp.broadcast_to(identity_like(square(input)), input.shape), adjoint=adjoint)


def broadcast_batches(a: Array, b: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)]


@kernel("MatrixTriangularSolve", "BatchMatrixTriangularSolve")
def triangular_solve(matrix: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    a, b = broadcast_batches(square(matrix, "matrix"), matrices(rhs, "rhs"))
    return lax.linalg.triangular_solve(
        a, b, left_side=True, lower=lower, transpose_a=adjoint, conjugate_a=adjoint
    )


@kernel("MatrixSolveLs", "BatchMatrixSolveLs")
def least_squares(matrix: Array, rhs: Array, l2_regularizer: Offset, *, fast: bool) -> Array:
    a, b = matrices(matrix, "matrix"), matrices(rhs, "rhs")
    require_same_shape(b.shape, a.shape[:-1] + b.shape[-1:], "rhs")
    require_rank(l2_regularizer, "l2_regularizer", 0, 0)
    check(l2_regularizer >= 0, "l2_regularizer = {} is negative", l2_regularizer)
    if not (fast and a.size and b.size):
        return pseudo_inverse(a) @ b  # TensorFlow ignores the regulariser here too
    tall = a.shape[-2] >= a.shape[-1]
    gram = adjoint_of(a) @ a if tall else a @ adjoint_of(a)
    gram += lax.stop_gradient(l2_regularizer.astype(a.real.dtype)) * identity_like(gram)
    factor = jnp.linalg.cholesky(gram)
    check(
        (diagonal(factor).real > 0).all(-1) | jnp.isnan(gram).any((-2, -1)),
        "matrix{at} is rank deficient or ill-conditioned; set fast=False, or raise l2_regularizer",
    )
    solution = adjoint_of(a) @ b if tall else b
    for adjoint in (False, True):
        solution = triangular_solve(factor, solution, lower=True, adjoint=adjoint)
    return solution if tall else adjoint_of(a) @ solution
