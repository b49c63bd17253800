"""Joins a list's elements into one tensor, and splits one, where the numbers of rows depend on data.

elements [a b _], [_ _ _], [c _ _]   <->   rows [a b c _ _ _ _ _ _], lengths [2, 0, 1]
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import limits
from jaxops.kernels import Array, check, require
from jaxops.kernels.bounded import Bounded, is_padded, stored, true_shape, varying_axes
from jaxops.kernels.checks import Outgrown
from jaxops.kernels.context import NeedsHost, current
from jaxops.kernels.control.packed_list import PackedList
from jaxops.kernels.control.tensor_list import TensorList, merged
from jaxops.kernels.matching import rows_at
from jaxops.kernels.run_time_sizes import spare_the_cpu
from jaxops.kernels.symbols import has_symbols, is_symbolic
from jaxops.kernels.values import is_traced
from jaxops.padded.site import fitted


def _require_even_rows(tensor: Any) -> None:
    is_even = tensor.ndim and not has_symbols(tensor) and varying_axes(tensor) in ([], [0])
    if not is_even or (type(tensor) is Bounded and not is_padded(tensor)):
        raise NeedsHost("more than the number of its rows depends on data")


def joined(items: PackedList, wanted: Any) -> tuple[Bounded, Array | Bounded]:
    """All the rows, and the length of each element.

    wanted: the lengths of the first elements, for a gradient in which some are unset and so hold zeros.
    """
    if items.columns is None or is_symbolic(items.capacity) or not current().bounded:
        raise NeedsHost("the length of a list is computed at run time")
    current().used_bounds, items = True, items.reserved(1)
    _require_even_rows(items.item_at(0))
    places = np.arange(items.capacity, dtype=np.int32)
    elements, found = jax.vmap(lambda at: _stored(items.item_at(at)))(places)
    given = fitted(stored(wanted).astype(np.int32), places.shape)
    lengths = jnp.where(places < true_shape(wanted)[0], given, found)
    holds_values = (elements != 0).any(range(1, elements.ndim))
    is_clear = (lengths >= 0) & ((lengths == found) | ~holds_values)
    check(is_clear | (places >= items.length), "the length of element{at} is not known", error=Outgrown)
    lengths = jnp.where(places < items.length, lengths.clip(0), 0)
    ends, flat = lengths.cumsum(), elements.reshape(len(places) * elements.shape[1], *elements.shape[2:])
    check(ends[-1] <= len(flat), "its unset elements have over {} rows", len(flat), error=Outgrown)
    numbers = jnp.arange(len(flat), dtype=np.int32)
    owners = jnp.searchsorted(ends, numbers, side="right")
    within = jnp.minimum(numbers - rows_at(ends - lengths, owners), elements.shape[1] - 1)  # if it is unset
    sources = owners * elements.shape[1] + within
    rows = Bounded.of_rows(rows_at(flat, sources), {0: ends[-1]}).cleared()
    if is_traced(items.length):
        return rows, Bounded.of_rows(lengths, {0: items.length})
    return rows, lengths[: items.length]


def _stored(element: Any) -> tuple[Array, Array]:
    """Its rows and their number, which is -1 if it was never written."""
    if not is_padded(element):
        return element, jnp.asarray(element.shape[0], np.int32)
    is_set = jnp.stack([value > 0 for value in element.values if value is not None]).all()
    return element.filled(), jnp.where(is_set, element.sizes()[0], -1).astype(np.int32)


def split(like: TensorList, tensor: Any, lengths: Any) -> PackedList:
    """A list of the same type as `like`. The bound of each element is all the rows."""
    require(tensor.ndim and lengths.ndim == 1, "expected a tensor with rows, and a vector of lengths")
    for each in (tensor, lengths):
        _require_even_rows(each)
    merged(like.element_shape and like.element_shape[1:], tensor.shape[1:])
    current().used_bounds = True
    rows, counts = (each.filled() if is_padded(each) else stored(each) for each in (tensor, lengths))
    fits = (counts >= 0).all() & (counts.sum() == true_shape(tensor)[0])
    check(fits, "the lengths do not add up to the number of rows")
    limits.check_tensor_size((len(counts), *rows.shape), rows.dtype.itemsize)
    spare_the_cpu(len(counts) * rows.size, 2**23)

    def element(end: Array, count: Array) -> Bounded:
        return Bounded.of_rows(rows_at(rows, end - count + jnp.arange(len(rows))), {0: count}).cleared()

    found = PackedList.of_stack(like, jax.vmap(element)(counts.cumsum(), counts))
    return found.with_count(lengths.sizes()[0]) if is_padded(lengths) else found
