"""The one path by which a node is added to a graph."""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxops.errors import InvalidArgumentError, NotFoundError, OpError
from jaxops.graph.graph import Graph
from jaxops.graph.op import Op
from jaxops.graph.operators import Operators
from jaxops.graph.output import Output
from jaxops.graph.shapes import checked_shapes
from jaxops.schema import attrs as attr_values
from jaxops.schema import dtypes, opdefs, tensors
from jaxops.schema.attrs import FunctionName
from jaxops.schema.dtypes import DType
from jaxops.schema.inference import infer_attrs
from jaxops.schema.messages import Message
from jaxops.schema.names import suggest
from jaxops.schema.opdefs import OpSpec, Port

if TYPE_CHECKING:
    from jaxops.graph.scope import Scope

_serials = itertools.count()


def add_node(
    scope: "Scope",
    spec: OpSpec,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    shapes: Sequence[tensors.PartialShape] | None = None,
) -> Op:
    """A new node, given a value or list per input port. On an error the graph is as it was.

    shapes: those of its outputs, if the caller knows them.
    """
    graph = scope._target()
    size = len(graph._ops)
    name = graph._unique(scope._prefix + (scope._op_name or spec.name.lstrip("_")))
    try:
        if spec.function_attrs or spec.name == "Const":
            inputs, attrs = _prepared(scope, spec, inputs, attrs)
        flat, complete = infer_attrs(spec, inputs, attrs, firm_dtype)
        ports = [(port, dtype) for port in spec.inputs for dtype in port.dtypes(complete)]
        taken = [_input(scope, graph, name, value, *port) for value, port in zip(flat, ports)]
        op = _stored(scope, graph, name, spec, taken, complete)
        op._shapes = checked_shapes(op) if shapes is None else list(shapes)
    except BaseException as error:
        graph._truncate(size)
        if isinstance(error, OpError) and error.op_type is None:
            error.node, error.op_type = name, spec.name
        raise
    if spec.proto.HasField("deprecation"):
        explanation = spec.proto.deprecation.explanation
        warnings.warn(f"the op {spec.name} is deprecated. {explanation}", DeprecationWarning, stacklevel=3)
    return op


def firm_dtype(value: Any) -> DType | None:
    """The type of a graph's tensor, or of a list that holds one."""
    if isinstance(value, Operators):
        return value.dtype
    if isinstance(value, list | tuple):
        return next(filter(None, map(firm_dtype, value)), None)
    return None


def as_output(value: Any, scope: "Scope", dtype: DType | None = None) -> Output:
    """A value as a tensor: an Op's output 0, a variable's value, a packed list or a constant of `dtype`."""
    if isinstance(value, Operators):
        return value._output._used_in(scope, dtype)
    if firm_dtype(value) is not None:
        return scope._add("Pack", [value]).output()
    scope = scope.with_no_control_dependencies() if scope._control else scope
    return scope._add("Const", (), {"value": value, "dtype": dtype}).output()


def _prepared(
    scope: "Scope", spec: OpSpec, inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if spec.function_attrs:
        from jaxops.graph.functions import with_functions

        return with_functions(scope, spec, inputs, attrs)
    if "value" not in attrs:
        return inputs, attrs
    try:
        given = attrs.get("dtype")
        dtype = tensors.default_dtype(attrs["value"]) if given is None else dtypes.as_dtype(given)
        value = np.array(tensors.to_array(attrs["value"], dtype))  # the caller may change theirs
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(str(error)) from None
    value.flags.writeable = False
    return inputs, {**attrs, "value": value, "dtype": dtype}


def _input(scope: "Scope", graph: Graph, node: str, value: Any, port: Port, dtype: DType) -> Output:
    if isinstance(value, Operators):
        output = value._output._used_in(scope, dtype)
    else:
        try:
            output = as_output(value, scope._named(f"{node}/{port.name}"), dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {port.name!r}: {error.message}") from None
    output = graph._input(output)
    if output.dtype is not dtype:
        raise InvalidArgumentError(
            f"input {port.name!r} is {output.name!r} of type {output.dtype}, expected {dtype}"
        )
    if port.is_ref and not _is_ref(output):
        raise InvalidArgumentError(
            f"input {port.name!r} must be a reference variable, such as a VariableV2 outside any function"
        )
    return output


def _is_ref(output: Output) -> bool:
    spec, attrs = output.op._spec, output.op._attrs
    assert spec is not None
    return [port.is_ref for port in spec.outputs for _ in port.dtypes(attrs)][output.index]


@functools.lru_cache(maxsize=4096)
def _encoded(attr_type: str, value: Any) -> Message:
    return attr_values.encode(value, attr_type)


def _stored(
    scope: "Scope", graph: Graph, name: str, spec: OpSpec, inputs: list[Output], attrs: dict[str, Any]
) -> Op:
    control = [found for op in scope._control for found in graph._control(op)]
    names = [output.name if output.index else output.op.name for output in inputs]
    names += dict.fromkeys(f"^{op.name}" for op in control)
    for attr in spec.function_attrs if spec.name != opdefs.JAX_CALL else ():
        for function in attrs[attr] if isinstance(attrs[attr], tuple) else [attrs[attr]]:
            _require_function(graph, function)
    node = graph._writable().node.add(name=name, op=spec.name, input=names, device=scope._device)
    stored = node.attr
    for key, value in attrs.items():
        attr_type = spec.attrs[key].type
        if attr_type in ("type", "bool", "int", "string", "shape", "list(int)"):
            stored[key].CopyFrom(_encoded(attr_type, value))
        elif spec.name == "Const":
            stored[key].tensor.CopyFrom(tensors.tensor_to_proto(value, attrs["dtype"]))
        else:
            stored[key].CopyFrom(attr_values.encode(value, attr_type))
    op = graph._ops[name] = Op(graph, node)
    op._attrs, op._inputs, op._dtypes = attrs, inputs, spec.output_dtypes(attrs)
    op._scope, op._serial = scope, next(_serials)
    if control:
        graph._control_users = None
    return op


def _require_function(graph: Graph, function: FunctionName) -> None:
    name = function.name
    if name and graph._spec(name) is None:
        raise NotFoundError(f"the graph has no function {name!r}{suggest(name, graph._functions)}")
