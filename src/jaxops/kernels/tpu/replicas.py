"""The mapped axis along which the replicas of a computation lie."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax

# A caller's own `vmap` or `shard_map` supplies replicas by giving its axis this name.
REPLICA = "replica"

_AXIS: contextvars.ContextVar[Any] = contextvars.ContextVar("jaxops_replica_axis", default=REPLICA)


@contextlib.contextmanager
def along(name: Any) -> Iterator[None]:
    token = _AXIS.set(name)
    try:
        yield
    finally:
        _AXIS.reset(token)


def axis() -> Any:
    return _AXIS.get()


def count() -> int:
    """How many replicas run this code. Outside any mapped axis there is one."""
    try:
        return lax.axis_size(axis())
    except NameError:
        return 1


def index() -> Any:
    return lax.axis_index(axis()) if count() > 1 else 0


def gathered(value: Any) -> Any:
    """Every replica's value, along a new first axis."""
    return lax.all_gather(value, axis()) if count() > 1 else value[None]


def mesh_of(values: Any) -> Any:
    """The abstract mesh over which traced values already lie, or None."""
    arrays = [leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), None)
