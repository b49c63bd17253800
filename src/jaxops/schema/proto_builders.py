"""Immutable views of protobuf messages, and chainable builders for them, derived from their descriptors."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

from google.protobuf import text_format, unknown_fields
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as ProtoMessage

from jaxops.errors import InvalidArgumentError
from jaxops.schema import dtypes, messages
from jaxops.schema.messages import Message
from jaxops.schema.names import suggest


class Method(NamedTuple):
    """A method that a field gives rise to. Its parameters and result are written as in a stub."""

    name: str
    parameters: str
    result: str
    function: Callable[..., Any]
    changes: bool  # only a builder has it


class _Wrapper:
    _descriptor: ClassVar[Any]
    _view: ClassVar[type["View"]]
    _proto: Message

    @classmethod
    def _around(cls, proto: Message) -> Self:
        made = object.__new__(cls)
        made._proto = proto
        return made

    @classmethod
    def get_descriptor(cls) -> Any:
        return cls._descriptor

    def get_descriptor_for_type(self) -> Any:
        return self._descriptor

    def get_default_instance_for_type(self) -> Any:
        return self._view()

    def is_initialized(self) -> bool:
        """Always true, since no field is required. `build` does the real checks."""
        return self._proto.IsInitialized()

    def get_field(self, field: Any) -> Any:
        """The value of a field, given by name or descriptor."""
        found = self._field(field)
        return getattr(self, f"get_{found.name}{'_list' * _is_repeated(found)}")()

    def get_unknown_fields(self) -> Any:
        return unknown_fields.UnknownFieldSet(self._proto)

    def _field(self, field: Any) -> Any:
        name, fields = getattr(field, "name", field), self._descriptor.fields_by_name
        if name not in fields:
            raise InvalidArgumentError(
                f"{self._descriptor.name} has no field {name!r}{suggest(name, fields)}"
            )
        return fields[name]

    def _mistyped(self, name: str) -> Any:
        hint = "" if name.startswith("_") else suggest(name, [m for m in dir(self) if m[0] != "_"])
        raise AttributeError(f"{type(self).__qualname__} has no method {name!r}{hint}")

    def __str__(self) -> str:
        return text_format.MessageToString(self._proto)

    def __repr__(self) -> str:
        return f"<{type(self).__qualname__} {text_format.MessageToString(self._proto, as_one_line=True)}>"


class View(_Wrapper):
    """A message that cannot change."""

    def __init__(self) -> None:
        self._proto = _empty(self._descriptor)

    @classmethod
    def new_builder(cls) -> Any:
        return cls.Builder()  # type: ignore[attr-defined]

    @classmethod
    def parse_from(cls, source: Any) -> Self:
        """From text format, serialised bytes, or a message such as TensorFlow's own."""
        return cls._around(as_proto(source, cls._descriptor))

    def to_builder(self) -> Any:
        return self.new_builder().merge_from(self)

    def to_bytes(self) -> bytes:
        return self._proto.SerializeToString(deterministic=True)

    def _validate(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._proto == other._proto

    def __hash__(self) -> int:
        return hash(self.to_bytes())


class MessageBuilder(_Wrapper):
    """A message under construction. The methods that change it return it."""

    def __init__(self) -> None:
        self._proto = _empty(self._descriptor)

    def build(self) -> Any:
        """The message, checked."""
        built = self.build_partial()
        built._validate()
        return built

    def build_partial(self) -> Any:
        """The message, unchecked."""
        return self._view.parse_from(self)

    def clone(self) -> Self:
        return self._around(as_proto(self, self._descriptor))

    def clear(self) -> Self:
        self._proto.Clear()
        return self

    def merge_from(self, other: Any) -> Self:
        """Take the fields that are set in a message, builder, text or bytes. Repeated ones are appended."""
        self._proto.MergeFrom(as_proto(other, self._descriptor))
        return self

    def set_field(self, field: Any, value: Any) -> Self:
        found = self._field(field)
        if not _is_repeated(found):
            return getattr(self, f"set_{found.name}")(value)
        _replace(self._proto, found, [_converted(found, item) for item in value])
        return self

    def clear_field(self, field: Any) -> Self:
        self._proto.ClearField(self._field(field).name)
        return self

    def clear_oneof(self, oneof: Any) -> Self:
        self._proto.ClearField(getattr(oneof, "name", oneof))
        return self

    def add_repeated_field(self, field: Any, value: Any) -> Self:
        return getattr(self, f"add_{self._field(field).name}")(value)

    def set_repeated_field(self, field: Any, index: int, value: Any) -> Self:
        return getattr(self, f"set_{self._field(field).name}")(index, value)

    def merge_unknown_fields(self, data: bytes) -> Self:
        """Keep serialised fields that this version of the schema does not know."""
        unknown = as_proto(data, self._descriptor)
        for field, _ in unknown.ListFields():
            unknown.ClearField(field.name)
        self._proto.MergeFrom(unknown)
        return self

    def set_unknown_fields(self, data: bytes) -> Self:
        as_proto(data, self._descriptor)
        self._proto.DiscardUnknownFields()
        return self.merge_unknown_fields(data)


def _empty(descriptor: Any) -> Message:
    return messages.message_class(descriptor.full_name)()


def _is_repeated(field: Any) -> bool:
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED


def as_proto(source: Any, descriptor: Any) -> Message:
    """A new message from a view, a builder, a message of any pool, a dict, text format or bytes."""
    proto, source = _empty(descriptor), source._proto if isinstance(source, _Wrapper) else source
    if isinstance(source, ProtoMessage) and source.DESCRIPTOR.full_name == descriptor.full_name:
        source = source.SerializeToString()
    try:
        if isinstance(source, str):
            return text_format.Parse(source, proto)
        if isinstance(source, bytes):
            return type(proto).FromString(source)
    except (text_format.ParseError, DecodeError) as error:
        raise InvalidArgumentError(f"this is no {descriptor.name}: {error}") from None
    if isinstance(source, dict):
        return type(proto)(**source)
    raise TypeError(f"expected a {descriptor.name}, got {type(source).__name__}")


def _attr_value(value: Any) -> Message:
    """An AttrValue from a Python value, of the attribute type that the value suggests."""
    from jaxops.schema import attrs

    def kind(item: Any) -> str:
        plain = {bool: "bool", int: "int", float: "float", str: "string", bytes: "string"}
        return plain.get(type(item)) or (
            "tensor" if hasattr(item, "tolist") and not callable(item) else "type"
        )

    kinds = {*map(kind, value)} if isinstance(value, list | tuple) else None
    attr_type = kind(value) if kinds is None else f"list({min(kinds, default='int')})"
    return attrs.encode(attrs.coerce(value, attr_type), attr_type)


def _converted(field: Any, value: Any) -> Any:
    if field.enum_type and field.enum_type.name == "DataType":
        names = field.enum_type.values_by_name
        return (
            names[value].number if isinstance(value, str) and value in names else dtypes.as_dtype(value).enum
        )
    if field.message_type is None:
        return value
    if field.message_type.name == "AttrValue" and not isinstance(value, _Wrapper | ProtoMessage | dict):
        return _attr_value(value)
    return as_proto(value, field.message_type)


def _viewed(field: Any, value: Any) -> Any:
    if field.enum_type and field.enum_type.name == "DataType":
        return dtypes.from_enum(value) if value else None
    return view_class(field.message_type).parse_from(value) if field.message_type else value


def _replace(proto: Message, field: Any, items: list[Any]) -> None:
    type(proto)(**{field.name: items})  # refuse a bad item before anything is lost
    proto.ClearField(field.name)
    getattr(proto, field.name).extend(items)


def _type_name(field: Any) -> str:
    if field.message_type:
        return field.message_type.full_name.removeprefix("tensorflow.")
    return (
        "Any" if field.enum_type else type(field.default_value).__name__ if not _is_repeated(field) else "Any"
    )


def _chained(change: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(change)
    def method(self: MessageBuilder, *args: Any) -> MessageBuilder:
        change(self, *args)
        return self

    return method


def methods(field: Any) -> Iterator[Method]:
    """The methods for one field, named as in protobuf's Java API but in snake case."""
    name, kind = field.name, "str" if field.type == field.TYPE_STRING else _type_name(field)
    taken = "Any" if field.message_type else kind
    held = operator.attrgetter(f"_proto.{name}")

    def getter(suffix: str, parameters: str, result: str, function: Any, changes: bool = False) -> Method:
        return Method(f"get_{name}{suffix}", parameters, result, function, changes)

    def changer(pattern: str, parameters: str, function: Any) -> Method:
        return Method(pattern.format(name), parameters, "Self", _chained(function), True)

    def child(proto: Message) -> Any:
        proto.SetInParent()
        return view_class(field.message_type).Builder._around(proto)

    yield changer("clear_{}", "", lambda self: self._proto.ClearField(name))
    if not _is_repeated(field):

        def assign(self: Any, value: Any) -> None:
            value = _converted(field, value)
            held(self).CopyFrom(value) if field.message_type else setattr(self._proto, name, value)

        yield changer("set_{}", f"value: {taken}", assign)
        for suffix in ("", "_or_builder") if field.message_type else ("",):
            yield getter(suffix, "", kind, lambda self: _viewed(field, held(self)))
        if field.has_presence:
            yield Method(f"has_{name}", "", "bool", lambda self: self._proto.HasField(name), False)
        if field.message_type:
            yield changer(
                "merge_{}", "value: Any", lambda self, value: held(self).MergeFrom(_converted(field, value))
            )
            yield getter("_builder", "", f"{kind}.Builder", lambda self: child(held(self)), True)
        elif kind == "str":
            yield changer("set_{}_bytes", "value: bytes", lambda self, value: assign(self, value.decode()))
            yield getter("_bytes", "", "bytes", lambda self: held(self).encode())
        return

    def position(self: Any, index: int, extra: int = 0) -> int:
        if not 0 <= index < len(held(self)) + extra:
            raise IndexError(f"{name} has {len(held(self))} items, so there is no index {index}")
        return index

    def add(self: Any, *index_and_value: Any) -> int:
        *index, value = index_and_value
        at = position(self, *index, extra=1) if index else len(held(self))  # type: ignore[misc]
        held(self).insert(at, _converted(field, value))
        return at

    def put(self: Any, index: int, value: Any) -> None:
        at, value = position(self, index), _converted(field, value)
        held(self)[at].CopyFrom(value) if field.message_type else operator.setitem(held(self), at, value)

    def add_all(self: Any, values: Iterable[Any]) -> None:
        if isinstance(values, str | bytes):
            raise TypeError(f"add_all_{name} takes a list, not {values!r}")
        self._proto.MergeFrom(type(self._proto)(**{name: [_converted(field, value) for value in values]}))

    yield changer("add_{}", "*index_and_value: Any", add)
    yield changer("add_all_{}", f"values: Iterable[{taken}]", add_all)
    yield changer("set_{}", f"index: int, value: {taken}", put)
    yield changer(
        "remove_{}", "index: int", lambda self, index: operator.delitem(held(self), position(self, index))
    )
    yield getter("_count", "", "int", lambda self: len(held(self)))
    for suffix in ("", "_or_builder") if field.message_type else ("",):
        yield getter(
            suffix, "index: int", kind, lambda self, index: _viewed(field, held(self)[position(self, index)])
        )
        yield getter(
            f"{suffix}_list", "", f"list[{kind}]", lambda self: [_viewed(field, x) for x in held(self)]
        )
    if field.message_type:
        builder = f"{kind}.Builder"

        def add_builder(self: Any, index: int | None = None) -> Any:
            return child(held(self)[add(self, *([] if index is None else [index]), {})])

        yield Method(f"add_{name}_builder", "index: int | None = None", builder, add_builder, True)
        yield getter(
            "_builder",
            "index: int",
            builder,
            lambda self, index: child(held(self)[position(self, index)]),
            True,
        )
        yield getter("_builder_list", "", f"list[{builder}]", lambda self: [*map(child, held(self))], True)
    elif kind == "str":
        yield changer("add_{}_bytes", "value: bytes", lambda self, value: add(self, value.decode()))
        yield getter(
            "_bytes", "index: int", "bytes", lambda self, index: held(self)[position(self, index)].encode()
        )


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


@functools.cache
def view_class(descriptor: Any) -> Any:
    """The immutable class of a message, with `.Builder` and the classes of its nested messages."""
    name = descriptor.full_name.removeprefix("tensorflow.")
    found = [method for field in descriptor.fields if not is_map(field) for method in methods(field)]
    for method in found:
        method.function.__name__, method.function.__qualname__ = method.name, f"{name}.{method.name}"
    shared = {"_descriptor": descriptor, "__getattr__": _Wrapper._mistyped, "__module__": "jaxops"}
    readers = {method.name: method.function for method in found if not method.changes}
    nested = {inner.name: view_class(inner) for inner in descriptor.nested_types}
    fields = {
        f.name: property(operator.methodcaller("get_field", f.name))
        for f in descriptor.fields
        if not is_map(f)
    }
    view: Any = type(
        descriptor.name, (View,), {**shared, **fields, **readers, **nested, "__qualname__": name}
    )
    members = {method.name: method.function for method in found}
    view.Builder = type(
        "Builder", (MessageBuilder,), {**shared, **members, "__qualname__": f"{name}.Builder"}
    )
    view._view = view.Builder._view = view
    return view
