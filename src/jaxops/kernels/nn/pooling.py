"""The mean and the maximum of each window, and their gradient ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.errors import UnimplementedError
from jaxops.kernels import Array, Shaped, Static, check, kernel, require
from jaxops.kernels.array.arguments import as_index, index_dtype
from jaxops.kernels.array.blocks import channels_last, in_format
from jaxops.kernels.matching import in_shape, resized
from jaxops.kernels.math.derivatives import derivatives
from jaxops.kernels.math.numbers import bounds, is_integer, widened
from jaxops.kernels.nn.windows import (
    UNROLLED,
    Ints,
    Layout,
    Pads,
    Window,
    given_shape,
    picked,
    require_shape,
    scattered,
    transposed,
)
from jaxops.kernels.traits import ACTIVATION

# In three dimensions, every element this close to the maximum gets the whole gradient.
_TIE = 1e-5


def _layout(data_format: str) -> Layout:
    return Layout(data_format, len(data_format) - 2)


def _window(
    layout: Layout, shape: Ints, ksize: Any, strides: Any, padding: str, explicit_paddings: Ints = ()
) -> Window:
    """The sizes and strides are attributes of some ops and inputs of others."""
    ksize, strides = np.ravel(ksize).tolist(), np.ravel(strides).tolist()
    require(min(ksize + strides, default=1) > 0, f"ksize = {ksize} and strides = {strides} must be positive")
    if len(ksize) == len(strides) == layout.rank == 4:
        require(ksize[0] == strides[0] == 1, "it cannot pool across the batch", UnimplementedError)
        require(layout.ordered("ksize", ksize)[-1] == 1, "it cannot pool across channels", UnimplementedError)
    sizes, steps = layout.spatial("ksize", ksize), layout.spatial("strides", strides)
    window = Window.over(shape, sizes, steps, layout.paddings(padding, explicit_paddings))
    for pads, size in zip(window.pads, sizes):
        fits = padding != "EXPLICIT" or max(pads) < size
        require(fits, f"the padding {list(pads)} must be smaller than the window, which is {size}")
    return window


def _by_xla(window: Window, combine: Callable[..., Array], identity: Any, x: Array) -> Array:
    def slide(x: Array, pads: Pads) -> Array:
        sizes, strides = (1, *window.sizes, 1), (1, *window.strides, 1)
        return lax.reduce_window(x, x.dtype.type(identity), combine, sizes, strides, ((0, 0), *pads, (0, 0)))

    return window.by_xla(slide, x, identity)


def _reduced(window: Window, combine: Callable[..., Array], identity: Any, x: Array) -> Array:
    shape = window.output_shape(x.shape[0], x.shape[-1])
    if not x.size or 0 in shape:
        return jnp.full(shape, identity, x.dtype)
    by_xla = functools.partial(_by_xla, window, combine, identity)
    if window.volume > UNROLLED:
        if max(window.sizes) == window.volume:
            return by_xla(x)
        for axis in range(len(window.sizes)):  # the cost is then the sum of the sizes, not their product
            x = _reduced(window.along(axis, x.shape), combine, identity, x)
        return x

    def shifted(x: Array) -> Array:  # up to four times as fast
        return functools.reduce(combine, window.taps(x, identity))

    return lax.platform_dependent(x, cpu=shifted, default=by_xla)


def _mean(window: Window, x: Array) -> Array:
    """Padding does not count."""
    if window.sizes == window.inputs and not any(map(any, window.pads)):
        return jnp.mean(x, tuple(range(1, x.ndim - 1)), keepdims=True)
    counts: Any = np.asarray(window.volume)
    if any(map(any, window.pads)):
        axes = zip(window.corners(), window.sizes, window.inputs)
        counts = math.prod((start + size).clip(0, length) - start.clip(0) for start, size, length in axes)
    return _reduced(window, lax.add, 0, x) / counts.astype(x.dtype)


@kernel("AvgPool", "AvgPool3D")
def avg_pool(value: Array, *, ksize: Ints, strides: Ints, padding: str, data_format: str) -> Array:
    layout = _layout(data_format)
    x = layout.enter(widened(value))
    return layout.leave(_mean(_window(layout, x.shape, ksize, strides, padding), x))


@kernel("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad(
    orig_input_shape: Static, grad: Array, *, ksize: Ints, strides: Ints, padding: str, data_format: str
) -> Array:
    layout = _layout(data_format)
    shape = layout.ordered("orig_input_shape", given_shape("orig_input_shape", orig_input_shape))
    window, cotangent = _window(layout, shape, ksize, strides, padding), layout.enter(widened(grad), "grad")
    cotangent = in_shape(cotangent, window.output_shape(shape[0], shape[-1]), "grad, with its channels last,")
    return layout.leave(transposed(functools.partial(_mean, window), shape, cotangent))


def _maximum(window: Window, x: Array) -> Array:
    """TensorFlow passes over NaN. In two dimensions its search starts from the least finite number."""
    if not is_integer(x):
        floor = bounds(x.dtype, finite=x.ndim == 4)[0]
        x = jnp.where(x > floor, x, floor)
    return _reduced(window, lax.max, bounds(x.dtype)[0], x)


def _argmax(window: Window, x: Array) -> Array:
    """The flat index of each window's first maximum."""
    shape = window.output_shape(x.shape[0], x.shape[-1])
    if not x.size or 0 in shape:
        return jnp.zeros(shape, np.int32)
    return window.flat_indices(_first_maxima(window, x))


def _first_maxima(window: Window, x: Array) -> Array:
    """The number of each window's first maximum. A NaN counts only if it comes first."""
    shape = window.output_shape(x.shape[0], x.shape[-1])
    first: Any = 0  # the number of each window's first element that is no padding
    for corner, size in zip(window.corners(), window.sizes):
        first = first * size + (-corner).clip(0)
    padded = window.padded(lax.stop_gradient(x), bounds(x.dtype)[0])

    def step(number: Array | int, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value = window.tap(padded, number)
        better = (value > best[0]) | (first == number)
        return jnp.where(better, value, best[0]), jnp.where(better, number, best[1])

    return window.fold(step, (jnp.zeros(shape, x.dtype), jnp.zeros(shape, np.int32)))[1]


def _picked_from_tiles(window: Window, x: Array, tangent: Array) -> Array:
    """For windows that tile an image with no overlap or padding. Transposed, this needs no scatter."""
    (tall, wide), (down, across) = window.sizes, window.outputs
    covered = resized(tangent, (x.shape[0], down * tall, across * wide, x.shape[3]))
    tiles = covered.reshape(x.shape[0], down, tall, across, wide, x.shape[3])
    numbers = np.arange(window.volume, dtype=np.int32).reshape(tall, 1, wide, 1)
    return jnp.where(_first_maxima(window, x)[:, :, None, :, None] == numbers, tiles, 0).sum((2, 4))


def _tangent(window: Window, tangent: Array, y: Array, x: Array) -> Array:
    """The derivative of the maxima y of x."""
    x, y = lax.stop_gradient((x, y))
    if not x.size or not y.size:
        return jnp.zeros_like(y, tangent.dtype)
    if x.ndim == 5:
        values, tangents = window.padded(x, np.nan), window.padded(tangent)

        def add_ties(number: Array | int, total: Array) -> Array:
            tied = jnp.abs(window.tap(values, number) - y) < _TIE
            return total + jnp.where(tied, window.tap(tangents, number), 0)

        return window.fold(add_ties, jnp.zeros_like(y, tangent.dtype))

    def gathered(x: Array, tangent: Array) -> Array:  # on a CPU, over ten times as fast as XLA's own
        return picked(tangent, _argmax(window, x))

    def by_xla(x: Array, tangent: Array) -> Array:  # in forward mode, a tie may go to a later element
        return jax.jvp(functools.partial(_by_xla, window, lax.max, -np.inf), (x,), (tangent,))[1]

    tiled = window.sizes == window.strides and not any(map(any, window.pads))
    on_cpu = functools.partial(_picked_from_tiles, window) if tiled else gathered
    return lax.platform_dependent(x, tangent, cpu=on_cpu, default=by_xla)


def _across_channels(x: Array, ksize: Ints, strides: Ints) -> Array:
    size = ksize[-1]
    require(
        ksize == strides == (1, 1, 1, size) and x.shape[-1] % size == 0,
        f"pooling across {x.shape[-1]} channels needs a window and a stride that are equal, divide that "
        f"number and are 1 on the other axes, not {list(ksize)} and {list(strides)}",
        UnimplementedError,
    )
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size).max(-1)


@kernel("MaxPool", "MaxPoolV2", "MaxPool3D", traits=ACTIVATION)
def max_pool(
    input: Array,
    ksize: Static,
    strides: Static,
    *,
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Array:
    if data_format == "NCHW_VECT_C":
        planes = in_format(channels_last(input, data_format), "NCHW")
        pooled = max_pool(
            planes, ksize, strides, padding=padding, data_format="NCHW", explicit_paddings=explicit_paddings
        )
        return in_format(channels_last(pooled, "NCHW"), data_format)
    layout = _layout(data_format)
    x, sizes = layout.enter(input), layout.ordered("ksize", np.ravel(ksize).tolist())
    if sizes[-1] > 1 and x.ndim == 4:
        return layout.leave(_across_channels(x, sizes, layout.ordered("strides", np.ravel(strides).tolist())))
    window = _window(layout, x.shape, ksize, strides, padding, explicit_paddings)
    return layout.leave(
        derivatives(functools.partial(_tangent, window))(functools.partial(_maximum, window))(x)
    )


@kernel("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def max_pool_grad(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    ksize: Static,
    strides: Static,
    *,
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Array:
    layout = _layout(data_format)
    x, y, cotangent = (
        layout.enter(orig_input),
        layout.enter(orig_output, "orig_output"),
        layout.enter(grad, "grad"),
    )
    window = _window(layout, x.shape, ksize, strides, padding, explicit_paddings)
    require_shape("orig_output", y, window.output_shape(x.shape[0], x.shape[-1]))
    cotangent = in_shape(cotangent, y.shape, "grad, with its channels last,")
    if is_integer(x):
        return layout.leave(scattered(cotangent, _argmax(window, x), x.shape))
    return layout.leave(transposed(lambda tangent: _tangent(window, tangent, y, x), x.shape, cotangent))


@kernel("MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad")
def max_pool_grad_grad(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    ksize: Static,
    strides: Static,
    *,
    padding: str,
    data_format: str,
) -> Array:
    """For each window, `grad` at the first element that equals the output, or zero."""
    layout = _layout(data_format)
    x, y, tangent = (
        layout.enter(orig_input),
        layout.enter(orig_output, "orig_output"),
        layout.enter(grad, "grad"),
    )
    window = _window(layout, x.shape, ksize, strides, padding)
    require_shape("orig_output", y, window.output_shape(x.shape[0], x.shape[-1]))
    require_shape("grad", tangent, x.shape)
    if not x.size or not y.size:
        return jnp.zeros_like(orig_output)
    padded = window.padded(x)

    def step(number: Array | int, found: Array) -> Array:
        return jnp.where(
            (found < 0) & window.inside(number) & (window.tap(padded, number) == y), number, found
        )

    found = window.fold(step, jnp.full(y.shape, -1, np.int32))
    return layout.leave(jnp.where(found < 0, 0, picked(tangent, window.flat_indices(found))))


_IMAGES = Layout("NHWC", 2)


def _image_starts(shape: Ints, dtype: np.dtype, include_batch_in_index: bool) -> Array:
    step = math.prod(shape[1:]) if include_batch_in_index else 0
    return jnp.arange(shape[0], dtype=dtype).reshape(-1, 1, 1, 1) * step


@kernel("MaxPoolWithArgmax")
def max_pool_with_argmax(
    input: Array, *, ksize: Ints, strides: Ints, Targmax: np.dtype, padding: str, include_batch_in_index: bool
) -> tuple[Array, Array]:
    if ksize == strides and ksize[:-1] == (
        1,
        1,
        1,
    ):  # asked to pool across channels, TensorFlow pools nothing
        ksize = strides = (1, 1, 1, 1)
    indices = _argmax(_window(_IMAGES, _IMAGES.enter(input).shape, ksize, strides, padding), input)
    starts = _image_starts(input.shape, index_dtype(input.size), include_batch_in_index)
    return picked(input, indices), (starts + indices).astype(Targmax)


def _within_images(argmax: Array, shape: Ints, window: Window, include_batch_in_index: bool) -> Array:
    require_shape("argmax", argmax, window.output_shape(shape[0], shape[-1]))
    argmax = as_index(argmax, math.prod(shape))
    indices, size = argmax - _image_starts(shape, argmax.dtype, include_batch_in_index), math.prod(shape[1:])
    check((indices >= 0) & (indices < size), "argmax{at} = {} lies outside its image", argmax)
    return indices


@kernel("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    input: Shaped,
    grad: Array,
    argmax: Array,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    include_batch_in_index: bool,
) -> Array:
    window = _window(_IMAGES, _IMAGES.ordered("the input's shape", input.shape), ksize, strides, padding)
    require_shape("grad", grad, argmax.shape)
    return scattered(grad, _within_images(argmax, input.shape, window, include_batch_in_index), input.shape)


@kernel("MaxPoolGradGradWithArgmax")
def max_pool_grad_grad_with_argmax(
    input: Shaped,
    grad: Array,
    argmax: Array,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    include_batch_in_index: bool,
) -> Array:
    window = _window(_IMAGES, _IMAGES.ordered("the input's shape", input.shape), ksize, strides, padding)
    require_shape("grad", grad, input.shape)
    return picked(grad, _within_images(argmax, input.shape, window, include_batch_in_index))
