"""File access for ops: local and remote paths, confined to the folders that the user allowed."""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import IO, Any

from jaxops import errors

PathLike = str | bytes | os.PathLike[str]

_OS_ERRORS: dict[type[OSError], type[errors.OpError]] = {
    FileNotFoundError: errors.NotFoundError,
    FileExistsError: errors.AlreadyExistsError,
    PermissionError: errors.PermissionDeniedError,
    IsADirectoryError: errors.FailedPreconditionError,
    NotADirectoryError: errors.FailedPreconditionError,
}


@contextlib.contextmanager
def translated_errors(path: PathLike) -> Iterator[None]:
    """Raise TensorFlow's error for the operating system's."""
    try:
        yield
    except OSError as error:
        full = error.errno in (28, 122)  # no space, over quota
        kind = errors.ResourceExhaustedError if full else _OS_ERRORS.get(type(error), errors.UnknownError)
        raise kind(f"{os.fsdecode(path)}: {error.strerror or type(error).__name__}") from error


def canonical(path: PathLike) -> str:
    """An absolute path or URL with no `..` and no symbolic link."""
    text = os.fsdecode(path)
    scheme, separator, rest = text.partition("://")
    if not separator or scheme == "file":
        return os.path.realpath(rest if separator else text)
    return f"{scheme}://{posixpath.normpath('/' + rest).lstrip('/')}"


def _inside(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip("/") + "/")


class FileAccess:
    """What a session's ops may read and write. None allows everything; writable folders are readable."""

    def __init__(
        self, read: Iterable[PathLike] | None = None, write: Iterable[PathLike] | None = None
    ) -> None:
        self._write = None if write is None else [canonical(root) for root in write]
        self._read = None if read is None else [*map(canonical, read), *(self._write or ())]

    def allows(self, path: PathLike, write: bool = False) -> bool:
        roots = self._write if write else self._read
        if roots is None:
            return True
        full = canonical(path)
        return "::" not in full and any(_inside(full, root) for root in roots)  # `::` chains fsspec URLs

    def resolve(self, path: PathLike, write: bool = False) -> tuple[Any, str]:
        """The fsspec file system of an allowed path, and the path within it."""
        import fsspec

        if not self.allows(path, write):
            verb, option = ("write", "allow_write") if write else ("read", "allow_read")
            raise errors.PermissionDeniedError(
                f"the graph may not {verb} {os.fsdecode(path)!r}; name its folder in {option} to permit it"
            )
        full = canonical(path)
        if "://" not in full:
            return fsspec.filesystem("file"), full
        try:
            return fsspec.core.url_to_fs(full)
        except (ImportError, ValueError) as error:
            hint = "install jaxops[gcs]" if full.startswith("gs") else str(error)
            raise errors.UnimplementedError(f"cannot open {full!r}: {hint}") from error

    def open(self, path: PathLike, mode: str = "rb") -> IO[bytes]:
        system, inner = self.resolve(path, write=mode != "rb")
        with translated_errors(path):
            return system.open(inner, mode)


UNCONFINED = FileAccess()
