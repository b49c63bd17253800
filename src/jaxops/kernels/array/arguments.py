"""Reading the axes, sizes and indices that array ops are given."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Array, NumPyLike, namespace, require
from jaxops.kernels.matching import common_size, nonnegative
from jaxops.kernels.symbols import is_symbolic, surely_at_most
from jaxops.kernels.values import PADDING_INDEX, HasShape, device_dtype, is_traced
from jaxops.schema import tensors

_FAR = 2**31 - 1


def scalar(value: np.ndarray, name: str) -> int:
    require(value.ndim == 0, f"{name} must be a scalar, not of shape {list(value.shape)}")
    return value.item() if value.dtype.kind == "O" else int(value)


def vector(value: np.ndarray, name: str) -> list[int]:
    if value.ndim != 1:
        raise InvalidArgumentError(f"{name} must be a vector, not of shape {list(value.shape)}")
    return value.tolist()


def sizes(value: np.ndarray, name: str) -> list[int]:
    dims = vector(value, name)
    return [
        dim if surely_at_most(0, dim) else nonnegative(dim, f"{name} = {dims} has a negative entry")
        for dim in dims
    ]


def axis_in(axis: int, rank: int, name: str = "axis") -> int:
    """An axis that may count from the end, counted from the start."""
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"{name} = {axis} is not in [{-rank}, {rank})")
    return axis % rank


def require_rank(value: HasShape, name: str, least: int, most: int | None = None) -> None:
    if value.ndim < least or (most is not None and value.ndim > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise InvalidArgumentError(f"{name} must have rank {wanted}, but has shape {list(value.shape)}")


def require_same_shape(found: Sequence[int], wanted: Sequence[int], name: str) -> None:
    if tuple(found) == tuple(wanted):
        return
    message = f"{name} has shape {list(found)}, expected {list(wanted)}"
    for a, b in zip(found, wanted) if len(found) == len(wanted) else ():
        common_size(a, b, message)  # it names two symbols that should be one
    raise InvalidArgumentError(message)


def zeros(shape: Sequence[int], dtype: Any, xp: NumPyLike) -> Array:
    """New zeros, or empty strings, within the limit on a tensor's size."""
    limits.check_tensor_size(shape, np.dtype(dtype).itemsize)
    return (
        tensors.zeros(tuple(shape), np.dtype(dtype))
        if xp is np and not is_symbolic(*shape)
        else jnp.zeros(shape, dtype)
    )


def index_dtype(size: int) -> np.dtype:
    """The type for arithmetic on places up to `size`. A TPU emulates 64 bits, so they are the last resort."""
    return np.dtype(np.int32) if is_symbolic(size) or size < _FAR else device_dtype(np.int64)


def places(size: int, xp: NumPyLike) -> Array:
    """`arange(size)`, which has 32 bits on the device even with x64 on."""
    return (
        np.arange(size) if xp is np and not is_symbolic(size) else jnp.arange(size, dtype=index_dtype(size))
    )


def saturated(indices: Array, size: int) -> Array:
    """Indices into `size` places in 32 bits, where those suffice. One that is too far stays outside."""
    if indices.dtype != np.int64 or surely_at_most(_FAR, size):
        return indices
    xp, narrow = namespace(indices), indices.astype(np.int32)
    return xp.where(narrow == indices, narrow, xp.where(indices < 0, np.int32(-_FAR), np.int32(_FAR)))


def as_index(indices: Array, size: int | None = None) -> Array:
    """Indices in a type that can be compared with any dimension, or with those up to `size`.

    Concrete indices keep their values, which an error shows.
    """
    if indices.dtype.itemsize < 4:
        return indices.astype(np.int32)
    return saturated(indices, size) if size is not None and is_traced(indices) else indices


def is_padding(indices: Array) -> Array:
    """Where a list of indices was only filled up to a static length. Such an entry is never an error."""
    return indices == PADDING_INDEX
