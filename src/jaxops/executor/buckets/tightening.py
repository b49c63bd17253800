"""Compiles tighter buckets, and exact programs for shapes that keep coming, in the background.

Compiling takes cores and the GIL from the requests, so it has to pay. The first few programs are compiled
together, as soon as there are some requests to go by, if they promise to pay soon. A later one is compiled
when it would already have saved the time that this takes.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax

from jaxops.executor.buckets.family import RECENT, Family, Tally, kind
from jaxops.executor.buckets.policy import Addition
from jaxops.executor.buckets.shapes import Bucket, Dims, by_array
from jaxops.executor.executables import abstract

if TYPE_CHECKING:
    from jaxops.executor.buckets.programs import Programs

Args = tuple[Any, ...]  # the function's

_EARLY = 7  # programs of one function, up to which the first tighter ones are compiled on trust
_TOGETHER = 4  # how many those are at most
_FEW = 16  # requests to go by
_HORIZON = 3000  # requests, within which each of those must promise to pay for itself
_LAUNCH = 3e-4  # seconds that any call takes, whatever its size


class Tightener:
    def __init__(self, programs: "Programs") -> None:
        self._programs = programs
        self._busy = threading.Lock()

    def note(self, family: Family, key: Hashable, seconds: float, waste: float, args: Args) -> None:
        """Count a padded call, of which the share `waste` went on padding. It may start a compilation."""
        tally, price = family.tally, self._programs.compile_seconds
        tally.add(max(seconds - _LAUNCH, 0), waste)
        if tally.requests < _FEW:
            return
        room = 0 if family.is_tightened else min(_EARLY - self._programs.compilations, _TOGETHER)
        due = 1 / _foresight(tally) if room > 0 else tally.patience
        if tally.lost < price * due or not self._busy.acquire(blocking=False):
            return
        try:
            like = (args[0], *jax.tree.map(abstract, args[1:]))
            _started(functools.partial(self._tighten, family, key, like, room))
        except BaseException:
            self._busy.release()
            raise

    def settle(self) -> None:
        """Wait for the programs that are being compiled, if any."""
        with self._busy:
            pass

    def _tighten(self, family: Family, key: Hashable, args: Args, room: int) -> None:
        """room: how many programs may be compiled before they have paid for themselves."""
        try:
            tally, price = family.tally, self._programs.compile_seconds
            additions = self._best_additions(family, key, max(room, 1))
            spent = tally.spent * (_foresight(tally) if room > 0 else 1)
            paying = [each.shapes for each in additions if each.saving * spent >= price]
            compile = functools.partial(self._compile, family, key, args)
            with contextlib.suppress(RuntimeError):  # no thread can start while the process ends
                for thread in [_started(functools.partial(compile, shapes)) for shapes in paying]:
                    thread.join()
            if paying or not additions:
                family.tally = Tally(requests=0 if paying else -RECENT)
            else:
                tally.patience *= 2
            family.is_tightened = True
        finally:
            self._busy.release()

    def _best_additions(self, family: Family, key: Hashable, most: int) -> list[Addition]:
        recent, known = list(family.recent), {program.bucket for program in family.programs()}

        def cost_now(dims: Dims) -> float:
            choice = family.choice(dims)
            is_exact = self._programs.exact.cache.get((key, tuple(by_array(dims, family.ranks))))
            return family.policy.work(dims) if is_exact or not choice else choice.program.cost

        def allowed(bucket: Bucket) -> Bucket | None:
            if family.refused.get(kind(bucket)):
                bucket = family.policy.narrowed(bucket, bucket.bounds, recent)
            return None if family.refusal(bucket) or bucket in known else bucket

        return family.policy.best_additions(recent, cost_now, allowed, most)

    def _compile(self, family: Family, key: Hashable, args: Args, shapes: Bucket | Dims) -> None:
        programs = self._programs
        if not isinstance(shapes, Bucket):
            with contextlib.suppress(Exception):  # the bucket goes on serving it
                programs.compile_exact(key, tuple(by_array(shapes, family.ranks)), args)
        elif programs.compile_padded(family, program := programs.padded(family, shapes), args):
            family.add(program)


def _foresight(tally: Tally) -> float:
    """By how much the first requests' time is multiplied, for those that are yet to come."""
    return max(_HORIZON / max(tally.requests, _FEW), 1)


def _started(work: Callable[[], None]) -> threading.Thread:
    """On a thread with this one's settings. JAX keeps them by thread, and a program's key holds them."""
    settings = [
        (each, each.value) for each in (jax.enable_x64, jax.default_matmul_precision, jax.default_device)
    ]

    def run() -> None:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            work()

    # No daemon: a process that ends while XLA compiles may crash.
    thread = threading.Thread(target=run, name="jaxops-buckets")
    thread.start()
    return thread
