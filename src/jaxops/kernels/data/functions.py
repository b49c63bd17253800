"""A dataset's function with the values that it captured, applied to one element or to many."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from jaxops.errors import OpError
from jaxops.kernels import Resource, Variant, require
from jaxops.kernels.context import current
from jaxops.kernels.data.elements import Element, as_tensor
from jaxops.kernels.failures import located
from jaxops.kernels.lookup.tables import HashTable
from jaxops.kernels.values import dereferenced, to_host, unboxed
from jaxops.schema import tensors

Outcome = Element | OpError

# Threads only contend for the interpreter unless an element takes longer than this.
_SECONDS_WORTH_A_THREAD = 5e-4
_RUNS_BETWEEN_TRIALS = {False: 16, True: 64}  # of the other way, without threads and with them
MOST_THREADS = 256

# A thread's helpers last as long as it does. New ones would each leave memory in an arena of malloc's.
_own = threading.local()


def processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pacer:
    """Decides whether a function's elements are shared among threads, by how long they have taken."""

    def __init__(self, pure: bool) -> None:
        self._pure, self._runs = pure, 0
        self._work = 0.0  # one thread's seconds for an element, of late
        self._pace = {False: 0.0, True: 0.0}  # the seconds between elements, without threads and with them

    def wants_threads(self) -> bool:
        slow = self._work > _SECONDS_WORTH_A_THREAD
        if not self._pure:
            return slow or not self._work  # it may wait for something, or for its other calls
        # Many small NumPy calls are slower on threads, which pass the interpreter back and forth at each.
        self._runs += 1
        faster = self._pace[True] < self._pace[False]
        return slow and faster != (not self._runs % _RUNS_BETWEEN_TRIALS[faster])

    def note(self, threads: int, seconds_per_element: float) -> None:
        self._work = threads * seconds_per_element
        # One slow run, as when something compiles, counts for little.
        self._pace[threads > 1] = min(seconds_per_element, 1.5 * self._pace[threads > 1] or math.inf)


class Function:
    """`f` is a graph's function, or any callable on arrays. These attributes of `f` are used if it has them.

    for_element(*args): as a call, but tuned for shapes that vary.
    for_shares(shares, captured, spread): the results for some lists of elements, which it may hand to
        `spread`, a `map` on threads. If it raises, it has drawn nothing.
    repeatable: it has no effects and reads nothing that changes. ordered: it draws or writes state.
    only_draws: it would be repeatable but for its random ops.
    """

    def __init__(self, f: Any, captured: Sequence[Any] = ()) -> None:
        require(callable(f), f"expected a function, got {f!r}")
        context = current()
        self.f, self.captured = f, [_bare(value) for value in captured]
        self._store, self._where = context.store, (context.node, context.op_type or "")
        self._call = getattr(f, "for_element", None) or _from_python(f)
        # Of all resources, only a table that is filled once is sure to stay as it is.
        fixed = all(isinstance(x, HashTable) for x in self.captured if isinstance(x, Resource))
        self.repeatable = getattr(f, "repeatable", False) and fixed
        self.only_draws = getattr(f, "only_draws", False) and fixed
        self._pacer = Pacer(pure=self.takes_runs)

    @property
    def takes_runs(self) -> bool:
        """Whether many elements at once give what they would one by one."""
        return self.repeatable or self.only_draws

    def __call__(self, *parts: Any) -> Element:
        self._store.require_open()
        try:
            return tuple(self._call(*map(as_tensor, parts), *self.captured))
        except OpError:
            raise
        except Exception as error:
            raise located(error, *self._where)  # noqa: B904 (it sets the cause)

    def _one_by_one(self, elements: Sequence[Element]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for element in elements:
            try:
                outcomes.append(self(*element))
            except OpError as error:
                outcomes.append(error)
        return outcomes

    def _outcomes(self, elements: Sequence[Element], threads: int, together: bool) -> Sequence[Outcome]:
        size = -(-len(elements) // threads)
        shares = [elements[start : start + size] for start in range(0, len(elements), size)]
        if together:
            self._store.require_open()
            with contextlib.suppress(OpError):  # one at a time shows whom to blame
                return self.f.for_shares(shares, self.captured, _on_threads)
        if getattr(self.f, "ordered", False):
            return self._one_by_one(elements)
        return [outcome for share in _on_threads(self._one_by_one, shares) for outcome in share]

    def each(
        self, elements: Sequence[Element], threads: int = 1, among_many: bool = False
    ) -> Sequence[Outcome]:
        """The result or the error for each element. among_many: most calls have more than one."""
        together = self.takes_runs and hasattr(self.f, "for_shares")
        together &= len(elements) > 1 or (among_many and not self.repeatable)
        threads, started = min(threads, len(elements)), time.perf_counter()
        may_spread = threads > 1 and (together or not getattr(self.f, "ordered", False))
        threads = threads if may_spread and self._pacer.wants_threads() else 1
        outcomes = self._outcomes(elements, threads, together)
        self._pacer.note(threads, (time.perf_counter() - started) / len(elements))
        return outcomes


def _on_threads(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """As `map`, with a thread for each call. All calls have ended when it returns or raises."""
    first, *others = zip(*columns)
    if not others:
        return [function(*first)]
    if not hasattr(_own, "pool"):
        _own.pool = ThreadPoolExecutor(MOST_THREADS, "jaxops-data-map")
    futures = [_own.pool.submit(function, *arguments) for arguments in others]
    try:
        return [function(*first), *(future.result() for future in futures)]
    finally:
        wait(futures)


def _bare(value: Any) -> Any:
    inner = unboxed(value)
    return inner if isinstance(inner, Resource | Variant) else value


def _from_python(f: Callable[..., Any]) -> Callable[..., list[Any]]:
    def call(*args: Any) -> list[Any]:
        result = f(*args)
        results = map(to_host, map(dereferenced, result if isinstance(result, list | tuple) else [result]))
        return [x if isinstance(x, np.ndarray | Variant | Resource) else tensors.to_array(x) for x in results]

    return call
