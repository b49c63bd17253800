"""Finds the graph file in whatever the user named: a file, a folder, an archive or a checkpoint's prefix."""

import posixpath
import tempfile
from dataclasses import dataclass

from jaxops.errors import InvalidArgumentError, NotFoundError
from jaxops.formats import foreign
from jaxops.formats.access import UNCONFINED, PathLike
from jaxops.formats.checkpoints import checkpoint_prefix, latest_checkpoint
from jaxops.formats.paths import absolute, missing

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_NOT_GRAPHS = ("fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb")
_FOREIGN_SUFFIXES = (".h5", ".hdf5", ".keras", ".tflite", ".onnx")
_NESTING = 8


@dataclass
class Location:
    """A graph file. `name` is what messages call it."""

    file: str
    name: str
    unpacked: tempfile.TemporaryDirectory[str] | None = None

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.file)

    def close(self) -> None:
        """Delete what was unpacked."""
        if self.unpacked:
            self.unpacked.cleanup()


def _in_folder(folder: str, shown: str, depth: int = 0) -> str:
    names = [name for name in UNCONFINED.names(folder) if not name.startswith((".", "__MACOSX"))]
    for name in SAVED_MODEL_FILES:
        if name in names:
            return f"{folder}/{name}"
    # A version that is still being copied has no graph yet.
    for version in sorted(filter(str.isdecimal, names), key=int, reverse=True):
        for name in SAVED_MODEL_FILES:
            if UNCONFINED.is_file(f"{folder}/{version}/{name}"):
                return f"{folder}/{version}/{name}"
    if any(name.endswith(".meta") for name in names):
        latest = latest_checkpoint(folder)
        if latest and UNCONFINED.is_file(meta := latest.partition("-?????-of-")[0] + ".meta"):
            return meta
    graphs = [name for name in names if name.endswith((".pb", ".pbtxt", ".meta")) and name not in _NOT_GRAPHS]
    graphs = graphs or [name for name in names if name.endswith(_FOREIGN_SUFFIXES)][:1]
    if len(graphs) == 1:
        return f"{folder}/{graphs[0]}"
    if graphs:
        raise InvalidArgumentError(f"{shown} holds several graphs; name one of {', '.join(graphs[:8])}")
    folders = [name for name in names if UNCONFINED.is_folder(f"{folder}/{name}")]
    if len(folders) == 1 and folders != ["variables"] and depth < _NESTING:
        return _in_folder(f"{folder}/{folders[0]}", f"{shown}/{folders[0]}", depth + 1)
    if any(name.endswith(".index") for name in names):
        raise _only_weights(shown)
    holds = f"only {', '.join(names[:8])}" if names else "nothing"
    raise NotFoundError(f"{shown} has no saved_model.pb, .pb, .pbtxt or .meta; it holds {holds}")


def _only_weights(shown: str) -> NotFoundError:
    return NotFoundError(
        f"{shown} is a checkpoint, which holds values but no graph; load the graph, with this as `checkpoint`"
    )


def _graph_file(path: str) -> str:
    if UNCONFINED.is_folder(path):
        return _in_folder(path, path)
    prefix = checkpoint_prefix(path)
    if posixpath.basename(path) in _NOT_GRAPHS and UNCONFINED.is_file(path):
        return _in_folder(posixpath.dirname(path), posixpath.dirname(path))
    if UNCONFINED.is_file(f"{prefix}.meta"):
        return f"{prefix}.meta"
    if not path.endswith(".meta") and UNCONFINED.is_file(f"{prefix}.index"):
        raise _only_weights(path)
    if not UNCONFINED.is_file(path):
        raise missing(path, "model")
    return path


def locate(path: PathLike) -> Location:
    """Where the graph of a model is. Close the result when its files are no longer needed."""
    from jaxops.formats import archives

    file = _graph_file(absolute(path))
    with UNCONFINED.open(file) as stream:
        head = stream.read(foreign.HEAD_BYTES)
        if not archives.is_archive(head):
            foreign.refuse_foreign(head, file)
            return Location(file, file)
        stream.seek(0)
        unpacked = tempfile.TemporaryDirectory(prefix="jaxops-")
        try:
            archives.unpack(stream, file, unpacked.name)
            inner = _in_folder(unpacked.name, file)
        except BaseException:
            unpacked.cleanup()
            raise
    return Location(inner, file + inner.removeprefix(unpacked.name), unpacked)
