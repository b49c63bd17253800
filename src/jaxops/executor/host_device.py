"""Keeps the JAX kernels of host stages and datasets on the CPU. On a chip, each element would be a launch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, cast

import jax

from jaxops.kernels.store import Store

_AS_IT_IS = contextlib.nullcontext()


def default_device() -> Any:
    """What the caller has chosen with `jax.default_device`, or None."""
    return jax.default_device.value


@functools.cache
def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None


@contextlib.contextmanager
def _switched() -> Iterator[None]:
    with jax.default_device(_cpu()), jax.transfer_guard_host_to_device("allow"):
        yield


def is_on_host_device() -> bool:
    """Whether JAX computes on the host's own CPU."""
    chosen = default_device()
    return jax.default_backend() == "cpu" if chosen is None else chosen is _cpu()


def on_host_device() -> contextlib.AbstractContextManager[Any]:
    """A block in which JAX computes on the CPU."""
    return _AS_IT_IS if is_on_host_device() or _cpu() is None else _switched()


class _OffTheMesh:
    placement = None

    def __init__(self, store: Store) -> None:
        self._store, self.constants = store, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def off_the_mesh(store: Store) -> Store:
    """The same store, for stages that run on this host alone."""
    return store if store.placement is None else cast(Store, _OffTheMesh(store))
