"""The value behind TensorList, TensorArray and Stack, in two forms.

An `ItemList` is a tuple. It has TensorFlow's exact meaning, with unset and ragged items, but needs known
indices. A `PackedList` (packed_list.py) stacks its items in buffers, which a compiled loop can carry.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Array, Variant, is_known, namespace, require
from jaxops.kernels.bounded import Bounded, varying_axes
from jaxops.kernels.context import NeedsHost
from jaxops.kernels.symbols import NeedsExactSizes, at_most, is_symbolic, spread, surely_at_most
from jaxops.kernels.values import as_data, boxed, to_device, unboxed
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape, compatible, format_shape, zeros

if TYPE_CHECKING:
    from jaxops.kernels.control.packed_list import PackedList


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of a pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


def shape_of(item: Any) -> tuple[int, ...]:
    return getattr(item, "shape", ())


def are_known(indices: Any) -> bool:
    return is_known(indices) and type(indices) is not Bounded


def merged(a: PartialShape, b: PartialShape) -> PartialShape:
    """All that two descriptions say about one shape."""
    if not compatible(a, b):
        raise InvalidArgumentError(
            f"the element shapes {format_shape(a)} and {format_shape(b)} are incompatible"
        )
    if a is None or b is None:
        return b if a is None else a
    return tuple(y if x is None else x for x, y in zip(a, b))


def complete(shape: PartialShape) -> tuple[int, ...]:
    dims = tuple(dim for dim in shape or () if dim is not None)
    require(dims == shape, f"an element is unset, and its shape {format_shape(shape)} is not fully known")
    return dims


def zero_of(item: Any) -> Any:
    if item is None or isinstance(item, Variant):
        return item and item.zeros_like()
    return spread(zeros((), item.dtype), item.shape)


def sum_of(a: Any, b: Any) -> Any:
    """The sum of two items, either of which may be unset."""
    if a is None or b is None:
        return b if a is None else a
    require(shape_of(a) == shape_of(b), f"cannot add shapes {list(shape_of(a))} and {list(shape_of(b))}")
    if isinstance(a, Variant):
        return a + b
    return np.asarray(a + b) if is_known(a, b) else to_device(a) + to_device(b)


def rows_at(rows: Array, indices: Array) -> Array:
    """`rows[indices]`, as a slice where the indices count up or down. Bad indices are clipped."""
    if is_known(indices) and surely_at_most(len(indices), rows.shape[0]):
        order = np.arange(len(indices))
        if np.array_equal(indices, order):
            return rows[: len(indices)]
        if np.array_equal(indices, order[::-1]):
            return rows[: len(indices)][::-1]
    return namespace(rows, indices).take(rows, indices, 0, mode="clip")


def stacked(items: Sequence[Any]) -> Array:
    xp = namespace(*items)
    return xp.stack([boxed(item) if xp is np else to_device(item) for item in items])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TensorList(Variant):
    """Indices are known (int, NumPy) or traced. An unset item reads as zeros."""

    dtype: DType = static()
    element_shape: PartialShape = static()
    max_size: int = static(-1)

    is_packed = False

    @property
    def length(self) -> Any:
        """An int or a symbolic size, unless it is run-time data."""
        raise NotImplementedError

    def size(self) -> Any:
        """The length as an op's result. One that is run-time data comes with its bound, if it has one."""
        return self.length

    def known_length(self) -> int:
        if is_symbolic(self.length):
            raise NeedsExactSizes(f"it takes a list item by item, and the list's length is {self.length}")
        if not isinstance(self.length, int):
            raise NeedsHost("the length of a list is computed at run time")
        return self.length

    def itemized(self) -> "ItemList":
        raise NotImplementedError

    def packed(self) -> "PackedList":
        raise NotImplementedError

    def get(self, index: Array, shape: PartialShape) -> Any:
        raise NotImplementedError

    def gather(self, indices: Array, shape: PartialShape) -> Array:
        raise NotImplementedError

    def stacked(self, shape: PartialShape) -> Array:
        """All the items as one tensor."""
        return self.gather(np.arange(self.known_length()), shape)

    def set(self, index: Array, item: Any, grow: bool = False) -> "TensorList":
        raise NotImplementedError

    def scatter(self, indices: Array, rows: Array) -> "TensorList":
        """The list grows to hold the largest known index."""
        raise NotImplementedError

    def push(self, item: Any) -> "TensorList":
        raise NotImplementedError

    def pop(self, shape: PartialShape) -> tuple["TensorList", Any]:
        raise NotImplementedError

    def zeros_like(self) -> "TensorList":
        raise NotImplementedError

    def with_items(self, items: Sequence[Any]) -> "ItemList":
        return ItemList(
            dtype=self.dtype, element_shape=self.element_shape, max_size=self.max_size, items=tuple(items)
        )

    def with_rows(self, rows: Array) -> "TensorList":
        """A list of the same type that holds the rows of a tensor."""
        from jaxops.kernels.control.packed_list import PackedList

        require(rows.ndim, "a scalar has no rows to make a list of")
        self.admit(rows.shape[1:])
        if type(rows) is Bounded and rows.array is not None:
            if varying_axes(rows) != [0]:
                raise NeedsHost("the sizes of a list's elements depend on data")
            return PackedList.of_rows(self, rows.array).with_count(rows.sizes()[0])
        rows = as_data(rows)
        if rows.dtype.kind == "O" or rows.shape[0] == 0:
            return self.with_items([unboxed_row(rows, index) for index in range(len(rows))])
        return PackedList.of_rows(self, rows)

    def admit(self, shape: tuple[int, ...]) -> None:
        if not compatible(self.element_shape, shape):
            raise InvalidArgumentError(
                f"an element of shape {list(shape)} does not fit a list of {format_shape(self.element_shape)}"
            )

    def zeros(self, shape: PartialShape, count: int | None = None) -> np.ndarray:
        dims = complete(merged(self.element_shape, shape))
        return spread(zeros((), self.dtype.numpy), dims if count is None else (count, *dims))

    def carried(self) -> "PackedList":
        return self.packed()

    def __add__(self, other: Any) -> "TensorList":
        require(isinstance(other, TensorList), f"cannot add a list and a {type(other).__name__}")
        require(self.dtype is other.dtype, f"cannot add lists of {self.dtype} and {other.dtype}")
        shape = merged(self.element_shape, other.element_shape)
        if isinstance(self.length, int) and isinstance(other.length, int):
            require(
                self.length == other.length, f"cannot add lists of {self.length} and {other.length} items"
            )
        if self.is_packed or other.is_packed:
            total: TensorList = self.packed().plus(other.packed())
        else:
            total = self.with_items([*map(sum_of, self.itemized().items, other.itemized().items)])
        return dataclasses.replace(total, element_shape=shape)


def unboxed_row(rows: Array, index: int) -> Any:
    row = rows[index, ...]
    return unboxed(row) if row.dtype.kind == "O" and not isinstance(unboxed(row), bytes) else row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ItemList(TensorList):
    items: tuple[Any, ...] = ()  # None where unset

    @property
    def length(self) -> int:
        return len(self.items)

    def itemized(self) -> "ItemList":
        return self

    def packed(self) -> "PackedList":
        from jaxops.kernels.control.packed_list import PackedList

        return PackedList.of_items(self)

    def resized(self, size: int) -> "ItemList":
        limits.check_tensor_size([size], 8)
        return self.with_items(self.items[:size] + (None,) * (size - len(self.items)))

    def _position(self, index: Array) -> int:
        at = int(index)
        require(0 <= at < len(self.items), f"index {at} is not in a list of {len(self.items)} elements")
        return at

    def _unset(self, shape: PartialShape, among: Sequence[Any]) -> np.ndarray:
        shape = merged(self.element_shape, shape)
        if shape is None or None in shape:
            for item in among:
                shape = shape if item is None else merged(shape, shape_of(item))
        return self.zeros(shape)

    def get(self, index: Array, shape: PartialShape) -> Any:
        if not is_known(index):
            return self.packed().get(index, shape)
        item = self.items[self._position(index)]
        return self._unset(shape, self.items) if item is None else item

    def gather(self, indices: Array, shape: PartialShape) -> Array:
        if not are_known(indices) or (len(indices) and Bounded in map(type, self.items)):
            return self.packed().gather(indices, shape)
        items = [self.items[self._position(index)] for index in indices]
        if not items:
            return self.zeros(shape, 0)
        for found in {shape_of(item) for item in items if item is not None}:
            shape = merged(shape, found)
        return stacked([self.zeros(shape) if item is None else item for item in items])

    def set(self, index: Array, item: Any, grow: bool = False) -> TensorList:
        if not is_known(index):
            return self.packed().set(index, item, grow)
        self.admit(shape_of(item))
        if grow and int(index) == len(self.items):
            return self.with_items((*self.items, item))
        grown = self.resized(int(index) + 1) if grow and index >= len(self.items) else self
        at = grown._position(index)
        return self.with_items((*grown.items[:at], item, *grown.items[at + 1 :]))

    def scatter(self, indices: Array, rows: Array) -> TensorList:
        if not are_known(indices) or type(rows) is Bounded:
            return self.packed().scatter(indices, rows)
        if len(indices) >= len(self.items) and np.array_equal(np.sort(indices), np.arange(len(indices))):
            return self.with_rows(rows_at(rows, np.argsort(indices)))
        self.admit(rows.shape[1:])
        require((indices >= 0).all(), "the indices must not be negative")
        items = list(self.resized(max(len(self.items), int(indices.max(initial=-1)) + 1)).items)
        for row, index in enumerate(indices):
            items[index] = unboxed_row(rows, row)
        return self.with_items(items)

    def push(self, item: Any) -> TensorList:
        self.admit(shape_of(item))
        if self.max_size >= 0:
            require(at_most(len(self.items) + 1, self.max_size), f"it is full, at {self.max_size} elements")
        return self.with_items((*self.items, item))

    def pop(self, shape: PartialShape) -> tuple[TensorList, Any]:
        require(self.items, "there is nothing to pop")
        last = self.items[-1]
        return self.with_items(self.items[:-1]), self.zeros(shape) if last is None else last

    def zeros_like(self) -> "ItemList":
        return self.with_items([*map(zero_of, self.items)])

    def widened(self, like: Any) -> Variant:
        def form(value: Any) -> Any:
            leaves, structure = jax.tree.flatten(value)
            return structure, [*map(shape_of, leaves)]

        return self if form(self) == form(like) else self.packed().widened(like)

    def for_loop(self, after: Any, trips: int | None) -> tuple[Variant, Variant]:
        return self.packed().for_loop(after, trips)
