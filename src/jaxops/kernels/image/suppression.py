"""Non-maximum suppression. An op whose result is padded to a fixed length runs on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.errors import OutOfRangeError
from jaxops.kernels import Array, Operand, Static, check, kernel, namespace, require
from jaxops.kernels.array.arguments import places, require_rank, require_same_shape, scalar
from jaxops.kernels.bounded import most_of
from jaxops.kernels.image.interpolation import as_rounded
from jaxops.kernels.matching import in_shape, resized
from jaxops.kernels.run_time_sizes import first_rows, run_time_size, spare_the_cpu
from jaxops.kernels.symbols import is_symbolic, larger, smaller
from jaxops.schema.opdefs import Attrs
from jaxops.schema.tensors import object_array

_UNPADDED = "the number of boxes selected depends on the data"
_BLOCK = 128  # candidates that the host compares at once


def _extents(boxes: Array) -> Array:
    """Boxes of shape [..., 4], given by any two opposite corners, as [5, ...]: four sides and the area."""
    xp = namespace(boxes)
    y0, x0, y1, x1 = boxes.astype(np.float32).transpose(-1, *range(boxes.ndim - 1))
    top, left, bottom, right = xp.minimum(y0, y1), xp.minimum(x0, x1), xp.maximum(y0, y1), xp.maximum(x0, x1)
    return xp.array([top, left, bottom, right, (bottom - top) * (right - left)])


def _iou(a: Array, b: Array) -> Array:
    """Intersection over union of extents. It is NaN for two empty boxes, which passes no threshold."""
    xp = namespace(a, b)
    height, width = (
        xp.maximum(xp.minimum(a[at + 2], b[at + 2]) - xp.maximum(a[at], b[at]), 0) for at in (0, 1)
    )
    shared = as_rounded(height * width)
    return shared / (a[4] + b[4] - shared)


def _decayed(scores: Array, iou: Array, sigma: Array) -> Array:
    xp = namespace(scores, iou)
    return xp.where(iou > 0, scores * xp.exp(-0.5 / sigma * iou * iou).astype(scores.dtype), scores)


def _select_on_host(
    clashes: Callable[[np.ndarray, np.ndarray], np.ndarray], scores: np.ndarray, count: int, floor: Any
) -> np.ndarray:
    """Greedy selection. `clashes(earlier, later)` tells for each pair if the first suppresses the other."""
    (candidates,) = (scores > floor).nonzero()
    candidates = candidates[(-scores[candidates]).argsort(kind="stable")]
    kept: list[int] = []
    for start in range(0, len(candidates), _BLOCK):
        if len(kept) >= count:
            break
        block = candidates[start : start + _BLOCK]
        if kept:
            block = block[~clashes(np.array(kept)[:, None], block).any(0)]
        if len(block) < 2:
            kept += block.tolist()
            continue
        dropped, width = 0, -(-len(block) // 8)
        rows = np.packbits(clashes(block[:, None], block), 1, bitorder="little").tobytes()
        for at, index in enumerate(block.tolist()):
            if not dropped >> at & 1:
                kept.append(index)
                dropped |= int.from_bytes(rows[at * width : (at + 1) * width], "little")
    return np.array(kept[:count], np.int32)


def _select_softly_on_host(
    extents: np.ndarray, scores: np.ndarray, count: int, floor: Any, sigma: Any
) -> tuple[np.ndarray, np.ndarray]:
    left = np.flatnonzero(scores > floor)
    scores = scores[left]
    kept: list[int] = []
    kept_scores: list[float] = []
    while len(left) and len(kept_scores) < count:
        best = np.argmax(scores)
        kept.append(int(left[best]))
        kept_scores.append(scores[best])
        scores = np.asarray(_decayed(scores, _iou(extents[:, left[best]], extents[:, left]), sigma))
        stays = (scores > floor) & (left != left[best])
        left, scores = left[stays], scores[stays]
    return np.array(kept, np.int32), np.array(kept_scores, scores.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _select(
    boxes: Array,
    scores: Array,
    per_class: int,
    count: int,
    threshold: Array,
    floor: Array,
    sigma: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    """The classes, indices, scores and number of the best detections, padded with zeros to `count`.

    Boxes have shape [classes or 1, n, 4] and scores [classes, n]. Taking the best of all classes at each step
    gives what suppressing each class and merging would, but a step touches only one class.
    """
    boxes, scores, threshold, floor, sigma = lax.stop_gradient((boxes, scores, threshold, floor, sigma))
    nothing = jnp.zeros(count, np.int32)
    found = (nothing, nothing, jnp.zeros(count, scores.dtype))
    if is_symbolic(scores.shape[1]):  # which may be 0, so add a box that is never taken
        boxes, scores = (
            jnp.pad(boxes, [(0, 0), (0, 1), (0, 0)]),
            jnp.pad(scores, [(0, 0), (0, 1)], constant_values=-np.inf),
        )
    if not (scores.size and count):
        return *found, jnp.int32(0)
    extents, live = _extents(boxes).swapaxes(0, 1), jnp.where(scores > floor, scores, -np.inf)

    def take_best(state: Any) -> Any:
        number, found, live, tops, taken = state
        kind = lax.argmax(tops, 0, np.int32)
        row, sides = live[kind], extents[kind % len(extents)]
        best = lax.argmax(row, 0, np.int32)
        found = tuple(part.at[number].set(new) for part, new in zip(found, (kind, best, row[best])))
        iou = _iou(sides[:, best], sides)
        rest = jnp.where(iou.astype(scores.dtype) > threshold, -np.inf, row)
        if sigma is not None:
            rest = jnp.where(sigma > 0, _decayed(row, iou, sigma), rest)
        rest = jnp.where((rest > floor) & (places(row.shape[0], jnp) != best), rest, -np.inf)
        top = jnp.where(taken[kind] + 1 < per_class, rest.max(), -np.inf)
        return number + 1, found, live.at[kind].set(rest), tops.at[kind].set(top), taken.at[kind].add(1)

    start = (jnp.int32(0), found, live, live.max(1), jnp.zeros(len(scores), np.int32))
    number, found, *_ = lax.while_loop(lambda s: (s[0] < count) & (s[3].max() > -np.inf), take_best, start)
    return found[0], found[1], found[2], number


def _count(max_output_size: np.ndarray) -> int:
    count = scalar(max_output_size, "max_output_size")
    require(count >= 0, f"max_output_size = {count} is negative")
    return count


def _check_threshold(threshold: Array, name: str) -> None:
    require_rank(threshold, name, 0, 0)
    if not (type(threshold) is np.ndarray and 0 <= threshold.item() <= 1):
        check((threshold >= 0) & (threshold <= 1), name + " = {} is not in [0, 1]", threshold)


def _unless_padded(attrs: Attrs) -> str | bool:
    return not attrs["pad_to_max_output_size"] and f"{_UNPADDED}; set pad_to_max_output_size to compile it"


@kernel("NonMaxSuppressionV5", host=_unless_padded)
def soft_suppression(
    boxes: Array,
    scores: Array,
    max_output_size: Static,
    iou_threshold: Array,
    score_threshold: Operand = -np.inf,
    soft_nms_sigma: Operand = 0,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Array, Array, Array | int]:
    require_rank(scores, "scores", 1, 1)
    require_same_shape(boxes.shape, (scores.shape[0], 4), "boxes")
    count, xp = _count(max_output_size), jnp if pad_to_max_output_size else np
    threshold, floor, sigma = (
        xp.asarray(x).astype(scores.dtype) for x in (iou_threshold, score_threshold, soft_nms_sigma)
    )
    _check_threshold(threshold, "iou_threshold")
    require_rank(floor, "score_threshold", 0, 0)
    require_rank(sigma, "soft_nms_sigma", 0, 0)
    check(sigma >= 0, "soft_nms_sigma = {} is negative", sigma)
    if pad_to_max_output_size:
        limits.check_tensor_size((count,), 4)
        return _select(boxes[None], scores[None], count, count, threshold, floor, sigma)[1:]
    if not scores.size:
        return np.zeros(0, np.int32), scores, 0
    extents = _extents(boxes)
    if sigma > 0:
        kept, kept_scores = _select_softly_on_host(
            np.asarray(extents), np.asarray(scores), count, floor, sigma
        )
        return kept, kept_scores, len(kept)

    def clashes(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        iou = _iou(extents.take(earlier, 1), extents.take(later, 1))
        return iou.astype(scores.dtype, copy=False) > threshold

    kept = _select_on_host(clashes, np.asarray(scores), count, floor)
    return kept, scores[kept], len(kept)


@kernel("NonMaxSuppressionV4", host=_unless_padded)
def counted_suppression(
    boxes: Array, scores: Array, max_output_size: Static, *thresholds: Array, pad_to_max_output_size: bool
) -> tuple[Array, Array | int]:
    return soft_suppression(
        boxes, scores, max_output_size, *thresholds, pad_to_max_output_size=pad_to_max_output_size
    )[::2]


@kernel("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3", host=_UNPADDED)
def suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    max_output_size: np.ndarray,
    iou_threshold: np.ndarray,
    score_threshold: np.ndarray | float = -np.inf,
) -> Array:
    return soft_suppression(boxes, scores, max_output_size, iou_threshold, score_threshold)[0]


@kernel("NonMaxSuppressionWithOverlaps", host=_UNPADDED)
def suppression_with_overlaps(
    overlaps: np.ndarray,
    scores: np.ndarray,
    max_output_size: np.ndarray,
    overlap_threshold: np.ndarray,
    score_threshold: np.ndarray,
) -> np.ndarray:
    require_rank(scores, "scores", 1, 1)
    require_same_shape(overlaps.shape, scores.shape * 2, "overlaps")
    require_rank(overlap_threshold, "overlap_threshold", 0, 0)
    require_rank(score_threshold, "score_threshold", 0, 0)

    def clashes(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        return overlaps[later, earlier] > overlap_threshold

    return _select_on_host(clashes, scores, _count(max_output_size), score_threshold)


def _selected(found: Any, scores: Array, count: int) -> tuple[Array, Array, Array]:
    """A padded selection, cut to the number of boxes that it has."""
    indices, kept_scores, number = found
    size = run_time_size(number, min(most_of(count), most_of(scores.shape[0])))
    return first_rows(indices, size), first_rows(kept_scores, size), number


def _room(scores: Array, max_output_size: np.ndarray) -> np.ndarray:
    """No more boxes can be selected than there are. The time goes with the product of the two."""
    count = smaller(_count(max_output_size), larger(scores.shape[0], 1)) if scores.ndim else 0
    spare_the_cpu(most_of(count) * most_of(scores.size), 2**18)
    return object_array([count], ())


@kernel("NonMaxSuppressionV5", bounded=True, ignores=["pad_to_max_output_size"])
def bounded_soft_suppression(
    boxes: Array, scores: Array, max_output_size: Static, *thresholds: Array
) -> tuple[Array, Array, Array]:
    room = _room(scores, max_output_size)
    found = soft_suppression(boxes, scores, room, *thresholds, pad_to_max_output_size=True)
    return _selected(found, scores, room.item())


@kernel("NonMaxSuppressionV4", bounded=True, ignores=["pad_to_max_output_size"])
def bounded_counted_suppression(
    boxes: Array, scores: Array, max_output_size: Static, *thresholds: Array
) -> Any:
    return bounded_soft_suppression(boxes, scores, max_output_size, *thresholds)[::2]


@kernel("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3", bounded=True)
def bounded_suppression(
    boxes: Array,
    scores: Array,
    max_output_size: Static,
    iou_threshold: Any,
    score_threshold: Any = -np.inf,
) -> Array:
    return bounded_soft_suppression(boxes, scores, max_output_size, iou_threshold, score_threshold)[0]


@kernel("NonMaxSuppressionWithOverlaps", bounded=True)
def bounded_suppression_with_overlaps(
    overlaps: Array, scores: Array, max_output_size: Static, overlap_threshold: Array, score_threshold: Array
) -> Array:
    require_rank(scores, "scores", 1, 1)
    require_rank(overlap_threshold, "overlap_threshold", 0, 0)
    require_rank(score_threshold, "score_threshold", 0, 0)
    overlaps, scores = lax.stop_gradient((in_shape(overlaps, scores.shape * 2, "overlaps"), scores))
    count, live = _room(scores, max_output_size).item(), jnp.where(scores > score_threshold, scores, -np.inf)
    # One more box, which is never selected, so that there is a best one even of none.
    overlaps, live = (
        resized(overlaps, [n + 1 for n in overlaps.shape]),
        lax.pad(live, live.dtype.type(-np.inf), [(0, 1, 0)]),
    )

    def take_best(state: Any) -> Any:
        number, kept, live = state
        best = lax.argmax(live, 0, np.int32)
        gone = (overlaps[:, best] > overlap_threshold) | (places(live.shape[0], jnp) == best)
        return number + 1, kept.at[number].set(best), jnp.where(gone, -np.inf, live)

    start = jnp.int32(0), jnp.zeros(count + 1, np.int32), live
    number, kept, _ = lax.while_loop(lambda s: (s[0] < count) & (s[2].max() > -np.inf), take_best, start)
    return _selected((kept, kept, number), scores, count)[0]


def _detections(
    boxes: Array, scores: Array, per_class: int, count: int, threshold: Array, floor: Operand
) -> Any:
    """One image's selected boxes, their scores and classes, and their number."""
    classes, indices, _, number = _select(boxes, scores, per_class, count, threshold, floor)
    valid = places(count, jnp) < number
    if not scores.size:
        return jnp.zeros((count, 4), boxes.dtype), jnp.zeros(count, scores.dtype), classes, number
    chosen = jnp.where(valid[:, None], boxes[classes % len(boxes), indices], 0)
    return chosen, jnp.where(valid, scores[classes, indices], 0), classes, number


@kernel("CombinedNonMaxSuppression")
def combined_suppression(
    boxes: Array,
    scores: Array,
    max_output_size_per_class: Static,
    max_total_size: Static,
    iou_threshold: Array,
    score_threshold: Array,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> tuple[Array, Array, Array, Array]:
    require_rank(scores, "scores", 3, 3)
    batch, size, classes = scores.shape
    require(
        boxes.shape in ((batch, size, 1, 4), (batch, size, classes, 4)),
        f"boxes must have shape [{batch}, {size}, 1 or {classes}, 4], not {list(boxes.shape)}",
    )
    per_class = scalar(max_output_size_per_class, "max_output_size_per_class")
    total = scalar(max_total_size, "max_total_size")
    require(min(per_class, total) > 0, f"the output sizes {per_class} and {total} must be positive")
    _check_threshold(iou_threshold, "iou_threshold")
    require_rank(score_threshold, "score_threshold", 0, 0)
    count = min(total, per_class * classes) if pad_per_class else total
    limits.check_tensor_size((batch, count, 4), 4)
    chosen, chosen_scores, kinds, numbers = lax.map(
        lambda image: _detections(image[0], image[1], per_class, count, iou_threshold, score_threshold),
        (boxes.swapaxes(1, 2), scores.mT),
    )
    return jnp.clip(chosen, 0, 1) if clip_boxes else chosen, chosen_scores, kinds, numbers


@kernel("GenerateBoundingBoxProposals")
def box_proposals(
    scores: Array,
    bbox_deltas: Array,
    image_info: Array,
    anchors: Array,
    nms_threshold: Array,
    pre_nms_topn: Static,
    min_size: Array,
    *,
    post_nms_topn: int,
) -> tuple[Array, Array]:
    """Faster R-CNN's proposals: the best anchors, moved by their deltas, clipped, filtered and suppressed."""
    require_rank(scores, "scores", 4, 4)
    require_rank(anchors, "anchors", 3, 3)
    require_rank(min_size, "min_size", 0, 0)
    batch, height, width, depth = scores.shape
    message = f"anchors must have 4 numbers for each of {depth} anchors, not {anchors.shape[2]}"
    require(anchors.shape[2] == 4 * depth, message, OutOfRangeError)
    require_same_shape(anchors.shape, (height, width, 4 * depth), "anchors")
    require_same_shape(bbox_deltas.shape, (batch, *anchors.shape), "bbox_deltas")
    require_same_shape(image_info.shape, (batch, 5), "image_info")
    considered = scalar(pre_nms_topn, "pre_nms_topn")
    require(min(considered, post_nms_topn) > 0, "pre_nms_topn and post_nms_topn must be positive")
    _check_threshold(nms_threshold, "nms_threshold")
    limits.check_tensor_size((batch, post_nms_topn, 4), 4)

    def propose(image: Any) -> tuple[Array, Array]:
        scores, deltas, info = image
        scores, order = lax.top_k(scores.reshape(-1), min(considered, scores.size))
        start, end = jnp.split(anchors.reshape(-1, 4)[order], 2, 1)
        shift, growth = jnp.split(deltas.reshape(-1, 4)[order], 2, 1)
        center = start + (end - start) * (0.5 + shift)
        reach = (end - start) * jnp.minimum(jnp.exp(growth), 1000 / 16) / 2
        start, end = (jnp.clip(corner, 0, info[:2]) for corner in (center - reach, center + reach))
        scores = jnp.where((end - start).min(1) >= min_size * info[2], scores, -np.inf)
        boxes = jnp.hstack([start, end])
        return _detections(boxes[None], scores[None], post_nms_topn, post_nms_topn, nms_threshold, -np.inf)[
            :2
        ]

    return lax.map(propose, lax.stop_gradient((scores, bbox_deltas, image_info)))
