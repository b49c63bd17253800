"""Checking, ordering and matching the index vectors of sparse tensors."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array, check, namespace, require
from jaxops.kernels.array.arguments import as_index, places, require_rank, require_same_shape, sizes
from jaxops.kernels.matching import nonempty, resized
from jaxops.kernels.symbols import is_symbolic, tensor_of
from jaxops.kernels.values import as_data, to_device

DYNAMIC = "the number of its values depends on data"
_SMALL = 4096  # elements

Sparse = tuple[Array, Array, Any]


def require_sparse(indices: Array, values: Array | None, shape: Array | None) -> None:
    """The three parts must fit together."""
    require_rank(indices, "the indices", 2, 2)
    if values is not None:
        require_same_shape(values.shape, indices.shape[:1], "the vector of values")
    if shape is not None:
        require_same_shape(shape.shape, indices.shape[1:], "the dense shape")


def dims_of(indices: Array, values: Array | None, shape: np.ndarray) -> list[int]:
    """The dense shape of a sparse tensor whose parts fit together."""
    require_sparse(indices, values, shape)
    dims = sizes(shape, "the dense shape")
    require(
        is_symbolic(*dims) or math.prod(dims) < 2**63,
        f"the dense shape {dims} has more elements than 64 bits can count",
    )
    return dims


def _row(numbers: Sequence[int], like: Array) -> Array:
    return as_data(tensor_of(numbers, [len(numbers)], like.dtype))


def check_inside(indices: Array, dims: Sequence[int], **options: Any) -> Array:
    """Fail on an index vector outside the shape. Gives the mask of those inside."""
    last = _row(
        [dim - 1 if is_symbolic(dim) else min(dim - 1, np.iinfo(indices.dtype).max) for dim in dims], indices
    )
    inside = ((indices >= 0) & (indices <= last)).all(1)
    check(inside, "indices{at} = {} is outside the shape {}", indices, list(dims), **options)
    return namespace(inside).asarray(inside)


def rises(indices: Array) -> Array:
    """Whether each index vector comes strictly after the one before, in row-major order."""
    xp, numbers = namespace(indices), places(indices.shape[0], namespace(indices))
    before = (
        np.roll(indices, 1, 0)
        if xp is np
        else lax.pad(indices, indices.dtype.type(0), [(1, -1, 0), (0, 0, 0)])
    )
    after = xp.zeros(numbers.shape, bool)
    for column in reversed(range(indices.shape[1])):
        after = (indices[:, column] > before[:, column]) | ((indices[:, column] == before[:, column]) & after)
    return after | (numbers == 0)


def check_canonical(indices: Array, dims: Sequence[int]) -> None:
    check_inside(indices, dims)
    check(rises(indices), "indices{at} = {} is repeated or out of order; SparseReorder sorts them", indices)


def row_major(indices: Array) -> Array:
    """The permutation that sorts index vectors, keeping the order of equal ones."""
    xp = namespace(indices)
    return xp.lexsort(tuple(indices.T[::-1])) if indices.size else xp.arange(indices.shape[0])


def grouped(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct index vectors in order, and the place among them of each one given."""
    order = row_major(indices)
    firsts, spots = rises(indices[order]), np.empty(len(indices), np.int64)
    spots[order] = firsts.cumsum() - 1
    return indices[order[firsts]], spots


def places_in(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Where in the table each index vector is, or -1."""
    distinct, groups = grouped(np.concatenate([table, indices]))
    places = np.full(len(distinct), -1)
    places[groups[: len(table)]] = np.arange(len(table))
    return places[groups[len(table) :]]


def picked(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The values at these places, and zero for -1."""
    return np.append(values, np.zeros(1, values.dtype))[places]


def flat_positions(indices: Array, dims: Sequence[int]) -> Array:
    """Each index vector's position in the flattened dense tensor."""
    if isinstance(indices, np.ndarray):
        indices = indices.astype(np.int64, copy=False)
    fits = is_symbolic(*dims) or math.prod(dims) <= np.iinfo(indices.dtype).max
    require(fits, f"positions in the shape {list(dims)} need 64 bits; set jax_enable_x64")
    strides = _row([math.prod(dims[axis + 1 :]) for axis in range(len(dims))], indices)
    return (indices * strides).sum(1, dtype=indices.dtype)


def dense_if_canonical(indices: Any, values: Any, dims: list[int], default: Any) -> np.ndarray | None:
    """A sparse tensor on the host as a dense one, unless its indices are out of order or out of range."""
    count = math.prod(dims)
    if not dims or min(dims) <= 0 or count * values.itemsize > limits.TENSOR_BYTES:
        return None
    # It lists every element if it is a feature that no record lacks.
    if len(indices) == count <= _SMALL and indices.tobytes() == _every_index(tuple(dims), indices.dtype):
        return values.reshape(dims)
    try:
        positions = np.ravel_multi_index(indices.T, dims)
    except ValueError:
        return None
    if np.count_nonzero(positions[1:] <= positions[:-1]):
        return None
    dense = default.repeat(count)
    dense[positions] = values
    return dense.reshape(dims)


@functools.lru_cache(64)
def _every_index(dims: tuple[int, ...], dtype: np.dtype) -> bytes:
    return np.argwhere(np.ones(dims)).astype(dtype).tobytes()


def checked_positions(indices: Array, dims: Sequence[int]) -> Array:
    """`flat_positions`, in 32 bits on the device where those suffice. One outside the shape fails, as -1."""
    if type(indices) is np.ndarray and dims and not is_symbolic(*dims):
        with contextlib.suppress(ValueError):  # the check below says which is outside
            return np.ravel_multi_index(tuple(indices.T), dims)
    inside = check_inside(indices, dims)
    return namespace(indices).where(inside, flat_positions(as_index(indices, math.prod(dims)), dims), -1)


def scattered(values: Array, positions: Array, count: int, background: Array) -> Array:
    """`count` copies of the background, with the values put at their positions. A negative one is none."""
    shape, xp = (count, *values.shape[1:]), namespace(values, positions, background)
    limits.check_tensor_size(shape, values.dtype.itemsize)
    if xp is np:
        result = np.empty((count + 1, *shape[1:]), values.dtype)  # the last row takes what belongs nowhere
        result[:count] = background
        result[np.maximum(positions, -1)] = values
        return result[:count]
    rows = jnp.asarray(nonempty(xp.broadcast_to(to_device(background), shape), 0)).at[to_device(positions)]
    return resized(rows.set(to_device(values), mode="drop", wrap_negative_indices=False), shape)
