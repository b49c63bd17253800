"""A list as buffers and a length: the form that compiled branches and loops carry."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.errors import InvalidArgumentError, OpError
from jaxops.kernels import Array, Variant, check, is_known
from jaxops.kernels.binder import SMALL
from jaxops.kernels.bounded import (
    Bounded,
    holds_bounded,
    is_padded,
    most_of,
    stored,
    true_shape,
    varying_axes,
)
from jaxops.kernels.checks import Outgrown
from jaxops.kernels.context import CURRENT, NeedsBound, NeedsHost
from jaxops.kernels.control.tensor_list import (
    ItemList,
    TensorList,
    are_known,
    merged,
    rows_at,
    shape_of,
    stacked,
    static,
    sum_of,
    zero_of,
)
from jaxops.kernels.matching import along
from jaxops.kernels.run_time_sizes import size_of
from jaxops.kernels.symbols import (
    Sizes,
    Truth,
    as_number,
    at_most,
    is_symbolic,
    larger,
    smaller,
    spread,
    surely_at_most,
    tensor_of,
)
from jaxops.kernels.values import as_data, blank, is_traced, to_device, widened
from jaxops.padded import site
from jaxops.schema.tensors import PartialShape

_RAGGED = "the elements of a list differ in shape"
_OUTSIDE = "index {} is not in a list of {} elements"


@jax.tree_util.register_static
class Same:
    """In the place of a buffer whose rows all hold one known value, such as a shape saved for a gradient."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def holds(self, other: Any) -> bool:
        if isinstance(self.value, np.ndarray) and isinstance(other, np.ndarray):
            return self.value.shape == other.shape and bool((self.value == other).all())
        return self.value == other if isinstance(self.value, Sizes) else self.value is other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.holds(other.value)

    def __hash__(self) -> int:
        return hash(shape_of(self.value))


def _stays_known(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind == "O" or (leaf.dtype.kind in "iub" and leaf.size <= SMALL)
    return not isinstance(leaf, jax.Array)


def _numeric(leaf: Any) -> Array:
    if not isinstance(leaf, np.ndarray | jax.Array | Sizes) or leaf.dtype.kind == "O":
        raise NeedsHost("a list holds strings or resources")
    return to_device(leaf)


def _buffer(column: Any, capacity: int) -> Array:
    """A column as a buffer of this many rows."""
    if isinstance(column, Same):
        return jnp.broadcast_to(_numeric(column.value), (capacity, *column.value.shape))
    limits.check_tensor_size((capacity, *column.shape[1:]), column.dtype.itemsize)
    if is_symbolic(column.shape[0], capacity):
        return along(to_device(column), 0, capacity)
    if len(column) >= capacity:
        return column[:capacity] if len(column) > capacity else column
    return jnp.pad(to_device(column), [(0, capacity - len(column))] + [(0, 0)] * (column.ndim - 1))


def _row_shape(column: Any) -> tuple[int, ...]:
    return shape_of(column.value) if isinstance(column, Same) else column.shape[1:]


def _carried(item: Any) -> Any:
    return item.carried() if isinstance(item, Variant) else item


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PackedList(TensorList):
    # For each leaf of an item, a buffer of `capacity` rows or a `Same`. None until the first write.
    columns: tuple[Any, ...] | None = None
    structure: Any = static(None)  # of an item
    count: Any = None  # the length if it is run-time data; else it is `used`
    # The rows that the code traced so far may have filled. A loop multiplies one step's gain by its steps.
    used: int = static(0)
    capacity: int = static(0)

    is_packed = True

    @classmethod
    def _of(cls, like: TensorList, size: int, columns: Any = None, structure: Any = None) -> Self:
        kind = {"dtype": like.dtype, "element_shape": like.element_shape, "max_size": like.max_size}
        return cls(**kind, columns=columns, structure=structure, used=size, capacity=size)  # type: ignore[arg-type]

    @classmethod
    def of_rows(cls, like: TensorList, rows: Array) -> Self:
        uniform = isinstance(rows, np.ndarray) and not rows.strides[0] and _stays_known(rows[0, ...])
        return cls._of(like, rows.shape[0], (Same(rows[0, ...]) if uniform else rows,), jax.tree.structure(0))

    @classmethod
    def of_stack(cls, like: TensorList, items: Bounded) -> Self:
        """From items whose leaves are stacked, as `vmap` gives them."""
        leaves, structure = jax.tree.flatten(items)
        return cls._of(like, leaves[0].shape[0], tuple(leaves), structure)

    @classmethod
    def of_copies(cls, like: TensorList, item: Array | Sizes, count: int) -> Self:
        column = Same(item) if _stays_known(item) else _buffer(Same(item), count)
        return cls._of(like, count, (column,), jax.tree.structure(0))

    @classmethod
    def of_items(cls, source: ItemList) -> Self:
        present = [_carried(item) for item in source.items if item is not None]
        if not present:
            return cls._of(source, source.length)
        if len(present) < source.length and all(isinstance(item, np.ndarray | jax.Array) for item in present):
            if len({*map(shape_of, present)}) > 1:
                raise NeedsHost(_RAGGED)
            # The work goes with the items that are set. Before a loop, that is often just the first.
            places = np.array([at for at, item in enumerate(source.items) if item is not None])
            rows = stacked([*map(_numeric, present)])
            buffer = jnp.zeros((source.length, *rows.shape[1:]), rows.dtype).at[places].set(rows)
            return cls._of(source, source.length, (buffer,), jax.tree.structure(0))
        widest = functools.reduce(widened, present)
        filling = iter(present)
        items = [zero_of(widest) if item is None else widened(next(filling), widest) for item in source.items]
        if len({jax.tree.structure(item) for item in items}) > 1:
            raise NeedsHost(_RAGGED)
        columns: list[Any] = []
        for leaves in zip(*map(jax.tree.leaves, items)):
            if len({*map(shape_of, leaves)}) > 1:
                raise NeedsHost(_RAGGED)
            uniform = _stays_known(leaves[0]) and all(map(Same(leaves[0]).holds, leaves))
            columns.append(Same(leaves[0]) if uniform else stacked([*map(_numeric, leaves)]))
        return cls._of(source, source.length, tuple(columns), jax.tree.structure(widest))

    def with_count(self, count: Array) -> Self:
        """With a length that is run-time data, and at most the present one."""
        return self._with(count=jnp.asarray(count, np.int32))

    def _with(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def length(self) -> Any:
        if self.count is None:
            return self.used
        return self.count if is_traced(self.count) or _tracing() else int(self.count)

    def size(self) -> Any:
        context = CURRENT.get()
        is_bounded = is_traced(self.count) and context and context.bounded and not is_symbolic(self.capacity)
        if not (context and is_bounded and self.used == self.capacity > 0):  # or a loop is still filling it
            return self.length
        return size_of(self.count, 0, self.capacity, context)

    def packed(self) -> Self:
        return self

    def itemized(self) -> ItemList:
        length = self.known_length()
        if self.columns is None:
            return self.with_items([None] * length)
        host = self._with(columns=jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x), self.columns))
        return self.with_items([host.item_at(index) for index in range(length)])

    def _is_concrete(self, *values: Any) -> bool:
        """Whether a write happens now, when copying a buffer would cost more than a tuple."""
        return not _tracing() and not any(map(is_traced, jax.tree.leaves((self, values))))

    def item_at(self, index: Any) -> Any:
        """With no check of the index."""

        def taken(column: Any) -> Any:
            if isinstance(column, Same):
                return column.value
            if is_known(column, index):
                return column[index, ...]
            return lax.dynamic_index_in_dim(to_device(column), index, 0, False, allow_negative_indices=False)

        assert self.columns is not None
        return self.structure.unflatten([taken(column) for column in self.columns])

    def _check(self, indices: Any, past_the_end: type[OpError] = InvalidArgumentError) -> None:
        low, high = (indices.filled(0), indices.filled(-1)) if is_padded(indices) else (indices, indices)
        check(low >= 0, _OUTSIDE, low, self.length)
        check(_below(high, self.length), _OUTSIDE, high, self.length, error=past_the_end)

    def get(self, index: Array, shape: PartialShape) -> Any:
        self._check(index)
        if self.columns is None:
            return self.zeros(shape)
        if not self.capacity:
            return self.reserved(1).get(index, shape)
        if is_symbolic(self.capacity):
            return self.reserved(1).item_at(index)
        return self.item_at(np.clip(index, 0, self.capacity - 1) if is_known(index) else index)

    def gather(self, indices: Any, shape: PartialShape) -> Any:
        self._check(indices)
        if not is_padded(indices):
            return self._gathered(indices, shape)
        places = indices.filled(indices.filled(0)[:1].sum())  # an element that is there, if any is
        return _with_count(self.reserved(1)._gathered(places, shape), indices.sizes()[0])

    def _gathered(self, indices: Array, shape: PartialShape) -> Any:
        if self.columns is None:
            return self.zeros(shape, indices.shape[0])
        if not self.dtype.is_numeric:
            return self.itemized().gather(indices, shape)
        if holds_bounded(self):
            buffers = [rows_at(to_device(_buffer(column, self.capacity)), indices) for column in self.columns]
            return self.structure.unflatten(buffers).as_stack(merged(self.element_shape, shape))
        (column,) = self.columns
        merged(shape, _row_shape(column))
        if isinstance(column, Same):
            return spread(as_data(column.value), (indices.shape[0], *column.value.shape))
        return rows_at(column, indices)

    def stacked(self, shape: PartialShape) -> Any:
        context = CURRENT.get()
        if is_traced(self.length) and self.dtype.is_numeric and context and context.bounded:
            context.used_bounds, whole = True, self._with(count=None, used=self.capacity)
            return _with_count(whole.stacked(shape), self.length)
        if not is_symbolic(self.length) or not self.dtype.is_numeric:
            return super().stacked(shape)
        if self.columns is None:
            return self.zeros(shape, self.length)
        merged(shape, _row_shape(self.columns[0]))
        return _buffer(self.columns[0], self.length)

    def reserved(self, capacity: int) -> Self:
        """With room for at least this many rows."""
        capacity = larger(self.capacity, capacity)
        if capacity == self.capacity:
            return self
        columns = self.columns and tuple(
            c if isinstance(c, Same) else _buffer(c, capacity) for c in self.columns
        )
        return self._with(columns=columns, capacity=capacity)

    def _fitted(self, item: Any, may_stay_known: bool) -> tuple[Self, list[Any]]:
        """The list with columns that can hold this item, and the item's leaves."""
        item = _carried(item)
        fitted = self
        if self.columns is None:
            leaves, structure = jax.tree.flatten(item)
            columns = tuple(
                Same(leaf)
                if may_stay_known and _stays_known(leaf)
                else _buffer(Same(zero_of(_numeric(leaf))), self.capacity)
                for leaf in leaves
            )
            return self._with(columns=columns, structure=structure), leaves
        if isinstance(item, Variant) or holds_bounded(self):
            item = widened(item, self.reserved(1).item_at(0))
            if jax.tree.structure(item) != self.structure:
                fitted = self._with_items_widened(item)
        leaves, structure = jax.tree.flatten(item)
        assert fitted.columns is not None
        if structure != fitted.structure or [*map(shape_of, leaves)] != [*map(_row_shape, fitted.columns)]:
            raise NeedsHost(_RAGGED)
        return fitted, leaves

    def _with_items_widened(self, like: Any) -> Self:
        structures = []

        def widen(*leaves: Array) -> list[Array]:
            wide, structure = jax.tree.flatten(widened(self.structure.unflatten(leaves), like))
            structures.append(structure)
            return [*map(_numeric, wide)]

        buffers = [_buffer(column, self.capacity) for column in self.columns or ()]
        columns = jax.vmap(widen, axis_size=self.capacity)(*buffers)
        return self._with(columns=tuple(columns), structure=structures[0])

    def _stored(self, index: Any, leaves: Sequence[Any]) -> Self:
        def put(column: Any, leaf: Any) -> Any:
            if isinstance(column, Same) and column.holds(leaf):
                return column
            buffer = to_device(_buffer(column, self.capacity))
            return lax.dynamic_update_index_in_dim(
                buffer, _numeric(leaf), index, 0, allow_negative_indices=False
            )

        return self._with(columns=tuple(map(put, self.columns or (), leaves))) if self.capacity else self

    def extended(self, length: int) -> Self:
        """Longer by unset rows. Neither length is run-time data."""
        columns = self.columns and tuple(
            _buffer(_buffer(column, self.used), length) for column in self.columns
        )
        return self._with(columns=columns, used=length, capacity=length)

    def resized(self, count: Array, most: int) -> Self:
        """With a length that is run-time data. Any new rows are unset."""
        wide, length = self.reserved(most), _index(self.length)
        wide = wide._with(count=jnp.asarray(count, np.int32), used=larger(self.used, most))
        if wide.columns is None:
            return wide

        def cleared(buffer: Array) -> Array:
            return jnp.where(
                lax.broadcasted_iota(np.int32, buffer.shape, 0) < length, buffer, zero_of(buffer)
            )

        buffers = tuple(to_device(_buffer(column, wide.capacity)) for column in wide.columns)
        # A branch, so that a loop which shortens the list does not go over all of it in each step.
        return wide._with(
            columns=lax.cond(count > length, lambda: (*map(cleared, buffers),), lambda: buffers)
        )

    def _appending(self, index: Any, length: Array) -> Self:
        """With a row more, if the index is the length."""
        grown = self.reserved(self.used + 1)
        for end in (self.length + 1, grown.capacity):
            check(
                _below(index, end),
                "a compiled list grows one element at a time",
                error=Outgrown,
            )
        return grown._with(count=jnp.asarray(length, np.int32), used=self.used + 1)

    def set(self, index: Array, item: Any, grow: bool = False) -> TensorList:
        known = is_known(index) and self.count is None and not is_symbolic(self.used)
        if self._is_concrete(index, item) or (known and not self._takes(item)):
            return self.itemized().set(np.asarray(index), item, grow)
        self.admit(shape_of(item))
        grown = self
        if grow and known:
            grown = self.extended(int(index) + 1) if index >= self.used else self
        elif grow:
            grown = self._appending(index, jnp.maximum(self.length, index + 1))
        grown._check(index)
        fitted, leaves = grown._fitted(item, may_stay_known=False)
        return fitted._stored(index, leaves)

    def _takes(self, item: Any) -> bool:
        if not self.dtype.is_numeric:
            return isinstance(item, Variant) or self.used == 0
        if type(item) is Bounded or holds_bounded(self):
            return True
        return self.columns is None or _row_shape(self.columns[0]) == item.shape

    def scatter(self, indices: Any, rows: Any) -> TensorList:
        self.admit(rows.shape[1:])
        grown, is_plain = self, are_known(indices) and type(rows) is not Bounded
        if is_plain and self.count is None and not is_symbolic(self.used):
            if (
                self._is_concrete(rows)
                or not self.used
                or len(set(indices[indices < self.used])) == self.used
            ):
                kept = self.itemized() if self._is_concrete(rows) else self.with_items([None] * self.used)
                return kept.scatter(indices, rows)
            if indices.max(initial=-1) >= self.used:
                grown = self.extended(int(indices.max()) + 1)
        return grown.updated(indices, rows, adds=False)

    def updated(self, indices: Any, rows: Any, adds: bool) -> Self:
        """With these rows in the place of some, or added to them. It cannot grow, as TensorFlow's may."""
        self._check(indices, Outgrown)
        if Bounded in map(type, (indices, rows)):
            if varying_axes(rows) not in ([], [0]):
                raise NeedsHost("the sizes of a list's elements depend on data")
            check(true_shape(indices)[0] == true_shape(rows)[0], "expected one row per index")
            indices = indices.filled(most_of(self.capacity)) if is_padded(indices) else stored(indices)
            rows = site.fitted(stored(rows), (len(indices), *rows.shape[1:]))
        fitted, _ = self._fitted(spread(np.zeros((), rows.dtype), rows.shape[1:]), False)
        if fitted.columns is None or holds_bounded(fitted):
            raise NeedsHost("the sizes of a list's elements depend on data")
        places = to_device(_buffer(fitted.columns[0], fitted.capacity)).at[indices]
        return fitted._with(columns=((places.add if adds else places.set)(to_device(rows), mode="drop"),))

    def push(self, item: Any) -> TensorList:
        if self._is_concrete(item) or (self.count is None and not self._takes(item)):
            return self.itemized().push(item)
        self.admit(shape_of(item))
        if self.max_size >= 0:
            check(_below(self.length, self.max_size), "it is full, at {} elements", self.max_size)
        if self.count is None:
            grown = self.reserved(self.used + 1)._with(used=self.used + 1)
        elif self.max_size >= 0 and surely_at_most(self.max_size, self.capacity):
            grown = self._with(count=self.count + 1)
        else:
            grown = self._appending(self.count, self.count + 1)
        fitted, leaves = grown._fitted(item, may_stay_known=self.used == 0)
        return fitted._stored(_index(self.length), leaves)

    def pop(self, shape: PartialShape) -> tuple[TensorList, Any]:
        length = self.length
        check(_below(0, length), "there is nothing to pop")
        if is_symbolic(length):
            return self._with(used=larger(length - 1, 0)), self.get(_index(length - 1), shape)
        item = self.get(np.maximum(length - 1, 0) if is_known(length) else length - 1, shape)
        if isinstance(length, int):
            return self._with(used=max(length - 1, 0), count=None), item
        return self._with(count=length - 1), item

    def zeros_like(self) -> Self:
        if self.columns is None:
            return self
        if not self.dtype.is_numeric or holds_bounded(
            self
        ):  # lengths and flags within the items are no values
            leaves = jax.tree.leaves(self.columns, is_leaf=lambda column: isinstance(column, Same))
            inexact = [not isinstance(c, Same) and jnp.issubdtype(c.dtype, jnp.inexact) for c in leaves]
            return self._with(columns=tuple(zero_of(c) if zero else c for c, zero in zip(leaves, inexact)))
        return self._with(columns=(zero_of(_buffer(self.columns[0], self.capacity)),))

    def plus(self, other: "PackedList") -> TensorList:
        if self.columns is None or other.columns is None:
            return other if self.columns is None else self
        if not self.dtype.is_numeric:
            return self.itemized() + other.itemized()
        if holds_bounded(self) or holds_bounded(other):
            mine = self.widened(other)
            pairs = zip(mine.columns or (), other.widened(mine).columns or (), strict=True)
            return mine._with(columns=tuple(_column_sum(*pair, mine.capacity) for pair in pairs))
        capacity = larger(self.capacity, other.capacity)
        total = sum_of(_buffer(self.columns[0], capacity), _buffer(other.columns[0], capacity))
        return self._with(columns=(total,), capacity=capacity)

    def widened(self, like: Any) -> Self:
        if not isinstance(like, TensorList):
            raise NeedsHost("a list meets a value of another kind")
        other = blank(like).packed()
        wide = self.reserved(other.capacity)
        if other.columns is not None:
            wide = wide._with_columns_like(other)
        if self.count is None and (other.count is not None or other.used != self.used):
            wide = wide._with(count=as_data(tensor_of([self.used], (), np.int32)))
        return wide._with(
            used=larger(self.used, other.used),
            element_shape=_common(self.element_shape, other.element_shape),
            max_size=self.max_size if self.max_size == other.max_size else -1,
        )

    def _with_columns_like(self, other: "PackedList") -> Self:
        assert other.columns is not None
        fitted, _ = self._fitted(other.reserved(1).item_at(0), may_stay_known=self.used == 0)
        assert fitted.columns is not None
        alike = other.columns if fitted.structure == other.structure else [None] * len(fitted.columns)
        return fitted._with(
            columns=tuple(
                mine if isinstance(mine, Same) and (mine == theirs) else _buffer(mine, fitted.capacity)
                for mine, theirs in zip(fitted.columns, alike)
            )
        )

    def for_loop(self, after: Any, trips: int | None) -> tuple[Self, Self]:
        wide = self.widened(after)
        gain = wide.used - self.used
        if not gain:
            return wide, wide
        if trips is None and self.max_size < 0:
            raise NeedsBound("a list grows in a loop with no known bound; max_iterations gives one")
        bounds = [self.max_size] * (self.max_size >= 0) + (
            [] if trips is None else [self.used + gain * trips]
        )
        wide = wide.reserved(smaller(*bounds))
        return wide._with(used=self.used), wide._with(used=smaller(*bounds))


def _column_sum(a: Any, b: Any, capacity: int) -> Array:
    """Of two gradients whose items are `Bounded`. A column of integers holds sizes, or 0 where unset."""
    a, b = (to_device(_buffer(column, capacity)) for column in (a, b))
    return a + b if jnp.issubdtype(a.dtype, jnp.inexact) else jnp.maximum(a, b)


def _with_count(rows: Any, count: Array) -> Bounded:
    counts = {axis: true_shape(rows)[axis] for axis in varying_axes(rows)} | {0: count}
    return Bounded.of_rows(stored(rows), dict(sorted(counts.items()))).cleared()


def _index(position: Any) -> Any:
    return as_number(position, np.int32) if is_symbolic(position) else position


def _below(index: Any, end: Any) -> Array | Truth:
    """`index < end`, of which either may be a symbolic size."""
    if is_symbolic(index, end) and not is_traced(index) and not is_traced(end) and not np.ndim(index):
        return at_most(np.asarray(index).item() + 1, np.asarray(end).item())
    return _index(index) < _index(end)


def _tracing() -> bool:
    context = CURRENT.get()
    return context is not None and context.tracing


def _common(a: PartialShape, b: PartialShape) -> PartialShape:
    """What two shapes agree on."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b))
