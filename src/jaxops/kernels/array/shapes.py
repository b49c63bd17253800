"""Ops that read a shape, or change it and leave the elements in their order."""

import math
from collections.abc import Sequence

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Array, NumPyLike, Shaped, Static, kernel, require
from jaxops.kernels.array.arguments import axis_in, scalar, sizes, vector
from jaxops.kernels.matching import along, broadcast_size, common_size, in_shape, nonnegative
from jaxops.kernels.symbols import NeedsExactSizes, at_most, equal, is_symbolic, larger, surely_at_most
from jaxops.kernels.traits import RESHAPES
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape, compatible, format_shape


def _counts(counts: int | tuple[int, ...], out_type: DType) -> np.ndarray:
    if is_symbolic(*counts) if isinstance(counts, tuple) else is_symbolic(counts):
        return np.array(counts, object)
    if not out_type.is_wide and (max(counts, default=0) if isinstance(counts, tuple) else counts) >= 2**31:
        raise InvalidArgumentError(
            f"{np.array(counts).tolist()} does not fit in {out_type}; set out_type to int64"
        )
    return np.array(counts, out_type.numpy)


@kernel("Shape")
def shape(input: Shaped, *, out_type: DType) -> np.ndarray:
    return _counts(input.shape, out_type)


@kernel("ShapeN")
def shape_n(input: list[Shaped], *, out_type: DType) -> list[np.ndarray]:
    return [_counts(each.shape, out_type) for each in input]


@kernel("Size")
def size(input: Shaped, *, out_type: DType) -> np.ndarray:
    return _counts(math.prod(input.shape), out_type)


@kernel("Rank")
def rank(input: Shaped) -> int:
    return len(input.shape)


@kernel("EnsureShape", traits=RESHAPES)
def ensure_shape(input: Array, *, shape: PartialShape, xp: NumPyLike) -> Array:
    if shape is not None and len(shape) == input.ndim and is_symbolic(*input.shape):
        input = in_shape(
            input, [n if wanted is None else wanted for n, wanted in zip(input.shape, shape)], "the tensor"
        )
    require(
        compatible(shape, input.shape),
        f"the tensor has shape {list(input.shape)}, which is not compatible with {format_shape(shape)}",
    )
    return input


@kernel("Reshape", traits=RESHAPES)
def reshape(tensor: Array, shape: Static, *, xp: NumPyLike) -> Array:
    if (
        xp is np
        and shape.ndim == 1
        and shape.dtype.kind == "i"
        and min(dims := shape.tolist(), default=0) >= -1
    ):
        try:
            return tensor.reshape(dims)
        except ValueError:  # what follows says what is wrong, or knows what -1 means beside a 0
            pass
    dims = vector(np.atleast_1d(shape), "shape")
    wrong = f"shape = {dims} may hold only one -1"
    require(dims.count(-1) <= 1, wrong)
    refusal = f"a tensor of shape {list(tensor.shape)} cannot be reshaped to {dims}"
    dims = [dim if type(dim) is int and dim >= -1 else _no_wildcard(dim, wrong) for dim in dims]
    if -1 in dims:
        dims[dims.index(-1)] = _missing_size(tensor.shape, [dim for dim in dims if dim != -1])
    if math.prod(dims) != tensor.size:
        require(equal(math.prod(dims), tensor.size), refusal)
        tensor = _respelt(tensor, dims)
    return xp.reshape(tensor, dims)


def _no_wildcard(dim: int, message: str) -> int:
    if is_symbolic(dim) and not surely_at_most(0, dim) and not surely_at_most(dim, -2):
        require(at_most(0, dim), f"it was traced for the size {dim} not to be negative", NeedsExactSizes)
        return larger(dim, 0)
    return nonnegative(dim, message)


def _missing_size(shape: Sequence[int], others: list[int]) -> int:
    # With a zero on both sides, TensorFlow infers the missing size from the other dimensions.
    given = [dim for dim in shape if dim or 0 not in others]
    divisor = 1
    for dim in filter(None, others):
        if dim in given:
            given.remove(dim)
        else:
            divisor *= dim
    total = math.prod(given)
    return total // divisor if total % divisor == 0 else total // larger(divisor, 1)


def _respelt(tensor: Array, dims: list[int]) -> Array:
    """The tensor in a shape that JAX can tell has as many elements as `dims`, as it will have at run time."""
    first, shared = 0, min(tensor.ndim, len(dims)) - 1
    while first < shared and tensor.shape[first] == dims[first]:
        first += 1
    last = 0
    while first + last < shared and tensor.shape[-1 - last] == dims[-1 - last]:
        last += 1
    found, wanted = (math.prod(shape[first : len(shape) - last]) for shape in (tensor.shape, dims))
    if found != wanted and equal(found, wanted) is not False:
        common_size(found, wanted, f"{found} elements do not fill {wanted} places")
    return along(tensor.reshape(*dims[:first], found, *dims[len(dims) - last :]), first, wanted)


@kernel("ExpandDims", traits=RESHAPES)
def expand_dims(input: Array, dim: Static, *, xp: NumPyLike) -> Array:
    require(dim.size == 1, f"dim must hold one value, but has shape {list(dim.shape)}")
    axis = axis_in(dim.item(), input.ndim + 1, "dim")
    return input[(slice(None),) * axis + (None,)] if xp is np else xp.expand_dims(input, axis)


@kernel("Squeeze", traits=RESHAPES)
def squeeze(input: Array, *, squeeze_dims: tuple[int, ...], xp: NumPyLike) -> Array:
    axes = {axis_in(axis, input.ndim) for axis in squeeze_dims}
    if xp is np and all(input.shape[axis] == 1 for axis in axes):
        return input.squeeze(tuple(axes) or None)
    for axis in axes:
        common_size(input.shape[axis], 1, f"cannot squeeze dimension {axis} of shape {list(input.shape)}")
        input = along(input, axis, 1)
    if not axes and is_symbolic(*input.shape):
        undecided = [size for size in input.shape if is_symbolic(size) and not surely_at_most(2, size)]
        require(not undecided, f"the rank of its result depends on whether one of {undecided} is 1")
    return xp.squeeze(input, tuple(axes) or None)


def _aligned(s0: np.ndarray, s1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two shapes that broadcast together, padded with ones to the same rank."""
    first, second = vector(s0, "s0"), vector(s1, "s1")
    rank = max(len(first), len(second))
    x, y = ([1] * (rank - len(dims)) + dims for dims in (first, second))
    for axis, (m, n) in enumerate(zip(x, y)):
        if m != n and 1 not in (m, n):
            require(is_symbolic(m, n), f"the shapes {first} and {second} do not broadcast")
            x[axis] = y[axis] = broadcast_size(m, n)
    return np.array(x, object), np.array(y, object)


@kernel("BroadcastArgs")
def broadcast_args(s0: Static, s1: Static, *, xp: NumPyLike) -> np.ndarray:
    x, y = _aligned(s0, s1)
    return np.where(x == 1, y, x)


@kernel("BroadcastGradientArgs")
def broadcast_gradient_args(s0: Static, s1: Static, *, xp: NumPyLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = _aligned(s0, s1)
    # An axis of size 1 in both is reduced in both, unless the shapes are equal. That changes no sum, so it
    # does no harm that a symbol which turns out to be 1 does not count.
    differ = not np.array_equal(s0, s1)
    return np.flatnonzero((x == 1) & differ), np.flatnonzero((y == 1) & differ)


@kernel("ConcatOffset")
def concat_offset(concat_dim: Static, shape: list[Static], *, xp: NumPyLike) -> list[np.ndarray]:
    shapes = [sizes(each, "shape") for each in shape]
    axis = axis_in(scalar(concat_dim, "concat_dim"), len(shapes[0]), "concat_dim")
    offsets, position = [], np.zeros(len(shapes[0]), object)
    for dims in shapes:
        message = f"the shapes {shapes[0]} and {dims} may differ only in dimension {axis}"
        require(len(dims) == len(shapes[0]), message)
        for other in {*range(len(dims))} - {axis}:
            common_size(shapes[0][other], dims[other], message)
        offsets.append(position.copy())
        position[axis] += dims[axis]
    return offsets
