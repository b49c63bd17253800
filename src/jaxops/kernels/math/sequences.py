"""Evenly spaced numbers."""

import math

from jaxops import limits
from jaxops.kernels import Array, NumPyLike, Static, kernel, require
from jaxops.kernels.math.numbers import is_integer


def _scalar(name: str, value: Array) -> Array:
    require(value.shape in ((), (1,)), f"{name} must be a scalar, not of shape {list(value.shape)}")
    return value.reshape(())


@kernel("Range")
def arange(start: Static, limit: Static, delta: Static, *, xp: NumPyLike) -> Array:
    start, limit, delta = _scalar("start", start), _scalar("limit", limit), _scalar("delta", delta)
    require(delta != 0, "delta must not be 0")
    require(
        start <= limit if delta > 0 else start >= limit,
        f"steps of {delta} do not lead from {start} to {limit}",
    )
    if is_integer(start):
        size = float(-((int(start) - int(limit)) // int(delta)))
    else:
        size = abs(float((limit - start) / delta))
    require(size < 2**63, f"a range from {start} to {limit} in steps of {delta} is too long")
    limits.check_tensor_size([math.ceil(size)], start.dtype.itemsize)
    return start + xp.arange(math.ceil(size)).astype(start.dtype) * delta


@kernel("LinSpace")
def lin_space(start: Array, stop: Array, num: Static, *, xp: NumPyLike) -> Array:
    require(start.ndim == stop.ndim == num.ndim == 0, "start, stop and num must be scalars")
    require(num > 0, f"num must be positive, not {num}")
    steps = int(num) - 1
    if not steps:
        return start[None]
    limits.check_tensor_size([steps + 1], start.dtype.itemsize)
    return xp.append(start + xp.arange(steps, dtype=start.dtype) * ((stop - start) / steps), stop)
