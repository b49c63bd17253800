"""The geometry of a window that slides over a batch of images or volumes.

Kernels work with the channels last, and move them there and back for other data formats.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError, OpError
from jaxops.kernels import Array, require
from jaxops.kernels.array.arguments import require_same_shape
from jaxops.kernels.flat_sizes import floor_divided, is_clamped
from jaxops.kernels.matching import every, nonempty, nonnegative, resized
from jaxops.kernels.symbols import at_most, is_symbolic, larger, steps_in

Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]

# Up to this many elements, a window's are visited in straight-line code, which XLA fuses into one loop.
UNROLLED = 27


class Layout:
    """A data format for tensors with a batch axis, a channel axis and some spatial ones."""

    def __init__(self, data_format: str, spatial_rank: int) -> None:
        self.rank = spatial_rank + 2
        self.channels_first = data_format.startswith("NC") or data_format == "CHANNELS_FIRST"

    def ordered(self, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        """One value for each axis, with the channels' last."""
        require(len(values) == self.rank, f"{name} must cover {self.rank} axes, but is {list(values)}")
        return (values[0], *values[2:], values[1]) if self.channels_first else tuple(values)

    def spatial(self, name: str, values: Sequence[int], error: type[OpError] = InvalidArgumentError) -> Ints:
        """The spatial part of strides, dilations or window sizes."""
        batch, *spatial, channels = self.ordered(name, values)
        require(batch == channels == 1, f"{name} must be 1 for the batch and channels: {list(values)}", error)
        require(min(spatial) > 0, f"{name} must be positive, not {list(values)}")
        return tuple(spatial)

    def paddings(self, padding: str, explicit: Ints) -> str | Pads:
        """SAME, VALID, or the amounts before and after each spatial axis."""
        if padding != "EXPLICIT":
            require(not explicit, f"explicit_paddings must be empty when the padding is {padding}")
            return padding
        require(
            len(explicit) == 2 * self.rank and min(explicit) >= 0,
            f"explicit_paddings must be {2 * self.rank} numbers, none negative, not {list(explicit)}",
        )
        batch, *spatial, channels = self.ordered("pads", list(zip(explicit[::2], explicit[1::2])))
        require(batch == channels == (0, 0), f"the batch and channels cannot be padded: {list(explicit)}")
        return tuple(spatial)

    def enter(self, x: Array, name: str = "the input") -> Array:
        require(x.ndim == self.rank, f"{name} must have rank {self.rank}, not shape {list(x.shape)}")
        return jnp.moveaxis(x, 1, -1) if self.channels_first else x

    def leave(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, 1) if self.channels_first else x


def given_shape(name: str, sizes: np.ndarray) -> Ints:
    message = f"{name} must be a shape, not {sizes.tolist()}"
    require(sizes.ndim == 1, message)
    shape = tuple(nonnegative(size, message) for size in sizes.tolist())
    limits.check_tensor_size(shape)
    return shape


def require_shape(name: str, x: Array, shape: Ints) -> None:
    require_same_shape(x.shape, shape, f"{name}, with its channels last,")


def transposed(linear: Callable[[Array], Array], shape: Ints, cotangent: Array) -> Array:
    """The gradient of a linear function whose argument has this shape."""
    if not cotangent.size or 0 in shape:
        return jnp.zeros(shape, cotangent.dtype)
    # Unlike linear_transpose, vjp sees through branches, loops and custom rules.
    return jax.vjp(linear, jnp.zeros_like(cotangent, shape=shape))[1](cotangent)[0]


@dataclasses.dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    inputs: Ints
    sizes: Ints
    strides: Ints
    dilations: Ints
    pads: Pads
    outputs: Ints

    @classmethod
    def over(
        cls,
        shape: Ints,
        sizes: Ints,
        strides: Ints,
        padding: str | Sequence[tuple[int, int]],
        dilations: Ints | None = None,
    ) -> "Window":
        """The window over a tensor of this shape, channels last."""
        require(not is_symbolic(*sizes), "the size of its window must be exact")
        dilations = dilations or (1,) * len(sizes)
        pads, outputs = [], []
        for axis, (length, size, stride, dilation) in enumerate(zip(shape[1:-1], sizes, strides, dilations)):
            span = (size - 1) * dilation + 1
            if padding == "SAME":
                outputs.append(steps_in(length, stride))
                total = larger(span - 1 - (length - 1) % stride, 0)
                pads.append((total // 2, total - total // 2))
                continue
            pads.append((0, 0) if isinstance(padding, str) else padding[axis])
            # TensorFlow divides toward zero, so a window that is a little too large gives an empty result.
            room = length + sum(pads[-1]) - span + stride
            require(
                at_most(1 - stride, room), f"a window that spans {span} does not fit in an axis of {length}"
            )
            outputs.append(larger(floor_divided(room, stride), 0))
        limits.check_tensor_size([shape[0], *outputs, shape[-1]])
        return cls(tuple(shape[1:-1]), tuple(sizes), strides, dilations, tuple(pads), tuple(outputs))

    def output_shape(self, batch: int, channels: int) -> Ints:
        return (batch, *self.outputs, channels)

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def along(self, axis: int, shape: Ints) -> "Window":
        """This window's part along one spatial axis, over a tensor of this shape."""

        def only(values: Sequence[Any], neutral: Any) -> Any:
            return tuple(value if each == axis else neutral for each, value in enumerate(values))

        sizes, strides, dilations = (only(values, 1) for values in (self.sizes, self.strides, self.dilations))
        outputs = (*shape[1 : 1 + axis], self.outputs[axis], *shape[2 + axis : -1])
        return Window(tuple(shape[1:-1]), sizes, strides, dilations, only(self.pads, (0, 0)), outputs)

    @property
    def borders(self) -> Pads:
        """What `padded` adds before and after each axis.

        An axis of symbolic length is made up to a whole stride for each window, and the rest of the last one.
        JAX can then tell that every window fits, and how many there are.
        """
        axes = zip(self.pads, self.inputs, self.sizes, self.strides, self.dilations, self.outputs)
        return tuple(
            (before, count * stride + (size - 1) * rate - length - before if is_symbolic(length) else after)
            for (before, after), length, size, stride, rate, count in axes
        )

    def padded(self, x: Array, filler: Any = 0) -> Array:
        if not any(map(any, self.borders)):
            return x
        return jax.lax.pad(
            x, x.dtype.type(filler), [(0, 0, 0), *((*pad, 0) for pad in self.borders), (0, 0, 0)]
        )

    def by_xla(self, slide: Callable[[Array, Pads], Array], x: Array, filler: Any = 0) -> Array:
        """Apply one of XLA's own windows, given as a function of the operand and its padding.

        JAX takes no symbolic padding, and cannot differentiate a window that may not fit. In those cases the
        operand is padded beforehand, for one window at least.
        """
        axes = zip(self.inputs, self.strides, self.outputs)
        if not any(
            is_symbolic(n) and (step > 1 or (is_clamped(count) and n != count)) for n, step, count in axes
        ):
            return slide(x, self.pads)
        roomy = dataclasses.replace(self, outputs=tuple(larger(count, 1) for count in self.outputs))
        result = slide(roomy.padded(x, filler), ((0, 0),) * len(self.pads))
        return resized(result, self.output_shape(x.shape[0], result.shape[-1]))

    def offsets(self, number: Array | int) -> list[Any]:
        """How far from its window's corner the element with this row-major number lies, along each axis."""
        steps = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        return [number // step % size * rate for step, size, rate in zip(steps, self.sizes, self.dilations)]

    def tap(self, padded: Array, number: Array | int) -> Array:
        """The element with this number in every window."""
        spans = [
            count * stride if is_symbolic(length) else (count - 1) * stride + 1
            for length, count, stride in zip(self.inputs, self.outputs, self.strides)
        ]
        starts, sizes = [0, *self.offsets(number), 0], [padded.shape[0], *spans, padded.shape[-1]]
        if not isinstance(number, int):
            padded = jax.lax.dynamic_slice(padded, [jnp.int32(start) for start in starts], sizes)
            starts = [0] * padded.ndim
        ends = [start + size for start, size in zip(starts, sizes)]
        if not is_symbolic(*self.inputs):
            return jax.lax.slice(padded, starts, ends, (1, *self.strides, 1))
        padded = jax.lax.slice(padded, starts, ends)
        for axis, stride in enumerate(self.strides, 1):
            padded = every(padded, axis, stride)
        return padded

    def taps(self, x: Array, filler: Any = 0) -> list[Array]:
        """Each `tap` of the padded tensor.

        With a stride, each is cut first and padded on its own, so that XLA makes no padded copy of the whole.
        """
        if is_symbolic(*self.inputs) and self.sizes == self.strides and max(self.dilations) == 1:
            return self._tile_taps(x, filler)
        if is_symbolic(*self.inputs) or min(self.strides) == 1:
            padded = self.padded(x, filler)
            return [self.tap(padded, number) for number in range(self.volume)]
        return [self._padded_tap(x, number, filler) for number in range(self.volume)]

    def _tile_taps(self, x: Array, filler: Any) -> list[Array]:
        """For windows that lie side by side. They need no border past the last, and so often no copy."""
        axes = zip(self.pads, self.inputs, self.sizes, self.outputs)
        borders = [(before, count * size - length - before, 0) for (before, _), length, size, count in axes]
        tiles = jax.lax.pad(x, x.dtype.type(filler), [(0, 0, 0), *borders, (0, 0, 0)]).reshape(
            x.shape[0], *itertools.chain(*zip(self.outputs, self.sizes)), x.shape[-1]
        )
        taps: list[Array] = [tiles]
        for axis, size in enumerate(self.sizes, 2):
            taps = [jax.lax.index_in_dim(tap, at, axis, keepdims=False) for tap in taps for at in range(size)]
        return taps

    def _padded_tap(self, x: Array, number: int, filler: Any) -> Array:
        borders = [(0, 0, 0)] * x.ndim
        axes = zip(self.offsets(number), self.pads, self.inputs, self.strides, self.outputs)
        for axis, (offset, (before, _), length, stride, count) in enumerate(axes, 1):
            places = range(offset - before, offset - before + count * stride, stride)
            inside = [at for at in places if 0 <= at < length]
            start, end = (inside[0], inside[-1] + 1) if inside else (0, 0)
            x, low = jax.lax.slice_in_dim(x, start, end, stride, axis), sum(at < 0 for at in places)
            borders[axis] = low, count - low - len(inside), 0
        return jax.lax.pad(x, x.dtype.type(filler), borders) if any(map(any, borders)) else x

    def fold(self, step: Callable[[Array | int, Any], Any], initial: Any) -> Any:
        """Apply `step(number, so_far)` for each element of the window, in row-major order."""
        if self.volume <= UNROLLED:
            return functools.reduce(lambda so_far, number: step(number, so_far), range(self.volume), initial)
        # With x64 on, JAX counts in 64 bits whatever the type of the bounds.
        return jax.lax.fori_loop(
            1, self.volume, lambda at, so_far: step(jnp.int32(at), so_far), step(0, initial)
        )

    def corners(self) -> list[Array]:
        """Where the windows start along each axis, shaped to broadcast against the output."""
        axes = zip(self.outputs, self.strides, self.pads)
        xp = jnp if is_symbolic(*self.inputs) else np
        starts = [xp.arange(count, dtype=np.int32) * stride - before for count, stride, (before, _) in axes]
        rank = len(starts)
        return [
            xp.expand_dims(start, [*range(1 + at), *range(2 + at, 2 + rank)])
            for at, start in enumerate(starts)
        ]

    def inside(self, number: Array | int) -> Array:
        """Whether the element with this number is no padding, for each window."""
        places = [corner + offset for corner, offset in zip(self.corners(), self.offsets(number))]
        return functools.reduce(operator.and_, [(at >= 0) & (at < n) for at, n in zip(places, self.inputs)])

    def flat_indices(self, numbers: Array) -> Array:
        """Where in its flattened image lies the element that `numbers` names for each window and channel."""
        index: Any = 0
        for corner, offset, length in zip(self.corners(), self.offsets(numbers), self.inputs):
            index = index * length + jnp.clip(corner + offset, 0, length - 1)
        return index * numbers.shape[-1] + jax.lax.broadcasted_iota(np.int32, numbers.shape, numbers.ndim - 1)


def picked(x: Array, indices: Array) -> Array:
    """From each image of a batch, the elements at these flat indices."""
    if not x.size or not indices.size:
        return jnp.zeros(indices.shape, x.dtype)
    take = jax.vmap(
        lambda image, at: (
            jnp.asarray(nonempty(image.ravel(), 0)).at[at].get(mode="clip", wrap_negative_indices=False)
        )
    )
    return resized(take(nonempty(x, 0), nonempty(indices, 0)), indices.shape)


def scattered(cotangent: Array, indices: Array, shape: Ints) -> Array:
    """The transpose of `picked`, for a batch of this shape."""
    if not cotangent.size or 0 in shape:
        return jnp.zeros(shape, cotangent.dtype)
    size = math.prod(shape[1:])
    blank = jnp.zeros(larger(size, 1), cotangent.dtype)
    sums = jax.vmap(lambda at, values: blank.at[at].add(values, mode="drop"))(indices, cotangent)
    return resized(sums, (shape[0], size)).reshape(shape)
