"""Reading and replacing a strided window of a tensor, whose position may be run-time data."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.kernels import Array, NumPyLike, Offset, Static, check, kernel, require
from jaxops.kernels.array.arguments import as_index, sizes, vector, zeros
from jaxops.kernels.bounded import largest_shape, most_of
from jaxops.kernels.context import NeedsHost, current
from jaxops.kernels.matching import every, in_shape, nonempty, resized
from jaxops.kernels.run_time_sizes import run_time_size
from jaxops.kernels.symbols import (
    Sizes,
    Truth,
    as_number,
    at_most,
    is_symbolic,
    larger,
    smaller,
    steps_in,
    surely_at_most,
)
from jaxops.kernels.traits import MOVES
from jaxops.kernels.values import is_traced


class Span(NamedTuple):
    """The positions that a window takes along one axis."""

    start: Any  # an int or, with a positive step, a tracer
    length: int
    step: int = 1

    def is_whole(self, size: int) -> bool:
        return not is_traced(self.start) and self == (0, size, 1)

    @property
    def extent(self) -> int:
        return larger((self.length - 1) * abs(self.step) + 1, 0)

    @property
    def lowest(self) -> Any:
        return self.start if self.step > 0 else self.start - self.extent + 1


class Window(NamedTuple):
    spans: list[Span]  # one for each axis of the tensor
    shape: list[int]  # with new axes added and indexed ones dropped

    def read(self, tensor: Array, xp: NumPyLike) -> Array:
        if xp is np:
            return tensor[self._slices()].reshape(self.shape)
        if 0 in self.shape or not tensor.size:
            return jnp.zeros(self.shape, tensor.dtype)
        if self._is_symbolic(tensor):
            return self._read_symbolically(tensor)
        starts, extents = [s.lowest for s in self.spans], [s.extent for s in self.spans]
        if any(map(is_traced, starts)):
            tensor = lax.dynamic_slice(tensor, self._starts(), extents, allow_negative_indices=False)
            starts = [0] * tensor.ndim
        limits = [start + extent for start, extent in zip(starts, extents)]
        strides = [abs(span.step) for span in self.spans]
        if extents != list(tensor.shape) or max(strides, default=1) > 1:
            tensor = lax.slice(tensor, starts, limits, strides if max(strides) > 1 else None)
        return self._flipped(tensor).reshape(self.shape)

    def _is_symbolic(self, tensor: Array) -> bool:
        """Whether it cuts an axis at places, or of a size, that are symbolic."""
        cut = [(*span, size) for span, size in zip(self.spans, tensor.shape) if not span.is_whole(size)]
        return any(is_symbolic(*sizes) for sizes in cut)

    def _read_symbolically(self, tensor: Array) -> Array:
        """JAX slices only where it can prove the bounds. Elsewhere, padding by negative amounts cuts too."""
        for axis, (span, size) in enumerate(zip(self.spans, tensor.shape)):
            if span.is_whole(size):
                continue
            if is_traced(span.start):
                places = span.start + span.step * jnp.arange(span.length, dtype=span.start.dtype)
                tensor = jnp.take(nonempty(tensor, axis), places, axis, mode="clip")
                continue
            start, step = span.start, abs(span.step)
            if span.step < 0:
                tensor, start = lax.rev(tensor, [axis]), size - 1 - start
            stop = start + span.length * step
            if not (surely_at_most(0, start) and surely_at_most(start, stop) and surely_at_most(stop, size)):
                tensor, start, stop = _bordered(tensor, axis, -start, stop - size), 0, stop - start
            if stop - start != tensor.shape[axis]:
                tensor = lax.slice_in_dim(tensor, start, stop, 1, axis)
            tensor = every(tensor, axis, step)
        return tensor.reshape(self.shape)

    def _spread(self, value: Array, shape: Sequence[int]) -> Array:
        """Zeros of this shape with the value in the window, which must start at known places."""
        value, config = self._flipped(value), []
        for span, size in zip(self.spans, shape):
            config.append((span.lowest, size - span.lowest - span.extent, abs(span.step) - 1))
        return resized(lax.pad(value, jnp.zeros((), value.dtype), config), shape)

    def replaced(self, tensor: Array, value: Array, xp: NumPyLike) -> Array:
        """A copy of the tensor with `value`, of the window's shape, in the window."""
        if not value.size or not tensor.size:
            return tensor
        value = value.reshape([span.length for span in self.spans])
        if xp is np:
            tensor = tensor.copy()
            tensor[self._slices()] = value
            return tensor
        if self._is_symbolic(tensor) and not any(is_traced(span.start) for span in self.spans):
            chosen = self._spread(jnp.ones(value.shape, bool), tensor.shape)
            return lax.select(chosen, self._spread(value, tensor.shape), tensor)
        if self._is_symbolic(tensor):  # the window may not be sure to fit, as dynamic_update_slice wants
            grid = [
                as_index(jnp.asarray(span.start))
                + span.step * lax.broadcasted_iota(np.int32, value.shape, axis)
                for axis, span in enumerate(self.spans)
            ]
            return jnp.asarray(tensor).at[*grid].set(value, mode="drop")
        value, starts = self._flipped(value), self._starts()
        gaps = [(0, 0, abs(span.step) - 1) for span in self.spans]
        if any(gap for _, _, gap in gaps):
            between = lax.dynamic_slice(tensor, starts, [span.extent for span in self.spans])
            chosen = lax.pad(jnp.ones(value.shape, bool), False, gaps)
            value = lax.select(chosen, lax.pad(value, jnp.zeros((), value.dtype), gaps), between)
        return lax.dynamic_update_slice(tensor, value, starts, allow_negative_indices=False)

    def _slices(self) -> tuple[Any, ...]:
        stops = [span.start + span.length * span.step for span in self.spans]
        slices = [slice(s.start, stop if stop >= 0 else None, s.step) for s, stop in zip(self.spans, stops)]
        return (*slices, ...)  # the ellipsis keeps a result of rank 0 an array

    def _starts(self) -> list[Array]:
        starts = [span.lowest for span in self.spans]
        dtype = jnp.result_type(np.int32, *filter(is_traced, starts))
        return [start.astype(dtype) if is_traced(start) else as_number(start, dtype) for start in starts]

    def _flipped(self, value: Array) -> Array:
        axes = [axis for axis, span in enumerate(self.spans) if span.step < 0]
        return lax.rev(value, axes) if axes else value


def _bordered(tensor: Array, axis: int, before: int, after: int) -> Array:
    config = [(before, after, 0) if each == axis else (0, 0, 0) for each in range(tensor.ndim)]
    return lax.pad(tensor, jnp.zeros((), tensor.dtype), config)


def window_along(shape: Sequence[int], axis: int, span: Span) -> Window:
    """The window that takes a span of one axis, and all of the others."""
    spans = [span if each == axis else Span(0, size) for each, size in enumerate(shape)]
    return Window(spans, [each.length for each in spans])


def _entries(offsets: Array | Sizes, name: str, shape: Sequence[int]) -> list[Any]:
    """A vector's entries: sizes where they are known, else tracers."""
    require(offsets.ndim == 1, f"{name} must be a vector, not of shape {list(offsets.shape)}")
    if isinstance(offsets, Sizes):
        return offsets.entries.tolist()
    if is_traced(offsets):
        return list(as_index(offsets, max((size for size in shape if not is_symbolic(size)), default=0)))
    return np.asarray(offsets).tolist()


def _between(least: int, value: Any, most: int) -> Array | Truth:
    return (
        (value >= least) & (value <= most)
        if is_traced(value)
        else at_most(least, value) & at_most(value, most)
    )


def _counted(index: int, size: int) -> int:
    """An index or a bound of a slice, counted from the start. It may lie outside the axis."""
    if not is_symbolic(index) and abs(index) >= 2**31 - 1:
        return -1 if index < 0 else size
    if surely_at_most(0, index):
        return index
    negative = 1 if surely_at_most(index, -1) else smaller(larger(-index, 0), 1)  # 1 or 0
    return index + negative * size


def _symbolic_span(begin: int | None, end: int | None, step: int, size: int) -> Span:
    """Each bound is brought into the axis from one side only. Past the other, the span is empty anyway."""
    if step > 0:
        first = 0 if begin is None else larger(_counted(begin, size), 0)
        distance = (size if end is None else smaller(_counted(end, size), size)) - first
    else:
        first = size - 1 if begin is None else smaller(_counted(begin, size), size - 1)
        distance = first - (-1 if end is None else larger(_counted(end, size), -1))
    return Span(first, larger(steps_in(distance, abs(step)), 0), step)


def _indexed(index: Any, size: int, axis: int) -> Span:
    check(
        _between(-size, index, size - 1),
        "index {} is out of bounds for dimension {} of size {}",
        index,
        axis,
        size,
    )
    if is_traced(index):
        return Span(jnp.where(index < 0, index + size, index), 1)
    if is_symbolic(index, size):
        return Span(_counted(index, size), 1)
    return Span(index % (size or 1), 1)


def _estimated(bound: Any, index: int, entry: int) -> tuple[Any, Any]:
    """An entry of the node's input, as an int if it has to be that one, and how large it can be."""
    context = current()
    if not (context.bounded and context.estimate):
        raise NeedsHost("the size of the slice depends on a tensor that is computed at run time")
    estimates = context.estimate(index)
    estimate = estimates[entry] if estimates.ndim else estimates[()]
    return int(estimate.low) if is_traced(bound) and estimate.low == estimate.high else bound, estimate


def _run_time_span(begin: Any, end: Any, step: int, size: int, entry: int) -> Span:
    (begin, first), (end, last) = _estimated(begin, 1, entry), _estimated(end, 2, entry)
    if not (is_traced(begin) or is_traced(end)):
        return _ranged(begin, end, step, size, entry)
    if step < 0:
        raise NeedsHost("the size of a backward slice depends on a tensor that is computed at run time")
    most = most_of(size)
    if end is not None and last.low >= 0:
        most = min(most, last.high, (last - first).high if begin is not None and first.low >= 0 else most)
    elif end is None and first.high < 0:
        most = min(most, -first.low)

    def inside(bound: Any) -> Array:
        bound = bound if is_traced(bound) else as_number(larger(smaller(bound, size), -size), np.int32)
        return jnp.clip(jnp.where(bound < 0, bound + size, bound), 0, as_number(size, np.int32)).astype(
            np.int32
        )

    start, stop = inside(0 if begin is None else begin), inside(size if end is None else end)
    count = run_time_size(jnp.maximum(stop - start + step - 1, 0) // step, -(-int(most) // step))
    return Span(0 if begin is None else start, count, step)


def _ranged(begin: Any, end: Any, step: int, size: int, entry: int) -> Span:
    if is_traced(begin) or is_traced(end):
        return _run_time_span(begin, end, step, size, entry)
    if is_symbolic(begin, end, size):
        return _symbolic_span(begin, end, step, size)
    taken = range(size)[begin:end:step]
    return Span(taken.start if taken else 0, len(taken), step if len(taken) > 1 else 1)


def strided_window(
    shape: Sequence[int],
    begin: Array | Sizes,
    end: Array | Sizes,
    strides: np.ndarray,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Window:
    """The window that StridedSlice's arguments select from a tensor of this shape."""
    begins, ends = _entries(begin, "begin", shape), _entries(end, "end", shape)
    steps = vector(strides, "strides")
    require(
        len(begins) == len(ends) == len(steps) < 32,
        f"begin, end and strides have {len(begins)}, {len(ends)} and {len(steps)} entries, "
        "but must have the same number, below 32",
    )
    require(not ellipsis_mask & (ellipsis_mask - 1), "a slice may hold only one ellipsis")
    consumed = sum(not (ellipsis_mask | new_axis_mask) >> entry & 1 for entry in range(len(steps)))
    require(consumed <= len(shape), f"{consumed} indices are too many for shape {list(shape)}")
    window = Window([], [])

    def take_whole(count: int) -> None:
        for size in shape[len(window.spans) :][:count]:
            window.spans.append(Span(0, size))
            window.shape.append(size)

    for entry, step in enumerate(steps):
        bit, axis = 1 << entry, len(window.spans)
        if ellipsis_mask & bit:
            take_whole(len(shape) - consumed)
        elif new_axis_mask & bit:
            window.shape.append(1)
        elif shrink_axis_mask & bit:
            require(step > 0, f"strides[{entry}] = {step}, but a single index takes a stride of 1")
            window.spans.append(_indexed(begins[entry], shape[axis], axis))
        else:
            require(step, f"strides[{entry}] must not be zero")
            first, last = None if begin_mask & bit else begins[entry], None if end_mask & bit else ends[entry]
            window.spans.append(_ranged(first, last, step, shape[axis], entry))
            window.shape.append(window.spans[-1].length)
    take_whole(len(shape))
    return window


@functools.lru_cache(1024)
def _numpy_index(
    begins: tuple[int, ...],
    ends: tuple[int, ...],
    steps: tuple[int, ...],
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> tuple[Any, ...]:
    """StridedSlice's arguments as NumPy's index, for any shape. NumPy refuses it if they are invalid."""
    invalid = (..., ...)
    if not len(begins) == len(ends) == len(steps) < 32 or ellipsis_mask >> len(steps):
        return invalid
    index: list[Any] = []
    for entry, (begin, end, step) in enumerate(zip(begins, ends, steps)):
        bit = 1 << entry
        if (ellipsis_mask | new_axis_mask) & bit:
            index.append(... if ellipsis_mask & bit else None)
        elif not shrink_axis_mask & bit:
            index.append(slice(None if begin_mask & bit else begin, None if end_mask & bit else end, step))
        elif step > 0:
            index.append(begin)
        else:
            return invalid
    return (*index,) if ellipsis_mask else (*index, ...)  # the ellipsis keeps a result of rank 0 an array


@kernel("StridedSlice", traits=MOVES)
def strided_slice(
    input: Array,
    begin: Offset | Sizes,
    end: Offset | Sizes,
    strides: Static,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    xp: NumPyLike,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    if xp is np and type(begin) is type(end) is np.ndarray and begin.ndim == end.ndim == strides.ndim == 1:
        index = _numpy_index((*begin.tolist(),), (*end.tolist(),), (*strides.tolist(),), *masks)
        try:
            return input[index]
        except (IndexError, ValueError):  # the window says what is wrong
            pass
    return strided_window(input.shape, begin, end, strides, *masks).read(input, xp)


@kernel("StridedSliceGrad", traits=MOVES)
def strided_slice_grad(
    shape: Static,
    begin: Offset | Sizes,
    end: Offset | Sizes,
    strides: Static,
    dy: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    xp: NumPyLike,
) -> Array:
    dims = sizes(shape, "shape")
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    window = strided_window(dims, begin, end, strides, *masks)
    return window.replaced(zeros(dims, dy.dtype, xp), in_shape(dy, window.shape, "dy"), xp)


@kernel("TensorStridedSliceUpdate", traits=MOVES)
def strided_slice_update(
    input: Array,
    begin: Offset | Sizes,
    end: Offset | Sizes,
    strides: Static,
    value: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    xp: NumPyLike,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    window = strided_window(input.shape, begin, end, strides, *masks)
    if 0 in window.shape:
        return input  # TensorFlow does not look at the value then
    while value.ndim > len(window.shape) and value.shape[0] == 1:
        value = value.reshape(value.shape[1:])
    return window.replaced(input, xp.broadcast_to(value, window.shape), xp)


@kernel("Slice", traits=MOVES, at_most=lambda input, *_: largest_shape(input))
def slice_(input: Array, begin: Offset | Sizes, size: Static, *, xp: NumPyLike) -> Array:
    starts, lengths = _entries(begin, "begin", input.shape), vector(size, "size")
    require(
        len(starts) == len(lengths) == input.ndim,
        f"begin and size have {len(starts)} and {len(lengths)} entries for shape {list(input.shape)}",
    )
    spans = []
    for axis, (start, length, dim) in enumerate(zip(starts, lengths, input.shape)):
        if length == -1:
            start = _estimated(start, 1, axis)[0] if is_traced(start) else start
            rest = dim - start
            length = (
                run_time_size(jnp.clip(rest, 0, dim), dim)
                if is_traced(rest)
                else smaller(larger(rest, 0), dim)
            )
        require(_between(0, length, dim), f"size[{axis}] = {length} is not in [0, {dim}]")
        length, room = larger(length, 0), dim - length
        check(_between(0, start, room), "begin[{}] = {} is not in [0, {}]", axis, start, room)
        is_plain = not is_traced(start) and not is_symbolic(start, room)
        spans.append(Span(min(max(start, 0), room) if is_plain else start, length))
    return Window(spans, [span.length for span in spans]).read(input, xp)
