"""TFRecord files. Each record is its length, that length's checksum, its bytes and their checksum."""

import functools
import io
import struct
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from jaxops.errors import DataLossError
from jaxops.formats.access import UNCONFINED, FileAccess, PathLike
from jaxops.formats.checksums import crc32c, masked
from jaxops.formats.ragged import splits_of
from jaxops.formats.streams import RunReader, extended, window_bits

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def framed(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return b"".join(
        [length, _FOOTER.pack(masked(crc32c(length))), record, _FOOTER.pack(masked(crc32c(record)))]
    )


def write_records(
    path: PathLike, records: Iterable[bytes], files: FileAccess = UNCONFINED, compression: str = ""
) -> None:
    """Write a file, which appears only once it is whole."""
    bits = window_bits(compression)
    deflater = zlib.compressobj(wbits=bits) if bits else None
    with files.replacing(path) as file:
        for record in records:
            file.write(deflater.compress(framed(record)) if deflater else framed(record))
        if deflater:
            file.write(deflater.flush())


@functools.lru_cache(4096)  # few lengths occur, and each needs checking only once
def _length(header: bytes) -> int | None:
    """A record's length, or None if its header is corrupt or cut short."""
    if len(header) < _HEADER.size:
        return None
    length, expected = _HEADER.unpack(header)
    return min(length, 2**62) if masked(crc32c(header[:8])) == expected else None


def _split(data: bytes) -> tuple[list[bytes], np.ndarray]:
    """The whole records that the data starts with. Also where each starts, and then where the last ends."""
    read, records, seen = io.BytesIO(data).read, [], dict[bytes, int | None]()
    while (length := seen.get(header := read(12)) or seen.setdefault(header, _length(header))) is not None:
        records.append(read(length))
        read(4)
    bounds = splits_of(np.fromiter(map(len, records), np.int64, len(records)) + 16)
    return (records, bounds) if bounds[-1] <= len(data) else (records[:-1], bounds[:-1])


class RecordReader(RunReader):
    """The records of a file. One that is corrupt or cut short raises DataLossError."""

    def _damage(self, what: str) -> DataLossError:
        hint = "" if self.offset else "; check that it is a TFRecord file, and its compression type"
        return DataLossError(f"{self.path}: {what} record at offset {self.offset}{hint}")

    def _runs(self) -> Iterator[Iterator[bytes]]:
        from google_crc32c import value as checksum

        source, data, wanted = self._chunks(), b"", _HEADER.size
        while data := extended(data, source, wanted):
            if len(data) < wanted:
                raise self._damage("truncated")
            records, bounds = _split(data)
            stored = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))[bounds[1:] - 4]
            fit = masked(np.fromiter(map(checksum, records), np.int64, len(records))) == stored
            good = len(records) if fit.all() else fit.argmin()
            yield self._run_of(records[:good], bounds[: good + 1])
            data = data[bounds[-1] :]
            length = _length(data[:12])
            if good < len(records) or (len(data) >= 12 and length is None):
                raise self._damage("corrupt")
            wanted = 12 if length is None else length + 16
