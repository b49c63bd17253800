"""The buckets of requests that differ only in their sizes, and what has been seen of those requests."""

import collections
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxops import padded
from jaxops.caches import BoundedCache
from jaxops.executor.buckets.bucket_program import BucketProgram
from jaxops.executor.buckets.policy import Policy
from jaxops.executor.buckets.shapes import Bucket, Dims

RECENT = 256  # requests, by which further buckets are chosen
_ALL_SAMPLED, _SAMPLED = 32, 11  # the first calls, and then one in so many
_BUCKETS, _CHOICES = 32, 1024  # how many of each are kept


class Choice(NamedTuple):
    program: BucketProgram
    sizes: list[int] | None  # None if the program is still to be compiled


@dataclass(slots=True)
class Tally:
    """The padded calls since a family last got a tighter program."""

    requests: int = 0
    spent: float = 0.0  # seconds
    lost: float = 0.0  # those of them that went on padding
    patience: float = 1.0  # how many compilations those must be worth before another is considered

    def add(self, seconds: float, waste: Callable[[], float]) -> None:
        """waste: the share of the time that went on padding. It takes some working out, so it is sampled."""
        self.requests += 1
        self.spent += seconds
        if self.requests <= _ALL_SAMPLED:
            self.lost += seconds * waste()
        elif self.requests % _SAMPLED == 0:
            self.lost += seconds * waste() * _SAMPLED


class Family:
    """The requests that differ only in their sizes."""

    def __init__(self, ranks: Sequence[int], ways: int) -> None:
        self.ranks, self.policy = ranks, Policy(ranks, ways)
        self.recent = collections.deque[Dims](maxlen=RECENT)  # but not those of a warm exact program
        self.buckets = BoundedCache[Bucket, BucketProgram](_BUCKETS)
        self.promised: dict[Bucket, BucketProgram] = {}  # compiled ahead, and so never dropped
        self.building = BoundedCache[Bucket, BucketProgram](
            _BUCKETS
        )  # threads that need the same one share it
        self.refused = BoundedCache[Bucket, str](_BUCKETS)  # why, by bucket or by `kind`
        self.choices = BoundedCache[Dims, Choice](_CHOICES)
        self.tally, self.is_tightened = Tally(), False

    def programs(self) -> list[BucketProgram]:
        return [*self.promised.values(), *self.buckets.values()]

    def choice(self, dims: Dims) -> Choice | None:
        """The smallest compiled bucket that holds a request."""
        if (found := self.choices.get(dims)) is None:
            for program in sorted(self.programs(), key=operator.attrgetter("cost")):
                if (sizes := program.sizes_for(dims)) is not None:
                    found = Choice(program, sizes)
                    self.choices.put(dims, found)
                    break
        return found

    def around(self, bucket: Bucket) -> BucketProgram | None:
        """The smallest program whose bucket holds all of this one."""
        holding = [program for program in self.programs() if program.bucket.holds(bucket)]
        return min(holding, key=operator.attrgetter("cost"), default=None)

    def add(self, program: BucketProgram) -> None:
        self.policy.learn(program.bucket, program.work)
        program.cost = self.policy.cost(program.bucket)
        self.buckets.put(program.bucket, program)
        self.building.discard(program.bucket)
        self._choose_afresh()

    def _choose_afresh(self) -> None:
        for program in self.programs():
            program.cost = self.policy.cost(program.bucket)
        self.choices = BoundedCache(_CHOICES)

    def promise(self, program: BucketProgram) -> None:
        self.policy.note(program.bucket)
        self.policy.learn(program.bucket, program.work)
        program.cost = self.policy.cost(program.bucket)
        self.promised = {**self.promised, program.bucket: program}
        self._choose_afresh()

    def withdraw(self, bucket: Bucket, reason: str) -> None:
        self.refused.put(bucket, reason)
        self.buckets.discard(bucket)
        self.promised = {other: program for other, program in self.promised.items() if other != bucket}
        self._choose_afresh()

    def refusal(self, bucket: Bucket) -> str | None:
        return self.refused.get(bucket) or self.refused.get(kind(bucket))


def kind(bucket: Bucket) -> Bucket:
    """What decides whether it traces: which axes vary, and how small they may be."""
    axes = tuple(axis._replace(offset=min(axis.offset, 2)) for axis in bucket.axes)
    return Bucket(axes, tuple(padded.Range(min(low, 3), 0) for low, _ in bucket.ranges))
