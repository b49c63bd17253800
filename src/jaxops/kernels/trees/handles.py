"""Resources that have a handle before an op creates them."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

from jaxops.errors import NotFoundError
from jaxops.kernels import Resource, Store
from jaxops.kernels.store import shared_key
from jaxops.kernels.variables.handles import ANONYMOUS

T = TypeVar("T")
S = TypeVar("S", bound="Slot")


class Slot(Resource, Generic[T]):
    """Holds an immutable value, which writers replace under the lock once they know that all is well."""

    what = ""

    def __init__(self) -> None:
        self.content: T | None = None
        self.lock = threading.Lock()

    @property
    def value(self) -> T:
        content = self.content
        if content is None:
            raise NotFoundError(f"the {self.name} does not exist; run its initialiser")
        return content

    def create(self, content: T) -> None:
        """A second time changes nothing."""
        with self.lock:
            if self.content is None:
                self.content = content

    @contextlib.contextmanager
    def changing(self) -> Iterator[T]:
        """Its value, with other writers kept out."""
        with self.lock:
            yield self.value

    def close(self) -> None:
        self.content = None


def slot(kind: type[S], container: str, shared_name: str, store: Store) -> S:
    """In TensorFlow each kind has its own names, and the empty name is shared like any other."""
    if shared_name == ANONYMOUS:
        unshared = kind()
        unshared.name = kind.what
        return unshared
    return store.shared(f"{kind.what} {shared_key('', container, shared_name)!r}", kind, kind)
