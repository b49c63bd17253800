"""Discrete Fourier transforms."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array, Static, kernel, require
from jaxops.kernels.array.arguments import axis_in, require_rank, require_same_shape, sizes, vector
from jaxops.kernels.symbols import at_most, smaller

Axes = tuple[int, ...]


def _phases(rows: int, columns: int, period: int) -> Array:
    angles = jnp.outer(jnp.arange(rows), jnp.arange(columns)) % period * (-2 * np.pi / period)
    return lax.complex(jnp.cos(angles), jnp.sin(angles))


def _dft(x: Array) -> Array:
    """The last axis's transform as real matrix products, split by Cooley and Tukey's rule if it is long."""
    size = x.shape[-1]
    rows = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
    if size <= 128 or rows == 1:
        w = _phases(size, size, size)
        return lax.complex(x.real @ w.real - x.imag @ w.imag, x.real @ w.imag + x.imag @ w.real)
    columns = _dft(x.reshape(*x.shape[:-1], rows, size // rows).mT) * _phases(size // rows, rows, size)
    return _dft(columns.mT).mT.reshape(x.shape)


def by_products(x: Array, kind: str, lengths: Sequence[int], axes: Axes) -> Array:
    """What `jnp.fft` gives, for the TPU, which has no 64-bit transform."""
    x = x.astype(np.complex128)
    if kind == "irfft":  # each bin but the first and the Nyquist one also stands for its mirror image
        weights = np.where(2 * np.arange(x.shape[axes[-1]]) % lengths[-1], 2, 1)
        x = jnp.moveaxis(jnp.moveaxis(x, axes[-1], -1) * weights, -1, axes[-1])
        x = _fitted(x, lengths, axes)
    inverse = kind.startswith("i")
    x = x.conj() / math.prod(lengths) if inverse else x
    for axis in axes:
        x = jnp.moveaxis(_dft(jnp.moveaxis(x, axis, -1)), -1, axis)
    if kind == "rfft":
        return _fitted(x, _halved(lengths), axes)
    return x.real if kind == "irfft" else x.conj() if inverse else x


def _halved(lengths: Sequence[int]) -> list[int]:
    """The shape of a real signal's spectrum."""
    return [*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1]


def _fitted(x: Array, lengths: Sequence[int], axes: Axes) -> Array:
    """Cropped, or padded with zeros, at the end of each of these axes."""
    wanted = dict(zip(axes, lengths))
    changes = [(0, wanted.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), changes)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _transform(x: Array, kind: str, lengths: tuple[int, ...], axes: Axes) -> Array:
    results = dict(zip(axes, _halved(lengths) if kind == "rfft" else lengths))
    shape = [results.get(axis, size) for axis, size in enumerate(x.shape)]
    limits.check_tensor_size(shape, x.dtype.itemsize)
    if not (x.size and all(lengths)):
        return jnp.zeros(shape, x.real.dtype)
    x = _fitted(x, _halved(lengths) if kind == "irfft" else lengths, axes)
    native = functools.partial(getattr(jnp.fft, f"{kind}n"), s=lengths, axes=axes)
    if x.real.dtype != np.float64:
        return native(x)
    return lax.platform_dependent(x, tpu=lambda x: by_products(x, kind, lengths, axes), default=native)


def _inner_axes(input: Array, rank: int) -> Axes:
    require_rank(input, "input", rank)
    return tuple(range(input.ndim - rank, input.ndim))


def _complex_transform(kind: str, rank: int, input: Array) -> Array:
    return _transform(input, kind, input.shape[-rank:], _inner_axes(input, rank))


def _real_transform(kind: str, rank: int, input: Array, fft_length: Static) -> Array:
    axes = _inner_axes(input, rank)
    require_same_shape(fft_length.shape, (rank,), "fft_length")
    lengths = sizes(fft_length, "fft_length")
    # The op only crops. It is TensorFlow's Python function that pads.
    for axis, least in zip(axes, _halved(lengths) if kind == "irfft" else lengths):
        size = input.shape[axis]
        fits = at_most(least * smaller(size, 1), size)  # an empty axis does too
        require(fits, f"axis {axis} has {size} elements, but fft_length needs {least}")
    return _transform(input, kind, tuple(lengths), axes)


def _any_transform(kind: str, input: Array, fft_length: Static, axes: Static) -> Array:
    lengths = sizes(fft_length, "fft_length")
    chosen = tuple(axis_in(axis, input.ndim) for axis in vector(axes, "axes"))
    chosen = chosen or _inner_axes(input, len(lengths) or max(input.ndim, 1))
    require(len(set(chosen)) == len(chosen), f"axes = {axes.tolist()} names an axis twice")
    if not lengths:
        lengths = [input.shape[axis] for axis in chosen]
        lengths[-1] = max(2 * lengths[-1] - 2, 0) if kind == "irfft" else lengths[-1]
    require(len(lengths) == len(chosen), f"fft_length = {lengths} must have one entry for each axis")
    return _transform(input, kind, tuple(lengths), chosen)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    kernel(f"{_kind.upper()}ND")(functools.partial(_any_transform, _kind))
    for _rank, _suffix in enumerate(("", "2D", "3D"), 1):
        _op = _kind.upper() + _suffix
        if "r" in _kind:
            kernel(_op)(functools.partial(_real_transform, _kind, _rank))
        else:
            kernel(_op, f"Batch{_op}")(functools.partial(_complex_transform, _kind, _rank))
