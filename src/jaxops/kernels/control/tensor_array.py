"""TensorFlow 1's TensorArray and Stack: lists in cells, behind handles. All versions share their bodies."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxops.errors import AbortedError, InvalidArgumentError
from jaxops.kernels import Array, Cell, Offset, Resource, Static, Variant, check, is_known, kernel, require
from jaxops.kernels.array.arguments import places
from jaxops.kernels.context import NeedsHost, current
from jaxops.kernels.control import uneven_rows
from jaxops.kernels.control.lists import joined_rows, require_rows, resize, scalar, split_rows
from jaxops.kernels.control.tensor_list import (
    ItemList,
    TensorList,
    are_known,
    merged,
    shape_of,
    static,
    sum_of,
)
from jaxops.kernels.symbols import Sizes, is_symbolic
from jaxops.kernels.values import blank, is_traced
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape

_FORWARD = ""


def _versions(*ops: str) -> list[str]:
    return [f"TensorArray{op}{version}" for op in ops for version in ("", "V2", "V3")]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Contents(Variant):
    """An array's elements, and those of its gradient for each source. Gradients appear on first use."""

    lists: dict[str, TensorList]
    # The known positions that were written, and those cleared by a read. Compiled loops do not keep these.
    written: frozenset[int] = static(frozenset())
    cleared: frozenset[int] = static(frozenset())

    def carried(self) -> "_Contents":
        return dataclasses.replace(self, lists={key: items.carried() for key, items in self.lists.items()})

    def _new_gradient(self, like: TensorList) -> TensorList:
        """For one that a branch or a loop is the first to use."""
        zeros = blank(like).zeros_like()
        return zeros.packed().with_count(self.lists[_FORWARD].length) if is_traced(zeros.length) else zeros

    def _paired(self, other: "_Contents") -> dict[str, tuple[TensorList, TensorList]]:
        new = {key: self._new_gradient(items) for key, items in other.lists.items() if key not in self.lists}
        return {key: (items, other.lists.get(key, items)) for key, items in (self.lists | new).items()}

    def widened(self, like: Any) -> "_Contents":
        lists: Any = {key: mine.widened(theirs) for key, (mine, theirs) in self._paired(like).items()}
        return dataclasses.replace(self, lists=lists)

    def for_loop(self, after: Any, trips: int | None) -> tuple[Variant, Variant]:
        forms: Any = {
            key: mine.for_loop(theirs, trips) for key, (mine, theirs) in self._paired(after).items()
        }
        entering, leaving = ({key: form[side] for key, form in forms.items()} for side in range(2))
        return dataclasses.replace(self, lists=entering), dataclasses.replace(self, lists=leaving)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class TensorArray(Resource):
    """The handle of an array, or of one of its gradients, whose writes add up."""

    cell: Cell
    name: str = static("")
    source: str = static(_FORWARD)
    grows: bool = static(False)
    clears: bool = static(False)
    identical: bool = static(False)

    @property
    def contents(self) -> _Contents:
        if (contents := self.cell.stored) is None:  # which is never donated
            raise InvalidArgumentError(f"the TensorArray {self.name!r} is closed")
        return contents

    def items(self, dtype: DType | None = None) -> TensorList:
        items = self.contents.lists[self.source]
        if dtype is not None and dtype is not items.dtype:
            raise InvalidArgumentError(f"the TensorArray holds {items.dtype}, not {dtype}")
        return items

    def update(self, items: TensorList, written: frozenset[int] = frozenset()) -> None:
        old = self.contents
        self.cell.value = _Contents({**old.lists, self.source: items}, old.written | written, old.cleared)

    def _tracked(self, indices: Array) -> frozenset[int]:
        tracks = self.source == _FORWARD and are_known(indices) and not current().conditional
        return frozenset(indices.reshape(-1).tolist() if tracks else ())

    def reading(self, indices: Array, dtype: DType) -> TensorList:
        positions, contents, items = self._tracked(indices), self.contents, self.items(dtype)
        for index in positions & contents.cleared:
            require(False, f"index {index} was cleared by an earlier read; set clear_after_read=False")
        if positions and self.clears:
            self.cell.value = dataclasses.replace(contents, cleared=contents.cleared | positions)
        return items

    def writing(self, indices: Array, dtype: DType, shape: PartialShape) -> tuple[TensorList, frozenset[int]]:
        """The elements to write among, and the positions that `update` is to note as written."""
        positions, contents, items = self._tracked(indices), self.contents, self.items(dtype)
        for index in (positions & contents.written) | (positions & contents.cleared):
            require(False, f"index {index} has already been written or read")
        is_sure = not current().conditional
        if is_sure and not self.grows and are_known(indices) and isinstance(items.length, int):
            require(
                (indices < items.length).all(), f"an index is not in an array of fixed size {items.length}"
            )
        if self.identical and is_sure and items.element_shape != shape:
            items = dataclasses.replace(items, element_shape=merged(items.element_shape, shape))
        return items, positions


def _create(
    size: np.ndarray,
    dtype: DType,
    shape: PartialShape,
    name: str,
    grows: bool,
    clears: bool,
    same: bool = False,
) -> TensorArray:
    items = resize(ItemList(dtype=dtype, element_shape=shape), size)
    return TensorArray(Cell(name, content=_Contents({_FORWARD: items})), name, _FORWARD, grows, clears, same)


@kernel("TensorArray", "TensorArrayV2", light=True)
def create(
    size: Static,
    *,
    dtype: DType,
    element_shape: PartialShape,
    dynamic_size: bool,
    clear_after_read: bool,
    tensor_array_name: str,
    node: str,
) -> TensorArray:
    return _create(size, dtype, element_shape, tensor_array_name or node, dynamic_size, clear_after_read)


@kernel("TensorArrayV3", light=True)
def create_with_flow(
    size: Static,
    *,
    dtype: DType,
    element_shape: PartialShape,
    dynamic_size: bool,
    clear_after_read: bool,
    identical_element_shapes: bool,
    tensor_array_name: str,
    node: str,
) -> tuple[TensorArray, float]:
    name = tensor_array_name or node
    return _create(
        size, dtype, element_shape, name, dynamic_size, clear_after_read, identical_element_shapes
    ), 0.0


@kernel("TensorArrayGrad", "TensorArrayGradV2", light=True)
def gradient(handle: TensorArray, flow_in: Any, *, source: str, prefix: tuple[int, ...] = ()) -> TensorArray:
    key = f"{handle.source}@{source}"
    found = TensorArray(handle.cell, handle.name, key)
    if key not in handle.contents.lists:
        items = handle.items().zeros_like()
        if prefix:
            shape = None if items.element_shape is None else (*prefix, *items.element_shape)
            zeros = [
                x if x is None else np.broadcast_to(x, (*prefix, *x.shape)) for x in items.itemized().items
            ]
            items = dataclasses.replace(items.with_items(zeros), element_shape=shape)
        found.update(items)
    return found


@kernel("TensorArrayGradV3", "TensorArrayGradWithShape", light=True)
def gradient_with_flow(
    handle: TensorArray, flow_in: Any, shape_to_prepend: Static | None = None, *, source: str
) -> tuple[TensorArray, Any]:
    prefix = () if shape_to_prepend is None else tuple(shape_to_prepend.tolist())
    return gradient(handle, flow_in, source=source, prefix=prefix), flow_in


@kernel(*_versions("Size"), light=True)
def size_of(handle: TensorArray, flow_in: Any) -> Array:
    return handle.items().size()


@kernel(*_versions("Close"), light=True)
def close(handle: TensorArray) -> None:
    if current().conditional:
        raise NeedsHost("it closes a TensorArray")
    if handle.source == _FORWARD:
        handle.cell.value = None


@kernel(*_versions("Read"), light=True)
def read(handle: TensorArray, index: Offset, flow_in: Any, *, dtype: DType) -> Any:
    items = handle.reading(scalar(index, "the index"), dtype)
    if isinstance(items, ItemList) and is_known(index) and 0 <= index < items.length:
        item = items.items[int(index)]
        return items.zeros(None) if item is None else item  # unlike a list, it does not ask its neighbours
    return items.get(index, None)


@kernel(*_versions("Gather"), light=True)
def gather(
    handle: TensorArray, indices: Offset, flow_in: Any, *, dtype: DType, element_shape: PartialShape
) -> Array:
    require(indices.ndim == 1, f"the indices must be a vector, not of shape {list(indices.shape)}")
    return handle.reading(indices, dtype).gather(indices, element_shape)


@kernel("TensorArrayPack", light=True)
def pack(handle: TensorArray, flow_in: Any, *, dtype: DType, element_shape: PartialShape) -> Array:
    length = handle.items().length
    indices = places(length if is_symbolic(length) else handle.items().known_length(), np)
    return gather(handle, indices, flow_in, dtype=dtype, element_shape=element_shape)


@kernel(*_versions("Concat"), light=True)
def concat(
    handle: TensorArray, flow_in: Any, *, dtype: DType, element_shape_except0: PartialShape
) -> tuple[Array, Array]:
    length = handle.items().length
    items = handle.reading(length if is_traced(length) else np.arange(handle.items().known_length()), dtype)
    return joined_rows(items, None if element_shape_except0 is None else (None, *element_shape_except0))


def _added(handle: TensorArray, items: TensorList, index: Array, value: Any) -> Any:
    if handle.source == _FORWARD:
        return value
    if isinstance(items, ItemList) and is_known(index) and 0 <= index < items.length:
        return sum_of(items.items[int(index)], value)
    return sum_of(items.get(index, shape_of(value)), value)


@kernel(*_versions("Write"), light=True)
def write(handle: TensorArray, index: Offset, value: Any, flow_in: Any, *, T: DType) -> Any:
    items, positions = handle.writing(scalar(index, "the index"), T, shape_of(value))
    handle.update(items.set(index, _added(handle, items, index, value), handle.grows), positions)
    return flow_in


@kernel(*_versions("Scatter"), light=True)
def scatter(handle: TensorArray, indices: Offset, value: Array, flow_in: Any, *, T: DType) -> Any:
    require_rows(value, indices)
    if are_known(indices) and len(set(indices.tolist())) < len(indices):
        for row, index in enumerate(indices):
            write(handle, np.asarray(index), value[row, ...], flow_in, T=T)
        return flow_in
    items, positions = handle.writing(indices, T, value.shape[1:])
    if handle.source == _FORWARD:
        handle.update(items.scatter(indices, value), positions)
    elif are_known(indices):
        handle.update(items.scatter(indices, sum_of(items.gather(indices, value.shape[1:]), value)))
    else:  # an index may come twice
        handle.update(items.packed().updated(indices, value, adds=True))
    return flow_in


def _require_count(handle: TensorArray, count: int) -> None:
    size = handle.items().known_length()
    require(count == size or (handle.grows and count > size), f"the array has {size} elements, not {count}")


@kernel("TensorArrayUnpack", light=True)
def unpack(handle: TensorArray, value: Array, flow_in: Any, *, T: DType) -> Any:
    require(value.ndim, "a scalar has no rows to unpack")
    _require_count(handle, len(value))
    return scatter(handle, np.arange(len(value)), value, flow_in, T=T)


@kernel(*_versions("Split"), light=True)
def split(handle: TensorArray, value: Array, lengths: Static, flow_in: Any, *, T: DType) -> Any:
    pieces = split_rows(value, lengths)
    _require_count(handle, len(pieces))
    for index, piece in enumerate(pieces):
        write(handle, np.asarray(index), piece, flow_in, T=T)
    return flow_in


@kernel(*_versions("Split"), light=True, bounded=True)
def split_at_run_time(handle: TensorArray, value: Array, lengths: Offset, flow_in: Any, *, T: DType) -> Any:
    before = handle.items(T)
    pieces = uneven_rows.split(before, value, lengths)
    fits = pieces.length >= before.length if handle.grows else pieces.length == before.length
    check(fits, "the array has {} elements, not {}", before.length, pieces.length)
    handle.update(pieces if handle.source == _FORWARD else pieces.plus(before.packed()))
    return flow_in


class Stack(Cell):
    def items(self) -> TensorList:
        require(self.content is not None, f"the stack {self.name!r} is closed", AbortedError)
        return self.content


@kernel("Stack", "StackV2", light=True)
def stack(max_size: Offset | None = None, *, elem_type: DType, stack_name: str, node: str) -> Stack:
    most = int(max_size) if max_size is not None and is_known(scalar(max_size, "max_size")) else -1
    items = ItemList(dtype=elem_type, element_shape=None, max_size=max(most, -1))
    return Stack(stack_name or node, content=items)


@kernel("StackPush", "StackPushV2", light=True, ignores=["swap_memory"])
def push(handle: Stack, elem: Array | Sizes, *, T: DType) -> Any:
    items = handle.items()
    require(items.dtype is T, f"the stack holds {items.dtype}, not {T}")
    handle.value = items.push(elem)
    return elem


@kernel("StackPop", "StackPopV2", light=True)
def pop(handle: Stack) -> Any:
    handle.value, item = handle.items().pop(None)
    return item


@kernel("StackClose", "StackCloseV2", light=True)
def close_stack(handle: Stack) -> None:
    if current().conditional:
        raise NeedsHost("it closes a stack")
    handle.value = None
