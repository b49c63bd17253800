"""Chooses how a kernel is applied to `Bounded` inputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxops.errors import InvalidArgumentError, OpError
from jaxops.kernels import run_time_sizes
from jaxops.kernels.bounded import Bounded, is_padded, largest_shape, varying_axes
from jaxops.kernels.checks import check, require
from jaxops.kernels.context import Context, NeedsHost
from jaxops.kernels.failures import first_cause
from jaxops.kernels.matching import resized
from jaxops.kernels.registry import Role
from jaxops.kernels.symbols import Sizes, equal, has_symbols, is_symbolic, tensor_of
from jaxops.kernels.traits import Trait
from jaxops.kernels.values import PADDING_INDEX, Cell
from jaxops.padded.site import fitted
from jaxops.schema import dtypes

if TYPE_CHECKING:
    from jaxops.kernels.binder import Call

_LARGE_PRODUCT = 2**16  # padded elements of an operand


def applied(call: "Call", inputs: Sequence[Any], context: Context) -> list[Any]:
    if call.kernel.takes_bounded or _holds_tensors(call):
        return _as_they_are(call, inputs, context)
    if (rows := _as_skipped_rows(call, inputs)) is not None:
        return call.plainly(context, rows)
    if context.unproven and Trait.ELEMENTWISE in call.kernel.traits and not context.conditional:
        _prove_bounds(inputs, context)
    if Trait.PRODUCT in call.kernel.traits:
        most = max((math.prod(largest_shape(x)) for x in inputs if is_padded(x)), default=0)
        run_time_sizes.spare_the_cpu(most, _LARGE_PRODUCT)
    try:
        outputs = run_time_sizes.apply(functools.partial(call.plainly, context), inputs, context)
    except NeedsHost as error:
        for unified in _UNIFICATIONS if _is_about_shapes(error) else ():
            try:
                return run_time_sizes.apply(functools.partial(unified, call, context), inputs, context)
            except (NeedsHost, InvalidArgumentError) as other:
                if isinstance(first_cause(other), run_time_sizes.Unbounded):
                    raise  # the sizes fit now, so this is what the user has to hear
        raise
    if call.counts_a_longest_row and is_padded(inputs[0]) and is_padded(outputs[0]):
        # What bounds the number of a sequence mask's true elements also bounds its width.
        for value in inputs[0].values:
            if waiting := context.unproven.pop(id(value), None):
                context.unproven[id(outputs[0].values[0])] = waiting[0], outputs[0].values[0]
    return outputs


def _prove_bounds(inputs: Sequence[Any], context: Context) -> None:
    """`x * sequence_mask(lengths)` is an error if the mask is longer than x, so x's length bounds it."""
    for tensor in filter(is_padded, inputs):
        for axis in range(-tensor.ndim, 0):
            met = [x.shape[axis] for x in inputs if x.ndim >= -axis and type(x.shape[axis]) is int]
            for number, value in enumerate(tensor.values):
                if any(1 < size <= (context.provisional or 0) for size in met) and tensor.is_symbol(
                    axis, number
                ):
                    context.unproven.pop(id(value), None)


def _is_about_shapes(error: BaseException) -> bool:
    """Whether the kernel refused its inputs' shapes, and did not merely fail to decide something."""
    error = first_cause(error)
    return type(error) is InvalidArgumentError or (
        type(error) in (TypeError, ValueError) and "shapes" in str(error)
    )


def _with_one_symbol(call: "Call", context: Context, values: list[Any], leading: bool) -> list[Any]:
    """Two sizes that a kernel wants equal may have separate symbols, as after two calls of `boolean_mask`.

    They are taken as equal, under a run-time check: those of the leading axes, or else axis by axis.
    """
    shapes = {
        at: x.entries.ravel() if type(x) is Sizes else x.shape
        for at, x in enumerate(values)
        if has_symbols(x)
    }
    sizes = dict.fromkeys(size for shape in shapes.values() for size in shape if is_symbolic(size))
    apart = {size: len(sizes) + 1 - at for at, size in enumerate(sizes)}
    _require_refusal(call, context, values, {at: [apart.get(n, n) for n in x] for at, x in shapes.items()})
    chosen, wanted = dict[int, Any](), dict[int, list[Any]]()
    for at, shape in shapes.items():
        wanted[at] = same = list(shape)
        for axis, size in enumerate(same[:1] if leading else same):
            if is_symbolic(size):
                same[axis] = chosen.setdefault(axis, size)
                require(equal(size, same[axis]), "its inputs differ in a size that depends on data")
    return call.plainly(context, _with_shapes(values, wanted))


def _with_fixed_size(call: "Call", context: Context, values: list[Any]) -> list[Any]:
    """Likewise for a size that a kernel wants equal to a fixed one, on the same axis of another input."""
    arrays = {at: x for at, x in enumerate(values) if isinstance(x, jax.Array | np.ndarray) and x.ndim}
    sizes = [(n, axis) for x in arrays.values() for axis, n in enumerate(x.shape) if not is_symbolic(n)]
    fixed = {axis: n for n, axis in sorted(sizes) if n}  # the largest, since a 1 may broadcast
    met = {
        n: fixed[axis]
        for x in arrays.values()
        for axis, n in enumerate(x.shape)
        if is_symbolic(n) and axis in fixed
    }

    def shapes(extra: int) -> dict[int, list[Any]]:
        return {at: [met[n] + extra if n in met else n for n in x.shape] for at, x in arrays.items()}

    _require_refusal(call, context, values, shapes(1))
    for size, number in met.items():
        require(equal(size, number), f"a size that depends on data must be {number}")
    return call.plainly(context, _with_shapes(values, shapes(0)))


def _with_shapes(values: list[Any], shapes: dict[int, list[Any]]) -> list[Any]:
    """For a tensor of sizes, the shape is its entries."""

    def changed(x: Any, shape: list[Any]) -> Any:
        return tensor_of(shape, x.shape, x.dtype) if type(x) is Sizes else resized(x, shape)

    return [changed(x, shapes[at]) if at in shapes else x for at, x in enumerate(values)]


def _require_refusal(call: "Call", context: Context, values: list[Any], shapes: dict[int, list[Any]]) -> None:
    """Sizes may be taken as equal only if the kernel refuses these shapes, in which they differ."""

    def attempt() -> None:
        with context.rehearsal():
            call.plainly(context, _with_shapes(values, shapes))

    try:
        jax.eval_shape(attempt)
    except InvalidArgumentError:
        return
    raise NeedsHost("it takes other sizes too, so they need not be equal")


_UNIFICATIONS: list[Callable[..., list[Any]]] = [
    functools.partial(_with_one_symbol, leading=True),
    functools.partial(_with_one_symbol, leading=False),
    _with_fixed_size,
]


def _holds_tensors(call: "Call") -> bool:
    """Whether it is an op on a list, a stack or an optional, which take any pytree as an item."""
    takes_one = any(given.kind not in (None, Cell) for given in call.inputs)
    makes_one = dtypes.variant in call.output_dtypes or call.kernel.op.startswith(("TensorArray", "Stack"))
    return call.kernel.light and (takes_one or makes_one)


def _as_they_are(call: "Call", inputs: Sequence[Any], context: Context) -> list[Any]:
    values = [
        value.as_data()
        if type(value) is Bounded and given.role is Role.OFFSET and port != "element_shape"
        else value
        for value, given, port in zip(inputs, call.inputs, call.port_names)
    ]
    try:
        return call.plainly(context, values)
    except (OpError, AttributeError, TypeError, ValueError) as error:
        if isinstance(error, NeedsHost):
            raise
        raise NeedsHost("it cannot take this tensor, whose size depends on data") from error


def _as_skipped_rows(call: "Call", inputs: Sequence[Any]) -> list[Any] | None:
    """For an update of some rows of a variable, the padding becomes rows to skip.

    The table then stays out of the padded trace, where a stage could not see that only those rows change.
    """
    ports = call.port_names
    if "indices" not in ports or not any(given.role is Role.WRITE for given in call.inputs):
        return None
    indices = inputs[ports.index("indices")]
    rows = {at: x for at, x in enumerate(inputs) if type(x) is Bounded or ports[at] in ("updates", "grad")}
    if not is_padded(indices) or not all(is_padded(x) and varying_axes(x) == [0] for x in rows.values()):
        return None
    values, count = list(inputs), indices.sizes()[0]
    for at, x in rows.items():
        check(x.sizes()[0] == count, "there are {} indices for {} rows", count, x.sizes()[0])
        array = x.filled(PADDING_INDEX if x is indices else 0)
        values[at] = fitted(array, (indices.array.shape[0], *array.shape[1:]))
    return values
