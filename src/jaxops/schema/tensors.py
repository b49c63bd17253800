"""Tensors and shapes: between protobuf messages, Python values and NumPy arrays."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError, UnimplementedError
from jaxops.schema import dtypes, messages
from jaxops.schema.dtypes import DType
from jaxops.schema.messages import Message

PartialShape = tuple[int | None, ...] | None  # None for an unknown dimension, or an unknown rank

_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
}


def shape_from_proto(proto: Message) -> PartialShape:
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def shape_to_proto(shape: Iterable[int | None] | None) -> Message:
    if shape is None:
        return messages.TensorShapeProto(unknown_rank=True)
    return messages.TensorShapeProto(dim=[{"size": -1 if dim is None else int(dim)} for dim in shape])


def compatible(a: Sequence[int | None] | None, b: Sequence[int | None] | None) -> bool:
    """Whether one tensor could have both shapes."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x is None or y is None or x == y for x, y in zip(a, b))


def format_shape(shape: Sequence[int | None] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def object_array(items: Iterable[Any], shape: Sequence[int] = (-1,)) -> np.ndarray:
    """An object array of exactly these items. `np.array` would strip trailing NULs from bytes."""
    return np.fromiter(items, dtype=object).reshape(shape)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """A base-128 integer and the position after it. IndexError if the data ends first."""
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position
        if shift > 63:
            raise IndexError("a varint is longer than ten bytes")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _unpack_strings(content: bytes, count: int) -> np.ndarray:
    """Packed strings are all their lengths, then all their bytes."""
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(content, position)
        lengths.append(length)
    if position + sum(lengths) != len(content):
        raise ValueError("the string lengths do not add up to the content")
    ends = position + np.cumsum(lengths)
    return object_array(content[end - length : end] for end, length in zip(ends, lengths))


def _listed_values(proto: Message, dtype: DType) -> np.ndarray:
    if dtype is dtypes.string:
        return object_array(proto.string_val)
    if dtype.name in ("float16", "bfloat16"):
        return np.array(proto.half_val, np.int32).astype(np.uint16).view(dtype.numpy)
    if dtype.is_floating and dtype.numpy.itemsize == 1:
        return np.frombuffer(proto.float8_val, dtype.numpy)
    values = getattr(proto, _FIELDS.get(dtype.name, "int_val"))
    if dtype.numpy.kind == "c":
        return np.array(values, np.finfo(dtype.numpy).dtype).view(dtype.numpy)
    return np.array(values, dtype.numpy if dtype.name in _FIELDS else np.int32).astype(dtype.numpy)


def tensor_from_proto(proto: Message) -> np.ndarray:
    """The value of a TensorProto, possibly read-only."""
    dtype, shape = dtypes.from_enum(proto.dtype), [dim.size for dim in proto.tensor_shape.dim]
    if dtype in (dtypes.resource, dtypes.variant):
        raise UnimplementedError(f"a serialised {dtype} tensor is private to TensorFlow and cannot be read")
    if min(shape, default=0) < 0:
        raise InvalidArgumentError(f"a stored tensor has the incomplete shape {shape}")
    limits.check_tensor_size(shape, dtype.numpy.itemsize)
    count = math.prod(shape)
    try:
        if content := proto.tensor_content:
            flat = (
                np.frombuffer(content, dtype.numpy) if dtype.is_numeric else _unpack_strings(content, count)
            )
            return flat.reshape(shape)
        flat = _listed_values(proto, dtype)[:count]
        if flat.size == count:
            return flat.reshape(shape)
        # A short list stands for itself followed by repeats of its last value.
        if flat.size <= 1:
            return np.broadcast_to(flat.reshape(()) if flat.size else zeros((), dtype.numpy), shape)
        return np.pad(flat, (0, count - flat.size), mode="edge").reshape(shape)
    except (ValueError, IndexError) as error:
        raise InvalidArgumentError(
            f"a stored {dtype} tensor of shape {shape} is malformed: {error}"
        ) from error


def tensor_to_proto(value: np.ndarray, dtype: DType | None = None) -> Message:
    dtype = dtype or dtypes.as_dtype(value.dtype)
    proto = messages.TensorProto(dtype=dtype.enum, tensor_shape=shape_to_proto(value.shape))
    if dtype is dtypes.string:
        proto.string_val.extend(value.flat)
    else:
        proto.tensor_content = value.tobytes()
    return proto


def zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros, or empty strings."""
    return np.full(shape, b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    raise TypeError(f"expected strings, got {type(item).__name__}")


def default_dtype(value: Any) -> DType:
    """An array's own type, or the type that TensorFlow gives to a Python value."""
    if hasattr(value, "dtype"):
        return dtypes.as_dtype(value.dtype)
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    array = np.asarray(value)
    if hasattr(first, "dtype") or array.dtype.kind not in "if":
        return dtypes.as_dtype(array.dtype)
    if array.dtype.kind == "f":
        return dtypes.float32
    return dtypes.int32 if (array.astype(np.int32) == array).all() else dtypes.int64


def to_array(value: Any, dtype: DType | None = None) -> np.ndarray:
    """A Python or NumPy value as a tensor of this type.

    Floats may be rounded to a narrower float. A conversion that would change a value in any other way
    raises TypeError, and a ragged list ValueError.
    """
    dtype = dtype or default_dtype(value)
    if dtype is dtypes.string:
        items = np.asarray(value, dtype=object)
        flat = items.ravel().tolist()
        return items if set(map(type, flat)) == {bytes} else object_array(map(_as_bytes, flat), items.shape)
    array = np.asarray(value)
    if array.dtype.names:
        array = array.view(array.dtype[0])
    if array.dtype == dtype.numpy:
        return array
    if array.size and (array.dtype.kind in "OSUTMm" or (array.dtype.kind == "c" != dtype.numpy.kind)):
        found = {"c": "complex numbers", "O": "objects"}.get(array.dtype.kind, "strings")
        raise TypeError(f"expected {dtype}, got {found}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    if not dtype.is_inexact and (changed := converted != array).any():
        raise TypeError(f"expected {dtype}, got the {array.dtype} value {array[changed].flat[0]}")
    return converted
