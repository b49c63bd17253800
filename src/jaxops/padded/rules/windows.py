"""Convolution and pooling.

A window that reaches past the true size must see what it would at the exact shape: a neutral value.
With a stride, SAME puts an amount before the first element that depends on the size. XLA takes only fixed
amounts, so the array is then shifted by that much instead.
"""

from collections.abc import Sequence
from typing import Any

from jaxops.padded.site import Array, Padded, Site, neutral, padded_axis, rule
from jaxops.padded.sizes import Dim, Shape, is_symbolic


class _Windows:
    """An operand, with a padding and dilation for each of `axes` that give the padded result."""

    def __init__(self, at: Site, x: Padded, fill: Any) -> None:
        self._at, self._fill, self.array = at, fill, x.array
        self.padding: list[tuple[int, int]] = []
        self.dilation: list[int] = []

    def add(self, axis: int, low: Dim, dilation: int, span: int, stride: int, count: Dim) -> None:
        """`count` windows that each span so many elements, the first of them `low` before the array."""
        needed = max(self._at.sizes.bound(count) - 1, 0) * stride + span
        if is_symbolic(low):
            dilated = padded_axis(self.array, axis, 0, 0, self._fill, dilation - 1)
            self.array, low, dilation = self._at.shifted(dilated, axis, low, needed, self._fill), 0, 1
        length = max((self.array.shape[axis] - 1) * dilation + 1, 0)
        self.padding.append((low, max(needed - low - length, 0)))
        self.dilation.append(dilation)


def _require_fixed(at: Site, *settings: Shape) -> None:
    if any(is_symbolic(dim) for dims in settings for dim in dims):
        raise at.refuse("windows or strides that vary")


@rule("conv_general_dilated")
def convolution(
    at: Site,
    x: Padded,
    filters: Padded,
    *,
    window_strides: Shape,
    padding: Sequence[Shape],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: Any,
    feature_group_count: Dim,
    batch_group_count: Dim,
    **_: Any,
) -> Array:
    """In a filter's gradient, the filters are the output's gradient, and the batch is contracted."""
    _require_fixed(at, window_strides, lhs_dilation, rhs_dilation, [feature_group_count, batch_group_count])
    of_x, of_filters, of_result = dimension_numbers
    splits = [(feature_group_count, of_x[1]), (batch_group_count, of_x[0])]
    if any(groups > 1 and (x.varies(axis) or filters.varies(of_filters[0])) for groups, axis in splits):
        raise at.refuse("groups whose size varies")
    windows = _Windows(at, x._replace(array=at.filled(x, of_x[1:])), 0)
    for at_, axis in enumerate(of_x[2:]):
        span = max((filters.array.shape[of_filters[at_ + 2]] - 1) * rhs_dilation[at_] + 1, 0)
        count = at.result.shape[of_result[at_ + 2]]
        windows.add(axis, padding[at_][0], lhs_dilation[at_], span, window_strides[at_], count)
    return at.bind(
        windows.array,
        at.filled(filters, of_filters[1:]),
        padding=tuple(windows.padding),
        lhs_dilation=tuple(windows.dilation),
    )


def _pooled(at: Site, x: Padded, fill: Any, counts: Shape, params: dict[str, Any]) -> _Windows:
    sizes, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    dilation, spread = (params.get(name, [1] * len(sizes)) for name in ("base_dilation", "window_dilation"))
    _require_fixed(at, sizes, strides, dilation, spread)
    reaching = [axis for axis, (_, high) in enumerate(padding) if at.sizes.range(high).high > 0]
    windows = _Windows(at, x._replace(array=at.filled(x, reaching, fill)), fill)
    for axis, count in enumerate(counts):
        span = (sizes[axis] - 1) * spread[axis] + 1
        windows.add(axis, padding[axis][0], dilation[axis], span, strides[axis], count)
    return windows


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pooling(at: Site, x: Padded, **params: Any) -> Array:
    fill = neutral(at.equation.primitive.name.removeprefix("reduce_window_"), x.array.dtype)
    windows = _pooled(at, x, fill, at.result.shape, params)
    return at.bind(windows.array, padding=tuple(windows.padding), base_dilation=tuple(windows.dilation))


@rule("reduce_window")
def general_pooling(at: Site, *operands: Padded, **params: Any) -> Any:
    xs, initial = operands[: len(operands) // 2], [x.array for x in operands[len(operands) // 2 :]]
    each = [_pooled(at, x, fill, at.result.shape, params) for x, fill in zip(xs, initial)]
    changed = {"padding": tuple(each[0].padding), "base_dilation": tuple(each[0].dilation)}
    return at.bind(*(windows.array for windows in each), *initial, **changed)


@rule("select_and_gather_add")
def pooling_tangent(at: Site, tangent: Padded, x: Padded, *, select_prim: Any, **params: Any) -> Array:
    fills = 0, neutral("max" if select_prim.name == "ge" else "min", x.array.dtype)
    slopes, values = (_pooled(at, y, fill, at.result.shape, params) for y, fill in zip((tangent, x), fills))
    changed = {"padding": tuple(values.padding), "base_dilation": tuple(values.dilation)}
    return at.bind(slopes.array, values.array, **changed)


@rule("select_and_scatter_add")
def pooling_gradient(at: Site, gradient: Padded, x: Padded, *, select_prim: Any, **params: Any) -> Array:
    fill = neutral("max" if select_prim.name == "ge" else "min", x.array.dtype)
    windows = _pooled(at, x, fill, gradient.shape, params)
    # The array may hold more windows than the gradient has, so it is cut to just those.
    array, lows = windows.array, [low for low, _ in params["padding"]]
    for axis, (low, _) in enumerate(windows.padding):
        count, size = gradient.array.shape[axis], params["window_dimensions"][axis]
        array = at.shifted(array, axis, low, (count - 1) * params["window_strides"][axis] + size, fill)
    result = at.bind(at.filled(gradient, range(len(x.shape))), array, padding=((0, 0),) * len(x.shape))
    for axis, low in enumerate(lows):
        result = at.shifted(result, axis, -low, x.array.shape[axis])
    return result
