"""The TensorList ops. They pass values around, so they run wherever those are."""

import math
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Array, Offset, Static, check, is_known, kernel, namespace, require
from jaxops.kernels.bounded import Bounded, holds_bounded, most_of
from jaxops.kernels.context import NeedsHost, current
from jaxops.kernels.control import uneven_rows
from jaxops.kernels.control.tensor_list import ItemList, TensorList, are_known, merged, shape_of, unboxed_row
from jaxops.kernels.matching import nonnegative
from jaxops.kernels.symbols import Sizes, as_number, equal, is_symbolic, surely_at_most
from jaxops.kernels.values import boxed, is_traced
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape, compatible, object_array

_NO_LENGTHS = np.zeros(0, np.int64)


def partial_shape(shape: Array | Sizes) -> PartialShape:
    """-1 stands for an unknown dimension, or as a scalar for an unknown rank."""
    require(shape.ndim <= 1, f"a shape must be a vector or -1, not of shape {list(shape.shape)}")
    if isinstance(shape, Bounded):
        return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in shape.dims)
    shape = shape.entries if isinstance(shape, Sizes) else shape
    if is_known(shape) and shape.dtype.kind == "O":
        return tuple(None if dim == -1 else nonnegative(dim, f"{dim} is no size") for dim in shape.tolist())
    if not is_known(shape):
        return (None,) * len(shape) if shape.ndim else None
    require((shape >= -1).all() and (shape.ndim or shape == -1), f"{shape.tolist()} is not a shape")
    return tuple(None if dim < 0 else int(dim) for dim in shape) if shape.ndim else None


def scalar(value: Array, name: str) -> Array:
    if value.ndim:
        raise InvalidArgumentError(f"{name} must be a scalar, not of shape {list(value.shape)}")
    return value


def _typed(items: Any, dtype: DType) -> TensorList:
    require(isinstance(items, TensorList), f"expected a list, got a {type(items).__name__}")
    same = items.dtype.name.replace("64", "32") == dtype.name.replace("64", "32")
    require(same, f"the list holds {items.dtype}, not {dtype}")
    return items


def _empty(dtype: DType, shape: Array | Sizes, max_size: int = -1) -> ItemList:
    return ItemList(dtype=dtype, element_shape=partial_shape(shape), max_size=max_size)


@kernel("EmptyTensorList", light=True)
def empty(element_shape: Static, max_num_elements: Offset | Sizes, *, element_dtype: DType) -> TensorList:
    most = max_num_elements.entries if isinstance(max_num_elements, Sizes) else max_num_elements
    scalar(most, "max_num_elements")
    has_limit = is_known(most) and surely_at_most(0, most.item())
    return _empty(element_dtype, element_shape, most.item() if has_limit else -1)


@kernel("TensorListReserve", light=True)
def reserve(element_shape: Static, num_elements: Static, *, element_dtype: DType) -> TensorList:
    return resize(_empty(element_dtype, element_shape), num_elements)


def _room_in_a_loop(items: Any, _: Any) -> float:
    """The gradient of a loop that appends to a list shortens it by turns, to lengths that have no bound."""
    is_carried = isinstance(items, TensorList) and items.is_packed and current().conditional
    return most_of(items.packed().capacity) if is_carried else math.inf


@kernel("TensorListResize", light=True, at_most=_room_in_a_loop)
def resize(input_handle: TensorList, size: Static) -> TensorList:
    if isinstance(size, Bounded):
        return input_handle.packed().resized(size.sizes()[0], size.ranges[0].high)
    count = nonnegative(scalar(size, "the size").item(), f"a list cannot have {size} elements")
    if is_traced(input_handle.length):
        return input_handle.packed().resized(as_number(count, np.int32), count)
    if input_handle.length == count:
        return input_handle
    if is_symbolic(count, input_handle.length):
        return input_handle.packed().extended(count)
    return input_handle.itemized().resized(count)


@kernel("TensorListFromTensor", light=True)
def from_tensor(tensor: Array, element_shape: Offset | Sizes, *, element_dtype: DType) -> TensorList:
    return _empty(element_dtype, element_shape).with_rows(
        tensor if isinstance(tensor, Bounded) else boxed(tensor)
    )


@kernel("TensorListLength", light=True)
def length(input_handle: TensorList) -> Array:
    return input_handle.size()


@kernel("TensorListElementShape", light=True)
def element_shape_of(input_handle: TensorList) -> np.ndarray:
    shape = input_handle.element_shape
    return np.array(-1 if shape is None else [-1 if dim is None else dim for dim in shape], object)


@kernel("TensorListGetItem", light=True)
def get_item(
    input_handle: TensorList, index: Offset, element_shape: Offset | Sizes, *, element_dtype: DType
) -> Any:
    return _typed(input_handle, element_dtype).get(scalar(index, "the index"), partial_shape(element_shape))


@kernel("TensorListSetItem", light=True)
def set_item(
    input_handle: TensorList,
    index: Offset,
    item: Any,
    *,
    element_dtype: DType,
    resize_if_index_out_of_bounds: bool,
) -> TensorList:
    items = _typed(input_handle, element_dtype)
    return items.set(scalar(index, "the index"), item, resize_if_index_out_of_bounds)


@kernel("TensorListPushBack", light=True)
def push_back(input_handle: TensorList, tensor: Array | Sizes, *, element_dtype: DType) -> TensorList:
    return _typed(input_handle, element_dtype).push(tensor)


@kernel("TensorListPopBack", light=True)
def pop_back(
    input_handle: TensorList, element_shape: Offset | Sizes, *, element_dtype: DType
) -> tuple[Any, Any]:
    return _typed(input_handle, element_dtype).pop(partial_shape(element_shape))


@kernel("TensorListGather", light=True)
def gather(
    input_handle: TensorList, indices: Offset, element_shape: Offset | Sizes, *, element_dtype: DType
) -> Array:
    places = indices if indices.ndim == 1 else indices.reshape(-1)
    return _typed(input_handle, element_dtype).gather(places, partial_shape(element_shape))


@kernel("TensorListStack", light=True)
def stack(
    input_handle: TensorList, element_shape: Offset | Sizes, *, element_dtype: DType, num_elements: int
) -> Array:
    if num_elements == -1:
        return _typed(input_handle, element_dtype).stacked(partial_shape(element_shape))
    found = input_handle.length
    check(
        found == num_elements if is_traced(found) else equal(found, num_elements),
        "expected a list of {} elements, got one of {}",
        num_elements,
        found,
    )
    return gather(input_handle, np.arange(num_elements), element_shape, element_dtype=element_dtype)


def require_rows(tensor: Array, indices: Array) -> None:
    require(
        indices.ndim == 1 and compatible(tensor.shape[:1], indices.shape),
        f"expected one row per index, got shapes {list(tensor.shape)} and {list(indices.shape)}",
    )


@kernel("TensorListScatterIntoExistingList", light=True)
def scatter_into(
    input_handle: TensorList, tensor: Array, indices: Offset, *, element_dtype: DType
) -> TensorList:
    require_rows(tensor if isinstance(tensor, Bounded) else boxed(tensor), indices)
    return _typed(input_handle, element_dtype).scatter(indices, tensor)


@kernel("TensorListScatter", "TensorListScatterV2", light=True)
def scatter(
    tensor: Array,
    indices: Static,
    element_shape: Offset | Sizes,
    num_elements: Static | None = None,
    *,
    element_dtype: DType,
) -> TensorList:
    size = -1 if num_elements is None else int(scalar(num_elements, "num_elements"))
    require(size >= -1, f"a list cannot have {size} elements")
    require(size < 0 or (indices < size).all(), f"an index is not in a list of {size} elements")
    items = _empty(element_dtype, element_shape).resized(max(size, 0))
    return scatter_into(items, tensor, indices, element_dtype=element_dtype)


def split_rows(tensor: Array, lengths: np.ndarray) -> list[Array]:
    require(tensor.ndim and lengths.ndim == 1, "expected a tensor with rows, and a vector of lengths")
    require(
        (lengths >= 0).all() and lengths.sum() == len(tensor),
        f"the lengths {lengths.tolist()} do not add up to the {len(tensor)} rows",
    )
    return [tensor[end - length : end] for end, length in zip(np.cumsum(lengths), lengths)]


@kernel("TensorListSplit", light=True)
def split(
    tensor: Array, element_shape: Offset | Sizes, lengths: Static, *, element_dtype: DType
) -> TensorList:
    items = _empty(element_dtype, element_shape)
    require(items.element_shape != (), "scalars cannot be split from a tensor")
    pieces = split_rows(boxed(tensor), lengths)
    merged(items.element_shape and items.element_shape[1:], tensor.shape[1:])
    return items.with_items(pieces)


@kernel("TensorListSplit", light=True, bounded=True)
def split_at_run_time(
    tensor: Array, element_shape: Offset | Sizes, lengths: Offset, *, element_dtype: DType
) -> TensorList:
    return uneven_rows.split(_empty(element_dtype, element_shape), tensor, lengths)


def joined_rows(items: TensorList, shape: PartialShape, leading_dims: Any = _NO_LENGTHS) -> tuple[Any, Any]:
    """The elements joined along their first axis, and the length of each.

    leading_dims: the length of each element, which counts for those that are unset.
    """
    shape = merged(items.element_shape, shape)
    require(shape != (), "scalars cannot be concatenated; stack them")
    if items.dtype.is_numeric and (is_traced(items.length) or holds_bounded(items)):
        return uneven_rows.joined(items.packed(), leading_dims)
    count = items.known_length()
    if items.is_packed and items.packed().columns and items.dtype.is_numeric:
        rows = items.gather(np.arange(count), None)
        require(rows.ndim > 1, "scalars cannot be concatenated; stack them")
        return rows.reshape(count * rows.shape[1], *rows.shape[2:]), np.full(count, rows.shape[1])
    elements = items.itemized().items
    first, rest = (None, None) if shape is None else (shape[0], shape[1:])
    shapes = {shape_of(item) for item in elements if item is not None}
    require(() not in shapes, "scalars cannot be concatenated; stack them")
    for found in {found[1:] for found in shapes}:
        rest = merged(rest, found)
    if first is None and any(item is None for item in elements) and not are_known(leading_dims):
        raise NeedsHost("the lengths of its unset elements are computed at run time")
    if first is None and len(shapes) == 1 and leading_dims.shape == (0,):
        first = shapes.pop()[0]

    def unset(rows: Any) -> Array:
        loose = ItemList(dtype=items.dtype, element_shape=None)
        return loose.zeros(None if rest is None else (rows, *rest))

    pieces = [
        unset(int(leading_dims[at]) if first is None and at < len(leading_dims) else first)
        if item is None
        else item
        for at, item in enumerate(elements)
    ]
    joined = namespace(*pieces).concatenate(pieces) if pieces else unset(0)
    return joined, np.array([len(piece) for piece in pieces], np.int64)


@kernel("TensorListConcat", light=True)
def concat(
    input_handle: TensorList, *, element_dtype: DType, element_shape: PartialShape
) -> tuple[Array, Array]:
    return joined_rows(_typed(input_handle, element_dtype), element_shape)


@kernel("TensorListConcatV2", light=True)
def concat_v2(
    input_handle: TensorList, element_shape: Offset | Sizes, leading_dims: Offset, *, element_dtype: DType
) -> tuple[Array, Array]:
    return joined_rows(_typed(input_handle, element_dtype), partial_shape(element_shape), leading_dims)


@kernel("TensorListConcatLists", light=True)
def concat_lists(input_a: Any, input_b: Any, *, element_dtype: DType) -> np.ndarray:
    a, b = boxed(input_a), boxed(input_b)
    require(a.shape == b.shape, f"the batches of lists have shapes {list(a.shape)} and {list(b.shape)}")

    def joined(first: Any, second: Any) -> TensorList:
        first, second = _typed(first, element_dtype).itemized(), _typed(second, element_dtype).itemized()
        require(first.element_shape == second.element_shape, "the lists' element shapes are not identical")
        return first.with_items(first.items + second.items)

    return object_array(map(joined, a.flat, b.flat), a.shape)


@kernel("TensorListPushBackBatch", light=True)
def push_back_batch(input_handles: Any, tensor: Array, *, element_dtype: DType) -> np.ndarray:
    lists = boxed(input_handles)
    require_rows(boxed(tensor), lists)
    return object_array(
        _typed(items, element_dtype).push(unboxed_row(tensor, at)) for at, items in enumerate(lists)
    )
