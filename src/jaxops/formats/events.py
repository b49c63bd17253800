"""Event files, which TensorBoard reads: TFRecord files of Event messages."""

import itertools
import os
import platform
import posixpath
import threading
import time
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from jaxops.errors import DataLossError
from jaxops.formats.access import UNCONFINED, FileAccess, PathLike, canonical, is_remote, translated_errors
from jaxops.formats.records import RecordReader, framed
from jaxops.schema import messages
from jaxops.schema.messages import Message

_serials = itertools.count()


def read_events(path: PathLike, files: FileAccess = UNCONFINED) -> Iterator[Message]:
    reader, offset = RecordReader(path, files), 0
    for record in reader:
        try:
            yield messages.Event.FromString(record)
        except DecodeError:
            raise DataLossError(f"{reader.path}: the record at offset {offset} is not an event") from None
        offset = reader.offset


class EventWriter:
    """A new event file in a folder. Events wait until they outnumber `max_queue` or it is time to flush."""

    def __init__(
        self,
        folder: PathLike,
        files: FileAccess = UNCONFINED,
        suffix: str = "",
        max_queue: int = 10,
        flush_seconds: float = 120,
    ) -> None:
        now, folder = time.time(), os.fsdecode(folder)
        unique = f"{int(now):010}.{platform.node()}.{os.getpid()}.{next(_serials)}"
        self.path = posixpath.join(
            folder, f"events.out.tfevents.{unique}.{suffix.removeprefix('.')}".removesuffix(".")
        )
        self._files, self._max_queue, self._flush_seconds = files, max_queue, flush_seconds
        self._waiting: list[bytes] = []
        self._flushed, self._lock = time.monotonic(), threading.RLock()
        files.make_folder(folder)
        first = messages.Event(
            wall_time=now, file_version="brain.Event:2", source_metadata={"writer": "jaxops"}
        )
        with files.creating(self.path) as file:
            file.write(framed(first.SerializeToString()))
        self.path = canonical(self.path)  # the working directory may change

    def write(self, event: Message) -> None:
        with self._lock:
            self._waiting.append(framed(event.SerializeToString()))
            if len(self._waiting) > self._max_queue or time.monotonic() - self._flushed > self._flush_seconds:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._waiting:
                # An object store cannot append.
                before, mode = (self._files.read(self.path), "wb") if is_remote(self.path) else (b"", "ab")
                with translated_errors(self.path), self._files.open(self.path, mode) as file:
                    file.write(b"".join([before, *self._waiting]))
            self._waiting, self._flushed = [], time.monotonic()
