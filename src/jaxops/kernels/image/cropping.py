"""Cutting boxes and glimpses out of images."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.errors import OutOfRangeError
from jaxops.kernels import Array, Cell, Static, check, kernel, require
from jaxops.kernels.array.arguments import places, require_rank, require_same_shape, sizes, zeros
from jaxops.kernels.image.interpolation import as_rounded
from jaxops.kernels.random.distributions import normal, uniform
from jaxops.kernels.random.streams import node_stream, reserve
from jaxops.kernels.symbols import surely_at_most, tensor_of
from jaxops.kernels.values import as_data


def pixels(images: Array, batch: Array, rows: Array, columns: Array) -> Array:
    """The pixels at three indices that broadcast, each moved into range."""
    parts = jnp.broadcast_arrays(*(part.astype(np.int32) for part in (batch, rows, columns)))
    channels, indexed = range(parts[0].ndim, parts[0].ndim + images.ndim - 3), (0, 1, 2)
    numbers = lax.GatherDimensionNumbers(tuple(channels), indexed, indexed)
    return lax.gather(images, jnp.stack(parts, -1), numbers, (1, 1, 1, *images.shape[3:]), mode="clip")


def _positions(start: Array, end: Array, size: int, count: int) -> Array:
    """Sample points along one side of each box.

    A box that ends at 1 falls in or out of the image by the last bit, so each step rounds as in TensorFlow.
    """
    if count == 1:
        return 0.5 * (start + end) * (size - 1)
    require(surely_at_most(2, count), "a crop of one pixel is sampled in another way")
    step = (end - start) * (size - 1) / lax.optimization_barrier(jnp.full_like(start, count - 1))
    return as_rounded(start * (size - 1)) + as_rounded(jnp.arange(count, dtype=np.float32) * step)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _sample(
    image: Array, boxes: Array, box_ind: Array, size: tuple[int, ...], method: str, fill: float
) -> Array:
    (_, height, width, _), batch = image.shape, box_ind[:, None, None]
    y = _positions(boxes[:, 0:1], boxes[:, 2:3], height, size[0])[:, :, None]
    x = _positions(boxes[:, 1:2], boxes[:, 3:4], width, size[1])[:, None, :]

    def along_row(row: Array) -> Array:
        left, right = (pixels(image, batch, row, at).astype(np.float32) for at in (jnp.floor(x), jnp.ceil(x)))
        return left + (right - left) * (x - jnp.floor(x))[..., None]

    if method == "nearest":
        crops = pixels(image, batch, lax.round(y), lax.round(x)).astype(np.float32)
    else:
        top, bottom = along_row(jnp.floor(y)), along_row(jnp.ceil(y))
        crops = top + (bottom - top) * (y - jnp.floor(y))[..., None]
    inside = (y >= 0) & (y <= height - 1) & (x >= 0) & (x <= width - 1)
    return jnp.where(inside[..., None], crops, fill)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _sample_nearest(image: Array, boxes: Array, box_ind: Array, size: tuple[int, ...], fill: float) -> Array:
    """As in TensorFlow, the boxes get the gradient that bilinear sampling would give them."""
    return _sample(image, boxes, box_ind, size, "nearest", fill)


@_sample_nearest.defjvp
def _sample_nearest_jvp(
    size: tuple[int, ...], fill: float, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    image, boxes, box_ind = primals
    by_boxes = jax.jvp(
        lambda moved: _sample(image, moved, box_ind, size, "bilinear", 0), (boxes,), tangents[1:2]
    )[1]
    return _sample_nearest(*primals, size, fill), _sample(
        tangents[0], boxes, box_ind, size, "nearest", 0
    ) + by_boxes


@kernel("CropAndResize")
def crop_and_resize(
    image: Array,
    boxes: Array,
    box_ind: Array,
    crop_size: Static,
    *,
    method: str,
    extrapolation_value: float = 0,
) -> Array:
    require_rank(image, "image", 4, 4)
    require(all(image.shape[1:3]), f"the image must have rows and columns, but has shape {list(image.shape)}")
    size = tuple(sizes(crop_size, "crop_size"))
    require(len(size) == 2 and all(size), f"crop_size must be two positive numbers, not {list(size)}")
    if boxes.size or box_ind.size:
        require_rank(box_ind, "box_ind", 1, 1)
        require_same_shape(boxes.shape, (box_ind.shape[0], 4), "boxes")
    shape = (box_ind.size, *size, image.shape[3])
    limits.check_tensor_size(shape, 4)
    exists = (box_ind >= 0) & (box_ind < image.shape[0])
    check(exists, "box_ind{at} = {} is not in [0, {})", box_ind, image.shape[0], error=OutOfRangeError)
    check(jnp.isfinite(boxes), "boxes{at} = {} is not finite", boxes)
    if not (image.size and boxes.size):
        return jnp.zeros(shape, np.float32)
    if method == "nearest":
        return _sample_nearest(image.astype(np.float32), boxes, box_ind, size, extrapolation_value)
    return _sample(image, boxes, box_ind, size, method, extrapolation_value)


def _pulled_back(grads: Array, crop: Any, source: Array) -> Array:
    require_rank(grads, "grads", 4, 4)
    crops, pullback = jax.vjp(lambda x: crop(x, np.array(grads.shape[1:3], object)), source)
    require_same_shape(grads.shape, crops.shape, "grads")
    return pullback(grads)[0]


@kernel("CropAndResizeGradImage")
def crop_and_resize_grad_image(
    grads: Array, boxes: Array, box_ind: Array, image_size: Static, *, method: str
) -> Array:
    blank = zeros(sizes(image_size, "image_size"), np.float32, jnp)
    return _pulled_back(grads, lambda x, size: crop_and_resize(x, boxes, box_ind, size, method=method), blank)


@kernel("CropAndResizeGradBoxes")
def crop_and_resize_grad_boxes(
    grads: Array, image: Array, boxes: Array, box_ind: Array, *, method: str
) -> Array:
    return _pulled_back(
        grads, lambda x, size: crop_and_resize(image, x, box_ind, size, method=method), boxes
    ).reshape(-1, 4)


def _noise(images: Array, shape: tuple[int, ...], kind: str, cell: Cell) -> Array:
    """Values in each image's range: uniform, or normal with each channel's mean and deviation."""
    stream, dtype = reserve(cell, math.prod(shape)), np.dtype(np.float32)
    axes = (1, 2, 3) if kind == "uniform" else (1, 2)
    low, high = images.min(axes, keepdims=True), images.max(axes, keepdims=True)
    if kind == "uniform":
        return low + uniform(stream, shape, dtype) * (high - low)
    drawn = images.mean(axes, keepdims=True) + normal(stream, shape, dtype) * images.std(axes, keepdims=True)
    return jnp.clip(drawn, low, high)


def _extract_glimpse(
    version: int,
    input: Array,
    size: Static,
    offsets: Array,
    *,
    centered: bool,
    normalized: bool,
    uniform_noise: bool,
    noise: str,
    cell: Cell,
) -> Array:
    kind = noise or ("uniform" if uniform_noise else "gaussian")
    require(kind in ("uniform", "gaussian", "zero"), f"noise = {noise!r} is not uniform, gaussian or zero")
    require(kind == "uniform" or not uniform_noise, f"uniform_noise excludes noise = {noise!r}")
    require_rank(input, "input", 4, 4)
    require_same_shape(size.shape, (2,), "size")
    require_same_shape(offsets.shape, (input.shape[0], 2), "offsets")
    shape = (input.shape[0], *sizes(size, "size"), input.shape[3])
    if not (input.size and all(shape)):
        return zeros(shape, np.float32, jnp)
    limits.check_tensor_size(shape, 4)
    extent = as_data(tensor_of(input.shape[1:3], [2], np.float32))
    corner = as_rounded(offsets * extent) if normalized else offsets
    if centered:
        corner = (corner / 2 if normalized or version == 1 else corner) + extent / 2
    if version == 1 or (normalized and centered):
        corner -= as_data(tensor_of(size.tolist(), [2], np.float32)) / 2
    top, left = corner.astype(np.int32).T[:, :, None, None]
    rows, columns = top + places(shape[1], jnp)[:, None], left + places(shape[2], jnp)
    inside = (rows >= 0) & (rows < input.shape[1]) & (columns >= 0) & (columns < input.shape[2])
    outside = 0 if kind == "zero" else _noise(lax.stop_gradient(input), shape, kind, cell)
    return jnp.where(
        inside[..., None], pixels(input, places(input.shape[0], jnp)[:, None, None], rows, columns), outside
    )


kernel("ExtractGlimpse", owns=node_stream)(functools.partial(_extract_glimpse, 1))
kernel("ExtractGlimpseV2", owns=node_stream)(functools.partial(_extract_glimpse, 2))
