"""The primitives that read or write at computed places. An index is clamped, or dropped, by the true size."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.padded.site import Array, Padded, Site, neutral, padded_axis, rule
from jaxops.padded.sizes import Dim, Shape, is_symbolic

Mode = lax.GatherScatterMode


def _signed(index: Array) -> Array:
    """In a type that can hold any size, and -1."""
    if index.dtype in (np.int32, np.int64):
        return index
    if index.dtype.itemsize >= 4:
        index = jnp.minimum(index, np.array(2**31 - 1, index.dtype))
    return index.astype(np.int32)


def _with_room(at: Site, x: Padded, window: Shape, axes: Sequence[int]) -> Array:
    """The array, long enough for a padded window at the last place where the true one fits."""
    array = x.array
    for axis in axes:
        needed = at.sizes.bound(x.shape[axis] - window[axis]) + at.sizes.bound(window[axis])
        array = padded_axis(array, axis, 0, max(needed - array.shape[axis], 0))
    return array


def _clamped(at: Site, start: Array, size: Dim, window: Dim) -> Array:
    start = _signed(start)
    return jnp.clip(start, 0, at.sizes.value(size - window, start.dtype)).astype(np.int32)


@rule("dynamic_slice")
def dynamic_slice(at: Site, x: Padded, *starts: Padded, slice_sizes: Shape) -> Array:
    places = [_clamped(at, start.array, *sizes) for start, *sizes in zip(starts, x.shape, slice_sizes)]
    array = _with_room(at, x, slice_sizes, range(len(x.shape)))
    return at.bind(array, *places, slice_sizes=at.sizes.bounds(slice_sizes))


@rule("dynamic_update_slice")
def dynamic_update_slice(at: Site, x: Padded, update: Padded, *starts: Padded) -> Array:
    places = [_clamped(at, start.array, *sizes) for start, *sizes in zip(starts, x.shape, update.shape)]
    partial = [axis for axis, dim in enumerate(update.shape) if dim != x.shape[axis]]
    array, new = _with_room(at, x, update.shape, partial), update.array
    if (real := at.real(update.shape, partial)) is not None:
        new = lax.select(real, new, lax.dynamic_slice(array, places, new.shape))
    return at.bind(array, new, *places)


def _index_rows(
    at: Site, x: Padded, indices: Padded, window: Shape, axes: Sequence[int], clip: bool
) -> tuple[Array, Array]:
    """The index vectors, clamped to the true sizes if `clip`, and whether each lies within them."""
    rows = _signed(indices.array)
    if not axes:
        return rows, jnp.ones((*rows.shape[:-1], 1), bool)
    last = jnp.stack([at.sizes.value(x.shape[axis] - window[axis], rows.dtype) for axis in axes])
    last = lax.broadcast_in_dim(last, rows.shape, [rows.ndim - 1])
    rows = jnp.clip(rows, 0, last) if clip else rows
    return rows, ((rows >= 0) & (rows <= last)).all(-1, keepdims=True)


@rule("gather")
def gather(
    at: Site, x: Padded, indices: Padded, *, dimension_numbers: Any, slice_sizes: Shape, mode: Mode, **_: Any
) -> Array:
    axes, rows = dimension_numbers.start_index_map, indices.array
    if x.varies(*axes) or any(is_symbolic(slice_sizes[axis]) for axis in axes):
        rows, inside = _index_rows(at, x, indices, slice_sizes, axes, clip=mode != Mode.FILL_OR_DROP)
        rows = jnp.where(inside, rows, -1) if mode == Mode.FILL_OR_DROP else rows
    return at.bind(
        _with_room(at, x, slice_sizes, axes),
        rows,
        slice_sizes=at.sizes.bounds(slice_sizes),
        mode=mode if mode == Mode.FILL_OR_DROP else Mode.CLIP,  # the padding makes no promise
        unique_indices=False,
        indices_are_sorted=False,
    )


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def scatter(
    at: Site,
    x: Padded,
    indices: Padded,
    updates: Padded,
    *,
    dimension_numbers: Any,
    mode: Mode,
    **params: Any,
) -> Array:
    numbers, axes = dimension_numbers, dimension_numbers.scatter_dims_to_operand_dims
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windowed = dict(zip((a for a in range(len(x.shape)) if a not in dropped), numbers.update_window_dims))
    window = [updates.shape[windowed[axis]] if axis in windowed else 1 for axis in range(len(x.shape))]
    rows, inside = _index_rows(at, x, indices, window, axes, clip=mode == Mode.CLIP)
    listed = [a for a in range(len(indices.shape) - 1) if a not in numbers.scatter_indices_batching_dims]
    if (real := at.real((*indices.shape[:-1], 1), listed)) is not None:
        if not axes:
            raise at.refuse("indices that name no axis")
        inside &= real
    rows, array = jnp.where(inside, rows, -1), _with_room(at, x, window, axes)
    loose = {"mode": Mode.FILL_OR_DROP, "unique_indices": False, "indices_are_sorted": False}
    # Where a window covers only part of an axis, its padding lands on real elements.
    partial = [
        own for axis, own in windowed.items() if is_symbolic(window[axis]) and window[axis] != x.shape[axis]
    ]
    operation = at.equation.primitive.name.removeprefix("scatter-").replace("mul", "prod")
    if not partial or operation != "scatter":
        return at.bind(array, rows, at.filled(updates, partial, neutral(operation, array.dtype)), **loose)
    is_single = all(not is_symbolic(indices.shape[axis]) and indices.shape[axis] == 1 for axis in listed)
    if not is_single or params["update_jaxpr"] is not None:
        raise at.refuse("several windows whose size varies")
    written = at.bind(jnp.zeros(array.shape, bool), rows, at.real(updates.shape, partial), **loose)
    return lax.select(written, at.bind(array, rows, updates.array, **loose), array)
