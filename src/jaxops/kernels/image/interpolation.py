"""Bilinear resampling on TensorFlow's three grids."""

import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array, is_known, namespace, require
from jaxops.kernels.matching import nonnegative
from jaxops.kernels.symbols import as_number, smaller

_LEAST = np.finfo(np.float32).min


def as_rounded(product: Array) -> Array:
    """A float32 product that the compiler cannot fuse into a later sum, which would round differently."""
    return namespace(product).maximum(product, _LEAST)


def new_size(images: Array, size: np.ndarray) -> list[int]:
    """The height and width to which images of shape [batch, height, width, channels] are resized."""
    require(images.ndim == 4, f"the images must have rank 4, not shape {list(images.shape)}")
    require(all(images.shape[1:]), f"the images must not be empty, but have shape {list(images.shape)}")
    message = f"size must be two positive numbers, not {size.tolist()}"
    require(size.shape == (2,), message)
    lengths = [nonnegative(length - 1, message) + 1 for length in size.tolist()]
    limits.check_tensor_size((images.shape[0] or 1, *lengths, images.shape[3]), 4)
    return lengths


def grid_scale(size: int, new_size: int, align_corners: bool) -> Array:
    inset = smaller(new_size - 1, 1) if align_corners else 0
    old, new = as_number(size - inset, np.float32), as_number(new_size - inset, np.float32)
    return old / new if is_known(old, new) else old / lax.optimization_barrier(new)  # not times 1/new


def pixel_numbers(count: int, scale: Array) -> Array:
    """`arange(count)` in float32, which is known if the scale is."""
    return namespace(scale).arange(count, dtype=np.float32)


def source_positions(
    size: int, new_size: int, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Where in the old axis each new pixel lies. TensorFlow rounds each step to float32."""
    require(not (align_corners and half_pixel_centers), "align_corners excludes half_pixel_centers")
    scale = grid_scale(size, new_size, align_corners)
    pixels = pixel_numbers(new_size, scale)
    return as_rounded((pixels + 0.5) * scale) - 0.5 if half_pixel_centers else as_rounded(pixels * scale)


def interpolate(x: Array, positions: Array, axis: int) -> Array:
    """Linear interpolation along an axis. Past either end, the edge repeats."""
    xp, grid = namespace(x, positions), namespace(positions)
    floor = grid.floor(positions)
    lower, upper = (
        xp.take(x, grid.clip(index, 0, x.shape[axis] - 1).astype(np.int32), axis, mode="clip")
        for index in (floor, grid.ceil(positions))
    )
    weights = (positions - floor).astype(x.dtype).reshape((-1,) + (1,) * (x.ndim - axis - 1))
    return lower + (upper - lower) * weights


def resize_bilinear(
    images: Array, size: np.ndarray, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Floating-point images of shape [batch, height, width, channels] at a new [height, width]."""
    height, width = new_size(images, size)
    if images.shape[1:3] == (height, width) and not (align_corners and half_pixel_centers):
        return images
    for axis, length in ((2, width), (1, height)):
        limits.check_tensor_size((*images.shape[:axis], length, *images.shape[axis + 1 :]), 4)
        positions = source_positions(images.shape[axis], length, align_corners, half_pixel_centers)
        images = interpolate(images, positions, axis)
    return images
