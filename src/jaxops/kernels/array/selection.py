"""Ops that select elements by their values, so that the shape of the result depends on the data."""

import math

import numpy as np

from jaxops.kernels import check, kernel, require
from jaxops.kernels.array.arguments import axis_in, require_rank, require_same_shape, vector
from jaxops.kernels.traits import MOVES

_DATA_DEPENDENT = "the shape of its result depends on the data"


@kernel("Where", host=_DATA_DEPENDENT)
def where(input: np.ndarray) -> np.ndarray:
    require_rank(input, "input", 1)
    places = input.ravel().nonzero()[0]  # many times as fast as for several axes
    return places[:, None] if input.ndim == 1 else np.array(np.unravel_index(places, input.shape)).T.copy()


def _labels(values: np.ndarray) -> np.ndarray:
    """Integers that are equal where the elements of a vector are. No NaN equals another."""
    if values.dtype.kind in "biu":
        return values
    if values.dtype.kind == "O":
        seen: dict[bytes, int] = {}
        return np.fromiter((seen.setdefault(each, len(seen)) for each in values), np.int64, len(values))
    sortable = values.astype(np.float32) if values.dtype.itemsize < 4 else values
    return np.unique(sortable, return_inverse=True, equal_nan=False)[1]


@kernel("UniqueWithCounts", "UniqueWithCountsV2", host=_DATA_DEPENDENT)
def unique_with_counts(x: np.ndarray, axis: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    axes = [] if axis is None else vector(axis, "axis")
    require(len(axes) <= 1, f"axis = {axes} may name only one axis")
    require_rank(x, "x", 1, None if axes else 1)
    along = axis_in(axes[0], x.ndim) if axes else 0
    labels = _labels(np.moveaxis(x, along, 0).ravel())
    if x.ndim > 1:
        slices = labels.reshape(x.shape[along], math.prod(np.delete(x.shape, along)))
        labels = _labels(np.array([each.tobytes() for each in slices], object))
    _, firsts, groups, counts = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    order = np.argsort(firsts)  # TensorFlow lists values as they first appear
    return x.take(firsts[order], along), np.argsort(order)[groups], counts[order]


@kernel("Unique", "UniqueV2", host=_DATA_DEPENDENT)
def unique(x: np.ndarray, axis: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    return unique_with_counts(x, axis)[:2]


@kernel("ListDiff", host=_DATA_DEPENDENT)
def list_diff(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    require_rank(x, "x", 1, 1)
    require_rank(y, "y", 1, 1)
    labels = _labels(np.concatenate([x, y]))
    kept = np.flatnonzero(~np.isin(labels[: len(x)], labels[len(x) :]))
    return x[kept], kept


@kernel("DynamicPartition", traits=MOVES, host=_DATA_DEPENDENT)
def dynamic_partition(data: np.ndarray, partitions: np.ndarray, *, num_partitions: int) -> list[np.ndarray]:
    require_same_shape(partitions.shape, data.shape[: partitions.ndim], "partitions")
    inside = (partitions >= 0) & (partitions < num_partitions)
    check(inside, "partitions{at} = {} is not in [0, {})", partitions, num_partitions)
    rows = data.reshape(partitions.size, *data.shape[partitions.ndim :])
    ends = np.bincount(partitions.ravel(), minlength=num_partitions).cumsum()
    return np.split(rows[np.argsort(partitions.ravel(), kind="stable")], ends[:-1])
