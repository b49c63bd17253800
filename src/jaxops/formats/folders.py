"""Replaces a model's folder in one step."""

import contextlib
import ctypes
import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Iterator

from jaxops.errors import FailedPreconditionError
from jaxops.formats.access import UNCONFINED, FileAccess, canonical, draft_name, is_remote, translated_errors

_WORKING_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS


def files_under(folder: str, names: Iterable[str], through_links: bool = False) -> Iterator[str]:
    """The files that have these names in a folder or lie under them, relative to the folder."""
    for name in names:
        path = f"{folder}/{name}"
        if UNCONFINED.is_file(path):
            yield name
        elif through_links or not os.path.islink(path):
            yield from files_under(folder, [f"{name}/{inner}" for inner in UNCONFINED.names(path)])


def copy_file(source: str, target: str, files: FileAccess) -> None:
    UNCONFINED.make_folder(posixpath.dirname(target))
    with files.open(source) as original, UNCONFINED.creating(target) as copy:
        shutil.copyfileobj(original, copy)


def _exchange(first: str, second: str) -> bool:
    """Swap two folders atomically, if the system can."""
    library, a, b = ctypes.CDLL(None) if os.name == "posix" else None, os.fsencode(first), os.fsencode(second)
    if rename := getattr(library, "renameat2", None):
        return rename(_WORKING_FOLDER, a, _WORKING_FOLDER, b, _EXCHANGE) == 0
    if rename := getattr(library, "renamex_np", None):
        return rename(a, b, _EXCHANGE) == 0
    return False


def _can_be_renamed(folder: str) -> bool:
    if is_remote(folder) or os.path.ismount(folder) or not os.access(os.path.dirname(folder), os.W_OK):
        return False
    return not (os.getcwd() + "/").startswith(folder + "/")


def _move_files(draft: str, folder: str, owned: Collection[str]) -> None:
    """Move a finished draft in file by file, with the index after its data and the graph last."""
    fresh = sorted(
        files_under(draft, owned), key=lambda name: (name == "saved_model.pb", name.endswith(".index"))
    )
    stale = set(files_under(folder, owned)) - set(fresh)
    for name in fresh:
        UNCONFINED.make_folder(posixpath.dirname(f"{folder}/{name}"))
        UNCONFINED.move(f"{draft}/{name}", f"{folder}/{name}")
    for name in stale:
        UNCONFINED.remove(f"{folder}/{name}")


@contextlib.contextmanager
def replacing_folder(path: str, owned: Collection[str]) -> Iterator[str]:
    """An empty folder to fill, whose entries then replace those of `path` that are `owned`. Others stay."""
    folder = canonical(path)
    if UNCONFINED.is_file(folder):
        raise FailedPreconditionError(f"{path} is a file; name a folder")
    UNCONFINED.make_folder(posixpath.dirname(folder))
    whole = _can_be_renamed(folder)
    parent, name = posixpath.split(folder)
    draft = draft_name(f"{parent}/.{name}" if whole else f"{folder}/.draft")
    try:
        UNCONFINED.make_folder(draft)
        yield draft
        with translated_errors(path):
            if whole and not os.path.exists(folder):
                os.rename(draft, folder)
            elif not (whole and _carry_over(folder, draft, owned) and _exchange(draft, folder)):
                _move_files(draft, folder, owned)
    finally:
        system, inner = UNCONFINED.resolve(draft)
        with contextlib.suppress(OSError):
            system.rm(inner, recursive=True)


def _carry_over(folder: str, draft: str, owned: Collection[str]) -> bool:
    """Link the user's other files into the draft. False if the file system cannot."""
    try:
        shutil.copytree(
            folder,
            draft,
            symlinks=True,
            ignore=lambda inside, names: owned if inside == folder else (),
            copy_function=os.link,
            dirs_exist_ok=True,
        )
    except OSError:
        return False
    return True
