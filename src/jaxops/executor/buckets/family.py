"""The buckets of requests that differ only in their sizes, and what has been seen of those requests."""

import collections
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxops import padded
from jaxops.caches import BoundedCache
from jaxops.executor.buckets.policy import Policy
from jaxops.executor.buckets.shapes import Bucket, Dims, by_array
from jaxops.executor.executables import Executable
from jaxops.kernels.checks import conditions_on_sizes
from jaxops.padded.sizes import value_of

Function = Callable[[Any, Any, list[Any], Any], Any]

RECENT = 256  # requests, by which further buckets are chosen
_BUCKETS, _CHOICES = 32, 1024  # how many of each are kept


class BucketProgram:
    """A bucket's program."""

    def __init__(self, bucket: Bucket, ranks: Sequence[int], function: Function) -> None:
        self.bucket, self.cost = bucket, 0.0
        self.shapes = list(by_array(bucket.bounds, ranks))
        self.seconds, self.calls = 0.0, 0
        self.work: padded.Work | None = None  # once it has been traced
        self._conditions: list[str] = []  # what the kernels demand, as sizes that must be 0 or more
        specs = bucket.specs(ranks)

        def on_padded(static: Any, donated: Any, arrays: list[Any], rest: tuple[Any, Any]) -> Any:
            with conditions_on_sizes(enforced=True) as conditions:
                result = padded.call(
                    lambda *given: function(static, donated, list(given), rest[0]),
                    *(arrays, specs, bucket.symbols, rest[1]),
                    inspect=lambda jaxpr: setattr(self, "work", padded.Work(jaxpr)),
                )
            self._conditions = list(dict.fromkeys(map(str, conditions)))
            return result

        self.executable = Executable(on_padded, static=[0], donated=[1])

    def sizes_for(self, dims: Dims) -> list[int] | None:
        """The value of each symbol, if the program gives this request the results of its exact shapes."""
        if (sizes := self.bucket.sizes_for(dims)) is None:
            return None
        symbols = dict(zip(self.bucket.symbols, sizes))
        return sizes if all(value_of(each, symbols) >= 0 for each in self._conditions) else None


class Choice(NamedTuple):
    program: BucketProgram
    sizes: list[int] | None  # None if the program is still to be compiled
    waste: float  # the share of its time that goes on padding


@dataclass(slots=True)
class Tally:
    """The padded calls since a family last got a tighter program."""

    requests: int = 0
    spent: float = 0.0  # seconds
    lost: float = 0.0  # those of them that went on padding
    patience: float = 1.0  # how many compilations those must be worth before another is considered

    def add(self, seconds: float, waste: float) -> None:
        self.requests += 1
        self.spent += seconds
        self.lost += seconds * waste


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
        return [*self.promised.values(), *(program for _, program in self.buckets.items())]

    def choice(self, dims: Dims) -> Choice | None:
        """The smallest compiled bucket that holds a request."""
        if (found := self.choices.get(dims)) is None:
            for program in sorted(self.programs(), key=operator.attrgetter("cost")):
                if (sizes := program.sizes_for(dims)) is not None:
                    found = Choice(program, sizes, 1 - self.policy.work(dims) / program.cost)
                    self.choices.put(dims, found)
                    break
        return found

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
