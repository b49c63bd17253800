"""Ops that join tensors along an axis, or cut one into parts."""

import itertools
import math
from typing import Any

import numpy as np
from jax import lax

from jaxops.kernels import Array, NumPyLike, Static, is_known, kernel, require
from jaxops.kernels.array.arguments import axis_in, scalar, vector
from jaxops.kernels.bounded import largest_shape
from jaxops.kernels.matching import alike, along, common_size, nonnegative
from jaxops.kernels.symbols import equal
from jaxops.kernels.traits import MOVES
from jaxops.schema.tensors import PartialShape, compatible, format_shape


@kernel("Pack", traits=MOVES)
def pack(values: list[Array], *, axis: int, xp: NumPyLike) -> Array:
    values, axis = alike(values, "the values"), axis_in(axis, values[0].ndim + 1)
    is_plain = xp is np and not axis and values[0].dtype.kind != "O" and is_known(*values)
    return np.array(values) if is_plain else xp.stack(values, axis)  # which is slow for a few sizes


@kernel("Unpack", traits=MOVES)
def unpack(value: Array, *, num: int, axis: int, xp: NumPyLike) -> list[Array]:
    axis = axis_in(axis, value.ndim)
    common_size(value.shape[axis], num, f"dimension {axis} of shape {list(value.shape)} is not num = {num}")
    return [part.squeeze(axis) for part in _cut(value, [1] * num, axis, xp)]


@kernel("ConcatV2", traits=MOVES)
def concat_v2(values: list[Array], axis: Static, *, xp: NumPyLike) -> Array:
    require(axis.shape in ((), (1,)), f"the axis must be a scalar, not of shape {list(axis.shape)}")
    require(values[0].ndim, "scalars cannot be concatenated; use Pack")
    joined = axis_in(axis.item(), values[0].ndim)
    return xp.concatenate(values if xp is np else alike(values, "the values", but=joined), joined)


@kernel("Concat", traits=MOVES)
def concat(concat_dim: Static, values: list[Array], *, xp: NumPyLike) -> Array:
    return concat_v2(values, concat_dim, xp=xp)


@kernel("ParallelConcat")
def parallel_concat(values: list[Array], *, shape: PartialShape, xp: NumPyLike) -> Array:
    require(all(value.shape[:1] == (1,) for value in values), "each value must have a first dimension of 1")
    result = xp.concatenate(values)
    require(
        compatible(shape, result.shape),
        f"the result has shape {list(result.shape)}, not {format_shape(shape)}",
    )
    return result


def _cut(value: Array, lengths: list[int], axis: int, xp: NumPyLike) -> list[Array]:
    if not lengths:
        return []
    if xp is np:
        return [*np.split(value, list(itertools.accumulate(lengths[:-1])), axis)]
    value = along(value, axis, sum(lengths))
    return list(lax.split(value, lengths, axis))  # its gradient is one concatenation, not a pad per part


@kernel("Split", traits=MOVES)
def split(split_dim: Static, value: Array, *, num_split: int, xp: NumPyLike) -> list[Array]:
    axis = axis_in(scalar(split_dim, "split_dim"), value.ndim, "split_dim")
    length, left = divmod(value.shape[axis], num_split)
    require(
        equal(left, 0), f"num_split = {num_split} does not divide dimension {axis} of {list(value.shape)}"
    )
    return _cut(value, [length] * num_split, axis, xp)


def _longest_part(value: Any, _: Any, axis: Any) -> float:
    if not isinstance(axis, np.ndarray) or axis.size != 1:
        return math.inf
    return largest_shape(value)[axis_in(axis.item(), value.ndim, "split_dim")]


@kernel("SplitV", traits=MOVES, at_most=_longest_part)
def split_v(
    value: Array, size_splits: Static, split_dim: Static, *, num_split: int, xp: NumPyLike
) -> list[Array]:
    require(split_dim.size == 1, f"split_dim must hold one value, but has shape {list(split_dim.shape)}")
    axis = axis_in(split_dim.item(), value.ndim, "split_dim")
    lengths = vector(size_splits, "size_splits")
    require(len(lengths) == num_split, f"size_splits = {lengths} must have {num_split} entries")
    if lengths.count(-1) == 1:
        lengths[lengths.index(-1)] = value.shape[axis] - sum(lengths) - 1
    message = (
        f"size_splits = {size_splits.tolist()} does not add up to dimension {axis} of {list(value.shape)}"
    )
    require(equal(sum(lengths), value.shape[axis]), message)
    return _cut(value, [nonnegative(length, message) for length in lengths], axis, xp)
