"""Matrix products and convolutions of codes with scales and zero points.

A hybrid op takes floats on the left, and quantises each example to 8 bits by its own range.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Array, Offset, kernel, require
from jaxops.kernels.math.products import mat_mul
from jaxops.kernels.nn.windows import Ints
from jaxops.kernels.quantize.doubles import Double
from jaxops.kernels.quantize.rounding import product
from jaxops.kernels.quantize.uniform import Affine, clamped, limits_of, nearest_codes, rescaled

Numbers = lax.ConvDimensionNumbers

_MATRICES = Numbers((0, 1), (1, 0), (0, 1))
_dot = functools.partial(mat_mul, transpose_a=False, transpose_b=False)


@functools.cache
def _numbers_message() -> Any:
    """Fields 1 to 9 are two axes and a list of spatial ones for the input, the kernel and the output."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds, file = (
        descriptor_pb2.FieldDescriptorProto,
        descriptor_pb2.FileDescriptorProto(name="numbers.proto"),
    )
    fields = file.message_type.add(name="Numbers").field
    for number in range(1, 10):
        label = kinds.LABEL_OPTIONAL if number % 3 else kinds.LABEL_REPEATED
        fields.add(name=f"field{number}", number=number, type=kinds.TYPE_INT64, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Numbers"))


def _numbers(serialized: bytes, rank: int) -> Numbers:
    from google.protobuf.message import DecodeError

    if not serialized:
        return Numbers(*[tuple(range(rank))] * 3)
    try:
        message = _numbers_message().FromString(serialized)
    except DecodeError as error:
        raise InvalidArgumentError(f"dimension_numbers cannot be parsed: {error}") from error
    fields = [getattr(message, f"field{number}") for number in range(1, 10)]
    lhs, rhs, out = ((fields[at], fields[at + 1], *fields[at + 2]) for at in (0, 3, 6))
    for axes in lhs, rhs, out:
        require(
            sorted(axes) == list(range(rank)), f"dimension_numbers must order {rank} axes, but has {axes}"
        )
    return Numbers(lhs, (rhs[1], rhs[0], *rhs[2:]), out)


def _convolution(
    lhs: Array, rhs: Array, window_strides: Ints, padding: str, explicit_padding: Ints, lhs_dilation: Ints,
    rhs_dilation: Ints, batch_group_count: int, feature_group_count: int, dimension_numbers: bytes,
) -> tuple[Callable[..., Array], Numbers]:  # fmt: skip
    shapes = f"{list(lhs.shape)} and {list(rhs.shape)}"
    require(lhs.ndim == rhs.ndim > 2, f"lhs and rhs must have one rank, of 3 or more, not shapes {shapes}")
    numbers, rank = _numbers(dimension_numbers, lhs.ndim), lhs.ndim - 2
    steps = [each or (1,) * rank for each in (window_strides, lhs_dilation, rhs_dilation)]
    fit = all(len(each) == rank and min(each) > 0 for each in steps)
    require(fit, f"the strides and dilations must each be {rank} positive numbers, not {steps}")
    require(
        padding in ("SAME", "VALID", "EXPLICIT"), f"padding must be SAME, VALID or EXPLICIT, not {padding!r}"
    )
    count = 2 * rank if padding == "EXPLICIT" else 0
    fit = len(explicit_padding) == count and min(explicit_padding, default=0) >= 0
    require(fit, f"with {padding}, explicit_padding must be {count} sizes, not {list(explicit_padding)}")
    spans = [
        [max((x.shape[axis] - 1) * rate + 1, 0) for axis, rate in zip(axes[2:], rates)]
        for x, axes, rates in zip((lhs, rhs), numbers, steps[1:])
    ]
    pads = list(zip(explicit_padding[::2], explicit_padding[1::2]))
    pads = pads or lax.padtype_to_pads(spans[0], spans[1], steps[0], padding)
    arguments = steps[0], pads, steps[1], steps[2], numbers, feature_group_count, batch_group_count
    return lambda lhs, rhs: lax.conv_general_dilated(lhs, rhs, *arguments), numbers


def _on_axis(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([values.size if each == axis else 1 for each in range(rank)])


def _by_channel(name: str, x: Array, scales: Array, zero_points: Array, axis: int, channels: int) -> Affine:
    require(axis in (-1, channels), f"{name}quantization_axis must be -1 or {channels}, not {axis}")
    return Affine.of(name, x, scales, zero_points, channels if scales.ndim else -1)


def _quantized(
    multiply: Callable[..., Array], numbers: Numbers, lhs: Array, rhs: Array, given: tuple[Array, ...],
    axes: Ints, least: int, most: int,
) -> Array:  # fmt: skip
    require(axes[0] == -1, f"lhs_quantization_axis must be -1, not {axes[0]}")
    left = Affine.of("lhs_", lhs, given[0], given[1], -1)
    right = _by_channel("rhs_", rhs, given[2], given[3], axes[1], numbers.rhs_spec[0])
    total, channels = multiply(left.centred(lhs), right.centred(rhs)), numbers.out_spec[1]
    to = _by_channel("output_", total, given[4], given[5], axes[2], channels)
    factor = (
        Double.of(left.scale) * Double.of(_on_axis(right.scale, channels, total.ndim)) / Double.of(to.scale)
    )
    return clamped(rescaled(total, factor) + to.zero, least, most)


@functools.partial(jax.jit, static_argnums=1)
def _by_example(x: Array, axis: int) -> tuple[Array, Array]:
    """Each example as int32 multiples of a step, and the steps."""
    others = tuple(each for each in range(x.ndim) if each != axis)
    ends = jnp.stack([(sign * x).max(others, keepdims=True, initial=0) for sign in (-1, 1)])
    span, steps = Double.sum_of(ends[0], ends[1]), Double.constant(255)
    step, inverse = (span / steps).to_float(), (steps / span).to_float()
    flat = (step == 0) | ~jnp.isfinite(inverse)
    # The zero point is counted from the nearer end, and rounds away from code 0.
    distances = Double.of(ends) / Double.of(step)
    fixed = distances.word(20).astype(np.int32)
    tie = (distances.word(32) == np.uint32(2**31)) & (distances.word(64) == 0) & (fixed < 127 << 20)
    below, above = distances.rounded() - tie
    zero = jnp.clip(jnp.where(fixed[0] + 2**20 < fixed[1], below - 128, 127 - above), -128, 127)
    return jnp.where(flat, 0, nearest_codes(x, inverse, zero, -128, 127) - zero), jnp.where(flat, 1, step)


def _hybrid(
    multiply: Callable[..., Array], numbers: Numbers, lhs: Array, rhs: Array, scales: Array,
    zero_points: Array,
    axis: int, batch_groups: int = 1,
) -> Array:  # fmt: skip
    right = _by_channel("rhs_", rhs, scales, zero_points, axis, numbers.rhs_spec[0])
    codes, steps = _by_example(lax.stop_gradient(lhs), numbers.lhs_spec[0])
    total = jnp.moveaxis(multiply(codes, right.centred(rhs)), numbers.out_spec[:2], (-2, -1))
    steps = jnp.repeat(steps.reshape(batch_groups, total.shape[-2]).T, total.shape[-1] // batch_groups, 1)
    values = product(total.astype(np.float32), steps) * right.scale.ravel()
    return jnp.moveaxis(values, (-2, -1), numbers.out_spec[:2])


@kernel("UniformQuantizedDot", ignores=limits_of("lhs_", "rhs_"))
def dot(
    lhs: Array, rhs: Array, *scales_and_zero_points: Offset,
    lhs_quantization_axis: int, rhs_quantization_axis: int, output_quantization_axis: int,
    output_quantization_min_val: int, output_quantization_max_val: int,
) -> Array:  # fmt: skip
    axes = lhs_quantization_axis, rhs_quantization_axis, output_quantization_axis
    limits = output_quantization_min_val, output_quantization_max_val
    return _quantized(_dot, _MATRICES, lhs, rhs, scales_and_zero_points, axes, *limits)


@kernel("UniformQuantizedDotHybrid", ignores=limits_of("rhs_"))
def dot_hybrid(
    lhs: Array, rhs: Array, rhs_scales: Offset, rhs_zero_points: Offset, *, rhs_quantization_axis: int
) -> Array:
    return _hybrid(_dot, _MATRICES, lhs, rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis)


@kernel("UniformQuantizedConvolution", ignores=limits_of("lhs_", "rhs_"))
def convolution(
    lhs: Array, rhs: Array, *scales_and_zero_points: Offset,
    window_strides: Ints, padding: str, explicit_padding: Ints, lhs_dilation: Ints, rhs_dilation: Ints,
    batch_group_count: int, feature_group_count: int, dimension_numbers: bytes,
    lhs_quantization_axis: int, rhs_quantization_axis: int, output_quantization_axis: int,
    output_quantization_min_val: int, output_quantization_max_val: int,
) -> Array:  # fmt: skip
    window = window_strides, padding, explicit_padding, lhs_dilation, rhs_dilation
    how = _convolution(lhs, rhs, *window, batch_group_count, feature_group_count, dimension_numbers)
    axes = lhs_quantization_axis, rhs_quantization_axis, output_quantization_axis
    limits = output_quantization_min_val, output_quantization_max_val
    return _quantized(*how, lhs, rhs, scales_and_zero_points, axes, *limits)


@kernel("UniformQuantizedConvolutionHybrid", ignores=limits_of("rhs_"))
def convolution_hybrid(
    lhs: Array, rhs: Array, rhs_scales: Offset, rhs_zero_points: Offset,
    *, window_strides: Ints, padding: str, explicit_padding: Ints, lhs_dilation: Ints, rhs_dilation: Ints,
    batch_group_count: int, feature_group_count: int, dimension_numbers: bytes, rhs_quantization_axis: int,
) -> Array:  # fmt: skip
    window = window_strides, padding, explicit_padding, lhs_dilation, rhs_dilation
    how = _convolution(lhs, rhs, *window, batch_group_count, feature_group_count, dimension_numbers)
    return _hybrid(*how, lhs, rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, batch_group_count)
