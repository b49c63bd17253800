"""The sparse ops whose results have a static shape. They trace, and JAX differentiates them."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxops.kernels import Array, NumPyLike, Static, check, kernel, namespace, require
from jaxops.kernels.array.arguments import as_index, axis_in, require_rank, require_same_shape, sizes, vector
from jaxops.kernels.matching import rows_at
from jaxops.kernels.math.numbers import is_integer, widened
from jaxops.kernels.math.segments import segment_max, segment_sum
from jaxops.kernels.sparse.layout import (
    check_canonical,
    check_inside,
    checked_positions,
    dense_if_canonical,
    dims_of,
    flat_positions,
    require_sparse,
    rises,
    row_major,
    scattered,
)
from jaxops.kernels.symbols import is_symbolic
from jaxops.kernels.traits import MAKES_DENSE


@kernel("SparseToDense", traits=MAKES_DENSE)
def sparse_to_dense(
    sparse_indices: Array,
    output_shape: Static,
    sparse_values: Array,
    default_value: Array,
    *,
    validate_indices: bool,
    xp: NumPyLike,
) -> Array:
    is_usual = xp is np and sparse_indices.shape == sparse_values.shape + output_shape.shape
    if is_usual and sparse_values.ndim == output_shape.ndim == 1 and not default_value.ndim:
        dense = dense_if_canonical(sparse_indices, sparse_values, output_shape.tolist(), default_value)
        if dense is not None:
            return dense
    require_rank(sparse_indices, "sparse_indices", 0, 2)
    require_rank(default_value, "default_value", 0, 0)
    indices = sparse_indices if sparse_indices.ndim == 2 else sparse_indices.reshape(-1, 1)
    values = sparse_values if sparse_values.ndim else xp.broadcast_to(sparse_values, indices.shape[:1])
    dims = dims_of(indices, values, output_shape)
    positions = checked_positions(indices, dims)
    if validate_indices:
        check_canonical(indices, dims)
    return scattered(values, positions, math.prod(dims), default_value).reshape(dims)


@kernel("SparseTensorDenseAdd")
def dense_add(a_indices: Array, a_values: Array, a_shape: Static, b: Array, *, xp: NumPyLike) -> Array:
    dims = dims_of(a_indices, a_values, a_shape)
    require_same_shape(b.shape, dims, "b")
    return b + segment_sum(a_values, checked_positions(a_indices, dims), b.size).reshape(dims)


@kernel("SparseTensorDenseMatMul")
def dense_matmul(
    a_indices: Array,
    a_values: Array,
    a_shape: Static,
    b: Array,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
    xp: NumPyLike,
) -> Array:
    dims = dims_of(a_indices, a_values, a_shape)
    require(len(dims) == b.ndim == 2, f"a and b must be matrices, not of shapes {dims} and {list(b.shape)}")
    step = -1 if adjoint_a else 1
    (height, inner), (rows, columns) = dims[::step], as_index(a_indices, max(dims)).T[::step]
    values, b = a_values.conj() if adjoint_a else a_values, b.conj().T if adjoint_b else b
    require(inner == len(b), f"a has {inner} columns, but b has {len(b)} rows")
    if not (height and b.size):
        return xp.zeros((height, b.shape[1]), b.dtype)
    inside = check_inside(a_indices, dims)
    terms = widened(values)[:, None] * widened(b[columns.clip(0, inner - 1)])
    return segment_sum(terms, xp.where(inside, rows, -1), height)


def _with_dense(
    combine: Callable[[Array, Array], Array],
    sp_indices: Array,
    sp_values: Array,
    sp_shape: Static,
    dense: Array,
    *,
    xp: NumPyLike,
) -> Array:
    dims = dims_of(sp_indices, sp_values, sp_shape)
    own = (1,) * (len(dims) - dense.ndim) + dense.shape
    fits = 0 < len(dims) == len(own) and all(size in (1, dim) for size, dim in zip(own, dims))
    require(fits, f"dense, of shape {list(dense.shape)}, does not broadcast to the sparse shape {dims}")
    check_inside(sp_indices, dims)
    if not (dense.size and sp_values.size):
        return sp_values
    points = tuple(column.clip(0, size - 1) for column, size in zip(as_index(sp_indices, dense.size).T, own))
    return combine(sp_values, dense.reshape(own)[points])


def _divide(x: Array, y: Array) -> Array:
    if not is_integer(x):
        return x / y
    check(y != 0, "integer division by zero")
    y = y + (y == 0)
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))  # towards zero


kernel("SparseDenseCwiseAdd")(functools.partial(_with_dense, lambda x, y: x + y))
kernel("SparseDenseCwiseMul")(functools.partial(_with_dense, lambda x, y: x * y))
kernel("SparseDenseCwiseDiv")(functools.partial(_with_dense, _divide))


def reduced_layout(
    indices: Array, dims: list[int], axes: np.ndarray, keep_dims: bool
) -> tuple[Array, list[int]]:
    """The index of each value in the result of a reduction, and the result's shape."""
    require_rank(axes, "reduction_axes", 0, 1)
    gone = {axis_in(axis, len(dims), "a reduction axis") for axis in axes.ravel().tolist()}
    kept = np.array([axis not in gone for axis in range(len(dims))], bool)
    if keep_dims:
        return indices * kept, np.where(kept, dims, 1).tolist()
    return indices[:, kept], np.array(dims)[kept].tolist()


def stored_max(values: Array, ids: Array, count: int) -> Array:
    """The greatest stored value of each group, and 0 for a group with none."""
    xp = namespace(values, ids)
    occupied = segment_sum(xp.ones(ids.shape, np.int32), ids, count) > 0
    return xp.where(occupied, segment_max(values, ids, count, False), values.dtype.type(0))


def _reduce(
    reduce: Callable[[Array, Array, int], Array],
    input_indices: Array,
    input_values: Array,
    input_shape: Static,
    reduction_axes: Static,
    *,
    keep_dims: bool,
    xp: NumPyLike,
) -> Array:
    dims = dims_of(input_indices, input_values, input_shape)
    indices, shape = reduced_layout(as_index(input_indices, math.prod(dims)), dims, reduction_axes, keep_dims)
    return reduce(input_values, checked_positions(indices, shape), math.prod(shape)).reshape(shape)


kernel("SparseReduceSum")(functools.partial(_reduce, segment_sum))
kernel("SparseReduceMax")(functools.partial(_reduce, stored_max))


@kernel("SparseReorder")
def reorder(
    input_indices: Array, input_values: Array, input_shape: Array, *, xp: NumPyLike
) -> tuple[Array, Array]:
    require_sparse(input_indices, input_values, input_shape)
    check(input_shape >= 0, "the dense shape has the negative entry {}", input_shape)
    order = row_major(input_indices)
    return rows_at(input_indices, order), rows_at(input_values, order)


def softmax_by(values: Array, rows: Array, count: int) -> Array:
    xp, values = namespace(values, rows), widened(values)
    peaks = segment_max(values if xp is np else jax.lax.stop_gradient(values), rows, count, False)
    powers = xp.exp(values - rows_at(peaks, rows))
    return powers / rows_at(segment_sum(powers, rows, count), rows)


@kernel("SparseSoftmax")
def softmax(sp_indices: Array, sp_values: Array, sp_shape: Array, *, xp: NumPyLike) -> Array:
    require(len(sp_shape) >= 2, "the sparse tensor must have rank at least 2")
    indices, values = reorder(sp_indices, sp_values, sp_shape, xp=xp)  # the result is in this order
    return (
        softmax_by(values, rises(indices[:, :-1]).cumsum(dtype=np.int32) - 1, values.shape[0])
        if values.shape[0]
        else values
    )


@kernel("SparseReshape")
def reshape(
    input_indices: Array, input_shape: Static, new_shape: Static, *, xp: NumPyLike
) -> tuple[Array, Array]:
    require_rank(input_indices, "input_indices", 2, 2)
    old, new = sizes(input_shape, "input_shape"), vector(new_shape, "new_shape")
    size, given = math.prod(old), math.prod(dim for dim in new if dim != -1)
    dims = [size // given if dim == -1 and given else dim for dim in new]
    fits = new.count(-1) <= 1 and all(dim >= 0 for dim in dims) and math.prod(dims) == size
    fits = fits and (is_symbolic(size) or size < 2**63)
    require(fits, f"a sparse tensor of shape {old} cannot be reshaped to {new}")
    if dims == old:
        return input_indices, input_shape
    if not (input_indices.shape[0] and dims):
        return xp.zeros((input_indices.shape[0], len(dims)), input_indices.dtype), np.array(dims, np.int64)
    require_sparse(input_indices, None, input_shape)
    require(size, f"a sparse tensor of shape {old} cannot hold values")
    # The indices are unchecked, so their products need 64 bits. It is division that a TPU is slow at.
    left, columns = as_index(flat_positions(input_indices, old), size), []
    for dim in dims[:0:-1]:
        left, column = xp.divmod(left, dim)
        columns.append(column)
    return xp.stack([left, *columns[::-1]], 1), np.array(dims, np.int64)


@kernel("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_empty_rows_grad(
    reverse_index_map: Array, grad_values: Array, *, xp: NumPyLike
) -> tuple[Array, Array]:
    require_rank(reverse_index_map, "reverse_index_map", 1, 1)
    require_rank(grad_values, "grad_values", 1, 1)
    places = checked_positions(reverse_index_map[:, None], [grad_values.shape[0]])
    uses = segment_sum(xp.ones(places.shape, np.int32), places, grad_values.shape[0])
    return rows_at(grad_values, places), xp.where(uses == 0, grad_values, grad_values.dtype.type(0)).sum()
