"""The primitives that hold jaxprs. Each is built again around the padded form of those."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.padded.site import Array, Padded, Site, rule
from jaxops.padded.sizes import Dim, is_symbolic


def _arrays(operands: Sequence[Padded]) -> list[Array]:
    return [x.array for x in operands]


@rule("jit", "pjit", "call", "closed_call", "custom_jvp_call", "custom_vjp_call")
def inlined(at: Site, *operands: Padded, **params: Any) -> list[Array]:
    """Any differentiation is done by now, so a custom gradient has served."""
    return at.evaluate(params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], _arrays(operands))


@rule("call_hi_primitive")
def expanded(at: Site, *operands: Padded, **params: Any) -> list[Array]:
    """Newer versions of JAX keep `searchsorted`, `ldexp` and others as one equation until they lower it."""
    expand = functools.partial(at.equation.primitive.to_lojax, **params)
    try:
        jaxpr = jax.make_jaxpr(expand)(*(x.aval for x in at.equation.invars))
    except (TypeError, ValueError) as error:  # it needs a size as a number, as a binary search does
        raise at.refuse() from error
    return at.evaluate(jaxpr, _arrays(operands))


@rule("remat2")
def recomputed(at: Site, *operands: Padded, jaxpr: Any, differentiated: bool, **params: Any) -> list[Array]:
    arrays = _arrays(operands)
    if differentiated and params["prevent_cse"]:  # or XLA would keep the forward pass's values after all
        arrays = lax.optimization_barrier(arrays)
    return at.evaluate(jaxpr, arrays)


@rule("custom_linear_solve")
def linear_solve(at: Site, *operands: Padded, const_lengths: Any, jaxprs: Any) -> list[Array]:
    arrays = iter(_arrays(operands))
    consts = {name: [*itertools.islice(arrays, count)] for name, count in const_lengths._asdict().items()}

    def run(name: str, *args: Any) -> list[Array]:
        return at.evaluate(getattr(jaxprs, name), consts[name] + args[-1])

    if not at.reversible or jaxprs.transpose_solve is None:
        return run("solve", [*arrays])
    # A solver need not be linear in the way it is written, so JAX must not transpose its steps.
    product, *solvers = (functools.partial(run, name) for name in ("matvec", "solve", "transpose_solve"))
    return lax.custom_linear_solve(product, [*arrays], *solvers)


@rule("cond")
def cond(at: Site, index: Padded, *operands: Padded, branches: Sequence[Any], **params: Any) -> list[Array]:
    functions = [functools.partial(at.evaluate, branch) for branch in branches]
    if (platforms := params.get("branches_platforms")) is None:
        return lax.switch(index.array, functions, _arrays(operands))
    chosen = {
        name: function for names, function in zip(platforms, functions) for name in names or ["default"]
    }
    return lax.platform_dependent(_arrays(operands), **chosen)


@rule("while")
def while_loop(
    at: Site, *operands: Padded, cond_nconsts: int, cond_jaxpr: Any, body_nconsts: int, body_jaxpr: Any
) -> list[Array]:
    arrays, shape = _arrays(operands), cond_jaxpr.out_avals[0].shape
    of_cond, of_body = arrays[:cond_nconsts], arrays[cond_nconsts:][:body_nconsts]

    def going(carry: list[Array]) -> Array:
        """Under `vmap` there is a condition for each element."""
        return at.filled(Padded(at.evaluate(cond_jaxpr, of_cond + carry)[0], shape), range(len(shape)), False)

    def step(carry: list[Array]) -> list[Array]:
        after = at.evaluate(body_jaxpr, of_body + carry)
        if not shape:
            return after
        each = functools.partial(lax.broadcast_in_dim, going(carry), broadcast_dimensions=range(len(shape)))
        return [lax.select(each(old.shape), new, old) for new, old in zip(after, carry)]

    return lax.while_loop(lambda carry: jnp.any(going(carry)), step, arrays[cond_nconsts + body_nconsts :])


@rule("scan")
def scan(at: Site, *operands: Padded, jaxpr: Any, length: Dim, reverse: bool, unroll: int, **_: Any) -> Any:
    """Its operands are constants, the carry, then the `xs`, which alone lose an axis in the body."""
    arrays, results = _arrays(operands), list[Any](var.aval for var in at.equation.outvars)
    if (len(arrays), len(results)) != (len(jaxpr.in_avals), len(jaxpr.out_avals)):
        raise at.refuse()
    walked = sum(len(x.shape) > inner.ndim for x, inner in zip(operands, jaxpr.in_avals))
    carried = sum(result.ndim == inner.ndim for result, inner in zip(results, jaxpr.out_avals))
    fixed = len(arrays) - walked - carried
    first, xs = arrays[fixed : fixed + carried], arrays[fixed + carried :]

    def step(carry: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        found = at.evaluate(jaxpr, arrays[:fixed] + carry + items)
        return found[:carried], found[carried:]

    if not is_symbolic(length):
        carry, ys = lax.scan(step, first, xs, length, reverse, unroll)
        return carry + ys
    count = at.sizes.value(length)
    if at.reversible:  # which a loop with a run-time number of steps is not

        def guarded(carry: list[Array], numbered: Any) -> tuple[list[Array], list[Array]]:
            nothing = [jnp.zeros(at.sizes.bounds(y.shape[1:]), y.dtype) for y in results[carried:]]
            return lax.cond(numbered[0] < count, lambda: step(carry, numbered[1]), lambda: (carry, nothing))

        carry, ys = lax.scan(guarded, first, (np.arange(at.sizes.bound(length)), xs), reverse=reverse)
        return carry + ys

    def visit(number: Array, state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        index = count - 1 - number if reverse else number
        take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        carry, items = step(state[0], [take(x, index) for x in xs])
        return carry, [put(y, jnp.asarray(item, y.dtype), index) for y, item in zip(state[1], items)]

    # It takes only the true number of steps, so the padding costs no time.
    empty = [jnp.zeros(at.sizes.bounds(result.shape), result.dtype) for result in results[carried:]]
    carry, ys = lax.fori_loop(np.int32(0), count, visit, (first, empty))
    return carry + ys
