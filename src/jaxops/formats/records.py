"""TFRecord files. Each record is its length, that length's checksum, its bytes and their checksum."""

import struct
import zlib
from collections.abc import Iterable, Iterator

from jaxops.errors import DataLossError
from jaxops.formats.access import UNCONFINED, FileAccess, PathLike
from jaxops.formats.checksums import crc32c, masked
from jaxops.formats.streams import Reader, extended, window_bits

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_HEADERS_KEPT = 4096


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


class RecordReader(Reader):
    """The records of a file. One that is corrupt or cut short raises DataLossError."""

    def _damage(self, what: str) -> DataLossError:
        hint = "" if self.offset else "; check that it is a TFRecord file, and its compression type"
        return DataLossError(f"{self.path}: {what} record at offset {self.offset}{hint}")

    def __iter__(self) -> Iterator[bytes]:
        from google_crc32c import value as checksum

        source, data, at, footer = self._chunks(), b"", 0, _FOOTER.unpack_from
        lengths: dict[bytes, int] = {}  # by header; few lengths occur, and each needs checking only once
        while True:
            if len(data) < at + 12:
                data, at = extended(data[at:], source, 12), 0
                if not data:
                    return
                if len(data) < 12:
                    raise self._damage("truncated")
            length = lengths.get(header := data[at : at + 12])
            if length is None:
                length, expected = _HEADER.unpack(header)
                if masked(checksum(header[:8])) != expected:
                    raise self._damage("corrupt")
                if len(lengths) < _HEADERS_KEPT:
                    lengths[header] = length
            if len(data) < at + length + 16:
                data, at = extended(data[at:], source, length + 16), 0
                if len(data) < length + 16:
                    raise self._damage("truncated")
            end = at + 12 + length
            record = data[at + 12 : end]
            if masked(checksum(record)) != footer(data, end)[0]:
                raise self._damage("corrupt")
            at = end + 4
            self.offset += length + 16
            yield record
