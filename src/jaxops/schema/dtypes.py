"""TensorFlow's element types, and the NumPy types that hold them."""

from typing import Any

import ml_dtypes
import numpy as np

from jaxops.errors import InvalidArgumentError

_REF_OFFSET = 100


class DType:
    """An element type. It equals whatever names it: `np.float32`, `"float32"` or `tf.float32`.

    Quantised types are held as plain integers, and strings as object arrays of bytes.
    """

    __slots__ = ("enum", "is_floating", "is_numeric", "is_quantized", "is_wide", "name", "numpy")

    def __init__(self, enum: int, name: str, numpy: Any = None) -> None:
        self.enum, self.name = enum, name
        self.numpy: np.dtype = np.dtype(numpy or getattr(ml_dtypes, name, name))
        self.is_numeric = self.numpy.kind != "O"  # booleans too: whatever a device can hold
        self.is_floating = "float" in name
        self.is_quantized = name.startswith("q")
        self.is_wide = name in ("int64", "uint64", "float64", "complex128")

    @property
    def is_inexact(self) -> bool:
        return self.is_floating or self.numpy.kind == "c"

    @property
    def dtype(self) -> np.dtype:
        """Lets NumPy and JAX take a DType wherever they take a dtype."""
        return self.numpy

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        try:
            return self is as_dtype(other)
        except TypeError:
            return False

    def __hash__(self) -> int:
        return self.enum

    def __reduce__(self) -> tuple[Any, ...]:
        return from_enum, (self.enum,)

    def __repr__(self) -> str:
        return self.name


float32 = DType(1, "float32")
float64 = DType(2, "float64")
int32 = DType(3, "int32")
string = DType(7, "string", object)
complex64 = DType(8, "complex64")
int64 = DType(9, "int64")
bool_ = DType(10, "bool")
resource = DType(20, "resource", object)
variant = DType(21, "variant", object)

_ALL = [
    *(float32, float64, int32, string, complex64, int64, bool_, resource, variant),
    *(DType(4, "uint8"), DType(5, "int16"), DType(6, "int8"), DType(14, "bfloat16")),
    *(DType(17, "uint16"), DType(18, "complex128"), DType(19, "float16")),
    *(DType(22, "uint32"), DType(23, "uint64"), DType(24, "float8_e5m2"), DType(25, "float8_e4m3fn")),
    *(DType(26, "float8_e4m3fnuz"), DType(27, "float8_e4m3b11fnuz"), DType(28, "float8_e5m2fnuz")),
    *(DType(29, "int4"), DType(30, "uint4"), DType(31, "int2"), DType(32, "uint2")),
    DType(33, "float4_e2m1fn"),
    *(DType(11, "qint8", "int8"), DType(12, "quint8", "uint8"), DType(13, "qint32", "int32")),
    *(DType(15, "qint16", "int16"), DType(16, "quint16", "uint16")),
]
_BY_ENUM = {dtype.enum: dtype for dtype in _ALL}
_BY_NAME = {dtype.name: dtype for dtype in _ALL}
_BY_NAME |= {"float": float32, "double": float64, "half": _BY_NAME["float16"]}
_BY_NUMPY = {dtype.numpy: dtype for dtype in _ALL if dtype.is_numeric and not dtype.is_quantized}
_BY_PYTHON = {float: float32, int: int32, complex: _BY_NAME["complex128"], str: string, bytes: string}


def from_enum(enum: int) -> DType:
    """The type with this number in a graph file. A reference type gives its base type."""
    dtype = _BY_ENUM.get(enum % _REF_OFFSET)
    if dtype is None:
        raise InvalidArgumentError(f"{enum} is not the number of a known dtype")
    return dtype


def as_dtype(like: Any) -> DType:
    """The type named by a DType, a name, or a NumPy, JAX, TensorFlow or Python type. Else TypeError."""
    if isinstance(like, DType):
        return like
    if isinstance(like, str) and like in _BY_NAME:
        return _BY_NAME[like]
    if isinstance(like, type) and like in _BY_PYTHON:
        return _BY_PYTHON[like]
    enum = getattr(like, "as_datatype_enum", like)
    if isinstance(enum, int) and enum % _REF_OFFSET in _BY_ENUM:
        return from_enum(enum)
    if like is not None:
        numpy = np.dtype(like)
        if numpy.names and numpy.names[0] in _BY_NAME:  # TensorFlow's spelling of a quantised array
            return _BY_NAME[numpy.names[0]]
        if numpy.kind in "OSUT":
            return string
        if numpy.newbyteorder("=") in _BY_NUMPY:
            return _BY_NUMPY[numpy.newbyteorder("=")]
    raise TypeError(f"{like!r} is not a TensorFlow dtype")
