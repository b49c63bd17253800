"""Writes the type stubs of the modules whose contents are derived from the schema at run time."""

import re
from collections.abc import Iterator
from typing import Any

from jaxops.schema import math_functions, messages, opdefs, proto_builders, signatures
from jaxops.schema.opdefs import Attr, OpSpec, Port
from jaxops.schema.signatures import python_name

# Ops are called Any, Range, abs and so on, so whatever the stubs import has a private name.
_HEADER = """\
# Written by the build, from the OpDefs.
import typing as _t
from collections.abc import Callable as _Callable, Sequence as _Sequence
"""
_ATTR_TYPES = {
    "string": "str | bytes",
    "int": "_t.SupportsIndex",
    "float": "_t.SupportsFloat",
    "bool": "bool",
    "shape": "_Sequence[int | None] | None",
    "func": "str | _Callable[..., _t.Any]",
}


def _attr_type(attr: Attr) -> str:
    is_list = attr.type.startswith("list(")
    item = _ATTR_TYPES.get(attr.type[5:-1] if is_list else attr.type, "_t.Any")
    return f"_Sequence[{item}]" if is_list else item


def _input(port: Port) -> str:
    return f"{python_name(port.name)}: {'_Sequence[_t.Any]' if port.is_list else '_t.Any'}"


def _attr(attr: Attr) -> str:
    return f"{python_name(attr.name)}: {_attr_type(attr)}{'' if attr.required else ' = ...'}"


def _doc(spec: OpSpec) -> str:
    return f"    {signatures.docstring(spec)!r}"


def _builders(spec: OpSpec) -> Iterator[str]:
    op, parameters = spec.name, [*map(_input, spec.inputs), "scope: _Scope | None = None"]
    yield f"class {op}(_Builder):\n{_doc(spec)}"
    for name, attr in spec.attrs.items():
        yield f"    def {python_name(name)}(self, value: {_attr_type(attr)}) -> _t.Self: ..."
    yield f"    def build(self, {', '.join(parameters)}) -> _Op: ..."
    yield f"    def build_instance(self, {', '.join(parameters)}) -> {op}Inst: ..."
    yield f"class {op}Inst(_Instance):\n    'A {op} node.'"
    for port in spec.inputs + spec.outputs:
        result = "_Outputs" if port.is_list else "_Output"
        yield f"    def {python_name(port.name)}(self) -> {result}: ..."
    attrs = [*map(_attr, signatures.settable_attrs(spec))]
    parameters += ["*", *attrs] if attrs else []
    yield f"def {signatures.function_names(op)[0]}({', '.join(parameters)}) -> _Op:\n{_doc(spec)}"


def _ops() -> Iterator[str]:
    yield "from jaxops.graph import Op as _Op, Output as _Output, Scope as _Scope"
    yield "from jaxops.graph.builders import Builder as _Builder, Instance as _Instance"
    for helper in ("cond", "function", "switch_case", "while_loop"):
        yield f"from jaxops.graph.functions import {helper} as {helper}"
    yield "_Outputs: _t.TypeAlias = list[_Output]"
    yield "def constant(value: _t.Any, scope: _Scope, dtype: _t.Any = None) -> _Op: ..."
    names = {op: signatures.function_names(op) for op in opdefs.names()}
    for op in names:
        yield from _builders(opdefs.get(op))
    firsts = {first for first, *_ in names.values()}
    aliases = {other: first for first, *others in names.values() for other in others if other not in firsts}
    for alias, name in (aliases | signatures.DEPRECATED_ALIASES).items():
        yield f"{alias} = {name}"


def _function(name: str, op: str, shown: list[str] | None = None, extra: str = "") -> str:
    """`shown` are the parameters' names, where they differ from the OpDef's."""
    spec = opdefs.get(op)
    declared = {python_name(port.name): _input(port) for port in spec.inputs}
    declared |= {python_name(attr.name): _attr(attr) for attr in spec.attrs.values()}
    own = list(signatures.signature(spec).parameters)
    parameters = [
        new + declared.get(old, "name: str | None = None").removeprefix(old)
        for old, new in zip(own, shown or own)
    ]
    return f"def {name}({', '.join(parameters)}{extra}) -> _t.Any:\n{_doc(spec)}"


def _raw_ops() -> Iterator[str]:
    for op in opdefs.names():
        spec = opdefs.get(op)
        inferred = [f", {name}: _t.Any = ..." for name in sorted(spec.inferred_attrs)]
        yield _function(op, op, extra="".join([", *", *inferred]) if inferred else "")


def _gen_math_ops() -> Iterator[str]:
    yield "def compare_and_bitpack(input: _t.Any, threshold: _t.Any, name: str | None = None) -> _t.Any: ..."
    for name, op in math_functions.functions().items():
        yield _function(name, op, list(math_functions.signature(op).parameters))
    for name in [*math_functions.functions(), "compare_and_bitpack"]:
        yield from (f"{name}{suffix} = {name}" for suffix in ("_dyn", "_fn"))
        yield from (f"{name}_eager_fallback{end}: _Callable[..., _t.Any]" for end in ("", "_dyn", "_fn"))


def _message(descriptor: Any) -> Iterator[str]:
    def line(method: proto_builders.Method) -> str:
        # The stub declares OpDef, what is nested in it, and OpDeprecation. Other messages stay untyped.
        result = re.sub(r"\b(AttrValue|FullTypeDef|ResourceHandleProto)[.\w]*", "Any", method.result)
        return f"def {method.name}({', '.join(filter(None, ['self', method.parameters]))}) -> {result}: ..."

    name = descriptor.full_name.removeprefix("tensorflow.")
    methods = [method for field in descriptor.fields for method in proto_builders.methods(field)]
    builder = [*map(line, methods), *(f"def {m}(self) -> {name}: ..." for m in ("build", "build_partial"))]
    members = [
        *(line(method) for method in methods if not method.changes),
        *(f"@property\n    def {field.name}(self) -> Any: ..." for field in descriptor.fields),
        f"@classmethod\n    def new_builder(cls) -> {name}.Builder: ...",
        f"def to_builder(self) -> {name}.Builder: ...",
        "class Builder(MessageBuilder):",
        *(f"    {text}" for text in builder),
        *(text.replace("\n", "\n    ") for inner in descriptor.nested_types for text in _message(inner)),
        *(["OpDeprecation = _OpDeprecation"] if name == "OpDef" else []),
    ]
    yield f"class {descriptor.name}(View):"
    yield from (f"    {text}" for text in members)


def _op_def() -> Iterator[str]:
    yield "from collections.abc import Iterable\nfrom typing import Any, Self"
    yield "from jaxops.schema.proto_builders import MessageBuilder, View"
    yield "def validate(proto: Any) -> None: ..."
    yield from _message(messages.OpDeprecation.DESCRIPTOR)
    yield "_OpDeprecation = OpDeprecation"
    yield from _message(messages.OpDef.DESCRIPTOR)


def stubs() -> dict[str, str]:
    """The text of each stub, by its path within the package."""
    parts = {
        "ops.pyi": _ops(),
        "raw_ops.pyi": _raw_ops(),
        "gen_math_ops.pyi": _gen_math_ops(),
        "schema/op_def.pyi": _op_def(),
    }
    return {path: _HEADER + "\n".join(lines) + "\n" for path, lines in parts.items()}
