"""Applies a kernel: groups its inputs, supplies its attributes, types its results and names its errors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import errors, limits
from jaxops.kernels import bounded_calls, matching, run_time_sizes, size_arithmetic
from jaxops.kernels.bounded import Bounded, is_padded
from jaxops.kernels.context import Context, NeedsHost
from jaxops.kernels.failures import located
from jaxops.kernels.registry import SUPPLIED, Kernel, NumPyLike, Result, Role, is_custom, mentions
from jaxops.kernels.symbols import Sizes, has_symbols, tensor_of
from jaxops.kernels.traits import Trait
from jaxops.kernels.values import (
    Array,
    Cell,
    Resource,
    Snapshot,
    Value,
    Variant,
    boxed,
    device_dtype,
    is_traced,
    to_device,
    to_host,
    unboxed,
)
from jaxops.padded import watched
from jaxops.schema import attrs as attr_values
from jaxops.schema import dtypes, opdefs, tensors
from jaxops.schema.dtypes import DType

# In a trace, known arrays with more elements are left to the device, unless a Static input needs them.
SMALL = 1024

_ARRAYS = frozenset([np.ndarray])
_NO_ARRAY = np.dtype([])  # the type of none that a kernel gives


@contextlib.contextmanager
def exact_now(wide: bool) -> Iterator[None]:
    """Compute on concrete values at once, in 64 bits if `wide`, even inside the caller's trace."""
    with jax.enable_x64(True) if wide else contextlib.nullcontext(), jax.ensure_compile_time_eval():
        yield


def _as_asked(value: Any, attr_type: str, annotation: Any, on_device: bool) -> Any:
    """An attribute in the form that the kernel's parameter asks for."""
    if attr_type.startswith("list("):
        return tuple(_as_asked(item, attr_type[5:-1], annotation, on_device) for item in value)
    if attr_type == "string" and mentions(annotation, bytes):
        return attr_values.to_bytes(value)
    if attr_type == "type" and not mentions(annotation, DType):
        return device_dtype(value.numpy) if on_device and value.is_wide else value.numpy
    return value


class Call:
    """A kernel bound to one node's name and attributes."""

    def __init__(self, kernel: Kernel, attrs: opdefs.Attrs, name: str | None = None) -> None:
        spec = opdefs.get(kernel.op)
        self.kernel, self.attrs, self.name, self.spec = kernel, attrs, name, spec
        self.label = kernel.op  # what messages call the op
        self.input_dtypes = spec.input_dtypes(attrs)
        self.output_dtypes = spec.output_dtypes(attrs)
        self.inputs = [given for port, given in zip(spec.inputs, kernel.inputs) for _ in port.dtypes(attrs)]
        self.spans = opdefs.port_spans(spec.inputs, attrs)
        self.owned = kernel.owns(name or _eager_name(spec, attrs), attrs) if kernel.owns else None
        self.host = kernel.host(attrs) if callable(kernel.host) else kernel.host
        self.numpy_capable = bool(self.host) or kernel.numpy_capable
        self.wide = any(dtype.is_wide for dtype in self.input_dtypes + self.output_dtypes)

        self.counts_a_longest_row = False  # a Where of a sequence mask that is as wide as its longest row
        self.device: Call | None = None  # what a trace uses where this one needs values; a pass sets it
        self.when_full: Call | None = None  # and what it uses if it may guess (see `sparse/when_full`)

        self._constant: list[Value] | None = None

    @functools.cached_property
    def port_names(self) -> list[str]:
        return [port.name for port in self.spec.inputs for _ in port.dtypes(self.attrs)]

    @functools.cached_property
    def on_arrays(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        """A shortcut for the host's commonest case, a NumPy kernel on NumPy arrays.

        The caller silences NumPy's warnings, and names the node in an error.
        """
        asked, types = self.kernel.keywords, (*self.input_dtypes, *self.output_dtypes)
        if not self.numpy_capable or self.kernel.forwards or self.kernel.op == "Const":
            return None
        if {"cell", "store", "node"} & asked.keys() or any(given.kind for given in self.inputs):
            return None
        if dtypes.variant in types or dtypes.resource in types:
            return None
        return self._bound(None)

    def on_resources(self, context: Context) -> Callable[[Sequence[Value]], list[Value]] | None:
        """The same for a host or light kernel with a resource, such as a table or a list, in one store."""
        ports = zip(self.inputs, self.input_dtypes)
        if any(not given.kind and dtype in (dtypes.variant, dtypes.resource) for given, dtype in ports):
            return None
        is_plain = (
            not self.kernel.forwards and "cell" not in self.kernel.keywords and self.kernel.op != "Const"
        )
        return self._bound(context) if is_plain and (self.host or self.kernel.light) else None

    def _bound(self, context: Context | None) -> Callable[[Sequence[Value]], list[Value]]:
        function = functools.partial(self.kernel.function, **self._keywords(context, np))
        is_flat = all(type(span) is int for span in self.spans)
        has_one = [port.is_list for port in self.spec.outputs] == [False]
        types = [
            dtype.numpy if dtype.is_numeric or dtype is dtypes.string else _NO_ARRAY
            for dtype in self.output_dtypes
        ]
        scalar_type = types[0].type if has_one and self.output_dtypes[0].is_numeric else None

        def call(inputs: Sequence[Value]) -> list[Value]:
            result = function(*(inputs if is_flat else [list(inputs)[span] for span in self.spans]))
            if has_one and type(result) is scalar_type:
                return [np.asarray(result)]
            results: list[Any] = [result] if has_one else self._flat(result)
            for at, value in enumerate(results):
                if (
                    type(value) is not np.ndarray
                    or value.dtype != types[at]
                    or value.nbytes > limits.TENSOR_BYTES
                ):
                    results[at] = to_host(as_output(value, self.output_dtypes[at]))
            return results

        return call

    def __call__(self, context: Context, inputs: Sequence[Value], fold: bool = False) -> list[Value]:
        """The node's flat outputs. With `fold`, they are known if no input is traced."""
        context.node, context.op_type = self.name, self.label
        if self._constant is not None:
            return self._constant
        try:
            if context.on_host and self.on_arrays and _ARRAYS.issuperset(map(type, inputs)):
                with np.errstate(all="ignore"):
                    return self.on_arrays(inputs)
            call = self.device if self.device and self._needs_device_form(context, inputs) else self
            if context.bounded and Bounded in map(type, inputs) and not self.kernel.forwards:
                return bounded_calls.applied(call, inputs, context)
            if self.when_full and call is self.device and context.guesses_full:
                call, context.guessed_full = self.when_full, True
            try:
                return call.plainly(context, inputs, fold)
            except run_time_sizes.NeedsBounds:
                return run_time_sizes.apply(functools.partial(call.plainly, context), inputs, context)
        except Exception as error:
            raise located(error, self.name, self.label, inputs)  # noqa: B904 (it sets the cause)

    def _needs_device_form(self, context: Context, inputs: Sequence[Any]) -> bool:
        """Whether this kernel would need the value of an input that is run-time data."""
        needed = [x for x, given in zip(inputs, self.inputs) if self.host or given.role is Role.STATIC]
        needed = [x.content if type(x) is Cell else x for x in needed]
        sizes = (Sizes, Bounded) if self.host else (Bounded,) if self.kernel.light else ()
        return context.bounded and any(is_traced(x) or is_padded(x) or type(x) in sizes for x in needed)

    def on_numbers(self, context: Context, inputs: list[Any]) -> list[Any]:
        """For an op that only moves elements: where it puts these, which are the numbers of others."""
        return self._flat(self._invoke(context, inputs, np))

    def plainly(self, context: Context, inputs: Sequence[Any], fold: bool = False) -> list[Any]:
        """As a call, but with no regard for sizes that depend on data."""
        try:
            values = [self._unwrapped(index, value) for index, value in enumerate(inputs)]
            if self.kernel.op == "Const":
                self._constant = self._known(context, values)
                return self._constant
            if self.kernel.forwards:
                return self._flat(self._invoke(context, values, np))
            if not context.on_host and any(map(has_symbols, values)):
                return self._with_symbols(context, values)
            if self.kernel.light and not context.on_host:
                return self._typed(self._invoke(context, values, np))
            if self.kernel.light and any(isinstance(value, Variant) for value in values):
                return self._known(context, values)  # which spares a walk over all the items of a list
            data = [
                value.content if isinstance(value, Cell) else value
                for value, given in zip(values, self.inputs)
                if given.role is not Role.SHAPED
            ]
            fold = fold or dtypes.string in self.input_dtypes  # the other inputs come to the strings
            if self.host or (fold and not any(map(is_traced, jax.tree.leaves(data)))):
                return self._known(context, values)
            if self.numpy_capable and self._stays_known(context, data):
                return self._known(context, values)
            values = [
                to_device(value) if given.role is Role.DATA else value
                for value, given in zip(values, self.inputs)
            ]
            return self._typed(self._invoke(context, values, jnp))
        except run_time_sizes.NeedsBounds:
            raise
        except Exception as error:
            raise located(error, self.name, self.label, inputs)  # noqa: B904 (it sets the cause)

    def _unwrapped(self, index: int, value: Value) -> Value:
        role, kind = self.inputs[index]
        if kind is not None:
            value = unboxed(value)
            if isinstance(value, np.ndarray) and self.input_dtypes[index] is dtypes.string:
                raise errors.NotFoundError(f"there is no {kind.__name__} with the handle {value.tolist()}")
            if isinstance(value, Resource) and issubclass(kind, Snapshot):
                value = value.snapshot()
            if not isinstance(value, kind):
                found = type(value).__name__ if isinstance(value, Resource | Variant) else "tensor"
                raise errors.InvalidArgumentError(f"input {index} is a {found}, expected a {kind.__name__}")
            return value
        if self.kernel.forwards:
            return value
        if type(value) is Cell and self.input_dtypes[index] is not dtypes.resource:
            if value.content is None and self.spec.proto.allows_uninitialized_input:
                return np.zeros(0, self.input_dtypes[index].numpy)  # as in TensorFlow
            value = value.value  # a reference variable is read when its consumer runs
        if role is Role.STATIC:
            if is_traced(value):
                port = self.port_names[index]
                raise NeedsHost(
                    f"its input {port!r} must be known at trace time, but is computed at run time"
                )
            return value if type(value) is Sizes else to_host(value)
        if type(value) is Bounded:
            return value
        return boxed(value) if role is Role.SHAPED or "xp" in self.kernel.keywords else value

    def _with_symbols(self, context: Context, values: list[Value]) -> list[Value]:
        """The outputs, where some inputs hold symbolic sizes or have them in their shapes."""
        if self.host:
            return self._known(context, values)
        if any(type(value) is Sizes for value in values) and (found := self._on_sizes(context, values)):
            return found
        as_is = [
            taken
            for port, taken in zip(self.spec.inputs, self.kernel.takes_sizes)
            for _ in port.dtypes(self.attrs)
        ]
        for index, (value, (role, _)) in enumerate(zip(values, self.inputs)):
            if type(value) is not Sizes:
                values[index] = to_device(value) if role is Role.DATA and not self.kernel.light else value
            elif role is Role.STATIC and not as_is[index]:
                values[index] = value.entries
            elif role is not Role.SHAPED and not as_is[index]:
                values[index] = to_device(value)
        if Trait.ELEMENTWISE in self.kernel.traits and len(values) > 1:
            must = self.attrs.get("incompatible_shape_error", True)
            values = [*matching.broadcastable(cast(list[Array], values), must=must)]

        def invoke(values: list[Value]) -> Result:
            return self._invoke(context, values, np if self.kernel.light else jnp)

        # A user's kernel was not written with symbols in mind, and may ask whether a size equals a number.
        return self._typed((watched(invoke) if is_custom(self.kernel.op) else invoke)(values))

    def _on_sizes(self, context: Context, values: list[Value]) -> list[Value] | None:
        """The outputs of shape arithmetic, if they can stay known."""
        rule, traits = self.kernel.on_sizes, self.kernel.traits
        if rule and Trait.REDUCES in traits:
            return size_arithmetic.reduced(rule, values[0], values[1], self.attrs["keep_dims"])
        if rule:
            return size_arithmetic.mapped(rule, values, self.output_dtypes[0].numpy)
        if Trait.MOVES not in traits or not self.output_dtypes:
            return None
        return size_arithmetic.moved(
            functools.partial(self.on_numbers, context),
            values,
            self.kernel.moved_inputs(self.attrs),
            self.output_dtypes[0].numpy,
        )

    def _stays_known(self, context: Context, data: list[Value]) -> bool:
        if any(isinstance(value, jax.Array) for value in data):
            return False
        if context.tracing and all(dtype.is_numeric for dtype in self.input_dtypes):
            return all(getattr(value, "size", 0) <= SMALL for value in data)
        return True

    def _known(self, context: Context, values: list[Value]) -> list[Value]:
        values = [v if given.role is Role.SHAPED else to_host(v) for v, given in zip(values, self.inputs)]
        exactly = contextlib.nullcontext() if context.on_host else exact_now(self.wide)
        if self.host or self.kernel.light:
            with exactly, np.errstate(all="ignore"):
                return [to_host(value) for value in self._typed(self._invoke(context, values, np))]
        if self.numpy_capable:
            with np.errstate(all="ignore"):
                return self._typed(self._invoke(context, values, np))
        with exactly:
            values = [to_device(v) if given.role is Role.DATA else v for v, given in zip(values, self.inputs)]
            results = self._typed(self._invoke(context, values, jnp))
            return [value if is_traced(value) else to_host(value) for value in results]

    def _invoke(self, context: Context, values: list[Value], xp: NumPyLike) -> Result:
        return self.kernel.function(*[values[span] for span in self.spans], **self._keywords(context, xp))

    def _attributes(self, on_device: bool) -> dict[str, Any]:
        return {
            name: _as_asked(self.attrs[name], self.spec.attrs[name].type, annotation, on_device)
            for name, annotation in self.kernel.keywords.items()
            if name in self.attrs or name not in SUPPLIED
        }

    @functools.cached_property
    def _attributes_on_host(self) -> dict[str, Any]:
        return self._attributes(on_device=False)

    def _keywords(self, context: Context | None, xp: NumPyLike) -> dict[str, Any]:
        keywords = self._attributes(on_device=True) if xp is jnp else dict(self._attributes_on_host)
        for name in self.kernel.keywords.keys() - keywords.keys():
            if name == "cell":
                assert context is not None and self.owned is not None
                keywords[name] = context.cells.get(self.owned.name) or context.store.cell(self.owned)
            elif name == "node":
                keywords[name] = self.name or _eager_name(self.spec, self.attrs)
            elif name == "store":
                assert context is not None
                keywords[name] = context.store
            else:
                keywords[name] = xp
        return keywords

    def _flat(self, result: Any) -> list[Value]:
        ports = self.spec.outputs
        groups = [result] if len(ports) == 1 else result if ports else []
        flat: list[Value] = []
        for port, group in zip(ports, groups):
            flat.extend(group if port.is_list else [group])
        if len(groups) != len(ports) or len(flat) != len(self.output_dtypes):
            raise errors.InvalidArgumentError(
                f"it gave {len(flat)} outputs, expected {len(self.output_dtypes)}"
            )
        return flat

    def _typed(self, result: Any) -> list[Value]:
        return [as_output(value, dtype) for value, dtype in zip(self._flat(result), self.output_dtypes)]


def as_output(value: Any, dtype: DType) -> Value:
    """A kernel's result as a value of the type that the OpDef declares."""
    if type(value) is np.ndarray and value.dtype == dtype.numpy and value.nbytes <= limits.TENSOR_BYTES:
        if value.ndim or dtype.is_numeric:
            return value
    elif isinstance(value, jax.Array):
        limits.check_tensor_size(value.shape, dtype.numpy.itemsize)
        wanted = device_dtype(dtype.numpy) if dtype.is_wide else dtype.numpy
        weak = getattr(value, "weak_type", False)
        return value if value.dtype == wanted and not weak else jax.lax.convert_element_type(value, wanted)
    if isinstance(value, Resource | Variant):
        return value
    if not dtype.is_numeric:
        array = tensors.object_array([value], ()) if isinstance(value, bytes) else np.asarray(value, object)
        limits.check_tensor_size(array.shape, array.itemsize)
        return array if dtype is dtypes.string else unboxed(array)
    array = value.entries if type(value) is Sizes else np.asarray(value)
    if array.dtype.kind == "O":
        return tensor_of(array.flat, array.shape, dtype.numpy)
    limits.check_tensor_size(array.shape, dtype.numpy.itemsize)
    return array.astype(dtype.numpy, copy=False)


def _eager_name(spec: opdefs.OpSpec, attrs: opdefs.Attrs) -> str:
    """Eager calls with the same attributes share their state, as they share a kernel in TensorFlow."""
    return f"{spec.name}{list(attrs.values())}"
