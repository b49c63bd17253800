"""Bilinear resampling on TensorFlow's three grids."""

import numpy as np

from jaxops import limits
from jaxops.kernels import Array, namespace, require


def as_rounded(product: Array) -> Array:
    """A float32 product that the compiler cannot fuse into a later sum, which would round differently."""
    return namespace(product).maximum(product, np.finfo(np.float32).min)


def new_size(images: Array, size: np.ndarray) -> list[int]:
    """The height and width to which images of shape [batch, height, width, channels] are resized."""
    require(images.ndim == 4, f"the images must have rank 4, not shape {list(images.shape)}")
    require(all(images.shape[1:]), f"the images must not be empty, but have shape {list(images.shape)}")
    require(
        size.shape == (2,) and (size > 0).all(), f"size must be two positive numbers, not {size.tolist()}"
    )
    limits.check_tensor_size((max(len(images), 1), *size, images.shape[3]), 4)
    return size.tolist()


def grid_scale(size: int, new_size: int, align_corners: bool) -> np.float32:
    inset = int(align_corners and new_size > 1)
    return np.float32(size - inset) / np.float32(new_size - inset)


def source_positions(
    size: int, new_size: int, align_corners: bool = False, half_pixel_centers: bool = False
) -> np.ndarray:
    """Where in the old axis each new pixel lies. TensorFlow rounds each step to float32."""
    require(not (align_corners and half_pixel_centers), "align_corners excludes half_pixel_centers")
    scale = grid_scale(size, new_size, align_corners)
    pixels = np.arange(new_size, dtype=np.float32)
    return (pixels + 0.5) * scale - 0.5 if half_pixel_centers else pixels * scale


def interpolate(x: Array, positions: np.ndarray, axis: int) -> Array:
    """Linear interpolation along an axis, at known positions. Past either end, the edge repeats."""
    xp, floor = namespace(x), np.floor(positions)
    lower, upper = (
        xp.take(x, np.clip(index, 0, x.shape[axis] - 1).astype(np.int32), axis, mode="clip")
        for index in (floor, np.ceil(positions))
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
