"""Ops that compute positions: in a sorted row, or in a shape."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from jax import lax

from jaxops.kernels import Array, NumPyLike, check, kernel, require
from jaxops.kernels.array.arguments import require_rank, require_same_shape
from jaxops.kernels.symbols import is_symbolic


def _bisect(
    goes_right: Callable[[Array, Array], Array], sorted_inputs: Array, values: Array, *, xp: NumPyLike
) -> Array:
    # The same probes as C++'s search, so that NaN, -0.0 and unsorted rows give TensorFlow's answers.
    require_rank(sorted_inputs, "sorted_inputs", 2, 2)
    require_rank(values, "values", 2, 2)
    require_same_shape(values.shape[:1], sorted_inputs.shape[:1], "the batch of values")
    size = sorted_inputs.shape[1]

    def halve(step: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        probe = xp.take_along_axis(sorted_inputs, xp.minimum(middle, size - 1), 1)
        right = goes_right(probe, values) & (low < high)
        return xp.where(right, middle + 1, low), xp.where(right, high, middle)

    bounds = xp.zeros(values.shape, np.int32), xp.full(values.shape, size, np.int32)
    if is_symbolic(size):
        return lax.fori_loop(0, 31, halve, bounds)[0]
    if xp is np or not size:
        return functools.reduce(lambda so_far, step: halve(step, so_far), range(size.bit_length()), bounds)[0]
    return lax.fori_loop(0, size.bit_length(), halve, bounds)[0]


kernel("LowerBound")(functools.partial(_bisect, operator.lt))
upper_bound = functools.partial(_bisect, lambda probe, value: ~(value < probe))
kernel("UpperBound")(upper_bound)


@kernel("UnravelIndex")
def unravel_index(indices: Array, dims: Array, *, xp: NumPyLike) -> Array:
    require_rank(indices, "indices", 0, 1)
    require_rank(dims, "dims", 1, 1)
    require(indices.size, "indices must not be empty")
    check(dims > 0, "dims{at} = {} is not positive", dims)
    coordinates, left, room = [], indices, xp.asarray(np.iinfo(dims.dtype).max, dims.dtype)
    for dim in xp.maximum(dims, 1)[::-1]:
        coordinates.append(left % dim)
        left, room = left // dim, room // dim
    check(room > 0, f"the product of dims does not fit in {dims.dtype}")
    check(left == 0, "indices{at} = {} is outside the shape that dims gives", indices)
    return xp.stack(coordinates[::-1]) if coordinates else xp.zeros((0, *indices.shape), indices.dtype)
