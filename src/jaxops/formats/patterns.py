"""File name patterns, as in TensorFlow's `matching_files`."""

import fnmatch
import os
import posixpath
import re

from jaxops.formats.access import UNCONFINED, FileAccess, PathLike

_SPECIAL = re.compile(r"[*?\[\\]")


def _as_fnmatch(pattern: str) -> str:
    """Python has neither the backslash nor `[^...]`."""
    return re.sub(r"\\([*?\[])|\\(.)|\[\^", lambda m: f"[{m[1]}]" if m[1] else m[2] or "[!", pattern)


def matching_files(pattern: PathLike, files: FileAccess = UNCONFINED) -> list[str]:
    """The sorted paths that match. A link that leads out of the allowed folders matches nothing."""
    text = os.fsdecode(pattern)
    special = _SPECIAL.search(text)
    if not special:
        return [text] if text and (files.is_file(text) or files.is_folder(text)) else []
    start = text.rfind("/", 0, special.start()) + 1
    found = [text[:start] or "."]
    for part in filter(None, text[start:].split("/")):
        wanted = _as_fnmatch(part)
        paths = [
            posixpath.join(folder, name)
            for folder in found
            for name in fnmatch.filter(files.names(folder), wanted)
        ]
        found = list(filter(files.allows, paths))
    return sorted(found, key=os.fsencode)
