"""Convolutions in two and three dimensions, dense, grouped and depthwise, and their gradient ops."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.errors import InvalidArgumentError, OpError, UnimplementedError
from jaxops.kernels import Array, Shaped, Static, kernel, require
from jaxops.kernels.array.padding import mirror_pad
from jaxops.kernels.image.interpolation import resize_bilinear
from jaxops.kernels.matching import in_shape
from jaxops.kernels.math.derivatives import derivatives
from jaxops.kernels.math.numbers import is_integer, widened
from jaxops.kernels.math.products import times
from jaxops.kernels.nn.depthwise import LARGEST_FILTER, depthwise_on_cpu
from jaxops.kernels.nn.windows import UNROLLED, Ints, Layout, Window, given_shape, transposed
from jaxops.kernels.nn.winograd import suits_winograd, winograd_on_cpu
from jaxops.kernels.symbols import is_symbolic, surely_at_most
from jaxops.kernels.traits import PRODUCT
from jaxops.schema import opdefs

_NARROW, _VECTOR = 32, 8  # output channels: too few to fill a matrix product's tile, and those of a register


def _by_xla(window: Window, x: Array, filter: Array) -> Array:
    axes = "DHW"[5 - x.ndim :]
    convolution = functools.partial(
        lax.conv_general_dilated,
        rhs_dilation=window.dilations,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1] // filter.shape[-2],
    )
    return window.by_xla(
        lambda x, pads: convolution(jnp.asarray(x), jnp.asarray(filter), window.strides, pads), x
    )


def _by_planes(window: Window, x: Array, filter: Array) -> Array:
    """A convolution of volumes as one of images, whose channels hold all the planes that the filter spans."""
    deep = window.along(0, x.shape)
    padded = deep.padded(x)
    planes = jnp.concatenate([deep.tap(padded, number) for number in range(deep.volume)], -1)
    flat = Window(*(field[1:] for field in vars(window).values()))
    weights = jnp.concatenate(jnp.unstack(filter), -2)
    result = _by_xla(flat, planes.reshape(-1, *planes.shape[2:]), weights)
    return result.reshape(window.output_shape(x.shape[0], filter.shape[-1]))


def _by_patches(window: Window, x: Array, filter: Array) -> Array:
    """One matrix product. It pays where the patches copy nothing twice, or are smaller than the filter."""
    padded = window.padded(x)
    if padded.shape[1:-1] == window.sizes:  # one window, which is the whole image
        patches = padded.reshape(x.shape[0], *window.outputs, window.volume * x.shape[-1])
    else:
        patches = jnp.concatenate([window.tap(padded, number) for number in range(window.volume)], -1)
    # With more axes than a matrix has, XLA would transpose the cotangent for the filter's gradient.
    product = times(patches.reshape(-1, patches.shape[-1]), filter.reshape(-1, filter.shape[-1]))
    return product.reshape(*patches.shape[:-1], -1)


def _is_thin(window: Window, x: Array, filter: Array) -> bool:
    """Whether it has so few channels, as a first layer may, that a matrix product is mostly overhead."""
    if x.ndim != 4 or x.dtype != np.float32 or is_symbolic(*filter.shape) or x.shape[-1] != filter.shape[-2]:
        return False
    return 1 < window.volume <= UNROLLED // x.shape[-1] and filter.shape[-1] <= _NARROW


@functools.partial(jax.jit, static_argnums=0)  # or an eager call would launch each term
def _by_terms(window: Window, x: Array, filter: Array) -> Array:
    """A plain sum of products, two to eight times as fast on a CPU."""

    @derivatives(lambda t, y, x, w: _by_xla(window, t, w), lambda t, y, x, w: _by_xla(window, x, t))
    def summed(x: Array, filter: Array) -> Array:
        padded, (channels, outputs) = window.padded(x), filter.shape[2:]
        taps = [window.tap(padded, number) for number in range(window.volume)]
        planes = [lax.slice_in_dim(tap, at, at + 1, axis=3) for tap in taps for at in range(channels)]
        spare = -outputs % _VECTOR if 2 * outputs > _VECTOR else 0
        rows = jnp.pad(filter.reshape(len(planes), outputs), [(0, 0), (0, spare)])
        weights = jnp.unstack(rows[:, None, None, None])
        total = functools.reduce(operator.add, map(operator.mul, planes, weights))
        total = lax.optimization_barrier(total)  # or XLA works it out again for each window that reads it
        return lax.slice_in_dim(total, 0, outputs, axis=3)

    return summed(x, filter)


def _pointwise(window: Window, x: Array, filter: Array) -> Array:
    return window.padded(x) @ filter.reshape(filter.shape[-2:])


def convolve(window: Window, x: Array, filter: Array) -> Array:
    """Convolve a batch, channels last, with a filter of shape [*window, channels of a group, outputs]."""
    shape = window.output_shape(x.shape[0], filter.shape[-1])
    if not x.size or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    grouped = x.shape[-1] > filter.shape[-2]
    pointwise = not grouped and window.volume == math.prod(window.strides) == 1
    depthwise = grouped and filter.shape[-2] == 1 and x.ndim == 4
    on_cpu: Callable[[Window, Array, Array], Array]
    if depthwise and window.volume <= LARGEST_FILTER and not is_integer(x):
        on_cpu = depthwise_on_cpu
    elif pointwise and is_symbolic(*shape):
        return _pointwise(window, x, filter)  # with no reshape that merges symbolic axes
    elif _is_thin(window, x, filter):
        on_cpu = _by_terms
    elif is_symbolic(*x.shape[1:]):
        return _by_xla(window, x, filter)
    elif not grouped and suits_winograd(window, x, filter):
        on_cpu = winograd_on_cpu
    elif not grouped and window.volume <= (
        UNROLLED if surely_at_most(math.prod(shape[:-1]), shape[-1]) else 1
    ):
        on_cpu = _by_patches
    elif x.ndim == 5 and not grouped and len(filter) <= UNROLLED:
        on_cpu = _by_planes
    else:
        return _by_xla(window, x, filter)
    elsewhere = functools.partial(_pointwise if pointwise else _by_xla, window)
    return lax.platform_dependent(x, filter, cpu=functools.partial(on_cpu, window), default=elsewhere)


def _transposed_for_integers(window: Window, channels: int, filter: Array, cotangent: Array) -> Array:
    """JAX transposes only functions of floats, so this convolves with the mirrored filter itself."""
    if not cotangent.size or not filter.size:
        return jnp.zeros((cotangent.shape[0], *window.inputs, channels), filter.dtype)
    groups = channels // filter.shape[2]
    require(not is_symbolic(*window.inputs), "an integer gradient needs the image's exact size")
    mirrored = jnp.concatenate(jnp.split(filter[::-1, ::-1].mT, groups, 2), 3)
    pads = [
        ((size - 1) * rate - before, length + before - (count - 1) * stride - 1)
        for length, size, stride, rate, (before, _), count in zip(*vars(window).values())
    ]
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        jnp.asarray(cotangent), mirrored, (1, 1), pads, window.strides, window.dilations, numbers, groups
    )


@dataclass(frozen=True)
class _Convolution:
    """An op's attributes, and the three functions that they define."""

    rank: int
    depthwise: bool
    strides: Ints
    padding: str
    explicit_paddings: Ints = ()
    data_format: str = "NHWC"
    dilations: Ints = ()

    @property
    def layout(self) -> Layout:
        return Layout(self.data_format, self.rank)

    def _grouped(self, filter_shape: Ints) -> Ints:
        """A depthwise filter is one for as many groups as there are channels."""
        return (*filter_shape[:-2], 1, math.prod(filter_shape[-2:])) if self.depthwise else filter_shape

    def _window(self, shape: Ints, filter_shape: Ints, error: type[OpError] = InvalidArgumentError) -> Window:
        layout, rank = self.layout, self.rank + 2
        require(
            len(filter_shape) == rank, f"the filter must have rank {rank}, not shape {list(filter_shape)}"
        )
        channels, (depth, outputs) = shape[-1], filter_shape[-2:]
        if self.depthwise:
            require(channels == depth, f"the input has {channels} channels, but the filter is for {depth}")
        elif channels != depth:
            require(
                depth and channels and channels % depth == 0 and outputs % (channels // depth) == 0,
                f"{channels} channels do not form groups for a filter of shape {list(filter_shape)}",
            )
        window = Window.over(
            shape,
            filter_shape[:-2],
            layout.spatial("strides", self.strides, error),
            layout.paddings(self.padding, self.explicit_paddings),
            layout.spatial("dilations", self.dilations or (1,) * rank, error),
        )
        limits.check_tensor_size(window.output_shape(shape[0], self._grouped(filter_shape)[-1]))
        return window

    def _apply(self, window: Window, x: Array, filter: Array) -> Array:
        return convolve(window, x, filter.reshape(self._grouped(filter.shape)))

    def _cotangent(self, window: Window, batch: int, filter_shape: Ints, out_backprop: Array) -> Array:
        cotangent = self.layout.enter(out_backprop, "out_backprop")
        shape = window.output_shape(batch, self._grouped(filter_shape)[-1])
        return in_shape(cotangent, shape, "out_backprop, with its channels last,")

    def forward(self, input: Array, filter: Array) -> Array:
        x, plain = self.layout.enter(input), self.rank == 2 and not self.depthwise
        window = self._window(x.shape, filter.shape, UnimplementedError if plain else InvalidArgumentError)
        is_empty = 0 in (filter.shape if plain else filter.shape[:2] if self.depthwise else ())
        require(not is_empty, f"the filter must not be empty, but has shape {list(filter.shape)}")
        return self.layout.leave(self._apply(window, x, filter))

    def input_gradient(self, input_shape: Ints, filter: Array, out_backprop: Array) -> Array:
        if len(input_shape) == 2 == self.rank and filter.ndim == out_backprop.ndim == 4:  # height and width
            shape = (out_backprop.shape[0], *input_shape, filter.shape[2])
        else:
            shape = self.layout.ordered("the input's shape", input_shape)
        window = self._window(shape, filter.shape)
        cotangent = self._cotangent(window, shape[0], filter.shape, out_backprop)
        if is_integer(filter):
            return self.layout.leave(_transposed_for_integers(window, shape[-1], filter, cotangent))
        return self.layout.leave(transposed(lambda x: self._apply(window, x, filter), shape, cotangent))

    def filter_gradient(self, input: Array, filter_shape: Ints, out_backprop: Array) -> Array:
        x = self.layout.enter(input)
        window = self._window(x.shape, filter_shape)
        cotangent = self._cotangent(window, x.shape[0], filter_shape, out_backprop)
        return transposed(lambda filter: self._apply(window, x, filter), filter_shape, cotangent)


def _family(op: str, rank: int, depthwise: bool = False, sized: str = "", shaped: str | None = None) -> None:
    """Register a convolution and its gradient ops.

    Those with the suffix `sized` are given a shape, and those with `shaped` a tensor of that shape.
    """

    def register(name: str, body: Callable[..., Array]) -> None:
        def run(*inputs: Any, **attrs: Any) -> Array:
            return body(_Convolution(rank, depthwise, **attrs), *inputs)

        _, *ports = inspect.signature(body).parameters.values()
        asked = [field.name for field in fields(_Convolution) if field.name in opdefs.get(name).attrs]
        keywords = [inspect.Parameter(attr, inspect.Parameter.KEYWORD_ONLY) for attr in asked]
        run.__signature__ = inspect.Signature(ports + keywords)  # type: ignore[attr-defined]
        kernel(name, traits=PRODUCT, ignores=["use_cudnn_on_gpu"])(run)

    register(op, _Convolution.forward)
    register(f"{op}BackpropInput{sized}", _input_gradient_by_sizes)
    register(f"{op}BackpropFilter{sized}", _filter_gradient_by_sizes)
    if shaped is not None:
        register(f"{op}BackpropInput{shaped}", _input_gradient_like)
        register(f"{op}BackpropFilter{shaped}", _filter_gradient_like)


def _input_gradient_by_sizes(op: _Convolution, sizes: Static, filter: Array, out_backprop: Array) -> Array:
    return op.input_gradient(given_shape("input_sizes", sizes), filter, out_backprop)


def _filter_gradient_by_sizes(op: _Convolution, input: Array, sizes: Static, out_backprop: Array) -> Array:
    return op.filter_gradient(input, given_shape("filter_sizes", sizes), out_backprop)


def _input_gradient_like(op: _Convolution, input: Shaped, filter: Array, out_backprop: Array) -> Array:
    return op.input_gradient(input.shape, filter, out_backprop)


def _filter_gradient_like(op: _Convolution, input: Array, filter: Shaped, out_backprop: Array) -> Array:
    return op.filter_gradient(input, filter.shape, out_backprop)


_family("Conv2D", 2, shaped="V2")
_family("Conv3D", 3, sized="V2", shaped="")
_family("DepthwiseConv2dNative", 2, depthwise=True)


@kernel("Conv", traits=PRODUCT)
def conv(
    input: Array,
    filter: Array,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints,
    data_format: str,
    dilations: Ints,
    batch_dims: int,
    groups: int,
) -> Array:
    rank = input.ndim - batch_dims - 1
    require(
        batch_dims >= 0 and rank in (2, 3),
        f"shape {list(input.shape)} must have 2 or 3 spatial axes after batch_dims = {batch_dims}",
    )
    op = _Convolution(rank, False, strides, padding, explicit_paddings, data_format, dilations)
    batch = input.shape[:batch_dims]
    x = input.reshape(math.prod(batch), *input.shape[batch_dims:])
    channels = op.layout.ordered("the input's shape", x.shape)[-1]
    require(
        groups > 0 and filter.ndim > 1 and channels == groups * filter.shape[-2],
        f"{channels} channels in {groups} groups do not suit a filter of shape {list(filter.shape)}",
    )
    result = op.forward(x, filter)
    return result.reshape(*batch, *result.shape[1:])


@kernel("FusedPadConv2D")
def pad_conv(
    input: Array, paddings: Static, filter: Array, *, mode: str, strides: Ints, padding: str
) -> Array:
    padded = mirror_pad(input, paddings, mode=mode, xp=jnp)
    require(padded.ndim == 4, f"the input must have rank 4, not shape {list(input.shape)}")
    require(not np.any(paddings[[0, 3]]), f"the batch and channels cannot be padded: {paddings.tolist()}")
    return _Convolution(2, False, strides, padding).forward(padded, filter)


@kernel("FusedResizeAndPadConv2D")
def resize_pad_conv(
    input: Array,
    size: Static,
    paddings: Static,
    filter: Array,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: Ints,
    padding: str,
) -> Array:
    resized = resize_bilinear(widened(input), size, resize_align_corners).astype(input.dtype)
    return pad_conv(resized, paddings, filter, mode=mode, strides=strides, padding=padding)
