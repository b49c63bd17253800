"""The loops of JAX that have a reverse derivative, around a step that has been traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.kernels.matching import along
from jaxops.kernels.symbols import as_number, is_symbolic, larger
from jaxops.kernels.values import blank
from jaxops.padded.derived import with_derivative, with_slopes

Step = Callable[[list[Any]], list[Any]]


def scan(step: Any, carry: list[Any], rows: list[Any], length: int | None) -> tuple[list[Any], list[Any]]:
    """`lax.scan`, for a length that may be symbolic."""
    if not is_symbolic(length):
        return jax.lax.scan(step, carry, rows, length=length)
    assert length is not None
    count = larger(length, 1)  # JAX cannot lower a scan that may be empty

    def scanned(carry: list[Any]) -> tuple[list[Any], list[Any]]:
        # JAX takes a symbolic length only from the arrays that it scans over.
        numbered = (
            [along(each, 0, count) for each in rows],
            None if rows else jnp.arange(count, dtype=np.int32),
        )
        carry, stacked = jax.lax.scan(lambda carry, items: step(carry, items[0]), carry, numbered)
        return carry, [along(each, 0, length) for each in stacked]

    if count == length:
        return scanned(carry)
    nothing = blank(jax.eval_shape(scanned, carry)[1])
    return jax.lax.cond(jnp.asarray(length) > 0, scanned, lambda carry: (carry, nothing), carry)


def up_to(bound: int, step: Step, carry: list[Any]) -> list[Any]:
    """Step while the carry's first element holds, but no more than so many times.

    It ends at once, however loose the bound. Only its derivative goes over all the steps that it may take.
    """
    traced = jax.make_jaxpr(step)(carry)
    if traced.effects:
        return _scanned(bound, step, carry)
    count = len(traced.consts)

    def run(loop: Callable[..., list[Any]], operands: list[Any]) -> list[Any]:
        def stepped(carry: list[Any]) -> list[Any]:
            return jax.core.eval_jaxpr(traced.jaxpr, operands[:count], *carry)

        return loop(bound, stepped, operands[count:])

    early, scanned = (functools.partial(run, loop) for loop in (_ending_early, _scanned))
    derivative = functools.partial(with_slopes, scanned)
    return with_derivative(early, derivative, [*traced.consts, *carry], traced.out_avals)


def _ending_early(bound: int, step: Step, carry: list[Any]) -> list[Any]:
    def going(state: tuple[Any, list[Any]]) -> Any:
        left, carry = state
        return carry[0] & (left > 0)

    start = jnp.asarray(as_number(bound, np.int32)), carry
    return jax.lax.while_loop(going, lambda state: (state[0] - 1, step(state[1])), start)[1]


def _scanned(bound: int, step: Step, carry: list[Any]) -> list[Any]:
    # A cond, since a select would run the step past its end and let NaN into the gradient.
    return scan(lambda carry, _: (jax.lax.cond(carry[0], step, list, carry), []), carry, [], bound)[0]
