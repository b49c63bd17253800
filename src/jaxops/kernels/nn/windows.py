"""The geometry of a window that slides over a batch of images or volumes.

Kernels work with the channels last, and move them there and back for other data formats.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError, OpError
from jaxops.kernels import Array, require

Ints = tuple[int, ...]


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

    def paddings(self, padding: str, explicit: Ints) -> str | tuple[tuple[int, int], ...]:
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
    require(sizes.ndim == 1 and (sizes >= 0).all(), f"{name} must be a shape, not {sizes.tolist()}")
    limits.check_tensor_size(sizes)
    return tuple(sizes.tolist())


def require_shape(name: str, x: Array, shape: Ints) -> None:
    require(x.shape == shape, f"{name} must have shape {list(shape)}, channels last, not {list(x.shape)}")


def transposed(linear: Callable[[Array], Array], shape: Ints, cotangent: Array) -> Array:
    """The gradient of a linear function whose argument has this shape. It may be of integers."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, cotangent.dtype))(cotangent)[0]


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    inputs: Ints
    sizes: Ints
    strides: Ints
    dilations: Ints
    pads: tuple[tuple[int, int], ...]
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
        dilations = dilations or (1,) * len(sizes)
        pads, outputs = [], []
        for axis, (length, size, stride, dilation) in enumerate(zip(shape[1:-1], sizes, strides, dilations)):
            span = (size - 1) * dilation + 1
            if padding == "SAME":
                total = max((-(-length // stride) - 1) * stride + span - length, 0)
                pads.append((total // 2, total - total // 2))
            else:
                pads.append((0, 0) if isinstance(padding, str) else padding[axis])
            # TensorFlow divides toward zero, so a window that is a little too large gives an empty result.
            room = length + sum(pads[-1]) - span + stride
            require(room > -stride, f"a window that spans {span} does not fit in an axis of {length}")
            outputs.append(max(room // stride, 0))
        return cls(tuple(shape[1:-1]), tuple(sizes), strides, dilations, tuple(pads), tuple(outputs))

    def output_shape(self, batch: int, channels: int) -> Ints:
        return (batch, *self.outputs, channels)

    def padded(self, x: Array, filler: Any = 0) -> Array:
        return jax.lax.pad(x, x.dtype.type(filler), [(0, 0, 0), *((*pad, 0) for pad in self.pads), (0, 0, 0)])

    def tap(self, padded: Array, offsets: Ints) -> Array:
        """The element at these offsets in every window."""
        starts = [offset * dilation for offset, dilation in zip(offsets, self.dilations)]
        ends = [start + (n - 1) * stride + 1 for start, n, stride in zip(starts, self.outputs, self.strides)]
        batch, channels = padded.shape[0], padded.shape[-1]
        return jax.lax.slice(padded, (0, *starts, 0), (batch, *ends, channels), (1, *self.strides, 1))

    def positions(self, axis: int) -> np.ndarray:
        """Along one axis, the input position of each output and offset. Padding lies out of range."""
        starts = np.arange(self.outputs[axis]) * self.strides[axis] - self.pads[axis][0]
        return (starts[:, None] + np.arange(self.sizes[axis]) * self.dilations[axis]).astype(np.int32)

    def patches(self, x: Array, filler: Any = 0) -> Array:
        """Every window of x, as [batch, *outputs, channels, elements of a window]."""
        rank, shape = len(self.sizes), (*self.output_shape(x.shape[0], x.shape[-1]), math.prod(self.sizes))
        limits.check_tensor_size(shape, x.dtype.itemsize)
        if not x.size or 0 in shape:
            return jnp.full(shape, filler, x.dtype)
        x = self.padded(x, filler)
        for axis in reversed(range(rank)):
            x = jnp.take(x, self.positions(axis) + self.pads[axis][0], axis + 1, mode="clip")
        return x.transpose(0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 1, 2)).reshape(shape)
