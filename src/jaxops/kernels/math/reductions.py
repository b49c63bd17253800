"""Reductions over axes."""

import math
import operator

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.kernels import Array, NumPyLike, Static, kernel, require
from jaxops.kernels.array.arguments import index_dtype
from jaxops.kernels.matching import nonempty
from jaxops.kernels.math.arithmetic import truncated_quotient
from jaxops.kernels.math.derivatives import derivatives
from jaxops.kernels.math.numbers import bounds, is_complex, is_integer, widened
from jaxops.kernels.symbols import as_number, is_symbolic, larger, smaller, surely_at_most
from jaxops.kernels.traits import REDUCES
from jaxops.kernels.values import device_dtype


def _normalized(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is not in [{-rank}, {rank})")
    return axis % rank


def single_axis(axis: np.ndarray, x: Array) -> int:
    """An input that names one axis of x, as a number from 0."""
    require(axis.ndim == 0, f"the axis must be a scalar, not of shape {list(axis.shape)}")
    return _normalized(int(axis), x.ndim)


def _axes(indices: np.ndarray, x: Array) -> tuple[int, ...]:
    axes = tuple(_normalized(axis, x.ndim) for axis in indices.ravel().tolist())
    require(len(set(axes)) == len(axes), f"the axes {list(axes)} name a dimension twice")
    return axes


@kernel("Sum", traits=REDUCES, on_sizes=operator.add)
def reduce_sum(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    x = widened(input)
    return xp.sum(x, _axes(reduction_indices, x), x.dtype, keepdims=keep_dims)


@kernel("Prod", traits=REDUCES, on_sizes=operator.mul)
def reduce_prod(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    x, axes = widened(input), _axes(reduction_indices, input)

    def product(x: Array) -> Array:
        return xp.prod(x, axes, x.dtype, keepdims=keep_dims)

    def slope(tangent: Array, result: Array, x: Array) -> Array:  # JAX's own takes no symbolic sizes
        factors, zeros_besides = jnp.where(x == 0, 1, x), (x == 0).sum(axes, keepdims=True) - (x == 0)
        others = jnp.where(zeros_besides > 0, 0, factors.prod(axes, keepdims=True) / factors)
        return jnp.sum(tangent * others, axes, keepdims=keep_dims)

    return derivatives(slope)(product)(x) if is_symbolic(*x.shape) else product(x)


@kernel("Max", traits=REDUCES, on_sizes=larger)
def reduce_max(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    initial = None if surely_at_most(1, input.size) else bounds(input.dtype)[0]
    return xp.max(input, _axes(reduction_indices, input), keepdims=keep_dims, initial=initial)


@kernel("Min", traits=REDUCES, on_sizes=smaller)
def reduce_min(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    initial = None if surely_at_most(1, input.size) else bounds(input.dtype)[1]
    return xp.min(input, _axes(reduction_indices, input), keepdims=keep_dims, initial=initial)


@kernel("All", traits=REDUCES)
def reduce_all(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    return xp.all(input, _axes(reduction_indices, input), keepdims=keep_dims)


@kernel("Any", traits=REDUCES)
def reduce_any(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    return xp.any(input, _axes(reduction_indices, input), keepdims=keep_dims)


def _integer_mean(x: Array, axes: tuple[int, ...], count: int, xp: NumPyLike) -> Array:
    """TensorFlow sums in 64 bits and rounds toward zero."""
    wide = np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
    if xp is np or device_dtype(wide) == wide:
        return truncated_quotient(xp.sum(x, axes, wide, keepdims=True), as_number(count, wide))
    # In 32 bits the sum wraps, but its distance from a float estimate does not.
    narrow = device_dtype(wide)
    count = as_number(count, np.int32) if is_symbolic(count) else count
    estimate = jnp.mean(x, axes, np.float32, keepdims=True).astype(narrow)
    excess = (jnp.sum(x, axes, narrow, keepdims=True) - estimate * count).astype(np.int32)
    floor = estimate + (excess // count).astype(narrow)
    return floor + ((floor < 0) & (excess % count != 0)).astype(narrow)


@kernel("Mean", traits=REDUCES)
def reduce_mean(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    axes = _axes(reduction_indices, input)
    count = math.prod(input.shape[axis] for axis in axes)
    if not is_integer(input):
        total = xp.sum(widened(input), axes, keepdims=keep_dims)
        return total / as_number(count, total.dtype)
    mean = _integer_mean(input, axes, larger(count, 1), xp)
    return mean if keep_dims else xp.squeeze(mean, axes)


@kernel("EuclideanNorm", traits=REDUCES)
def euclidean_norm(input: Array, reduction_indices: Static, *, keep_dims: bool, xp: NumPyLike) -> Array:
    x = widened(input)
    squares = (x * xp.conj(x)).real if is_complex(x) else x * x
    total = reduce_sum(squares, reduction_indices, keep_dims=keep_dims, xp=xp)
    return xp.where(total == 0, 0, xp.sqrt(xp.where(total == 0, 1, total)))  # with a gradient of 0 at 0


def _without_nan(x: Array, filler: float, xp: NumPyLike) -> Array:
    """TensorFlow's search passes over NaN, where NumPy's and JAX's stops at it."""
    return x if x.dtype.kind in "biu" else xp.where(xp.isnan(x), x.dtype.type(filler), x)


def _searched_axis(dimension: np.ndarray, x: Array) -> int:
    axis = single_axis(dimension, x)
    require(x.shape[axis], f"axis {axis} of shape {list(x.shape)} is empty")
    return axis


@kernel("ArgMax", traits=REDUCES)
def arg_max(input: Array, dimension: Static, *, xp: NumPyLike) -> Array:
    x, axis = _without_nan(input, -np.inf, xp), _searched_axis(dimension, input)
    return np.argmax(x, axis) if xp is np else lax.argmax(nonempty(x, axis), axis, index_dtype(x.shape[axis]))


@kernel("ArgMin", traits=REDUCES)
def arg_min(input: Array, dimension: Static, *, xp: NumPyLike) -> Array:
    x, axis = _without_nan(input, np.inf, xp), _searched_axis(dimension, input)
    return np.argmin(x, axis) if xp is np else lax.argmin(nonempty(x, axis), axis, index_dtype(x.shape[axis]))
