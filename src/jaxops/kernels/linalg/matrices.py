"""Small operations on batches of matrices, and checks of their shapes."""

import jax.numpy as jnp

from jaxops.kernels import Array, require
from jaxops.kernels.array.arguments import require_rank
from jaxops.kernels.math.numbers import widened


def matrices(x: Array, name: str = "input") -> Array:
    """A batch of matrices, in a type that can be factored."""
    require_rank(x, name, 2)
    return widened(x)


def square(x: Array, name: str = "input") -> Array:
    x = matrices(x, name)
    require(x.shape[-1] == x.shape[-2], f"{name} must hold square matrices, but has shape {list(x.shape)}")
    return x


def adjoint_of(x: Array) -> Array:
    return x.mT.conj()


def diagonal(x: Array) -> Array:
    return jnp.diagonal(x, 0, -2, -1)


def identity_like(x: Array) -> Array:
    return jnp.eye(x.shape[-1], dtype=x.dtype)


def safe_reciprocal(x: Array) -> Array:
    """1 / x, but 0 at 0: how TensorFlow keeps gradients finite at repeated eigenvalues."""
    return x / (x * x + 1e-20)


def reciprocal_gaps(values: Array) -> Array:
    """The matrix of 1 / (values[j] - values[i])."""
    return safe_reciprocal(values[..., None, :] - values[..., :, None])


def phase(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.sign(x))
