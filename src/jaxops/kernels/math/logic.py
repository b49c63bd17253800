"""Comparisons, boolean and bitwise operations, and selection."""

import numpy as np

from jaxops.kernels import Array, NumPyLike, kernel, require

kernel("Less")(lambda x, y, *, xp: xp.less(x, y))
kernel("LessEqual")(lambda x, y, *, xp: xp.less_equal(x, y))
kernel("Greater")(lambda x, y, *, xp: xp.greater(x, y))
kernel("GreaterEqual")(lambda x, y, *, xp: xp.greater_equal(x, y))
kernel("LogicalAnd")(lambda x, y, *, xp: xp.logical_and(x, y))
kernel("LogicalOr")(lambda x, y, *, xp: xp.logical_or(x, y))
kernel("LogicalNot")(lambda x, *, xp: xp.logical_not(x))
kernel("IsNan")(lambda x, *, xp: xp.isnan(x))
kernel("IsInf")(lambda x, *, xp: xp.isinf(x))
kernel("IsFinite")(lambda x, *, xp: xp.isfinite(x))
kernel("BitwiseAnd")(lambda x, y, *, xp: xp.bitwise_and(x, y))
kernel("BitwiseOr")(lambda x, y, *, xp: xp.bitwise_or(x, y))
kernel("BitwiseXor")(lambda x, y, *, xp: xp.bitwise_xor(x, y))
kernel("Invert")(lambda x, *, xp: xp.invert(x))
kernel("SelectV2")(lambda condition, t, e, *, xp: xp.where(condition, t, e))


def _broadcastable(x: Array, y: Array) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1]))


@kernel("Equal")
def equal(x: Array, y: Array, *, incompatible_shape_error: bool, xp: NumPyLike) -> Array:
    return xp.equal(x, y) if incompatible_shape_error or _broadcastable(x, y) else np.False_


@kernel("NotEqual")
def not_equal(x: Array, y: Array, *, incompatible_shape_error: bool, xp: NumPyLike) -> Array:
    return xp.not_equal(x, y) if incompatible_shape_error or _broadcastable(x, y) else np.True_


@kernel("ApproximateEqual")
def approximate_equal(x: Array, y: Array, *, tolerance: float, xp: NumPyLike) -> Array:
    require(x.shape == y.shape, f"x and y must have one shape, not {list(x.shape)} and {list(y.shape)}")
    return xp.abs(x - y) <= tolerance


@kernel("Select")
def select(condition: Array, t: Array, e: Array, *, xp: NumPyLike) -> Array:
    require(t.shape == e.shape, f"t and e must have one shape, not {list(t.shape)} and {list(e.shape)}")
    require(
        condition.shape in ((), t.shape[:1], t.shape),
        f"the condition must be a scalar, or have the shape {list(t.shape)} or its first dimension, "
        f"not {list(condition.shape)}",
    )
    return xp.where(condition.reshape(condition.shape + (1,) * (t.ndim - condition.ndim)), t, e)


def _shift_count(y: Array, xp: NumPyLike) -> Array:
    return xp.clip(y, 0, 8 * y.dtype.itemsize - 1)


kernel("LeftShift")(lambda x, y, *, xp: xp.left_shift(x, _shift_count(y, xp)))
kernel("RightShift")(lambda x, y, *, xp: xp.right_shift(x, _shift_count(y, xp)))


@kernel("PopulationCount")
def population_count(x: Array, *, xp: NumPyLike) -> Array:
    # Of a signed number, NumPy counts the bits of the absolute value.
    return xp.bitwise_count(x.astype(f"uint{8 * x.dtype.itemsize}"))
