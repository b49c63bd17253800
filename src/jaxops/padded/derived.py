"""Gives a computation the derivative of another form of it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

Form = Callable[[list[Any]], list[Any]]
Directions = dict[int, Any]  # the tangents of the operands that vary, by position


def is_float(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact)


def with_slopes(function: Form, operands: Sequence[Any], directions: Directions) -> list[Any]:
    """Its results, followed by the tangents of those that are floats."""

    def of_varied(chosen: dict[int, Any]) -> list[Any]:
        return function([chosen.get(at, x) for at, x in enumerate(operands)])

    results, slopes = jax.jvp(of_varied, [{at: operands[at] for at in directions}], [directions])
    return [*results, *(slope for slope, x in zip(slopes, results) if is_float(x))]


def with_derivative(
    function: Form,
    derivative: Callable[[list[Any], Directions], list[Any]],
    operands: list[Any],
    result_types: Sequence[Any],
) -> list[Any]:
    """The function's results. Under `jvp` the other is called instead, and answers as `with_slopes`."""
    if not any(map(is_float, operands)) or not any(map(is_float, result_types)):
        return function(jax.lax.stop_gradient(operands))

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        varied = {at: x for at, x in enumerate(tangents[0]) if type(x) is not SymbolicZero and is_float(x)}
        found = derivative(primals[0], varied)
        results, slopes = [*map(jnp.asarray, found[: len(result_types)])], iter(found[len(result_types) :])
        return results, [
            next(slopes) if is_float(x) else np.zeros(x.shape, jax.dtypes.float0) for x in results
        ]

    differentiable = jax.custom_jvp(lambda given: function(given))  # JAX would trace its default arguments
    differentiable.defjvp(rule, symbolic_zeros=True)
    return differentiable(operands)
