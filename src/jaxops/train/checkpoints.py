"""A folder of training checkpoints: `step-N` in TensorFlow's format or, for sharded state, in Orbax's."""

import re
from typing import Any

import jax
import numpy as np

from jaxops.errors import FailedPreconditionError, InvalidArgumentError
from jaxops.formats.access import UNCONFINED, PathLike
from jaxops.formats.bundle_writing import writing_bundle
from jaxops.formats.checkpoints import open_checkpoint
from jaxops.formats.paths import absolute
from jaxops.formats.stored import Saved
from jaxops.schema import dtypes

_KEPT = 2


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _finished(folder: str) -> dict[int, str]:
    """The entry that marks each whole checkpoint, by step. Both formats write it last, by renaming."""
    names = UNCONFINED.names(folder) if UNCONFINED.is_folder(folder) else []
    matches = (re.fullmatch(r"step-(\d+)(\.index|\.orbax)", name) for name in names)
    return dict(sorted((int(match[1]), match[0]) for match in matches if match))


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError:
        raise FailedPreconditionError("sharded checkpoints need Orbax; install jaxops[orbax]") from None
    return orbax.checkpoint


def save(path: PathLike, step: int, tree: Any) -> None:
    folder, arrays = absolute(path), _named(tree)
    UNCONFINED.make_folder(folder)
    if any(len(x.sharding.device_set) > 1 for x in arrays.values() if isinstance(x, jax.Array)):
        with _orbax().StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/step-{step}.orbax", arrays, force=True)
    else:
        with writing_bundle(f"{folder}/step-{step}") as writer:
            for name, array in arrays.items():
                value = np.asarray(array)
                writer.add(Saved(name, value, dtypes.as_dtype(value.dtype)))
    if jax.process_index() == 0:
        for old, marker in [item for item in _finished(folder).items() if item[0] <= step][:-_KEPT]:
            system, inner = UNCONFINED.resolve(f"{folder}/{marker}", write=True)
            system.rm(inner, recursive=True)
            UNCONFINED.remove(f"{folder}/step-{old}.data-00000-of-00001")


def restore(path: PathLike, like: Any) -> tuple[int, Any] | None:
    """The newest checkpoint's step and tree, placed as `like` is. None if there is none."""
    folder, wanted = absolute(path), _named(like)
    finished = _finished(folder)
    if not finished:
        return None
    step = max(finished)
    prefix = f"{folder}/step-{step}"
    if finished[step].endswith(".orbax"):
        with _orbax().StandardCheckpointer() as checkpointer:
            _require_match(prefix, checkpointer.metadata(f"{prefix}.orbax").item_metadata.tree, wanted)
            target = {
                n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in wanted.items()
            }
            found = checkpointer.restore(f"{prefix}.orbax", target)
    else:
        checkpoint = open_checkpoint(prefix)
        _require_match(prefix, checkpoint.tensors, wanted)
        found = {name: _placed(checkpoint.read(name), array) for name, array in wanted.items()}
    return step, jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])


def _placed(value: np.ndarray, like: Any) -> Any:
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: np.array(value[index], like.dtype)
    )


def _require_match(prefix: str, stored: Any, wanted: dict[str, Any]) -> None:
    for name in sorted({*stored, *wanted}):
        shapes = [list(group[name].shape) if name in group else "absent" for group in (stored, wanted)]
        if shapes[0] != shapes[1]:
            raise InvalidArgumentError(
                f"{prefix} is from another model or optimiser: {name!r} is {shapes[0]} there and {shapes[1]} "
                "here; use another folder"
            )
