"""Keeps the size that comes out of many layers a flat expression, such as `max(floordiv(h + 5, 32) - 2, 0)`.

Each window or slice would wrap the last size in another `max` and `floordiv`. The time that JAX takes to
compare such sizes grows exponentially with their depth, and past four levels it does not finish. A flat form
also gives equal sizes one spelling. JAX shows a size's parts only as text, so that is where they are read.
"""

import itertools
import re
from typing import Any

import jax

from jaxops.padded import ENCLOSING

_EXTREMES = {"max": jax.core.max_dim, "min": jax.core.min_dim}


class TooIntricate(jax.errors.InconclusiveDimensionOperation):
    """A size cannot be made flat. A bucket gives way to exact shapes, and `Bounded` sizes get new symbols."""


def _constant_term(size: Any) -> int:
    found = re.search(r" ([+-]) (\d+)$", str(size))
    return int(found[1] + found[2]) if found else 0


def _parts(size: Any, function: str) -> tuple[int, Any, int, int] | None:
    """For `factor * function(inner, number) + offset`, those four."""
    offset = _constant_term(size)
    found = re.fullmatch(rf"(?:(\d+)\*)?{function}\((.*), ((?:- )?\d+)\)", str(size - offset))
    if not found or -1 in itertools.accumulate((char == "(") - (char == ")") for char in found[2]):
        return None
    (inner,) = jax.export.symbolic_shape(found[2], scope=size.scope)
    return int(found[1] or 1), inner, int(found[3].replace(" ", "")), offset


def is_clamped(size: Any) -> bool:
    return "max(" in str(size)


def is_intricate(*sizes: Any, most_calls: int = 5) -> bool:
    """Whether JAX might take many seconds to compare them: they hold many calls, some nested deeply."""
    text, starts, calls, depth = " ".join(map(str, sizes)), list[int](), set[str](), 0
    for bracket in re.finditer(r"\w*\(|\)", text):
        if bracket[0] == ")":
            calls.add(text[starts.pop() : bracket.end()])
        else:
            starts.append(bracket.start())
            depth = max(depth, len(starts))
    return len(calls) > most_calls and depth > 2


def extreme(function: str, a: Any, b: Any) -> Any:
    """The "max" or "min" of two sizes."""
    size, limit = (a, b) if jax.export.is_symbolic_dim(a) else (b, a)
    choose = _EXTREMES[function]
    if (
        jax.export.is_symbolic_dim(size)
        and not jax.export.is_symbolic_dim(limit)
        and (parts := _parts(size, function))
    ):
        factor, inner, number, offset = parts
        size, limit = factor * inner + offset, choose(factor * number + offset, limit)
    if ENCLOSING.get() and is_intricate(size, limit):  # `jax.export` has nothing to fall back on
        raise TooIntricate("its sizes have grown too intricate to compare")
    return choose(size, limit)


def floor_divided(size: Any, divisor: Any) -> Any:
    """`size // divisor`, for a positive divisor."""
    if not jax.export.is_symbolic_dim(size) or jax.export.is_symbolic_dim(divisor) or divisor == 1:
        return size // divisor
    for function in _EXTREMES:
        if (parts := _parts(size, function)) and parts[0] % divisor:
            factor, inner, number, offset = parts
            ends = (floor_divided(factor * end + offset, divisor) for end in (inner, number))
            return extreme(function, *ends)
    if (parts := _parts(size, "floordiv")) and parts[0] == 1 and parts[2] > 0:
        _, inner, number, offset = parts
        return floor_divided(inner + offset * number, number * divisor)
    whole = _constant_term(size) // divisor
    return (size - whole * divisor) // divisor + whole
