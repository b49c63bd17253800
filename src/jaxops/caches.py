"""A cache for a process that runs for months: it has a size, and any thread may use it."""

import collections
import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Keeps at most `size` entries, and drops the one that was used least recently.

    `dropped` is called with each value that leaves. There is no lock: each step is one call on a dict, so a
    slow `get_or_make` holds up no other thread, and an interrupt leaves nothing held.
    """

    def __init__(self, size: int, dropped: Callable[[V], None] = lambda _: None) -> None:
        self._size, self._dropped = size, dropped
        self._entries: collections.OrderedDict[K, V] = collections.OrderedDict()

    def get(self, key: K) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """If two threads make a value for one key at once, both get the first to be finished."""
        if (found := self.get(key)) is None:
            found = self._entries.setdefault(key, make())
            self.shrink(self._size)
        return found

    def put(self, key: K, value: V) -> None:
        self.discard(key)
        self._entries[key] = value
        self.shrink(self._size)

    def discard(self, key: K) -> None:
        if (value := self._entries.pop(key, None)) is not None:
            self._dropped(value)

    def shrink(self, size: int) -> None:
        with contextlib.suppress(KeyError):  # another thread emptied it
            while len(self._entries) > size:
                self._dropped(self._entries.popitem(last=False)[1])

    def clear(self) -> None:
        self.shrink(0)

    def items(self) -> list[tuple[K, V]]:
        """From the least recently used to the most."""
        while True:
            with contextlib.suppress(RuntimeError):  # another thread changed it meanwhile
                return list(self._entries.items())

    def values(self) -> list[V]:
        """In no particular order, which spares hashing each key."""
        return list(dict.values(self._entries))

    def __len__(self) -> int:
        return len(self._entries)
