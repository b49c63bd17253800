"""Reading the axes, sizes and indices that array ops are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.kernels import Array, NumPyLike, require
from jaxops.kernels.values import PADDING_INDEX
from jaxops.schema import tensors


def scalar(value: np.ndarray, name: str) -> int:
    require(value.ndim == 0, f"{name} must be a scalar, not of shape {list(value.shape)}")
    return int(value)


def vector(value: np.ndarray, name: str) -> list[int]:
    require(value.ndim == 1, f"{name} must be a vector, not of shape {list(value.shape)}")
    return value.tolist()


def sizes(value: np.ndarray, name: str) -> list[int]:
    dims = vector(value, name)
    require(min(dims, default=0) >= 0, f"{name} = {dims} has a negative entry")
    return dims


def axis_in(axis: int, rank: int, name: str = "axis") -> int:
    """An axis that may count from the end, counted from the start."""
    require(-rank <= axis < rank, f"{name} = {axis} is not in [{-rank}, {rank})")
    return axis % rank


def require_rank(value: Array, name: str, least: int, most: int | None = None) -> None:
    wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
    fits = least <= value.ndim and (most is None or value.ndim <= most)
    require(fits, f"{name} must have rank {wanted}, but has shape {list(value.shape)}")


def require_same_shape(found: Sequence[int], wanted: Sequence[int], name: str) -> None:
    require(tuple(found) == tuple(wanted), f"{name} has shape {list(found)}, expected {list(wanted)}")


def zeros(shape: Sequence[int], dtype: Any, xp: NumPyLike) -> Array:
    """New zeros, or empty strings, within the limit on a tensor's size."""
    limits.check_tensor_size(shape, np.dtype(dtype).itemsize)
    return tensors.zeros(tuple(shape), np.dtype(dtype)) if xp is np else xp.zeros(shape, dtype)


def as_index(indices: Array) -> Array:
    """Indices in a type that can be compared with any dimension."""
    return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices


def is_padding(indices: Array) -> Array:
    """Where a list of indices was only filled up to a static length. Such an entry is never an error."""
    return indices == PADDING_INDEX
