"""The device forms of the ops in `structure`, whose results have as many values as the data dictates."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.kernels import Array, Static, check, kernel, require
from jaxops.kernels.array.arguments import places, require_rank
from jaxops.kernels.bounded import most_of
from jaxops.kernels.matching import alike, rows_at
from jaxops.kernels.math.segments import given_count
from jaxops.kernels.ragged.partitions import check_nested
from jaxops.kernels.run_time_sizes import estimated, run_time_size
from jaxops.kernels.sparse.layout import Sparse
from jaxops.kernels.sparse.structure_on_device import filled_rows


def _splits_of(lengths: Array) -> Array:
    return lax.pad(jnp.cumsum(lengths, dtype=lengths.dtype), lengths.dtype.type(0), [(1, 0, 0)])


def _coordinates(splits: Array, count: int) -> tuple[Array, Array]:
    """The row of each of so many values, and its place there."""
    starts = jnp.zeros(count + 1, np.int32).at[splits[1:]].add(1, mode="drop")
    rows = lax.slice_in_dim(jnp.cumsum(starts, dtype=np.int32), 0, count)
    return rows, places(count, jnp) - rows_at(splits, rows).astype(np.int32)


@kernel("RaggedRange", bounded=True)
def ragged_range(starts: Array, ends: Array, deltas: Array, *, Tsplits: np.dtype) -> tuple[Array, Array]:
    require(max(x.ndim for x in (starts, ends, deltas)) <= 1, "the inputs must be scalars or equal vectors")
    shape = alike([x for x in (starts, ends, deltas) if x.ndim] or [starts[None]])[0].shape
    starts, ends, deltas = alike(
        [x if x.ndim else jnp.broadcast_to(x, shape) for x in (starts, ends, deltas)]
    )
    check(deltas != 0, "a delta is 0")
    steps = jnp.where(deltas == 0, 1, deltas)
    is_whole = starts.dtype.kind == "i"
    counts = -((starts - ends) // steps) if is_whole else jnp.ceil((ends - starts) / steps)
    splits = _splits_of(jnp.maximum(counts, 0).astype(Tsplits))
    distance, signs = estimated(1) - estimated(0), estimated(2)
    upward, downward = distance.high if signs.high > 0 else 0, -distance.low if signs.low < 0 else 0
    longest = max(upward, downward, 0) if is_whole else math.inf
    rows, columns = _coordinates(splits, run_time_size(splits[-1], longest * max(most_of(shape[0]), 1)))
    return splits, rows_at(starts, rows) + columns.astype(starts.dtype) * rows_at(deltas, rows)


@kernel("RaggedGather", bounded=True)
def gather(
    params_nested_splits: list[Array], params_dense_values: Array, indices: Array
) -> tuple[list[Array], Array]:
    check_nested(params_nested_splits, params_dense_values, exact=False)
    height, shape = params_nested_splits[0].shape[0] - 1, indices.shape
    check((indices >= 0) & (indices < height), "indices{at} = {} is not in [0, {})", indices, height)
    result = [places(math.prod(shape[:axis]) + 1, jnp) * shape[axis] for axis in range(1, len(shape))]
    rows = indices.reshape(indices.size)
    counts = [*(splits.shape[0] - 1 for splits in params_nested_splits[1:]), params_dense_values.shape[0]]
    for splits, count in zip(params_nested_splits, counts):
        starts = rows_at(splits, rows)
        result.append(_splits_of(rows_at(splits, rows + 1) - starts))
        # Each index may name a row that holds all the values.
        owners, columns = _coordinates(result[-1], run_time_size(result[-1][-1], indices.size * count))
        rows = rows_at(starts, owners).astype(np.int32) + columns
    return result if indices.ndim else result[1:], rows_at(params_dense_values, rows)


@kernel("RaggedTensorToSparse", bounded=True)
def to_sparse(rt_nested_splits: list[Array], rt_dense_values: Array) -> Sparse:
    check_nested(rt_nested_splits, rt_dense_values)
    items, columns = places(rt_dense_values.size, jnp), list[Array]()
    for size in rt_dense_values.shape[:0:-1]:
        items, column = jnp.divmod(items, jnp.maximum(jnp.asarray(size, np.int32), 1))
        columns.append(column)
    count = rt_dense_values.shape[0]
    for splits in reversed(rt_nested_splits):
        rows, within = _coordinates(splits, count)
        columns.append(rows_at(within, items))
        items, count = rows_at(rows, items), splits.shape[0] - 1
    widths = [lax.reduce(s[1:] - s[:-1], s.dtype.type(0), lax.max, [0]) for s in rt_nested_splits]
    shape = [jnp.asarray(size, widths[0].dtype) for size in (count, *widths, *rt_dense_values.shape[1:])]
    return (
        jnp.stack([items, *reversed(columns)], 1),
        rt_dense_values.reshape(rt_dense_values.size),
        jnp.stack(shape),
    )


@kernel("RaggedFillEmptyRows", bounded=True)
def fill_rows(value_rowids: Array, values: Array, nrows: Static, default_value: Array) -> tuple[Array, ...]:
    require_rank(value_rowids, "value_rowids", 1, 1)
    indices, *rest = filled_rows(value_rowids[:, None], values, given_count("nrows", nrows), default_value)
    return indices[:, 0], *rest
