"""The variants that can be serialised: composite, ragged and sparse tensors, in TensorFlow's encoding."""

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxops.errors import DataLossError, UnimplementedError
from jaxops.formats.wire import packed_strings
from jaxops.kernels import Variant, require
from jaxops.kernels.control.containers import Composite
from jaxops.kernels.ragged.variants import Ragged
from jaxops.kernels.sparse.storing import Wrapped
from jaxops.kernels.values import boxed, unboxed
from jaxops.schema import dtypes, messages, tensors
from jaxops.schema.dtypes import DType
from jaxops.schema.messages import Message

_COMPOSITE, _RAGGED, _TENSOR = "CompositeTensorVariant", "RaggedTensorVariant", "tensorflow::Tensor"


class Encoded(Variant):
    """A serialised VariantTensorDataProto, such as an iterator's position, which its consumer decodes."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def _encoded(value: Any) -> bytes:
    if isinstance(value, Encoded):
        return value.data
    if isinstance(value, Composite):
        name, metadata, parts = _COMPOSITE, value.metadata, [*value.components]
    elif isinstance(value, Ragged):
        name, metadata, parts = _RAGGED, b"", [*value.nested_splits, value.values]
    elif isinstance(value, Wrapped):
        name, metadata, parts = _TENSOR, b"", [value.tensor]
    else:
        raise UnimplementedError(f"a {type(value).__name__} cannot be serialised")
    protos = [
        to_proto(part) if isinstance(part, Variant) else tensors.tensor_to_proto(np.asarray(part))
        for part in parts
    ]
    return messages.VariantTensorDataProto(
        type_name=name, metadata=metadata, tensors=protos
    ).SerializeToString()


def _decoded(data: Message) -> Variant:
    if data.type_name.endswith("::Iterator"):
        return Encoded(data.SerializeToString())
    known = data.type_name == _COMPOSITE or (data.type_name in (_RAGGED, _TENSOR) and data.tensors)
    require(known, f"a serialised {data.type_name!r} cannot be read", UnimplementedError)
    parts = [
        unboxed(from_proto(part)) if part.dtype == dtypes.variant.enum else tensors.tensor_from_proto(part)
        for part in data.tensors
    ]
    if data.type_name == _TENSOR:
        return Wrapped(parts[0])
    return (
        Composite(tuple(parts), data.metadata)
        if data.type_name == _COMPOSITE
        else Ragged(parts[:-1], parts[-1])
    )


def to_proto(tensor: Any) -> Message:
    tensor = boxed(tensor)
    content = list(map(_encoded, tensor.flat))
    return messages.TensorProto(
        dtype=dtypes.variant.enum,
        tensor_shape=tensors.shape_to_proto(tensor.shape),
        tensor_content=packed_strings(content),
    )


def to_stored(tensor: np.ndarray, dtype: DType) -> np.ndarray:
    """A tensor as a checkpoint takes it."""
    return (
        tensors.object_array(map(_encoded, tensor.flat), tensor.shape) if dtype is dtypes.variant else tensor
    )


def from_stored(tensor: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype is not dtypes.variant:
        return tensor
    try:
        items = list(map(messages.VariantTensorDataProto.FromString, tensor.flat))
    except DecodeError:
        raise DataLossError("a variant in the checkpoint is corrupt") from None
    return tensors.object_array(map(_decoded, items), tensor.shape)


def from_proto(proto: Message) -> np.ndarray:
    shape = [dim.size for dim in proto.tensor_shape.dim]
    items = list(proto.variant_val)
    if proto.tensor_content:  # packed as strings are
        packed = messages.TensorProto(
            dtype=dtypes.string.enum, tensor_shape=proto.tensor_shape, tensor_content=proto.tensor_content
        )
        items = list(map(messages.VariantTensorDataProto.FromString, tensors.tensor_from_proto(packed).flat))
    require(len(items) == math.prod(shape), f"a tensor of shape {shape} holds {len(items)} variants")
    return tensors.object_array(map(_decoded, items), shape)
