"""Bilinear resizing of the photos that a host stage has decoded, each of which has a size of its own.

NumPy takes ten times as long as XLA over it. So NumPy only copies the photo, or the rows that are read, into
an array of a rounded size, and a few compiled programs serve all photos.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array
from jaxops.kernels.context import current
from jaxops.kernels.image.interpolation import source_positions

_LEAST_VALUES = 2**14  # in a result that is worth a launch
_TYPES = np.dtype(np.uint8), np.dtype(np.float32)
_LEAST_WIDTH = 512  # of the padded rows, whose padding is never touched
_HEIGHTS = 8  # the numbers of old rows that have a program, for each new size
_ALIGNMENT = 64  # XLA reads an array in place if it starts at a multiple of this
_UNWANTED_PASSES = (
    "cpu-parallel-task-assigner",  # a parallel map has threads of its own, beside which XLA's only cost
    "cse_barrier_expander",  # it drops the barriers before loops are fused
    "algsimp",  # it multiplies by a reciprocal, and regroups sums of constants
)


class _Taps(NamedTuple):
    """For each new pixel along an axis. An array that is already on the device spares each launch a copy."""

    sources: jax.Array  # the two old pixels
    weights: jax.Array  # of the second, and at the end minus infinity

    def rounded(self, product: Array) -> jax.Array:
        """Not knowing that the bound is minus infinity, XLA cannot fuse the product into a later sum."""
        return jnp.maximum(product, self.weights[-1])


class Photo(NamedTuple):
    """The arguments of a program that resizes."""

    rows: Any  # padded both ways
    downward: _Taps
    across: _Taps


def _rounded_up(size: int, bits: int) -> int:
    """The next size that has only this many leading bits."""
    unit = 1 << max(0, size.bit_length() - bits)
    return -(-size // unit) * unit


@functools.lru_cache(2048)
def _taps(old: int, new: int, packed: bool, *grid: bool) -> tuple[np.ndarray | slice, _Taps]:
    """The old pixels to keep, and the taps among them. packed: keep only those that are read."""
    positions = np.pad(source_positions(old, new, *grid), (0, _rounded_up(new, 3) - new))
    floor = np.floor(positions)
    sources = np.stack([floor, np.ceil(positions)]).clip(0, old - 1).astype(np.int32)
    kept = sources.ravel() if packed else slice(None)
    if packed:
        sources = np.arange(sources.size, dtype=np.int32).reshape(2, -1)
    return kept, _Taps(*jax.device_put((sources, np.append(positions - floor, np.float32(-np.inf)))))


def _mixed(pixels: jax.Array, taps: _Taps, axis: int) -> jax.Array:
    first, second = (
        pixels.at[(slice(None),) * axis + (at,)]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
        .astype(np.float32)
        for at in taps.sources
    )
    return first + taps.rounded((second - first) * taps.weights[:-1, None])


def _resized(photo: Photo) -> jax.Array:
    """Each old row is widened once, and whole rows are then mixed. Barriers keep the loops apart."""
    widened = lax.optimization_barrier(_mixed(photo.rows, photo.across, 1))
    mixed = _mixed(lax.optimization_barrier(widened.reshape(len(widened), -1)), photo.downward, 0)
    return lax.optimization_barrier(mixed).reshape(1, len(mixed), *widened.shape[1:])


def resized(photo: Photo, size: np.ndarray) -> jax.Array:
    return lax.optimization_barrier(_resized(photo))[:, : size[0], : size[1]]


def compiled(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.jit(function, compiler_options={"xla_disable_hlo_passes": ",".join(_UNWANTED_PASSES)})


_padded_result = compiled(_resized)


def suits(images: np.ndarray, size: np.ndarray) -> bool:
    """Bad arguments do not, and so get the errors of the general kernel."""
    if images.ndim != 4 or size.shape != (2,) or images.dtype not in _TYPES or not images.size:
        return False
    (count, *old, depth), new, context = images.shape, size.tolist(), current()
    is_work = count == 1 and old != new and min(new) > 0 and math.prod(new) * depth >= _LEAST_VALUES
    fits = 20 * new[0] * max(new[1], old[1], _LEAST_WIDTH) * depth <= limits.TENSOR_BYTES  # once padded
    return is_work and fits and context.on_host and not context.tracing


def laid_out(images: np.ndarray, size: np.ndarray, *grid: bool) -> Photo:
    height, width = size.tolist()
    _, old_height, old_width, depth = images.shape
    most_rows = 2 * _rounded_up(height, 3)
    kept, downward = _taps(old_height, height, old_height > most_rows, *grid)
    _, across = _taps(old_width, width, False, *grid)
    read, step = images[0][kept], -(-most_rows // _HEIGHTS)
    shape = -(-len(read) // step) * step, _rounded_up(max(old_width, _LEAST_WIDTH), 1), depth
    memory = np.empty(math.prod(shape) * images.itemsize + _ALIGNMENT, np.uint8)
    rows = np.ndarray(shape, images.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    rows[: len(read), :old_width] = read
    return Photo(rows, downward, across)


def bilinear(images: np.ndarray, size: np.ndarray, *grid: bool) -> np.ndarray:
    return np.asarray(_padded_result(laid_out(images, size, *grid)))[:, : size[0], : size[1]]
