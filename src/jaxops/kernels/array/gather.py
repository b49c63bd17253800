"""Ops that pick slices of a tensor by index."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array, NumPyLike, Static, check, kernel, namespace, require
from jaxops.kernels.array.arguments import (
    as_index,
    axis_in,
    is_padding,
    require_rank,
    scalar,
    zeros,
)
from jaxops.kernels.matching import in_shape, nonempty
from jaxops.kernels.symbols import Sizes, is_symbolic, larger, tensor_of
from jaxops.kernels.traits import MOVES
from jaxops.kernels.values import to_device

_FEW = 128  # indices


def check_rows(indices: Array, size: int) -> Array:
    """Fail on an index outside [0, size), unless it is padding. Gives the mask of those inside."""
    inside = (indices >= 0) & (indices < size)
    check(inside | is_padding(indices), "indices{at} = {} is not in [0, {})", indices, size)
    return inside


def check_points(indices: Array, shape: tuple[int, ...], bad_indices_policy: str = "") -> Array:
    """The same for index vectors, which lie along the last axis. The policy IGNORE lets any pass."""
    known = bad_indices_policy in ("", "DEFAULT", "ERROR", "IGNORE")
    require(known, f"bad_indices_policy = {bad_indices_policy!r} is none of DEFAULT, ERROR and IGNORE")
    ends = tensor_of(shape[: indices.shape[-1]], [-1], indices.dtype)
    inside = ((indices >= 0) & (indices < (to_device(ends) if isinstance(ends, Sizes) else ends))).all(-1)
    if bad_indices_policy != "IGNORE":
        ok = inside | is_padding(indices).any(-1)
        check(ok, "indices{at} = {} does not index into shape {}", indices, list(shape))
    return namespace(inside).asarray(inside)


def _take(params: Array, points: Array, axis: int, batch_dims: int = 0) -> Array:
    """The slices at index vectors that start at `axis`, on the device. One out of range is zeros."""
    indexed, batch = tuple(range(axis, axis + points.shape[-1])), tuple(range(batch_dims))
    after = axis + points.ndim - 1 - batch_dims
    numbers = lax.GatherDimensionNumbers(
        offset_dims=(*range(batch_dims, axis), *range(after, after + params.ndim - axis - len(indexed))),
        collapsed_slice_dims=indexed,
        start_index_map=indexed,
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    params = functools.reduce(nonempty, indexed, params)
    window = [1 if dim in batch + indexed else size for dim, size in enumerate(params.shape)]
    return lax.gather(params, points, numbers, window, mode="fill", fill_value=0)


def _blanked(result: Array, inside: np.ndarray, trailing: int) -> Array:
    if inside.all():
        return result
    return np.where(inside.reshape(inside.shape + (1,) * trailing), result, zeros((), result.dtype, np))


def take(params: Array, indices: Array, axis: int, batch_dims: int, xp: NumPyLike) -> Array:
    """GatherV2, given an axis and a number of batch dimensions that are in range."""
    is_plain = xp is np and not batch_dims and indices.ndim == 1 and indices.dtype.kind == "i"
    if is_plain and len(indices) <= _FEW and params.nbytes * _FEW <= limits.TENSOR_BYTES:
        listed = indices.tolist()  # whose ends Python finds sooner than NumPy
        if not listed or 0 <= min(listed) <= max(listed) < params.shape[axis]:
            return params.take(indices, axis)
    if indices.shape[:batch_dims] != params.shape[:batch_dims]:
        indices = in_shape(indices, (*params.shape[:batch_dims], *indices.shape[batch_dims:]), "indices")
    size, trailing = params.shape[axis], params.shape[axis + 1 :]
    indices = as_index(indices, size)
    shape = (*params.shape[:axis], *indices.shape[batch_dims:], *trailing)
    limits.check_tensor_size(shape, params.dtype.itemsize)
    if 0 in shape:
        return zeros(shape, params.dtype, xp)  # TensorFlow looks at no index then
    if xp is np and not batch_dims and 0 <= indices.min() <= indices.max() < size:
        return params.take(indices.ravel(), axis).reshape(shape)
    inside = check_rows(indices, size)
    if not size:
        return zeros(shape, params.dtype, xp)
    if xp is jnp:
        return _take(params, indices[..., None], axis, batch_dims)
    batch = math.prod(params.shape[:batch_dims])
    inside, rows = np.reshape(inside, (batch, 1, -1)), indices.reshape(batch, -1).clip(0, size - 1)
    blocks = params.reshape(batch, -1, size, math.prod(trailing))
    picked = blocks[np.arange(batch)[:, None], :, rows].swapaxes(1, 2)
    return _blanked(picked, inside, 1).reshape(shape)


@kernel("Gather", traits=MOVES, ignores=["validate_indices"])
def gather(params: Array, indices: Array, *, xp: NumPyLike) -> Array:
    require_rank(params, "params", 1)
    return take(params, indices, 0, 0, xp)


@kernel("GatherV2", traits=MOVES)
def gather_v2(params: Array, indices: Array, axis: Static, *, batch_dims: int, xp: NumPyLike) -> Array:
    require_rank(params, "params", 1)
    along = axis_in(scalar(axis, "axis"), params.ndim)
    require(abs(batch_dims) <= indices.ndim, f"batch_dims = {batch_dims} is past the rank of the indices")
    batch_dims += indices.ndim if batch_dims < 0 else 0
    require(batch_dims <= along, f"batch_dims = {batch_dims} must not be above axis = {along}")
    return take(params, indices, along, batch_dims, xp)


@kernel("GatherNd", traits=MOVES)
def gather_nd(params: Array, indices: Array, *, bad_indices_policy: str = "", xp: NumPyLike) -> Array:
    require_rank(params, "params", 1)
    require_rank(indices, "indices", 1)
    indices, (*batch, depth) = as_index(indices, larger(*params.shape)), indices.shape
    require(depth <= params.ndim, f"indices of length {depth} are too long for shape {list(params.shape)}")
    shape = (*batch, *params.shape[depth:])
    limits.check_tensor_size(shape, params.dtype.itemsize)
    if 0 in batch:
        return zeros(shape, params.dtype, xp)
    # Where there may be no index at all, an empty params is no error, and the check of each index has to do.
    if not is_symbolic(*batch):
        require(params.size, f"nothing can be gathered from params of shape {list(params.shape)}")
    inside = check_points(indices, params.shape, bad_indices_policy)
    if not depth:
        return xp.broadcast_to(params, shape)
    if xp is jnp:
        return _take(params, indices, 0)
    inside = np.reshape(inside, -1)
    points = indices.reshape(-1, depth) * inside[:, None]
    return _blanked(params[tuple(points.T)], inside, params.ndim - depth).reshape(shape)
