"""What every resource that makes threads wait has in common."""

import threading
import time
from collections.abc import Callable

import numpy as np

from jaxops.errors import CancelledError, DeadlineExceededError
from jaxops.kernels import Resource, require
from jaxops.kernels.context import WAITER
from jaxops.kernels.values import boxed

BLOCKS = "it waits for other threads"

Element = list[np.ndarray]


def kept(value: np.ndarray) -> np.ndarray:
    """A tensor that will stay as it is, whatever the caller does to its own array."""
    return np.array(boxed(value))


class Blocking(Resource):
    """All state is read and changed under `changed`, and whoever changes it notifies all."""

    def __init__(self, timeout: float | None) -> None:
        self.changed, self._timeout, self._abandoned = threading.Condition(), timeout, False

    def deadline(self, timeout_ms: int = -1) -> float | None:
        seconds = self._timeout if timeout_ms < 0 else timeout_ms / 1000
        return None if seconds is None else time.monotonic() + seconds

    def wait(self, ready: Callable[[], object], deadline: float | None) -> None:
        left = None if deadline is None else deadline - time.monotonic()
        waiter = WAITER.get()
        if waiter and not ready():
            waiter.wake = self._wake
            waiter.waits()
        in_time = self.changed.wait_for(
            lambda: self._abandoned or (waiter and waiter.cancelled) or ready(), left
        )
        require(not (waiter and waiter.cancelled), "another op of the run failed", CancelledError)
        require(not self._abandoned, "the session was closed", CancelledError)
        require(in_time, f"timed out waiting for {self.name!r}", DeadlineExceededError)

    def _wake(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self._abandoned = True
        self._wake()
