"""Gives a function TensorFlow's derivatives where JAX's differ."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxops.kernels import Array
from jaxops.kernels.values import is_traced

Function = Callable[..., Array]


def derivatives(*rules: Function | None) -> Callable[[Function], Function]:
    """Decorate a function of arrays with one rule for each argument, or None for no gradient.

    A rule is `rule(tangent, result, *arguments)`, linear in the tangent. It is skipped for an argument
    that is held constant, so a partial derivative that is NaN spoils no other.
    """

    def decorate(function: Function) -> Function:
        custom = jax.custom_jvp(function)

        def jvp(arguments: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            result = custom(*arguments)
            terms = [
                rule(tangent, result, *arguments)
                for rule, tangent in zip(rules, tangents)
                if rule is not None and not isinstance(tangent, SymbolicZero)
            ]
            total = functools.reduce(operator.add, terms) if terms else jnp.zeros_like(result)
            return result, jnp.broadcast_to(total, result.shape).astype(result.dtype)

        custom.defjvp(jvp, symbolic_zeros=True)

        @functools.wraps(function)
        def call(*arguments: Array) -> Array:
            differentiable = any(is_traced(x) and x.dtype.kind not in "biu" for x in arguments)
            return (custom if differentiable else function)(*arguments)

        return call

    return decorate
