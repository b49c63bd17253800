"""Compiles tighter buckets, and exact programs for shapes that keep coming, in the background.

Compiling takes cores and the GIL from the requests, so it has to pay. The first few programs are compiled
together, as soon as there are some requests to go by, if they promise to pay soon. A later one is compiled
when it would already have saved the time that this takes.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxops.executor.buckets.bucket_program import BucketProgram
from jaxops.executor.buckets.family import RECENT, Family, Tally, kind
from jaxops.executor.buckets.policy import Addition
from jaxops.executor.buckets.shapes import Bucket, Dims, by_array
from jaxops.executor.executables import abstract

if TYPE_CHECKING:
    from jaxops.executor.buckets.programs import Programs

Args = tuple[Any, ...]  # the function's


class Pace(NamedTuple):
    """When the first tighter programs of a function are compiled, on trust, and how many."""

    calls: int  # to go by
    together: int  # at most
    programs: int  # that the function may then have in all
    horizon: int  # calls, within which each must promise to pay for itself
    has_spare: bool  # whether one may be wider than any so far


FOR_FEEDS = Pace(16, 4, 7, 3000, False)
# What an earlier stage finds, such as a number of boxes, has no limit that a caller keeps to.
AFTER_A_STAGE = Pace(16, 4, 7, 10_000, True)
IN_A_LOOP = Pace(96, 8, 12, 60_000, False)  # one request brings many sizes

_LAUNCH = 3e-4  # seconds that any call takes, whatever its size


class Tightener:
    def __init__(self, programs: "Programs", pace: Pace) -> None:
        self._programs, self._pace = programs, pace
        self._busy = threading.Lock()

    def note(self, family: Family, key: Hashable, program: BucketProgram, dims: Dims, args: Args) -> None:
        """Count a padded call. It may start a compilation."""
        tally, price = family.tally, self._programs.compile_seconds
        tally.add(max(program.seconds - _LAUNCH, 0), lambda: 1 - family.policy.work(dims) / program.cost)
        if tally.requests < self._pace.calls:
            return
        room = 0 if family.is_tightened else min(self._room(), self._pace.together)
        due = 1 / self._foresight(tally) if room > 0 else tally.patience
        if tally.lost < price * due or not self._busy.acquire(blocking=False):
            return
        try:
            like = (args[0], *jax.tree.map(abstract, args[1:]))
            _started(functools.partial(self._tighten, family, key, like, room))
        except BaseException:
            self._busy.release()
            raise

    def _room(self) -> int:
        return self._pace.programs - self._programs.compilations

    def _foresight(self, tally: Tally) -> float:
        """By how much the first calls' time is multiplied, for those that are yet to come."""
        return max(self._pace.horizon / max(tally.requests, self._pace.calls), 1)

    def settle(self) -> None:
        """Wait for the programs that are being compiled, if any."""
        with self._busy:
            pass

    def _tighten(self, family: Family, key: Hashable, args: Args, room: int) -> None:
        """room: how many programs may be compiled before they have paid for themselves."""
        try:
            tally, price = family.tally, self._programs.compile_seconds
            additions = self._best_additions(family, key, max(room, 1))
            spent = tally.spent * (self._foresight(tally) if room > 0 else 1)
            paying = [each.shapes for each in additions if each.saving * spent >= price]
            if room > 0 and self._pace.has_spare and 0 < len(paying) < self._room():
                paying += self._spare(family)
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

    def _spare(self, family: Family) -> list[Bucket]:
        """A bucket for a rare large request, which would otherwise wait for one, if that is likely."""
        known = [program.bucket for program in sorted(family.programs(), key=operator.attrgetter("cost"))]
        spare = family.policy.spare(known[-1], list(family.recent)) if known else None
        return [spare] if spare and spare not in known and not family.refusal(spare) else []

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
