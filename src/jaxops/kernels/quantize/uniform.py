"""Codes with a scale and a zero point, for a tensor or each slice of it. Rescaling is integer arithmetic."""

from typing import NamedTuple

import numpy as np

from jaxops.kernels import Array, NumPyLike, Offset, check, kernel, namespace, require
from jaxops.kernels.quantize.doubles import Double, shifted
from jaxops.kernels.quantize.rounding import (
    INT32,
    along,
    compiled,
    product,
    quotient,
    saturated,
    wide_product,
)


class Affine(NamedTuple):
    """value = (code - zero) * scale. Both broadcast against their tensor."""

    scale: Array
    zero: Array

    @staticmethod
    def of(name: str, x: Array, scales: Array, zero_points: Array, axis: int) -> "Affine":
        check(scales > 0, f"{name}scales{{at}} = {{}} must be positive", scales)
        return Affine(*along(axis, x, **{f"{name}scales": scales, f"{name}zero_points": zero_points}))

    def centred(self, codes: Array) -> Array:
        return codes.astype(np.int32) - self.zero


def limits_of(*prefixes: str) -> list[str]:
    """The attributes that describe the codes of inputs, on which no result depends."""
    return [f"{prefix}quantization_{end}_val" for prefix in prefixes for end in ("min", "max")]


def clamped(codes: Array, least: int, most: int) -> Array:
    xp = namespace(codes)
    return xp.maximum(xp.minimum(codes, min(most, INT32.max)), max(least, INT32.min))


def nearest_codes(x: Array, inverse_scale: Array, zero: Array, least: int, most: int) -> Array:
    steps = saturated(namespace(x, inverse_scale).floor(product(x, inverse_scale) + 0.5), np.int32)
    xp = namespace(steps, zero)
    room = INT32.min - xp.minimum(zero, 0), INT32.max - xp.maximum(zero, 0)
    return clamped(xp.clip(steps, *room) + zero, least, most)


@compiled
def rescaled(x: Array, factor: Double) -> Array:
    """Int32s times a factor that is first rounded to 31 bits. Ties round up, and the result saturates."""
    xp = namespace(x, factor.high)
    word = (factor.word(32 - factor.exponent) >> 1) + (factor.word(32 - factor.exponent) & 1)
    exponent = factor.exponent + (word >> 31).astype(np.int32)
    word = xp.where(exponent > 30, INT32.max, xp.where(exponent < -31, 0, word >> (word >> 31)))
    shift = 31 - xp.clip(exponent, -31, 30)
    high, low = wide_product(x, word.astype(np.uint32))

    def lowered(by: Array) -> Array:
        spanning = (shifted(high.astype(np.uint32), 32 - by) | shifted(low, -by)).astype(np.int32)
        return xp.where(by < 32, spanning, high >> xp.maximum(by - 32, 0))

    whole = lowered(shift)
    fits = (shift > 31) | (high >> xp.minimum(shift - 1, 31) == high >> 31)
    result = xp.where(whole == INT32.max, whole, whole + (lowered(shift - 1) & 1))
    return xp.where(fits, result, high >> 31 ^ INT32.max)


def _moved(codes: Array, source: Affine, to: Affine) -> Array:
    return rescaled(source.centred(codes), Double.of(source.scale) / Double.of(to.scale))


@kernel("UniformQuantize")
def quantize(
    input: Array, scales: Offset, zero_points: Offset,
    *, quantization_axis: int, quantization_min_val: int, quantization_max_val: int, xp: NumPyLike,
) -> Array:  # fmt: skip
    scale, zero = Affine.of("", input, scales, zero_points, quantization_axis)
    return nearest_codes(
        input, quotient(np.float32(1), scale), zero, quantization_min_val, quantization_max_val
    )


@kernel("UniformDequantize", ignores=limits_of(""))
def dequantize(
    input: Array, scales: Offset, zero_points: Offset, *, quantization_axis: int, xp: NumPyLike
) -> Array:
    affine = Affine.of("", input, scales, zero_points, quantization_axis)
    return affine.centred(input).astype(np.float32) * affine.scale


@kernel("UniformRequantize", ignores=limits_of("input_"))
def requantize(
    input: Array, input_scales: Offset, input_zero_points: Offset, output_scales: Offset,
    output_zero_points: Offset,
    *, input_quantization_axis: int, output_quantization_axis: int,
    output_quantization_min_val: int, output_quantization_max_val: int, xp: NumPyLike,
) -> Array:  # fmt: skip
    axes = {input_quantization_axis, output_quantization_axis} - {-1}
    require(len(axes) < 2, f"the input and the output must be quantised along one axis, not {sorted(axes)}")
    source = Affine.of("input_", input, input_scales, input_zero_points, input_quantization_axis)
    to = Affine.of("output_", input, output_scales, output_zero_points, output_quantization_axis)
    return clamped(
        _moved(input, source, to) + to.zero, output_quantization_min_val, output_quantization_max_val
    )


@kernel("UniformQuantizedAdd", ignores=limits_of("lhs_", "rhs_"))
def add(
    lhs: Array, rhs: Array, lhs_scales: Offset, lhs_zero_points: Offset, rhs_scales: Offset,
    rhs_zero_points: Offset,
    output_scales: Offset, output_zero_points: Offset,
    *, lhs_quantization_axis: int, rhs_quantization_axis: int, output_quantization_axis: int,
    output_quantization_min_val: int, output_quantization_max_val: int, xp: NumPyLike,
) -> Array:  # fmt: skip
    like = xp.broadcast_arrays(lhs, rhs)[0]
    to = Affine.of("output_", like, output_scales, output_zero_points, output_quantization_axis)
    total = to.zero
    for name, codes, scales, zero_points, axis in (
        ("lhs_", lhs, lhs_scales, lhs_zero_points, lhs_quantization_axis),
        ("rhs_", rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis),
    ):
        aligned = (
            -1 in (axis, output_quantization_axis)
            or codes.ndim - axis == like.ndim - output_quantization_axis
        )
        require(aligned, f"{name}quantization_axis = {axis} is not the output's, {output_quantization_axis}")
        total = total + _moved(codes, Affine.of(name, codes, scales, zero_points, axis), to)
    return clamped(total, output_quantization_min_val, output_quantization_max_val)


@kernel("UniformQuantizedClipByValue", ignores=limits_of(""))
def clip_by_value(
    operand: Array, min: Array, max: Array, scales: Offset, zero_points: Offset,
    *, quantization_axis: int, xp: NumPyLike,
) -> Array:  # fmt: skip
    low, high, *_ = along(
        quantization_axis, operand, min=min, max=max, scales=scales, zero_points=zero_points
    )
    return xp.minimum(xp.maximum(operand, low), high)
