"""The V1 checkpoint: one table, or one for each shard, whose values are TensorProtos of slices."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from jaxops import limits
from jaxops.errors import InternalError, InvalidArgumentError, NotFoundError, UnimplementedError
from jaxops.formats.access import UNCONFINED, FileAccess
from jaxops.formats.slices import Slice
from jaxops.formats.stored import Checkpoint, Saved, Stored, encoded
from jaxops.formats.table import Table, write_table
from jaxops.schema import dtypes, messages
from jaxops.schema.messages import Message
from jaxops.schema.tensors import shape_to_proto, tensor_from_proto

_VERSION = 1
_FIELDS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16", "qint8", "quint8", "qint32"), "int_val"),
    **{"float16": "half_val", "float32": "float_val", "float64": "double_val", "int64": "int64_val"},
    **{"complex64": "scomplex_val", "complex128": "dcomplex_val", "bool": "bool_val", "string": "string_val"},
}


def _record(table: Table, key: bytes) -> Message:
    try:
        if (value := table.get(key)) is not None:
            return messages.SavedTensorSlices.FromString(value)
    except DecodeError:
        pass
    raise table.corrupt("a record is missing or malformed")


class CheckpointV1(Checkpoint):
    _uncovered = NotFoundError

    def __init__(self, pattern: str, paths: Sequence[str], files: FileAccess = UNCONFINED) -> None:
        self.prefix, self.tensors = pattern, {}
        self._tables: dict[tuple[str, Slice], Table] = {}
        for path in paths:
            table = Table(path, files)
            for meta in _record(table, b"").meta.tensor:
                dtype, shape = dtypes.from_enum(meta.type), tuple(dim.size for dim in meta.shape.dim)
                stored = self.tensors.setdefault(meta.name, Stored(dtype, shape, []))
                slices = [Slice.from_proto(proto, shape) for proto in meta.slice]
                if stored[:2] != (dtype, shape) or not all(s.is_valid for s in [*slices, Slice.whole(shape)]):
                    raise table.corrupt(f"the shape or dtype of {meta.name!r} is inconsistent")
                stored.slices.extend(slices)
                self._tables |= {(meta.name, part): table for part in slices}

    def _read_slice(self, name: str, part: Slice) -> np.ndarray:
        table, dtype = self._tables[name, part], self.tensors[name].dtype
        proto = _record(table, part.key(encoded(name))).data.data
        count = part.size * (2 if dtype.numpy.kind == "c" else 1)
        if dtype.name in _FIELDS and len(getattr(proto, _FIELDS[dtype.name])) != count:
            raise table.corrupt(f"the size of {name!r} does not match its shape")
        proto.dtype = dtype.enum
        proto.tensor_shape.CopyFrom(shape_to_proto(part.shape))
        return tensor_from_proto(proto)


def _serialised(saved: Saved, part: Slice) -> bytes:
    flat = np.ascontiguousarray(saved.value).reshape(-1)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    elif flat.dtype == np.float16:
        flat = flat.view(np.uint16)
    record = messages.SavedTensorSlices(data={"name": saved.name, "slice": part.to_proto(), "data": {}})
    values = getattr(record.data.data, _FIELDS[saved.dtype.name])
    for start in range(0, flat.size, 1 << 16):
        values.extend(flat[start : start + (1 << 16)].tolist())
    return record.SerializeToString()


def write_v1(path: str, tensors: Iterable[Saved], files: FileAccess = UNCONFINED) -> None:
    head = messages.SavedTensorSlices(meta={"versions": {"producer": _VERSION}})
    metas: dict[str, Message] = {}
    records: dict[bytes, tuple[Saved, Slice]] = {}
    for saved in tensors:
        name, value, dtype, part = saved
        part = part or Slice.whole(value.shape)
        if dtype.name not in _FIELDS:
            raise UnimplementedError(f"a V1 checkpoint cannot hold {name!r}, which is {dtype}; use SaveV2")
        if value.nbytes >= limits.GRAPH_FILE_BYTES:
            raise InvalidArgumentError(f"{name!r} is too large for a V1 checkpoint; use SaveV2")
        shape = shape_to_proto(part.full_shape)
        if name not in metas:
            metas[name] = head.meta.tensor.add(name=name, shape=shape, type=dtype.enum)
        if (metas[name].shape, metas[name].type) != (shape, dtype.enum):
            raise InternalError(f"the slices of {name!r} disagree on its dtype or shape")  # as in TensorFlow
        if records.setdefault(part.key(encoded(name)), (saved, part))[0] is saved:
            metas[name].slice.append(part.to_proto())

    def items() -> Iterator[tuple[bytes, bytes]]:
        yield b"", head.SerializeToString()
        for key in sorted(records):
            yield key, _serialised(*records[key])

    with files.replacing(path) as file:
        write_table(file, items())
