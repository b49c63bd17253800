"""The folders that `tf.data.Dataset.save` writes: a metadata file, and TFRecord files of TensorProtos."""

import contextlib
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError

from jaxops.errors import DataLossError, NotFoundError, UnimplementedError
from jaxops.formats.access import FileAccess
from jaxops.formats.records import RecordReader, framed
from jaxops.formats.streams import CHUNK, chunks, extended, window_bits
from jaxops.formats.wire import Field, view
from jaxops.schema.dtypes import DType

_VERSION, _SNAPPY = 2, "SNAPPY"
_NUMBER = descriptor_pb2.FieldDescriptorProto.TYPE_INT64
_METADATA = (
    Field("run", 2),
    *(Field(name, number, _NUMBER) for number, name in enumerate(("time", "version", "types", "size"), 3)),
    Field("finalized", 1000, _NUMBER),
)


class _SnappyDeflater:
    """Blocks of raw Snappy, each after its size."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def compress(self, data: bytes) -> bytes:
        self._pending += data
        return self.flush() if len(self._pending) >= CHUNK else b""

    def flush(self) -> bytes:
        import cramjam

        data, self._pending, step = (
            bytes(self._pending),
            bytearray(),
            CHUNK // 2,
        )  # to fit TensorFlow's buffers
        blocks = [
            bytes(cramjam.snappy.compress_raw(data[at : at + step])) for at in range(0, len(data), step)
        ]
        return b"".join(len(block).to_bytes(4) + block for block in blocks)


class _SnappyReader(RecordReader):
    def _chunks(self) -> Iterator[bytes]:
        import cramjam

        source, data, skip = chunks(self.path, self.files), b"", self.offset
        while data := extended(data, source, 4):
            end = 4 + int.from_bytes(data[:4])
            data = extended(data, source, end)
            try:
                block, data = bytes(cramjam.snappy.decompress_raw(data[4:end])), data[end:]
            except cramjam.DecompressionError as error:
                raise DataLossError(
                    f"{self.path} cannot be inflated ({error}); check the compression type"
                ) from None
            if skip < len(block):
                yield block[skip:]
            skip = max(0, skip - len(block))


def _zlib_type(compression: str) -> str:
    return "" if compression in ("NONE", _SNAPPY) else compression


def reader(path: str, files: FileAccess, compression: str, offset: int) -> RecordReader:
    return (_SnappyReader if compression == _SNAPPY else RecordReader)(
        path, files, _zlib_type(compression), offset
    )


def contents(folder: str, files: FileAccess) -> tuple[int, list[list[str]]]:
    """The number of elements, and the files of each shard."""
    try:
        metadata = view(*_METADATA).FromString(files.read(f"{folder}/snapshot.metadata"))
    except DecodeError:
        raise DataLossError(f"{folder}/snapshot.metadata is corrupt") from None
    if not metadata.run:
        raise NotFoundError(f"{folder}/snapshot.metadata names no data")
    if metadata.version != [_VERSION]:
        raise UnimplementedError(f"{folder} is in version {metadata.version} of the format, not {_VERSION}")
    run = f"{folder}/{metadata.run[-1].decode(errors='replace')}"
    shards = [f"{run}/{name}" for name in files.names(run) if name.endswith(".shard")]
    paths = [
        [f"{shard}/{name}" for name in files.names(shard) if name.endswith(".snapshot")] for shard in shards
    ]
    return sum(metadata.size), paths


@contextlib.contextmanager
def writing(
    folder: str, files: FileAccess, compression: str, types: Sequence[DType]
) -> Iterator[Callable[[int, list[bytes]], None]]:
    """Gives a function that adds an element's records to a shard. Earlier data stays until the end."""
    run, bits, size = str(secrets.randbits(63)), window_bits(_zlib_type(compression)), 0
    shards: dict[int, tuple[IO[bytes], Any]] = {}
    files.make_folder(f"{folder}/{run}")
    with contextlib.ExitStack() as stack:

        def write(shard: int, records: list[bytes]) -> None:
            nonlocal size
            if shard not in shards:
                files.make_folder(inner := f"{folder}/{run}/{shard:08}.shard")
                deflater = (
                    _SnappyDeflater() if compression == _SNAPPY else bits and zlib.compressobj(wbits=bits)
                )
                shards[shard] = stack.enter_context(files.replacing(f"{inner}/00000000.snapshot")), deflater
            (file, deflater), data, size = shards[shard], b"".join(map(framed, records)), size + 1
            file.write(deflater.compress(data) if deflater else data)

        yield write
        for file, deflater in shards.values():
            file.write(deflater.flush() if deflater else b"")
    metadata = view(*_METADATA)(
        run=[run.encode()],
        time=[time.time_ns() // 1000],
        version=[_VERSION],
        types=[dtype.enum for dtype in types],
        size=[size],
        finalized=[1],
    )
    with files.replacing(f"{folder}/snapshot.metadata") as file:
        file.write(metadata.SerializeToString())
