"""Bilinear resizing of the photos that a host stage has decoded, each of which has a size of its own.

NumPy takes ten times as long as XLA over it. So NumPy only copies the rows that are read into an array of a
rounded size, and a few compiled programs serve all photos.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels.context import current
from jaxops.kernels.image.interpolation import new_size, source_positions

_LEAST_VALUES = 2**14  # in a result that is worth a launch
_HEIGHTS = 8  # the numbers of old rows that have a program, for each new size
_ALIGNMENT = 64  # XLA reads an array in place if it starts at a multiple of this


class _Taps(NamedTuple):
    """For each new pixel along an axis. An array that is already on the device spares each launch a copy."""

    sources: jax.Array  # the two old pixels
    weights: jax.Array  # of the second, and at the end minus infinity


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
    # Not knowing that the bound is minus infinity, XLA cannot fuse the product into the sum.
    return first + jnp.maximum((second - first) * taps.weights[:-1, None], taps.weights[-1])


# A parallel map has threads of its own, beside which XLA's would only add their cost. The second pass would
# drop the barriers before loops are fused.
_UNWANTED_PASSES = "cpu-parallel-task-assigner,cse_barrier_expander"


@functools.partial(jax.jit, compiler_options={"xla_disable_hlo_passes": _UNWANTED_PASSES})
def _resized(rows: jax.Array, downward: _Taps, across: _Taps) -> jax.Array:
    """Each old row is widened once, and whole rows are then mixed. Barriers keep the two loops apart."""
    widened = lax.optimization_barrier(_mixed(rows, across, 1))
    return _mixed(lax.optimization_barrier(widened.reshape(len(rows), -1)), downward, 0)


def suits(images: np.ndarray, size: np.ndarray) -> bool:
    (height, width), context = new_size(images, size), current()
    is_photo = len(images) == 1 and images.dtype in (np.uint8, np.float32)
    is_work = images.shape[1:3] != (height, width) and height * width * images.shape[3] >= _LEAST_VALUES
    return is_photo and is_work and context.on_host and not context.tracing


def bilinear(images: np.ndarray, size: np.ndarray, *grid: bool) -> np.ndarray:
    height, width = size.tolist()
    _, old_height, old_width, depth = images.shape
    most_rows = 2 * _rounded_up(height, 3)
    kept, downward = _taps(old_height, height, old_height > most_rows, *grid)
    _, across = _taps(old_width, width, False, *grid)
    read, step = images[0][kept], -(-most_rows // _HEIGHTS)
    shape = -(-len(read) // step) * step, _rounded_up(max(old_width, 512), 1), depth
    limits.check_tensor_size(shape, images.itemsize)
    memory = np.empty(math.prod(shape) * images.itemsize + _ALIGNMENT, np.uint8)
    rows = np.ndarray(shape, images.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    rows[: len(read), :old_width] = read
    resized = np.asarray(_resized(rows, downward, across))
    return resized.reshape(1, len(resized), -1, depth)[:, :height, :width]
