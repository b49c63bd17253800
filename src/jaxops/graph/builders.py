"""The builder class, instance class and function of an op, derived from its OpDef."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from jaxops.errors import InvalidArgumentError
from jaxops.graph.nodes import add_node
from jaxops.graph.op import Op
from jaxops.graph.output import Output
from jaxops.graph.scope import Scope, as_op, scope_for
from jaxops.schema import opdefs, signatures
from jaxops.schema.names import suggest
from jaxops.schema.opdefs import OpSpec
from jaxops.schema.signatures import python_name

_MODULE = "jaxops.ops"
_Parameter = inspect.Parameter


class Builder:
    """Collects a node's attributes and control inputs. It may build any number of nodes."""

    _spec: ClassVar[OpSpec]

    def __init__(self) -> None:
        self._attrs: dict[str, Any] = {}
        self._control: list[Op] = []

    @classmethod
    def new(cls) -> Self:
        return cls()

    def add_control_input(self, op: Op | Output) -> Self:
        """Make the node wait for another."""
        self._control.append(as_op(op))
        return self

    def _node(self, inputs: Sequence[Any], scope: Scope | None) -> Op:
        scope = scope_for([*inputs, *self._control], scope)
        if self._control:
            scope = scope.with_control_dependencies(self._control)
        return add_node(scope, self._spec, inputs, self._attrs)

    def _mistyped(self, name: str) -> Any:
        hint = suggest(name, [known for known in dir(self) if known[0] != "_"])
        raise AttributeError(f"{self._spec.name} has no attribute {name!r}{hint}")


class Instance:
    """A node, with a method for each of its inputs and outputs."""

    _spec: ClassVar[OpSpec]

    def __init__(self, op: Op) -> None:
        if op.op_type != self._spec.name:
            raise InvalidArgumentError(f"it is no {self._spec.name} node", op.name, op.op_type)
        self.op = op

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.op.name!r}>"


def _described(function: Any, name: str, doc: str, parameters: Sequence[_Parameter] | None = None) -> Any:
    function.__name__, function.__qualname__ = name.rpartition(".")[2], name
    function.__doc__, function.__module__ = doc, _MODULE
    if parameters is not None:
        function.__signature__ = inspect.Signature(parameters)
    return function


def _parameters(spec: OpSpec) -> list[_Parameter]:
    inputs = [_Parameter(python_name(port.name), _Parameter.POSITIONAL_OR_KEYWORD) for port in spec.inputs]
    return [*inputs, _Parameter("scope", _Parameter.POSITIONAL_OR_KEYWORD, default=None)]


def _binder(spec: OpSpec) -> Callable[[tuple[Any, ...], dict[str, Any]], tuple[Sequence[Any], Any]]:
    """From a call's arguments to its inputs and scope."""
    signature, count = inspect.Signature(_parameters(spec)), len(spec.inputs)

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Any]:
        if kwargs or not count <= len(args) <= count + 1 or (count and isinstance(args[count - 1], Scope)):
            for name in kwargs.keys() - signature.parameters.keys():
                known = [*signature.parameters, *spec.attrs]
                raise TypeError(f"{spec.name} has no argument {name!r}{suggest(name, set(known) - {name})}")
            try:
                args = tuple(signature.bind(*args, **kwargs).arguments.values())
                if any(isinstance(arg, Scope) for arg in args[:count]):
                    raise TypeError("an input is missing")
            except TypeError as error:
                raise TypeError(f"{spec.name} takes {signature}: {error}") from None
        return args[:count], args[count] if len(args) > count else None

    return bind


def _setter(spec: OpSpec, attr: opdefs.Attr) -> Callable[..., Any]:
    def setter(self: Builder, value: Any) -> Builder:
        self._attrs[attr.name] = value
        return self

    setter.__annotations__ = {}
    return _described(setter, f"{spec.name}.{python_name(attr.name)}", signatures.describe_attr(attr))


@functools.cache
def builder_class(op: str) -> type[Builder]:
    spec = opdefs.get(op)
    bind, parameters = _binder(spec), [_Parameter("self", _Parameter.POSITIONAL_ONLY), *_parameters(spec)]

    def build(self: Builder, /, *args: Any, **kwargs: Any) -> Op:
        return self._node(*bind(args, kwargs))

    def build_instance(self: Builder, /, *args: Any, **kwargs: Any) -> Instance:
        return instance_class(op)(self._node(*bind(args, kwargs)))

    members = {
        **{python_name(name): _setter(spec, attr) for name, attr in spec.attrs.items()},
        "build": _described(build, f"{op}.build", "Add the node, and give its Op.", parameters),
        "build_instance": _described(
            build_instance, f"{op}.build_instance", f"Add the node, and give it as a {op}Inst.", parameters
        ),
        "__getattr__": Builder._mistyped,
    }
    return type(
        op,
        (Builder,),
        {**members, "_spec": spec, "__doc__": signatures.docstring(spec), "__module__": _MODULE},
    )


def _port_method(spec: OpSpec, side: str, index: int) -> Callable[..., Any]:
    ports = getattr(spec, side)

    def method(self: Instance) -> Any:
        return getattr(self.op, side)[opdefs.port_spans(ports, self.op._attrs)[index]]

    name = f"{spec.name}Inst.{python_name(ports[index].name)}"
    return _described(method, name, f"The {side[:-1]} {signatures.describe_port(ports[index])}.")


@functools.cache
def instance_class(op: str) -> type[Instance]:
    spec = opdefs.get(op)
    members = {
        python_name(port.name): _port_method(spec, side, index)
        for side in ("inputs", "outputs")
        for index, port in enumerate(getattr(spec, side))
    }
    doc = f"A {op} node, with a method for each input and output."
    return type(f"{op}Inst", (Instance,), {**members, "_spec": spec, "__doc__": doc, "__module__": _MODULE})


@functools.cache
def op_function(op: str) -> Callable[..., Op]:
    spec = opdefs.get(op)
    bind, attr_names = _binder(spec), {python_name(name): name for name in spec.attrs}

    def function(*args: Any, **kwargs: Any) -> Op:
        attrs = {attr_names[name]: kwargs.pop(name) for name in attr_names.keys() & kwargs.keys()}
        inputs, scope = bind(args, kwargs)
        return add_node(scope_for(inputs, scope), spec, inputs, attrs)

    keywords = [
        _Parameter(
            python_name(attr.name),
            _Parameter.KEYWORD_ONLY,
            default=_Parameter.empty if attr.required else attr.default,
        )
        for attr in signatures.settable_attrs(spec)
    ]
    name = signatures.function_names(op)[0]
    return _described(function, name, signatures.docstring(spec), _parameters(spec) + keywords)
