"""Reading a file lazily, plain or compressed: as chunks, as lines, or as records of a fixed length."""

import itertools
import operator
import os
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from jaxops import limits
from jaxops.errors import DataLossError, InvalidArgumentError
from jaxops.formats.access import UNCONFINED, FileAccess, PathLike, translated_errors
from jaxops.formats.ragged import splits_of

CHUNK = 2**18

_WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}


def window_bits(compression: str) -> int | None:
    """zlib's setting for one of TensorFlow's compression types, or None for no compression."""
    if compression and compression not in _WINDOW_BITS:
        raise InvalidArgumentError(f"the compression type {compression!r} is none of '', 'ZLIB' and 'GZIP'")
    return _WINDOW_BITS.get(compression)


def inflated(pieces: Iterable[bytes], bits: int, name: str) -> Iterator[bytes]:
    """The content of one compressed stream, or of several in a row, in chunks of bounded size."""
    inflater, offset = None, 0
    for data in pieces:
        full = False  # whether the inflater may be holding output back
        while data or full:
            inflater = inflater or zlib.decompressobj(bits)
            try:
                chunk = inflater.decompress(data, CHUNK)
            except zlib.error as error:
                raise DataLossError(
                    f"{name} cannot be inflated after offset {offset} ({error}); check the compression type"
                ) from None
            offset += len(chunk)
            data, full = inflater.unconsumed_tail, len(chunk) == CHUNK
            if inflater.eof:
                data, full, inflater = inflater.unused_data, False, None
            if chunk:
                yield chunk
    if inflater:
        raise DataLossError(f"{name} is truncated: its compressed stream ends at offset {offset}")


def chunks(
    path: PathLike, files: FileAccess = UNCONFINED, compression: str = "", offset: int = 0
) -> Iterator[bytes]:
    """A file's content, from an offset into what is left after decompression."""
    bits = window_bits(compression)
    with files.open(path) as file, translated_errors(path):
        pieces = iter(lambda: file.read(CHUNK), b"")
        if bits is None:
            if offset:
                file.seek(offset)
            yield from pieces
            return
        for chunk in inflated(pieces, bits, os.fsdecode(path)):
            if offset < len(chunk):
                yield chunk[offset:]
            offset = max(0, offset - len(chunk))


def extended(start: bytes, source: Iterator[bytes], size: int) -> bytes:
    """`start` followed by enough chunks to make `size` bytes, or by all that there are."""
    parts, total = [start], len(start)
    while total < size and (chunk := next(source, b"")):
        parts.append(chunk)
        total += len(chunk)
        limits.check_tensor_size([total])
    return b"".join(parts)


class Reader:
    """An iterable over the items of a file, which is open only while an iteration is under way.

    `offset` is where the next item starts. A new reader that is given it carries on from there.
    """

    def __init__(
        self, path: PathLike, files: FileAccess = UNCONFINED, compression: str = "", offset: int = 0
    ) -> None:
        window_bits(compression)
        self.path, self.files, self.compression, self.offset = os.fsdecode(path), files, compression, offset

    def _chunks(self) -> Iterator[bytes]:
        return chunks(self.path, self.files, self.compression, self.offset)

    def __iter__(self) -> Iterator[bytes]:
        raise NotImplementedError


class RunReader(Reader):
    """Reads the items of a chunk of the file at a time, which spares most of the Python for each."""

    @property
    def offset(self) -> int:
        return int(self._offsets[-1 - operator.length_hint(self._unread)])

    @offset.setter
    def offset(self, offset: int) -> None:
        self._offsets, self._unread = np.array([offset]), iter(list[bytes]())

    def _run_of(self, items: list[bytes], bounds: np.ndarray) -> Iterator[bytes]:
        """bounds: where each of these next items starts, from the first, and then where the last ends."""
        self._offsets, self._unread = bounds + self.offset, iter(items)
        return self._unread

    def _runs(self) -> Iterator[Iterator[bytes]]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(self._runs())


class LineReader(RunReader):
    """Lines without their ends, LF or CRLF. As in TensorFlow, a byte order mark stays in the first.

    TextLineDataset also drops every other CR, as this class does. `VerbatimLineReader` keeps them.
    """

    @staticmethod
    def _trimmed(line: bytes) -> bytes:
        return line.replace(b"\r", b"")

    def _runs(self) -> Iterator[Iterator[bytes]]:
        pending: list[bytes] = []
        for chunk in self._chunks():
            *lines, rest = chunk.split(b"\n")
            if lines:
                lines[0], pending = b"".join([*pending, lines[0]]), []
                bounds = splits_of(np.fromiter(map(len, lines), np.int64, len(lines)) + 1)
                has_returns = b"\r" in chunk or b"\r" in lines[0]
                yield self._run_of([*map(self._trimmed, lines)] if has_returns else lines, bounds)
            pending.append(rest)
            limits.check_tensor_size([len(pending), CHUNK])
        last = b"".join(pending)
        self.offset += len(last)
        if last := self._trimmed(last):
            yield iter([last])


class VerbatimLineReader(LineReader):
    """Lines as vocabulary files and TextLineReader have them, in which a CR may be part of a word."""

    @staticmethod
    def _trimmed(line: bytes) -> bytes:
        return line.removesuffix(b"\r")


class FixedLengthReader(Reader):
    """Records of `size` bytes that start every `hop` bytes, from the offset up to a footer."""

    def __init__(
        self,
        path: PathLike,
        files: FileAccess = UNCONFINED,
        compression: str = "",
        offset: int = 0,
        *,
        size: int,
        footer: int = 0,
        hop: int = 0,
    ) -> None:
        if size <= 0 or min(offset, footer, hop) < 0:
            raise InvalidArgumentError("a record's size must be positive, and no other size may be negative")
        super().__init__(path, files, compression, offset)
        self.size, self.footer, self.hop = size, footer, hop or size

    def __iter__(self) -> Iterator[bytes]:
        source, data, at, needed = self._chunks(), b"", 0, self.size + self.footer
        while True:
            if len(data) < at + needed:
                data, at = data[at:], max(0, at - len(data))
                data = extended(data, source, at + needed)
                if len(data) < at + needed:
                    return
            self.offset += self.hop
            yield data[at : at + self.size]
            at += self.hop
