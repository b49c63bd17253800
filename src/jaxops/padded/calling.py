"""The two ways to run a trace padded: a whole program, or one differentiable step within a larger trace."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxops.padded.derived import Directions, with_derivative, with_slopes
from jaxops.padded.evaluate import Evaluator
from jaxops.padded.site import Array, NoRule
from jaxops.padded.sizes import Range, Sizes, as_tuple, is_symbolic, value_of

# What JAX raises where it cannot work with a symbolic size.
_NEEDS_NUMBERS = (jax.errors.InconclusiveDimensionOperation, NotImplementedError, TypeError)


class Symbols(NamedTuple):
    """Those with which something is being traced, to be padded afterwards."""

    scope: Any
    ranges: Mapping[str, Range]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = ENCLOSING.set(self)
        try:
            yield
        finally:
            ENCLOSING.reset(token)


ENCLOSING = contextvars.ContextVar[Symbols | None]("jaxops_symbols", default=None)


@jax.tree_util.register_static
class TrueShapes:
    """The shape of each array of a result, in terms of the symbols."""

    def __init__(self, shapes: Sequence[Sequence[Any]]) -> None:
        # None for an array whose shape is fixed.
        self.expressions = [as_tuple(shape) if any(map(is_symbolic, shape)) else None for shape in shapes]

    def trimmed(self, index: int, array: Any, sizes: Mapping[str, int]) -> Any:
        """One array without its padding. If it had any, it is a NumPy view, since slicing would compile."""
        if (expression := self.expressions[index]) is None:
            return array
        return np.asarray(array)[tuple(map(slice, value_of(expression, sizes)))]


class Trace:
    """`function(*arrays)`, traced with symbolic sizes. Any differentiation belongs inside the function.

    arrays: they give the dtypes, and the shapes that are fixed.
    shapes: the true shape of each, such as "b, n + 1, 64", or None if it has no padding.
    ranges: what each symbol may be, which is at least 1.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Sequence[Array],
        shapes: Sequence[str | None],
        ranges: Mapping[str, Range],
    ) -> None:
        limits = [
            f"{name} {test}" for name, (low, high) in ranges.items() for test in (f">= {low}", f"<= {high}")
        ]
        scope = jax.export.SymbolicScope(limits)
        like = [
            array
            if shape is None
            else jax.ShapeDtypeStruct(
                jax.export.symbolic_shape(shape, scope=scope), jax.dtypes.canonicalize_dtype(array.dtype)
            )
            for array, shape in zip(arrays, shapes)
        ]
        with Symbols(scope, ranges).active():
            self.jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*like)
        leaves, self._structure = jax.tree.flatten(result)
        self._shapes = TrueShapes([leaf.shape for leaf in leaves])

    def __call__(
        self, arrays: Sequence[Array], ranges: Mapping[str, Range], sizes: Sequence[Array] | Array
    ) -> tuple[Any, TrueShapes]:
        """The result with its arrays padded, and their true shapes. Call it under `jax.jit`.

        arrays: each is padded to the largest shape that the ranges allow.
        ranges, sizes: what each symbol may be, within what it was traced for, and what each is now.
        """
        evaluate = Evaluator(Sizes(ranges, {name: sizes[at] for at, name in enumerate(ranges)}))
        return jax.tree.unflatten(self._structure, evaluate(self.jaxpr, arrays)), self._shapes


def step(
    jaxpr: Any, arrays: Sequence[Any], ranges: Mapping[str, Range], sizes: Mapping[str, Array]
) -> list[Array]:
    """A trace's results on padded arrays, in a form that any transform of JAX can go through.

    Its derivative is the padded form of the trace's own, so that custom rules within the trace still hold.
    Where JAX has none for symbolic sizes, and there is no such rule, it is that of the padded form.

    sizes: the values of the symbols, but for those that the trace itself defines.
    """
    inner, count = jaxpr.jaxpr, len(jaxpr.consts)
    operands, names = [*jaxpr.consts, *arrays], list(sizes)
    traced = [at for at, x in enumerate(operands) if at >= count or isinstance(x, jax.core.Tracer)]
    fixed = [None if at in traced else x for at, x in enumerate(operands)]
    avals = [var.aval for var in (*inner.constvars, *inner.invars)]

    def split(given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The constants and the arguments."""
        replaced = dict(zip(traced, given))
        whole = [replaced.get(at, x) for at, x in enumerate(fixed)]
        return whole[:count], whole[count:]

    def padded(given: list[Array], reversible: bool = False) -> list[Array]:
        consts, args = split(given)
        return evaluator(given, reversible)(jaxpr, args, consts)

    def evaluator(given: list[Array], reversible: bool) -> Evaluator:
        return Evaluator(Sizes(ranges, dict(zip(names, given[len(traced) :]))), reversible)

    def exact(given: list[Array]) -> list[Array]:
        consts, args = split(given)
        return jax.core.eval_jaxpr(inner, consts, *args)

    def derivative(given: list[Array], directions: Directions) -> list[Array]:
        like = [jax.ShapeDtypeStruct(avals[at].shape, avals[at].dtype) for at in traced]
        try:
            both = jax.make_jaxpr(functools.partial(with_slopes, exact))(
                like, {at: like[at] for at in directions}
            )
        except _NEEDS_NUMBERS as error:
            if _has_custom_rule(inner):
                raise NoRule(f"a derivative needs exact sizes: {str(error).splitlines()[0]}") from error
            return with_slopes(functools.partial(padded, reversible=True), given, directions)
        return evaluator(given, True)(both, [*given[: len(traced)], *directions.values()])

    given = [*(operands[at] for at in traced), *sizes.values()]
    return with_derivative(padded, derivative, given, jaxpr.out_avals)


def _has_custom_rule(jaxpr: Any) -> bool:
    return any(
        each.primitive.name.startswith(("custom_jvp", "custom_vjp", "call_hi"))
        or any(map(_has_custom_rule, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )
