"""Paths as users give them."""

import os
import posixpath

from jaxops.errors import NotFoundError, OpError
from jaxops.formats.access import UNCONFINED, PathLike
from jaxops.schema.names import suggest


def absolute(path: PathLike) -> str:
    """A path that survives a change of directory. Links stay, as a file's neighbours are its link's."""
    text = os.fsdecode(path).removeprefix("file://")
    if text.startswith("gs:/") and "://" not in text:  # pathlib drops one slash
        text = text.replace(":/", "://", 1)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def missing(path: str, what: str) -> NotFoundError:
    """The error for a path at which there is nothing, with the names near it."""
    folder, name = posixpath.split(path)
    try:
        near = suggest(name, UNCONFINED.names(folder))
    except OpError:
        near = ""
    hint = near if "did you mean" in near else "; check the path"
    return NotFoundError(f"there is no {what} at {path}{hint}")
