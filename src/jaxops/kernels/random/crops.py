"""Random crops of images."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.errors import FailedPreconditionError
from jaxops.kernels import Array, Cell, Offset, Static, check, kernel, require
from jaxops.kernels.array.arguments import require_rank, require_same_shape
from jaxops.kernels.random.philox import below, block, unit_float, word_at
from jaxops.kernels.random.streams import from_seed, reserve, seeded_kernel

Range = tuple[float, ...]


@seeded_kernel("RandomCrop")
def random_crop(image: Array, size: Static, *, cell: Cell) -> Array:
    require_rank(image, "image", 3, 3)
    require_same_shape(size.shape, (2,), "size")
    spare_rows, spare_columns = (image.shape[:2] - size).tolist()
    message = f"size = {size.tolist()} is larger than the image, of shape {list(image.shape)}"
    require(min(spare_rows, spare_columns) >= 0, message, FailedPreconditionError)
    words = block(reserve(cell, 1), np.uint32(0))
    corner = words[int(spare_columns > 0)] % (spare_rows + 1), words[0] % (spare_columns + 1), np.uint32(0)
    return lax.dynamic_slice(image, corner, (*size.tolist(), image.shape[2]))


def _rounded(x: Array) -> Array:
    return jnp.round(x).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _find_crop(
    stream: Array, extent: Array, objects: Array, coverage: Array, ratios: Range, areas: Range, attempts: int
) -> Array:
    """The corners of the first crop that covers enough of an object or, failing that, of the image."""
    rows, columns = extent
    least, most = (np.float32(share) * columns * rows for share in areas)
    object_areas = jnp.prod(objects[:, 2:] - objects[:, :2], -1).astype(np.float32)

    def draw(at: Array, bound: Array, wanted: Array) -> tuple[Array, Array]:
        value, after = below(stream, at, jnp.where(wanted, bound, 1))
        return value, jnp.where(wanted, after, at)

    def attempt(state: Any) -> Any:
        number, _, _, at = state
        ratio = unit_float(word_at(stream, at)) * (np.float32(ratios[1]) - np.float32(ratios[0])) + ratios[0]

        def area(height: Array) -> Array:
            return (height * _rounded(height * ratio)).astype(np.float32)

        shortest, tallest = (_rounded(jnp.sqrt(limit / ratio)) for limit in (least, most))
        widest = ((columns.astype(np.float32) + 0.5) / ratio).astype(np.int32)
        widest -= _rounded(widest * ratio) > columns
        tallest = jnp.minimum(jnp.where(_rounded(tallest * ratio) > columns, widest, tallest), rows)
        extra, at = draw(at + 1, tallest - shortest + 1, (shortest < tallest) & (areas[0] <= areas[1]))
        height = jnp.minimum(shortest, tallest) + extra
        height += area(height) < least
        height -= area(height) > most
        size = jnp.stack([height, _rounded(height * ratio)])
        fits = (least <= area(height)) & (area(height) <= most) & ((size > 0) & (size <= extent)).all()
        top, at = draw(at, rows - size[0], fits & (size[0] < rows))
        left, at = draw(at, columns - size[1], fits & (size[1] < columns))
        start = jnp.stack([top, left])
        shared = jnp.minimum(start + size, objects[:, 2:]) - jnp.maximum(start, objects[:, :2])
        covered = jnp.prod(jnp.maximum(shared, 0), -1).astype(np.float32) / object_areas
        found = fits & ((object_areas >= 1) & (covered >= coverage)).any()
        return number + 1, found, jnp.append(start, start + size), at

    whole = jnp.append(jnp.zeros_like(extent), extent)
    start = (0, False, whole, np.uint32(0))
    _, found, corners, _ = lax.while_loop(lambda state: (state[0] < attempts) & ~state[1], attempt, start)
    return jnp.where(found, corners, whole)


def _distorted_box(
    stream: Array,
    image_size: Array,
    bounding_boxes: Array,
    min_object_covered: Array,
    aspect_ratio_range: Range,
    area_range: Range,
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
) -> tuple[Array, Array, Array]:
    require(
        len(aspect_ratio_range) == 2 and min(aspect_ratio_range) > 0,
        f"aspect_ratio_range must be two positive numbers, not {list(aspect_ratio_range)}",
    )
    require(
        len(area_range) == 2 and 0 < min(area_range) <= max(area_range) <= 1,
        f"area_range must be two numbers in (0, 1], not {list(area_range)}",
    )
    require(max_attempts > 0, f"max_attempts = {max_attempts} must be positive")
    require_same_shape(image_size.shape, (3,), "image_size")
    require(
        bounding_boxes.ndim == 3 and bounding_boxes.shape[2] == 4,
        f"bounding_boxes must have shape [batch, boxes, 4], not {list(bounding_boxes.shape)}",
    )
    require(
        bounding_boxes.size or use_image_if_no_bounding_boxes,
        "there are no bounding boxes; give some, or set use_image_if_no_bounding_boxes",
    )
    coverage = jnp.asarray(min_object_covered, np.float32)
    require_rank(coverage, "min_object_covered", 0, 0)
    check(coverage >= 0, "min_object_covered = {} is negative", coverage)
    inside = (bounding_boxes >= 0) & (bounding_boxes <= 1)
    check(inside, "bounding_boxes{at} = {} is not in [0, 1]", bounding_boxes)
    extent = image_size[:2].astype(np.int32)
    check(
        (extent >= 0) & (extent == image_size[:2]), "image_size{at} = {} is not in [0, 2**31)", image_size[:2]
    )
    scale = jnp.tile(extent, 2).astype(np.float32)
    boxes = bounding_boxes.reshape(-1, 4) if bounding_boxes.size else np.array([[0, 0, 1, 1]], np.float32)
    objects = (boxes * scale).astype(np.int32)
    corners = _find_crop(
        stream, extent, objects, lax.stop_gradient(coverage), aspect_ratio_range, area_range, max_attempts
    )
    begin, size = jnp.append(corners[:2], 0), jnp.append(corners[2:] - corners[:2], -1)
    return begin, size, (corners / scale).reshape(1, 1, 4)


@seeded_kernel("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")
def sample_distorted_bounding_box(
    image_size: Array,
    bounding_boxes: Array,
    min_object_covered: Array,
    *,
    aspect_ratio_range: Range,
    area_range: Range,
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
    cell: Cell,
) -> tuple[Array, Array, Array]:
    settings = aspect_ratio_range, area_range, max_attempts, use_image_if_no_bounding_boxes
    return _distorted_box(
        reserve(cell, max_attempts), image_size, bounding_boxes, min_object_covered, *settings
    )


@kernel("StatelessSampleDistortedBoundingBox")
def stateless_sample_distorted_bounding_box(
    image_size: Array,
    bounding_boxes: Array,
    min_object_covered: Array,
    seed: Offset,
    *,
    aspect_ratio_range: Range,
    area_range: Range,
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
) -> tuple[Array, Array, Array]:
    settings = aspect_ratio_range, area_range, max_attempts, use_image_if_no_bounding_boxes
    return _distorted_box(from_seed(seed), image_size, bounding_boxes, min_object_covered, *settings)
