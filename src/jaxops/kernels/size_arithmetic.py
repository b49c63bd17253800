"""Keeps shape arithmetic known when shapes hold symbols.

    Shape(x) = [b, t, 8]  ->  StridedSlice = [b, t]  ->  Prod = b*t  ->  Pack = [b*t, 8]  ->  Reshape

An op that only moves elements is run on their numbers, which shows where they go. One that computes states a
rule on single sizes at its kernel, as `on_sizes=`. A rule gives None where the result has no symbolic form,
and the op then runs on run-time arrays like any other.

Graphs also take sizes through floats, as in `int(0.5 * h)`. Those are kept as ratios for as long as
floating-point arithmetic would be exact: over a power of two, or for one division that is then rounded.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops.kernels.flat_sizes import floor_divided
from jaxops.kernels.symbols import (
    Ratio,
    Sizes,
    equal,
    is_symbolic,
    larger,
    steps_in,
    surely_at_most,
    tensor_of,
)
from jaxops.schema.tensors import object_array

Number = int | Ratio
SizeRule = Callable[..., Number | None]

_MOST_ENTRIES = 256
_FINEST = 256  # the largest numerator and denominator of a constant fraction
# JAX computes symbolic sizes in 32 bits, and a float32 holds whole numbers up to 2**24.
_LARGEST = {"i": 2**31 - 1, "f": 2**12}


def _entries(value: Any) -> np.ndarray | None:
    """A tensor as an object array of sizes, if it is a small one of simple numbers that are known."""
    if isinstance(value, Sizes):
        return value.entries
    if not isinstance(value, np.ndarray) or value.size > _MOST_ENTRIES or value.dtype.kind not in _LARGEST:
        return None
    if not (abs(value.astype(float)) <= _LARGEST[value.dtype.kind]).all():
        return None
    pairs = [number.as_integer_ratio() for number in value.ravel().tolist()]
    if any(bottom > 1 and max(abs(top), bottom) > _FINEST for top, bottom in pairs):
        return None
    return object_array((_ratio(*pair) for pair in pairs), value.shape)


def _ratio(top: int, bottom: int) -> Number:
    return top // bottom if top % bottom == 0 else Ratio(top, bottom)


def _parts(number: Number) -> tuple[int, int]:
    return (number.numerator, number.denominator) if isinstance(number, Ratio) else (number, 1)


def _are_exact(*numbers: Number) -> bool:
    return all((bottom := _parts(number)[1]).bit_count() == 1 and bottom <= _FINEST for number in numbers)


def _result(entries: Any, dtype: np.dtype) -> list[Any] | None:
    entries = np.asarray(entries, object)
    if entries.size > _MOST_ENTRIES or any(entry is None for entry in entries.flat):
        return None
    is_number = dtype.kind in _LARGEST and dtype.itemsize >= 4
    if not is_number and not all(isinstance(entry, int) for entry in entries.flat):
        return None
    return [
        tensor_of(entries.flat if dtype.kind == "f" else map(_truncated, entries.flat), entries.shape, dtype)
    ]


def mapped(rule: SizeRule, inputs: Sequence[Any], dtype: np.dtype) -> list[Any] | None:
    """The output of an elementwise op."""
    given = [_entries(value) for value in inputs]
    if any(entries is None for entries in given):
        return None
    arrays = np.broadcast_arrays(*(entries for entries in given if entries is not None))
    results = np.empty(arrays[0].shape, object)
    for at in np.ndindex(results.shape):
        numbers = [array[at] for array in arrays]
        if rule in _ON_RATIOS or not any(isinstance(number, Ratio) for number in numbers):
            results[at] = rule(*numbers)
    return _result(results, dtype)


def reduced(rule: SizeRule, value: Any, axes: Any, keep_dims: bool) -> list[Any] | None:
    """The output of a reduction of a vector."""
    if not isinstance(value, Sizes) or not isinstance(axes, np.ndarray) or value.ndim != 1:
        return None
    if not value.is_whole:
        return None
    if axes.ravel().tolist() not in ([0], [-1]):
        return None if axes.size else [value]
    total = np.empty((1,) * keep_dims, object)
    total.fill(functools.reduce(rule, value.entries))
    return _result(total, value.dtype)


def moved(
    run: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], positions: Sequence[int], dtype: np.dtype
) -> list[Any] | None:
    """The outputs of an op that moves the elements of the inputs at these positions. `run` is its kernel."""
    table, given = list[Number]([0]), list(inputs)  # the number 0 stands for a zero that the op adds
    for position, value in enumerate(inputs):
        if position not in positions:
            if not isinstance(value, np.ndarray):
                return None
        elif (entries := _entries(value)) is None:
            return None
        else:
            given[position] = np.arange(len(table), len(table) + entries.size).reshape(entries.shape)
            table += entries.flat
    places = [np.asarray(place) for place in run(given)]
    if any(place.size > _MOST_ENTRIES for place in places):
        return None
    return [tensor_of([table[number] for number in place.flat], place.shape, dtype) for place in places]


def unchanged(number: Number) -> Number:
    """For Cast, whose result is rounded by its type."""
    return number


def whole(size: int) -> int:
    return size


def added(a: Number, b: Number) -> Number | None:
    (top, bottom), (other_top, other_bottom) = _parts(a), _parts(b)
    common = max(bottom, other_bottom)
    total = top * (common // bottom) + other_top * (common // other_bottom)
    return _ratio(total, common) if _are_exact(a, b) else None


def subtracted(a: Number, b: Number) -> Number | None:
    return added(a, _ratio(-_parts(b)[0], _parts(b)[1]))


def multiplied(a: Number, b: Number) -> Number | None:
    return _ratio(*map(operator.mul, _parts(a), _parts(b))) if _are_exact(a, b) else None


def divided(a: Number, b: Number) -> Number | None:
    """For Div. Between integers, the result's type then rounds it."""
    (top, bottom), (other_top, other_bottom) = _parts(a), _parts(b)
    if not _are_exact(a, b) or not surely_at_most(1, other_top):
        return None
    quotient = _ratio(top * other_bottom, bottom * other_top)
    return None if is_symbolic(_parts(quotient)[1]) else quotient


def floored(number: Number) -> int:
    return floor_divided(*_parts(number))


def ceiled(number: Number) -> int:
    return steps_in(*_parts(number))


def _truncated(number: Number) -> int:
    if not isinstance(number, Ratio):
        return number
    top, bottom = _parts(number)
    return floor_divided(larger(top, 0), bottom) - floor_divided(larger(-top, 0), bottom)


_ON_RATIOS = (unchanged, added, subtracted, multiplied, divided, floored, ceiled)


def floored_quotient(a: int, b: int) -> int | None:
    return floor_divided(a, b) if surely_at_most(1, b) else None


def floored_remainder(a: int, b: int) -> int | None:
    return a % b if surely_at_most(1, b) else None


def truncated_remainder(a: int, b: int) -> int | None:
    return floored_remainder(a, b) if surely_at_most(0, a) else None


def truncated_quotient(a: int, b: int) -> int | None:
    return floored_quotient(a, b) if surely_at_most(0, a) else None


def magnitude(a: int) -> int | None:
    return a if surely_at_most(0, a) else -a if surely_at_most(a, 0) else None


def is_at_most(a: int, b: int) -> bool | None:
    return True if surely_at_most(a, b) else False if surely_at_most(b + 1, a) else None


def is_below(a: int, b: int) -> bool | None:
    return is_at_most(a + 1, b)


def is_equal(a: int, b: int) -> bool | None:
    return found if isinstance(found := equal(a, b), bool) else None


def is_unequal(a: int, b: int) -> bool | None:
    return not found if isinstance(found := equal(a, b), bool) else None
