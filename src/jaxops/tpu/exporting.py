"""Writes a step as a `jax.export` artefact, which runs on one device and needs only JAX."""

import os
from typing import Any

import jax

from jaxops.formats.access import UNCONFINED, PathLike
from jaxops.formats.npz import write_arrays
from jaxops.tpu.steps import Step

PLATFORMS = ("cpu", "cuda", "tpu")


def export_step(step: Step, path: PathLike) -> None:
    """What the step only reads is built in. What it changes is a dict, whose first value goes to PATH.npz."""
    function, (args, kwargs) = step.placed(None), step.inputs
    leaves, structure = jax.tree.flatten_with_path(step.state)
    state = {jax.tree_util.keystr(where, simple=True, separator="/"): value for where, value in leaves}

    def call(given: dict[str, Any], *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        before = state | given
        outputs, after = function(jax.tree.unflatten(structure, before.values()), *args, **kwargs)
        pairs = zip(before.items(), jax.tree.leaves(after), strict=True)
        return outputs, {name: new for (name, old), new in pairs if name in given and new is not old}

    changed = {name: state[name] for name in jax.eval_shape(call, state, *args, **kwargs)[1]}
    program = jax.jit(call if changed else lambda *args, **kwargs: call({}, *args, **kwargs)[0])
    first = [jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), changed)] if changed else []
    serialized = jax.export.export(program, platforms=PLATFORMS)(*first, *args, **kwargs).serialize()
    with UNCONFINED.replacing(path) as stream:
        stream.write(serialized)
        if changed:
            write_arrays(f"{os.fsdecode(path)}.npz", changed)
