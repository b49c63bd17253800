"""Computing elements on another thread, ahead of their use."""

import atexit
import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

from jaxops.errors import DeadlineExceededError, OpError
from jaxops.kernels import Resource, Store, require
from jaxops.kernels.context import current
from jaxops.kernels.data.dataset import AUTOTUNE, Cursor, Dataset, Transformed, dataset
from jaxops.kernels.data.elements import Element, size_in_bytes
from jaxops.kernels.failures import located

# The bounds on what is computed early, where the pipeline leaves that open.
MOST_ELEMENTS, MOST_BYTES = 2048, 4 * 2**20

_IDLE_SECONDS = 2.0  # a thread whose buffer stays full ends, and the next step starts another
_SETTLING_SECONDS = 10.0
_pumps: "weakref.WeakSet[_Pump]" = weakref.WeakSet()
_pumps_lock = threading.Lock()


def affordable(*elements: Element, budget: int = MOST_BYTES) -> int:
    """How many elements like these may be held."""
    return max(1, min(MOST_ELEMENTS, budget // max(1, *map(size_in_bytes, elements))))


class _Pump:
    """Fills a buffer with elements, errors and at last None. It holds no reference to its cursor."""

    def __init__(
        self, source: Cursor, buffer: collections.deque[Any], least: int, grows: bool, store: Store
    ) -> None:
        self.source, self.buffer, self.store = source, buffer, store
        self._least, self._grows, self._capacity = least, grows, least
        self._changed, self._waiting = threading.Condition(), False
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._ended = bool(buffer) and buffer[-1] is None
        with _pumps_lock:
            _pumps.add(self)

    def _has_room(self) -> bool:
        return len(self.buffer) <= self._capacity - max(1, self._capacity // 4)  # refill in runs

    def _run(self) -> None:
        count = 0
        while True:
            if len(self.buffer) >= self._capacity or self._stopping or self._ended:
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._stopping or self._ended or self._has_room(), _IDLE_SECONDS
                    )
                    if self._stopping or self._ended or not self._has_room():
                        self._thread = None
                        self._changed.notify_all()
                        return
            outcome: Element | OpError | None
            try:
                outcome = self.source.next()
                if self._grows and outcome and not count % max(1, self._capacity // 8):
                    self._capacity = max(self._least, affordable(outcome))
            except Exception as error:
                outcome = error if isinstance(error, OpError) else located(error, None, "PrefetchDataset")
            self.buffer.append(outcome)
            self._ended, count = outcome is None, count + 1
            del outcome  # an array that only its consumer holds is fetched with no copy
            if self._waiting:
                with self._changed:
                    self._waiting = False
                    self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self.store.require_open()
            if self._thread is None and not self._ended:
                self._stopping = False
                self._thread = threading.Thread(target=self._run, name="jaxops-data-prefetch", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def take(self) -> Element | None:
        while not self.buffer:
            with self._changed:
                self._waiting = True
                self._wake()
                in_time = bool(self.buffer) or self._changed.wait(self.store.timeout)
                require(in_time, "timed out waiting for a dataset's element", DeadlineExceededError)
        if self.buffer[0] is None:
            return None
        outcome = self.buffer.popleft()
        if self._has_room():
            self._wake()
        if isinstance(outcome, OpError):
            raise outcome
        return outcome

    def stop(self, patience: float | None = 0) -> None:
        """The thread finishes the element at hand. Wait this many seconds for that."""
        with self._changed:
            thread, self._stopping = self._thread, True
            self._changed.notify_all()
        if thread and patience != 0 and thread is not threading.current_thread():
            thread.join(patience)


@atexit.register
def _stop_all(store: Store | None = None) -> None:
    with _pumps_lock:
        pumps = [pump for pump in _pumps if store in (None, pump.store)]
    for patience in (0, _IDLE_SECONDS):
        for pump in pumps:
            pump.stop(patience)


def settle(concerns: Callable[[Dataset], bool]) -> None:
    """Let the threads that read ahead in such datasets finish the element at hand, and end."""
    with _pumps_lock:
        pumps = [pump for pump in _pumps if concerns(pump.source.dataset)]
    for pump in sorted(
        pumps, key=lambda pump: -len(pump.source.dataset.pipeline())
    ):  # one starts its input's
        pump.stop(_SETTLING_SECONDS)


class _Threads(Resource):
    def __init__(self, store: Store) -> None:
        self._store = store

    def close(self) -> None:
        _stop_all(self._store)


# The rest steer TensorFlow's tuner.
@dataset("PrefetchDataset", ignores=["slack_period", "legacy_autotune"])
class Prefetch(Transformed):
    buffer_size: int
    buffer_size_min: int = 0

    def __post_init__(self) -> None:
        require(self.buffer_size >= AUTOTUNE, f"buffer_size = {self.buffer_size} is negative")
        store = self.store = current().store
        store.shared("tf.data/threads", _Threads, lambda: _Threads(store))

    def state(self) -> dict[str, Any]:
        return {"buffer": collections.deque()}

    def _pump(self, at: Cursor) -> _Pump:
        if at.live is None:
            least = max(2, self.buffer_size_min) if self.buffer_size == AUTOTUNE else self.buffer_size
            # Small elements are handed over in runs, as a switch of threads costs more than each of them.
            at.live = _Pump(at.input, at.buffer, least, self.repeatable, self.store)
            weakref.finalize(at, at.live.stop)
        return at.live

    def step(self, at: Cursor) -> Element | None:
        return self._pump(at).take() if self.buffer_size else at.input.next()

    def extend(self, at: Cursor, elements: list[Element], size: int) -> None:
        buffer = at.buffer
        while len(elements) < size:
            while len(elements) < size - 1 and buffer and type(buffer[0]) is tuple:
                elements.append(buffer.popleft())
            if (element := at.next()) is None:  # which also wakes the thread
                return
            elements.append(element)

    def pause(self, at: Cursor) -> None:
        if at.live:
            at.live.stop(patience=None)

    def cardinality(self) -> int:
        return self.input_dataset.cardinality()

    def get(self, index: int) -> Element:
        return self.input_dataset.get(index)
