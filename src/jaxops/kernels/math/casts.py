"""Conversions between element types, and between complex numbers and their parts."""

import functools
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jaxops.errors import UnimplementedError
from jaxops.kernels import Array, NumPyLike, is_known, kernel, namespace, require
from jaxops.kernels.math.derivatives import derivatives
from jaxops.kernels.math.numbers import is_complex
from jaxops.kernels.size_arithmetic import unchanged
from jaxops.kernels.traits import ELEMENTWISE


@functools.cache
def _is_a(dtype: np.dtype, kind: Any) -> bool:
    return jnp.issubdtype(dtype, kind)


def float_to_integer(x: Array, dtype: np.dtype) -> Array:
    """As x86 converts: NaN and overflow give the least int32 or int64, and narrower types wrap that."""
    if type(x) is np.ndarray and not x.ndim and dtype.itemsize >= 4 and 0 <= x.item() < 2**31:
        return x.astype(dtype)  # such as a size
    xp = namespace(x)
    x = x if x.dtype.itemsize >= 4 else x.astype(np.float32)
    signed: Any = np.int64 if dtype.itemsize == 8 else np.int32
    least = -(2**63 if dtype.itemsize == 8 else 2**31)
    result = xp.where(x < -float(least), xp.maximum(x, least), least).astype(signed).astype(dtype)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return xp.where(x > 0, x.astype(dtype), result)
    return result


def _truncated(x: Array, dtype: np.dtype) -> Array:
    """Without the low bits of the mantissa, which a narrower type would round."""
    if is_complex(x):
        return _complex(_truncated(x.real, dtype), _truncated(x.imag, dtype))
    dropped = ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(dtype).nmant
    if dropped <= 0:
        return x

    @derivatives(lambda t, y, x: t)
    def clear(x: Array) -> Array:
        xp = namespace(x)
        bits = x.view(f"uint{8 * x.dtype.itemsize}")
        return xp.where(xp.isnan(x), x, xp.asarray(bits >> dropped << dropped, bits.dtype).view(x.dtype))

    return clear(x)


@kernel("Cast", traits=ELEMENTWISE, on_sizes=unchanged)
def cast(x: Array, *, DstT: np.dtype, Truncate: bool, xp: NumPyLike) -> Array:
    if x.dtype == DstT:
        return x
    if x.dtype.kind in "biu" and DstT.kind != "O":
        return x.astype(DstT)
    require(
        "O" not in (x.dtype.kind, DstT.kind),
        "only numbers and booleans can be cast; AsString and StringToNumber convert strings",
        UnimplementedError,
    )
    if is_complex(x) and DstT.kind != "c":
        x = x.real
    if _is_a(x.dtype, jnp.floating) and _is_a(DstT, jnp.integer):
        return float_to_integer(x, DstT)
    if Truncate and jnp.issubdtype(x.dtype, jnp.inexact) and jnp.issubdtype(DstT, jnp.inexact):
        x = _truncated(x, DstT)
    return x.astype(DstT)


def _complex(real: Array, imag: Array) -> Array:
    if not is_known(real, imag):
        return lax.complex(*jnp.broadcast_arrays(real, imag))
    # real + 1j * imag would turn an infinite part into NaN.
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


kernel("Complex", traits=ELEMENTWISE)(lambda real, imag, *, xp: _complex(real, imag))
kernel("Real", traits=ELEMENTWISE)(lambda input, *, xp: xp.real(input))
kernel("Imag", traits=ELEMENTWISE)(lambda input, *, xp: xp.imag(input))
kernel("Angle", traits=ELEMENTWISE)(lambda input, *, xp: xp.angle(input))
kernel("ComplexAbs", traits=ELEMENTWISE)(lambda x, *, xp: xp.abs(x))


@kernel("Conj", traits=ELEMENTWISE)
def conj(input: Array, *, xp: NumPyLike) -> Array:
    """A variant is conjugated by its `conjugate` method."""
    return xp.conj(input)
