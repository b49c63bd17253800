"""Ops that make a tensor by repeating values.

Known values are repeated as views, which reach a compiled program as a broadcast and not as a literal.
"""

import numpy as np

from jaxops import limits
from jaxops.kernels import Array, NumPyLike, Shaped, Static, kernel, require
from jaxops.kernels.array.arguments import as_index, axis_in, require_rank, scalar, sizes
from jaxops.kernels.array.guards import without_gradient
from jaxops.kernels.matching import in_parts, nonnegative, stretched
from jaxops.kernels.symbols import is_symbolic, spread
from jaxops.kernels.traits import ELEMENTWISE, FILLS, MOVES, NO_GRADIENT
from jaxops.schema import dtypes, tensors
from jaxops.schema.dtypes import DType


@kernel("Fill", traits=MOVES | FILLS)
def fill(dims: Static, value: Array, *, xp: NumPyLike) -> Array:
    require(value.shape in ((), (1,)), f"value must be a scalar, not of shape {list(value.shape)}")
    return xp.broadcast_to(value.reshape(()), sizes(np.atleast_1d(dims), "dims"))


@kernel("ZerosLike", traits=ELEMENTWISE | NO_GRADIENT)
def zeros_like(x: Shaped, *, T: DType) -> Array:
    if T is dtypes.variant:
        require_rank(x, "a variant", 0, 0)
        return np.asarray(x).item().zeros_like()
    return spread(tensors.zeros((), T.numpy), x.shape)


@kernel("OnesLike", traits=ELEMENTWISE | NO_GRADIENT)
def ones_like(x: Shaped, *, T: DType) -> Array:
    require(T.is_numeric, f"there is no one of type {T}")
    return spread(np.ones((), T.numpy), x.shape)


@kernel("Empty", traits=FILLS, ignores=["init"])  # zeros serve for uninitialised memory too
def empty(shape: Static, *, dtype: DType, xp: NumPyLike) -> Array:
    return spread(tensors.zeros((), dtype.numpy), sizes(shape, "shape"))


@kernel("BroadcastTo", traits=MOVES)
def broadcast_to(input: Array, shape: Static, *, xp: NumPyLike) -> Array:
    dims = sizes(shape, "shape")
    for axis in range(-min(input.ndim, len(dims)), 0):
        found, wanted = input.shape[axis], dims[axis]
        if found not in (1, wanted) and is_symbolic(found, wanted):
            input = stretched(input, axis, wanted)
    return xp.broadcast_to(input, dims)


def _multiples(input: Array, multiples: np.ndarray) -> list[int]:
    counts = sizes(multiples, "multiples")
    require(len(counts) == input.ndim, f"multiples = {counts} does not fit shape {list(input.shape)}")
    return counts


@kernel("Tile", traits=MOVES)
def tile(input: Array, multiples: Static, *, xp: NumPyLike) -> Array:
    pairs = list(zip(_multiples(input, multiples), input.shape))
    shape = [count * dim for count, dim in pairs]
    limits.check_tensor_size(shape, input.dtype.itemsize)
    spaced = input.reshape([size for dim in input.shape for size in (1, dim)])
    return xp.broadcast_to(spaced, [size for pair in pairs for size in pair]).reshape(shape)


@kernel("TileGrad")
def tile_grad(input: Array, multiples: Static, *, xp: NumPyLike) -> Array:
    pairs = list(zip(_multiples(input, multiples), input.shape))
    message = f"multiples = {multiples.tolist()} does not divide shape {list(input.shape)}"
    for axis, (count, _) in enumerate(pairs):
        require(count, message)
        input = in_parts(input, axis, count, message)
    tiles = input.reshape([size for count, dim in pairs for size in (count, dim // count)])
    return tiles.sum(tuple(range(0, tiles.ndim, 2)))


@kernel("OneHot", traits=MOVES)
def one_hot(
    indices: Array, depth: Static, on_value: Array, off_value: Array, *, axis: int, xp: NumPyLike
) -> Array:
    count = nonnegative(scalar(depth, "depth"), f"depth = {depth} is negative")
    require(axis >= -1, f"axis = {axis} must be -1 or at least 0")
    require_rank(on_value, "on_value", 0, 0)
    require_rank(off_value, "off_value", 0, 0)
    axis = axis_in(axis, indices.ndim + 1)
    limits.check_tensor_size((*indices.shape, count), on_value.dtype.itemsize)
    if not indices.size:
        return xp.broadcast_to(off_value, (*indices.shape[:axis], count, *indices.shape[axis:]))
    classes = xp.arange(count, dtype=np.int32)
    classes = classes.reshape(count, *[1] * (indices.ndim - axis))
    hot = xp.expand_dims(as_index(indices, count), axis) == classes
    return xp.where(hot, without_gradient(on_value), without_gradient(off_value))
