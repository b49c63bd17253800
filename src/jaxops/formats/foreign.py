"""Recognises the files that people bring in place of a TensorFlow graph, and says what to do with each."""

import re

from jaxops.errors import InvalidArgumentError, OpError

HEAD_BYTES = 512

_EXPORT = "export it from Keras with model.export(folder), and load that folder"
KERAS_ARCHIVE = f"is a Keras .keras archive, which holds no graph; {_EXPORT}"
_ORIGINAL = "load the SavedModel or frozen graph that it was converted from"

_KINDS = (
    (rb"\Z", "is empty; copy or download it again"),
    (rb"\x89HDF\r\n", f"is a Keras HDF5 (.h5) file, which holds no graph; {_EXPORT}"),
    (rb"....TFL3", f"is a TensorFlow Lite model; {_ORIGINAL}"),
    # An ONNX model starts with its IR version, where a SavedModel has the schema version 1.
    (rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]|ir_version:", f"is an ONNX model; {_ORIGINAL}"),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
    ),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "is a web page, not the file itself; download the raw file"),
    (rb"\xff\xfe|\xfe\xff", "is text in UTF-16; save it as UTF-8"),
)


def refuse_foreign(head: bytes, name: str, error: type[OpError] = InvalidArgumentError) -> None:
    """Raise if a file that starts with these bytes is of a known kind that jaxops cannot use."""
    for pattern, explanation in _KINDS:
        if re.match(pattern, head[:HEAD_BYTES], re.DOTALL):
            raise error(f"{name} {explanation}")
