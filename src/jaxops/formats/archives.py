"""Unpacks a model's .tar.gz or .zip, inside its folder and within the limit on size."""

import contextlib
import functools
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from jaxops import limits
from jaxops.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from jaxops.formats.access import translated_errors
from jaxops.formats.foreign import KERAS_ARCHIVE

_MEMBERS = 100_000
_ZIP = b"PK\x03\x04"
_TAR = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|.{257}ustar(\x0000|  \x00)", re.DOTALL)
# zipfile raises RuntimeError for a password or an unknown method, and ValueError for a wild offset.
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any] | None  # None for a folder


def is_archive(head: bytes) -> bool:
    return head.startswith(_ZIP) or bool(_TAR.match(head))


def _zip_members(file: IO[bytes], name: str) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        if {"config.json", "metadata.json"} <= set(archive.namelist()) and not any(
            member.endswith(".pb") for member in archive.namelist()
        ):
            raise InvalidArgumentError(f"{name} {KERAS_ARCHIVE}")
        _check_size(sum(info.file_size for info in archive.infolist()), name)
        for info in archive.infolist():
            path = info.filename.replace("\\", "/")  # as some Windows tools write them
            opener = None if path.endswith("/") else functools.partial(archive.open, info)
            yield _Member(path, info.file_size, opener)


def _tar_members(file: IO[bytes], name: str) -> Iterator[_Member]:
    with tarfile.open(fileobj=file) as archive:
        for info in archive:
            if not (info.isfile() or info.isdir()):
                raise InvalidArgumentError(
                    f"{name} holds the link or device {info.name!r}; pack it again with `tar --dereference "
                    "--hard-dereference`"
                )
            opener = functools.partial(archive.extractfile, info) if info.isfile() else None
            yield _Member(info.name, info.size, opener)


def _check_size(size: int, name: str) -> None:
    if size > limits.ARCHIVE_BYTES:
        raise ResourceExhaustedError(
            f"{name} unpacks to more than the limit of {limits.ARCHIVE_BYTES:,} bytes; "
            "set JAXOPS_MAX_ARCHIVE_BYTES to raise it"
        )


@contextlib.contextmanager
def _damage_reported(name: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (
            None,
            22,
        ):  # the disk's fault, not the archive's
            raise
        reason = " ".join(str(error).split())
        raise DataLossError(
            f"{name} is a truncated or corrupt archive ({reason}); download it again"
        ) from error


def unpack(file: IO[bytes], name: str, folder: str) -> None:
    """Write an archive's plain files under an empty folder. It makes no links, so none can lead outside."""
    members = _zip_members if file.read(len(_ZIP)) == _ZIP else _tar_members
    file.seek(0)
    total = 0
    with translated_errors(name), _damage_reported(name):
        for count, member in enumerate(members(file, name)):
            target = os.path.normpath(os.path.join(folder, member.name))
            if os.path.commonpath([folder, target]) != folder:
                raise InvalidArgumentError(
                    f"{name} holds {member.name!r}, which would unpack outside its folder; do not trust it"
                )
            total += member.size
            _check_size(total, name)
            if count == _MEMBERS:
                raise ResourceExhaustedError(f"{name} holds more than the limit of {_MEMBERS:,} files")
            if member.open:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with member.open() as source, open(target, "wb") as copy:
                    shutil.copyfileobj(source, copy)
