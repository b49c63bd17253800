"""The ragged ops whose results can have a static shape. They trace, and JAX differentiates them."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.formats import ragged
from jaxops.kernels import Array, NumPyLike, Offset, Static, check, kernel, namespace, require
from jaxops.kernels.array.arguments import as_index, index_dtype, places, require_rank
from jaxops.kernels.matching import along, nonempty, rows_at
from jaxops.kernels.math.segments import given_count
from jaxops.kernels.ragged.partitions import check_splits
from jaxops.kernels.run_time_sizes import estimated, run_time_size
from jaxops.kernels.sparse.counting import dense_counts
from jaxops.kernels.sparse.layout import scattered
from jaxops.kernels.symbols import Sizes, at_most, is_symbolic, larger, surely_at_most
from jaxops.kernels.traits import MAKES_DENSE
from jaxops.kernels.values import as_data, is_known, is_traced, to_host

_MOST_ROWS = 2**20


def _rows(splits: Array, count: int) -> Array:
    """The row of each value."""
    xp, splits = namespace(splits), as_index(splits, count)
    if not is_symbolic(*splits.shape):
        return xp.searchsorted(splits, places(count, xp), side="right") - 1
    # JAX's search needs the length as a number.
    return jnp.zeros(count + 1, np.int32).at[splits].add(1, mode="drop").cumsum(dtype=np.int32)[:count] - 1


def _columns(rows: Array) -> Array:
    """The position of each value in its row, from row ids that do not fall."""
    xp = namespace(rows)
    numbers = places(rows.shape[0], xp)
    if not is_symbolic(*rows.shape):
        return numbers - xp.searchsorted(nonempty(rows, 0), rows)
    return numbers - lax.cummax(jnp.where(rows != rows_at(rows, numbers - 1), numbers, 0))


@kernel("RaggedBincount")
def bincount(
    splits: Array, values: Array, size: Static, weights: Array, *, binary_output: bool, xp: NumPyLike
) -> Array:
    check_splits(splits, values.size)
    rows = _rows(splits, values.size)
    return dense_counts(rows, len(splits) - 1, values, given_count("size", size), weights, binary_output, xp)


def _placed(kind: str, partition: Array, count: int, height: int) -> tuple[Array, Array]:
    """For each of `count` items, its row and its position there. One in no row has the position -1."""
    xp = namespace(partition)
    if kind == "ROW_SPLITS":
        check_splits(partition, count, exact=False)
        rows = _rows(partition, count)
        return rows, xp.where(rows < height, places(count, xp) - as_index(partition, count)[rows], -1)
    check((partition >= 0) & (partition < height), "the row id {} is not in [0, {})", partition, height)
    check(
        partition[1:] >= partition[:-1],
        "row ids must not fall, but {} follows {}",
        partition[1:],
        partition[:-1],
    )
    rows = as_index(partition, height)
    return rows, _columns(rows)


def _width(columns: Array) -> int:
    """The length of the longest row."""
    if not is_traced(columns):
        return int(to_host(columns).max(initial=-1)) + 1
    return run_time_size(lax.reduce(columns, columns.dtype.type(-1), lax.max, [0]) + 1, columns.shape[0])


def _row_lengths(kinds: tuple[str, ...], partitions: list[Array], count: int) -> np.ndarray | None:
    """If `count` values make one level of rows, and the partition is valid."""
    if kinds == ("FIRST_DIM_SIZE", "VALUE_ROWIDS") and [p.shape for p in partitions] == [(), (count,)]:
        height, rows = partitions[0].item(), partitions[1]
        if count and 0 <= rows[0] <= rows[-1] < height <= _MOST_ROWS and (rows[1:] >= rows[:-1]).all():
            return np.bincount(rows, minlength=height)
    elif kinds == ("ROW_SPLITS",) and [p.ndim for p in partitions] == [1] and partitions[0].size > 1:
        splits = partitions[0]
        if splits[0] == 0 and splits[-1] == count and (splits[1:] >= splits[:-1]).all():
            return np.subtract(splits[1:], splits[:-1])
    return None


@kernel("RaggedTensorToTensor", traits=MAKES_DENSE)
def to_tensor(
    shape: Static,
    values: Array,
    default_value: Array,
    row_partition_tensors: list[Offset | Sizes],
    *,
    row_partition_types: tuple[str, ...],
    xp: NumPyLike,
) -> Array:
    kinds, partitions = list(row_partition_types), [*map(as_data, row_partition_tensors)]
    # The usual case on the host, such as rows of tokens that are filled up to the longest, takes few calls.
    is_usual = xp is np and values.ndim == 1 and not default_value.ndim and shape.tolist() in (-1, [-1, -1])
    if is_usual and is_known(*partitions):
        lengths = _row_lengths(row_partition_types, partitions, len(values))
        if lengths is not None:
            return ragged.padded(np.asarray(values), lengths, np.asarray(default_value))
    require(
        len(kinds) == len(partitions), f"there are {len(kinds)} partition types for {len(partitions)} tensors"
    )
    require_rank(values, "values", 1)
    require(kinds[0] != "VALUE_ROWIDS", "row ids need FIRST_DIM_SIZE before them")
    if kinds[0] == "FIRST_DIM_SIZE":
        first, partitions = row_partition_tensors[0], partitions[1:]
        is_run_time = is_traced(first) and not first.ndim
        height = (
            run_time_size(as_data(first), estimated(3).high)
            if is_run_time
            else given_count("the first dimension", first.entries if type(first) is Sizes else to_host(first))
        )
        kinds = kinds[1:]
    else:
        height = partitions[0].size - 1
    require(
        kinds and set(kinds) <= {"ROW_SPLITS", "VALUE_ROWIDS"}, f"the partition types {kinds} are not known"
    )
    for partition in partitions:
        require_rank(partition, "a row partition", 1, 1)

    inner, rank = values.shape[1:], len(kinds) + values.ndim
    require(shape.ndim == 1 or (shape.ndim == 0 and shape == -1), "shape must be a vector, or -1")
    dims = shape.tolist() if shape.ndim else [-1] * rank
    fits = (
        len(dims) == rank
        and all(surely_at_most(-1, dim) for dim in dims)
        and all(d in (-1, n) for d, n in zip(dims[len(kinds) + 1 :], inner))
    )
    require(
        fits,
        f"shape = {dims} does not suit {len(kinds)} ragged dimensions over values of {list(values.shape)}",
    )
    require(default_value.ndim <= len(inner), f"default_value does not broadcast to {list(inner)}")
    background = xp.broadcast_to(default_value, inner)

    # Level by level, where each item goes in the flattened result; -1 if it is cut off.
    outer = [larger(height, 0) if dims[0] == -1 else dims[0]]
    limits.check_tensor_size([height], 8)
    spots = namespace(numbers := places(height, np)).where(numbers < outer[0], numbers, -1)
    counts = [*(p.shape[0] - (kind == "ROW_SPLITS") for kind, p in zip(kinds, partitions)), values.shape[0]]
    for level, (kind, partition) in enumerate(zip(kinds, partitions), 1):
        count = counts[level] if kind == "ROW_SPLITS" else partition.shape[0]
        rows, columns = _placed(kind, partition, count, spots.shape[0])
        outer.append(_width(columns) if dims[level] == -1 else dims[level])
        limits.check_tensor_size([*outer, *inner], values.dtype.itemsize)
        known = namespace(spots, rows)
        spots = spots.astype(np.int64 if known is np else index_dtype(math.prod(outer)))
        parents = known.append(spots, spots.dtype.type(-1))[rows]
        spots = known.where(
            (parents >= 0) & (columns >= 0) & (columns < outer[-1]), parents * outer[-1] + columns, -1
        )
    require(
        at_most(spots.shape[0], values.shape[0]),
        f"the partitions describe {spots.shape[0]} values, but there are {values.shape[0]}",
    )
    values = along(values, 0, spots.shape[0]) if is_traced(values) else values[: spots.shape[0]]
    return scattered(values, spots, math.prod(outer), background).reshape(*outer, *inner)
