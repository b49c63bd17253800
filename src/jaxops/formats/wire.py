"""Message classes made up on the spot, as other views of the same wire format.

Declaring a field as repeated, or a submessage as bytes, makes the protobuf library do in one call what
would otherwise take a Python step for each value.
"""

import functools
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from jaxops.schema.tensors import varint

_Proto = descriptor_pb2.FieldDescriptorProto
BYTES, INT64 = _Proto.TYPE_BYTES, _Proto.TYPE_INT64


class Field(NamedTuple):
    """A repeated scalar of a protobuf type, or one submessage with fields of its own."""

    name: str
    number: int
    type: "int | tuple[Any, ...]" = BYTES
    packed: bool = False


def _describe(message: Any, fields: tuple[Field, ...]) -> None:
    for field in fields:
        added = message.field.add(name=field.name, number=field.number)
        if isinstance(field.type, tuple):
            added.label, added.type, added.type_name = (
                _Proto.LABEL_OPTIONAL,
                _Proto.TYPE_MESSAGE,
                f"T{field.number}",
            )
            _describe(message.nested_type.add(name=added.type_name), field.type)
        else:
            added.label, added.type = _Proto.LABEL_REPEATED, field.type
            if field.packed:
                added.options.packed = True


@functools.lru_cache(256)
def view(*fields: Field) -> Any:
    """The class of a message with these fields."""
    file = descriptor_pb2.FileDescriptorProto(name="view.proto")
    _describe(file.message_type.add(name="View"), fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("View"))


def packed_strings(items: list[bytes]) -> bytes:
    """Strings as a TensorProto's `tensor_content` holds them: all their lengths, then all their bytes."""
    return b"".join([*(varint(len(item)) for item in items), *items])


def delimited(number: int, payload: bytes) -> bytes:
    """A field of bytes, or a submessage, as it is on the wire."""
    return view(Field("value", number))(value=[payload]).SerializeToString()
