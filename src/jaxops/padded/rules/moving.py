"""The primitives that move elements to places that follow from shapes, and so are known only at run time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.padded.site import Array, Padded, Site, fitted, padded_axis, rule
from jaxops.padded.sizes import Dim, Shape, is_symbolic


@rule("reshape")
def reshape(at: Site, x: Padded, *, new_sizes: Shape, dimensions: Sequence[int] | None, **_: Any) -> Array:
    if dimensions is not None:
        x = Padded(lax.transpose(x.array, dimensions), tuple(x.shape[axis] for axis in dimensions))
    return reshaped(at, x, new_sizes)


def reshaped(at: Site, x: Padded, shape: Shape) -> Array:
    """Axes fall into groups that hold the same elements before and after, and each is reshaped alone."""
    bounds = at.sizes.bounds(shape)
    if 0 in bounds or 0 in x.array.shape:
        return jnp.zeros(bounds, x.array.dtype)
    array, before, after = x.array, 0, 0
    for i, j in _borders(x.shape, shape):
        old, new = x.shape[before:i], tuple(shape[after:j])
        if old != new:
            lead, rest = array.shape[:after], array.shape[after + len(old) :]
            group = array.reshape(math.prod(lead), -1, math.prod(rest))
            array = _regrouped(at, group, old, new).reshape(*lead, *bounds[after:j], *rest)
        before, after = i, j
    return array


def _borders(old: Shape, new: Shape) -> list[tuple[int, int]]:
    """Each pair (i, j), in rising order, for which old[:i] and new[:j] hold the same number of elements."""
    found, last = [], 0
    for i in range(1, len(old)):
        same = (j for j in range(last + 1, len(new)) if math.prod(old[:i]) == math.prod(new[:j]))
        if (j := next(same, None)) is not None:
            found.append((i, last := j))
    return [*found, (len(old), len(new))]


def _regrouped(at: Site, group: Array, old: Shape, new: Shape) -> Array:
    """The middle of three axes is the axes `old`, flattened. In the result it is `new`, flattened."""
    (old_rows, old_width), (new_rows, new_width) = _as_rows(old), _as_rows(new)
    lead, _, rest = group.shape
    if len(old_rows) <= 1 and len(new_rows) <= 1:  # in both, all the real elements come first
        return fitted(group, (lead, math.prod(at.sizes.bounds(new)), rest))
    # Runs of this many elements stay together. Each run's number among the real ones says where it is now.
    run = math.gcd(old_width, new_width)
    old, new = (*old_rows, old_width // run), (*new_rows, new_width // run)
    number: Any = np.int32(0)
    for axis, dim in enumerate(new):
        number = number * at.sizes.value(dim) + lax.broadcasted_iota(np.int32, at.sizes.bounds(new), axis)
    source: Any = np.int32(0)
    stride = 1
    for dim in reversed(old[1:]):
        if is_symbolic(dim) or dim != 1:
            size = jnp.maximum(at.sizes.value(dim), 1)
            source, number = source + lax.rem(number, size) * stride, lax.div(number, size)
            stride *= at.sizes.bound(dim)
    source = (source + number * stride).reshape(-1)
    return jnp.take(group.reshape(lead, -1, run * rest), source, axis=1, mode="clip")


def _as_rows(shape: Shape) -> tuple[Shape, int]:
    """The axes up to the last that varies, and the number of elements in the rest."""
    shape = [dim for dim in shape if is_symbolic(dim) or dim != 1]
    end = max((axis + 1 for axis, dim in enumerate(shape) if is_symbolic(dim)), default=0)
    return shape[:end], math.prod(shape[end:])


@rule("pad")
def pad(at: Site, x: Padded, fill: Padded, *, padding_config: Sequence[Shape]) -> Array:
    if any(is_symbolic(interior) for *_, interior in padding_config):
        raise at.refuse("gaps that vary")
    # What follows the last real element becomes part of the result, unless nothing is added there.
    grown = [axis for axis, (_, high, _) in enumerate(padding_config) if at.sizes.range(high).high > 0]
    array = at.filled(x, grown, fill.array)
    if not any(is_symbolic(low) or low < 0 or interior for low, _, interior in padding_config):
        axes = zip(padding_config, array.shape, at.sizes.bounds(at.result.shape))
        return lax.pad(array, fill.array, [(low, n - low - has, 0) for (low, *_), has, n in axes])  # one copy
    for axis, (low, _, interior) in enumerate(padding_config):
        array = padded_axis(array, axis, 0, 0, fill.array, interior)
        array = at.shifted(array, axis, low, at.sizes.bound(at.result.shape[axis]), fill.array)
    return array


@rule("slice")
def slice_(at: Site, x: Padded, *, start_indices: Shape, strides: Shape | None, **_: Any) -> Array:
    strides = strides or [1] * len(x.shape)
    if any(map(is_symbolic, strides)):
        raise at.refuse("a stride that varies")
    array = x.array
    for axis, (start, stride, count) in enumerate(zip(start_indices, strides, at.result.shape)):
        array = at.shifted(array, axis, -start, max((at.sizes.bound(count) - 1) * stride + 1, 0))
    return lax.slice(array, [0] * array.ndim, array.shape, strides)


@rule("split")
def split(at: Site, x: Padded, *, sizes: Shape, axis: int) -> list[Array]:
    starts = itertools.accumulate(sizes, initial=0)
    return [at.shifted(x.array, axis, -start, at.sizes.bound(size)) for start, size in zip(starts, sizes)]


@rule("concatenate")
def concatenate(at: Site, *pieces: Padded, dimension: int) -> Array:
    joined = lax.concatenate([piece.array for piece in pieces], dimension)
    start: Dim = 0
    place = 0
    for piece in pieces:
        # It moves up, over the padding of those before it. Their sizes may add up to a number: n and 8 - n.
        if start != place:
            joined = lax.dynamic_update_slice_in_dim(joined, piece.array, at.sizes.value(start), dimension)
        start, place = start + piece.shape[dimension], place + piece.array.shape[dimension]
    return joined


@rule("tile")
def tile(at: Site, x: Padded, *, reps: Shape) -> Array:
    shape = tuple(itertools.chain(*zip(reps, x.shape)))
    spread = lax.broadcast_in_dim(x.array, at.sizes.bounds(shape), range(1, len(shape), 2))
    return reshaped(at, Padded(spread, shape), at.result.shape)


@rule("rev")
def reverse(at: Site, x: Padded, *, dimensions: Sequence[int]) -> Array:
    array = at.bind(x.array)
    for axis in dimensions:
        array = at.shifted(array, axis, x.shape[axis] - array.shape[axis], array.shape[axis])
    return array
