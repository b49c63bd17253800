"""Reductions over the rows that share a segment id."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array, NumPyLike, Offset, Static, check, is_known, kernel, namespace, require
from jaxops.kernels.array.arguments import as_index, places, saturated
from jaxops.kernels.array.selection_on_device import kept_places
from jaxops.kernels.matching import in_shape, nonempty, nonnegative, resized, rows_at
from jaxops.kernels.math.arithmetic import truncated_quotient
from jaxops.kernels.math.derivatives import derivatives
from jaxops.kernels.math.numbers import bounds, is_integer, widened
from jaxops.kernels.run_time_sizes import estimated, run_time_size
from jaxops.kernels.symbols import as_number, is_symbolic
from jaxops.schema.tensors import object_array

Reducer = Callable[[Array, Array, int], Array]

_UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
# A CPU looks sums up if there are this many segments for each row, and this many elements in a row.
_SPARSE, _WIDE = 8, 16


def _combined(how: str, initial: Any, data: Array, ids: Array, count: int) -> Array:
    """Combine each row of data into the row that its id names. An id outside [0, count) names none."""
    shape = (count, *data.shape[1:])
    limits.check_tensor_size(shape, data.dtype.itemsize)
    if not is_known(data, ids) or is_symbolic(count):
        start = jnp.asarray(nonempty(jnp.full(shape, initial, data.dtype), 0))
        rows = start.at[saturated(ids, count)]  # JAX would wrap 64-bit ids
        return resized(getattr(rows, how)(data, mode="drop", wrap_negative_indices=False), shape)
    result, kept = np.full(shape, initial, data.dtype), (ids >= 0) & (ids < count)
    _UFUNCS[how].at(result, ids[kept], data[kept])
    return result


def segment_sum(data: Array, ids: Array, count: int) -> Array:
    """The sum of the rows with each id in [0, count). Rows with any other id are dropped."""
    data = widened(data)

    def scattered(data: Array, ids: Array) -> Array:
        return _combined("add", 0, data, ids, count)

    if is_known(data, ids) or is_symbolic(count, *data.shape):
        return scattered(data, ids)
    if not data.size or count < _SPARSE * len(ids) or data.size < _WIDE * len(ids):
        return scattered(data, ids)

    @derivatives(lambda tangent, sums, data, ids: scattered(tangent, ids), None)
    def summed(data: Array, ids: Array) -> Array:
        return lax.platform_dependent(data, ids, cpu=functools.partial(_looked_up, count), default=scattered)

    return summed(data, ids)


def _looked_up(count: int, data: Array, ids: Array) -> Array:
    """Each sum is made in the place of its segment's first row, and the result reads them by a table.

    XLA fuses that into whatever uses the result, where a scatter would first fill it all with zeros.
    """
    limits.check_tensor_size((count, *data.shape[1:]), data.dtype.itemsize)
    ids, spare = saturated(ids, count), len(ids)
    firsts = _combined("min", spare, jnp.arange(spare, dtype=np.int32), ids, count)
    places = jnp.asarray(firsts).at[ids].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.asarray(_combined("add", 0, data, places, spare + 1)).at[firsts].get(mode="promise_in_bounds")


def segment_max(data: Array, ids: Array, count: int, finite: bool = True) -> Array:
    return _combined("max", bounds(data.dtype, finite)[0], data, ids, count)


def _segment_min(data: Array, ids: Array, count: int, finite: bool = True) -> Array:
    return _combined("min", bounds(data.dtype, finite)[1], data, ids, count)


def _segment_prod(data: Array, ids: Array, count: int) -> Array:
    def rule(tangent: Array, result: Array, data: Array, ids: Array) -> Array:
        zero = data == 0
        factors = jnp.where(zero, 1, data)
        zeros_besides = _rows(segment_sum(zero.astype(np.int32), ids, count), ids) - zero
        others = _rows(product(factors, ids), ids) / factors
        return segment_sum(tangent * jnp.where(zeros_besides > 0, 0, others), ids, count)

    @derivatives(rule, None)  # JAX differentiates a scattered product only when the ids are distinct
    def product(data: Array, ids: Array) -> Array:
        return _combined("multiply", 1, data, ids, count)

    return product(widened(data), ids)


def _rows(data: Array, indices: Array) -> Array:
    """Rows of data by index, with something harmless for an index that is out of range."""
    xp = namespace(data, indices)
    if not data.shape[0]:
        return xp.zeros((indices.shape[0], *data.shape[1:]), data.dtype)
    return xp.take(nonempty(data, 0), as_index(indices, data.shape[0]), axis=0, mode="clip")


def _sizes(ids: Array, count: int, rank: int) -> Array:
    """The number of rows in each segment, shaped to broadcast against a result of this rank."""
    sizes = segment_sum(namespace(ids).ones(ids.shape, np.int32), ids, count)
    return sizes.reshape((count,) + (1,) * (rank - 1))


def _averaged(sums: Array, ids: Array, root: bool = False) -> Array:
    """Each row divided by the size of its segment, or by the square root of that."""
    xp = namespace(ids)
    sizes = xp.maximum(_sizes(ids, sums.shape[0], sums.ndim), 1).astype(sums.dtype)
    if is_integer(sums):
        return truncated_quotient(sums, sizes)
    return sums / (xp.sqrt(sizes) if root else sizes)


def _segment_mean(data: Array, ids: Array, count: int) -> Array:
    return _averaged(segment_sum(data, ids, count), ids)


def _segment_sqrt_n(data: Array, ids: Array, count: int) -> Array:
    return _averaged(segment_sum(data, ids, count), ids, root=True)


def _zero_if_empty(extreme: Callable[..., Array]) -> Reducer:
    def reduce(data: Array, ids: Array, count: int) -> Array:
        found = extreme(data, ids, count, finite=False)
        return namespace(found).where(_sizes(ids, count, data.ndim) > 0, found, data.dtype.type(0))

    return reduce


def given_count(name: str, count: np.ndarray) -> int:
    require(count.ndim == 0, f"{name} must be a scalar, not of shape {list(count.shape)}")
    return nonnegative(count.item(), f"{name} must not be negative, but is {count}")


def _check_range(name: str, indices: Array, count: int) -> None:
    indices = as_index(indices, count)
    check((indices >= 0) & (indices < count), name + "{at} = {} is not in [0, {})", indices, count)


def _sorted_count(ids: Array, num_segments: np.ndarray | None = None) -> int:
    """The number of segments, of ids that must be sorted."""
    if num_segments is None:
        count = max(int(ids[-1]) + 1, 0) if ids.size else 0
    else:
        count = given_count("num_segments", num_segments)
    xp = namespace(ids)
    before = rows_at(ids, xp.maximum(places(ids.shape[0], xp) - 1, 0))
    check(ids >= before, "segment_ids must be sorted, but fall from {} to {}", before, ids)
    _check_range("segment_ids", ids, count)
    return count


def _require_id_per_row(name: str, rows: Array, ids: Array) -> None:
    require(
        ids.ndim == 1 and ids.shape == rows.shape[:1],
        f"segment_ids must be a vector as long as {name}; their shapes are {list(ids.shape)} "
        f"and {list(rows.shape)}",
    )


def _require_sparse_shapes(data: Array, indices: Array, ids: Array) -> None:
    require(data.ndim >= 1, "its first input must not be a scalar")
    require(indices.ndim == 1, f"indices must be a vector, not of shape {list(indices.shape)}")
    _require_id_per_row("indices", indices, ids)


def _sorted_op(op: str, reduce: Reducer) -> None:
    @kernel(op)
    def sorted_segments(data: Array, segment_ids: Static, *, xp: NumPyLike) -> Array:
        _require_id_per_row("data", data, segment_ids)
        return reduce(data, segment_ids, _sorted_count(segment_ids))

    @kernel(op, bounded=True)
    def of_run_time_ids(data: Array, segment_ids: Offset) -> Array:
        _require_id_per_row("data", data, segment_ids)
        last = lax.reduce(segment_ids, segment_ids.dtype.type(-1), lax.max, [0])
        count = run_time_size(last + 1, estimated(1).high + 1, guess=segment_ids.shape[0])
        return reduce(data, segment_ids, _sorted_count(segment_ids, object_array([count], ())))


def _unsorted_op(*ops: str, reduce: Reducer) -> None:
    @kernel(*ops)
    def unsorted_segments(data: Array, segment_ids: Array, num_segments: Static, *, xp: NumPyLike) -> Array:
        count, rank = given_count("num_segments", num_segments), segment_ids.ndim
        segment_ids = in_shape(segment_ids, data.shape[:rank], "segment_ids")
        segment_ids = as_index(segment_ids, count)
        if (is_symbolic(count) or count <= np.iinfo(segment_ids.dtype).max) and data.size:
            check(segment_ids < count, "segment_ids{at} = {} is not in [0, {})", segment_ids, count)
        rows = data.reshape(math.prod(segment_ids.shape), *data.shape[rank:])
        ids = segment_ids.astype(np.promote_types(segment_ids.dtype, np.int32))
        return reduce(rows, ids.ravel(), count)


def _sparse_ops(op: str, reduce: Reducer, spread: Callable[[Array, Array], Array]) -> None:
    """Register a reduction of gathered rows. `spread` scales a gradient as `reduce` scales a sum."""

    @kernel(f"{op}WithNumSegments", ignores=["sparse_gradient"])
    def counted(
        data: Array, indices: Array, segment_ids: Array, num_segments: Static | None, *, xp: NumPyLike
    ) -> Array:
        _require_sparse_shapes(data, indices, segment_ids)
        count = _sorted_count(segment_ids, num_segments)
        _check_range("indices", indices, data.shape[0])
        return reduce(_rows(data, indices), segment_ids, count)

    @kernel(op, ignores=["sparse_gradient"])
    def uncounted(data: Array, indices: Array, segment_ids: Static, *, xp: NumPyLike) -> Array:
        return counted(data, indices, segment_ids, None, xp=xp)

    def row_gradients(grad: Array, indices: Array, segment_ids: Array, count: int) -> Array:
        _require_sparse_shapes(grad, indices, segment_ids)
        if count:
            _check_range("segment_ids", segment_ids, grad.shape[0])
            _check_range("indices", indices, count)
        return _rows(spread(widened(grad), segment_ids), segment_ids)

    @kernel(f"{op}Grad")
    def dense_gradient(
        grad: Array, indices: Array, segment_ids: Array, output_dim0: Static, *, xp: NumPyLike
    ) -> Array:
        count = given_count("output_dim0", output_dim0)
        return segment_sum(row_gradients(grad, indices, segment_ids, count), indices, count)

    @kernel(f"{op}GradV2")
    def sparse_gradient(
        grad: Array, indices: Static, segment_ids: Array, dense_output_dim0: Static, *, xp: NumPyLike
    ) -> tuple[Array, Array]:
        count = given_count("dense_output_dim0", dense_output_dim0)
        rows = row_gradients(grad, indices, segment_ids, count)
        unique, positions = np.unique(indices, return_inverse=True)
        unique = unique if count else unique[:0]
        return segment_sum(rows, positions.astype(np.int32), len(unique)), unique

    @kernel(f"{op}GradV2", bounded=True)
    def of_run_time_indices(
        grad: Array, indices: Array, segment_ids: Array, dense_output_dim0: Offset
    ) -> tuple[Array, Array]:
        _require_sparse_shapes(grad, indices, segment_ids)
        require(dense_output_dim0.ndim == 0, "dense_output_dim0 must be a scalar")
        check(dense_output_dim0 >= 0, "dense_output_dim0 must not be negative")
        used = dense_output_dim0 > 0
        check(
            ~used | (segment_ids >= 0) & (segment_ids < as_number(grad.shape[0], segment_ids.dtype)),
            "a segment id is out of range",
        )
        check(~used | (indices >= 0) & (indices < dense_output_dim0), "an index is out of range")
        ordered, ids = lax.sort_key_val(jnp.asarray(indices), jnp.asarray(segment_ids))
        at = places(ordered.shape[0], jnp)
        is_first = used & ((at == 0) | (ordered != rows_at(ordered, at - 1)))
        unique = rows_at(ordered, kept_places(is_first))
        rows = _rows(spread(widened(grad), segment_ids), ids)
        return segment_sum(rows, jnp.cumsum(is_first, dtype=np.int32) - 1, unique.shape[0]), unique


_sorted_op("SegmentSum", segment_sum)
_sorted_op("SegmentMean", _segment_mean)
_sorted_op("SegmentProd", _segment_prod)
_sorted_op("SegmentMax", _zero_if_empty(segment_max))
_sorted_op("SegmentMin", _zero_if_empty(_segment_min))
_unsorted_op("UnsortedSegmentSum", "SegmentSumV2", reduce=segment_sum)
_unsorted_op("UnsortedSegmentProd", "SegmentProdV2", reduce=_segment_prod)
_unsorted_op("UnsortedSegmentMax", "SegmentMaxV2", reduce=segment_max)
_unsorted_op("UnsortedSegmentMin", "SegmentMinV2", reduce=_segment_min)
_sparse_ops("SparseSegmentSum", segment_sum, lambda grad, ids: grad)
_sparse_ops("SparseSegmentMean", _segment_mean, _averaged)
_sparse_ops("SparseSegmentSqrtN", _segment_sqrt_n, lambda grad, ids: _averaged(grad, ids, root=True))
