"""Which buckets are worth compiling.

The first shape compiles exactly, so a model with one shape loses nothing. A request that no program holds has
to wait for one, so it gets a generous bucket. Tighter buckets, and exact programs for shapes that keep
coming, follow in the background (see `tightening`).
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxops.executor.buckets.shapes import Bucket, Dims, founders, pattern
from jaxops.padded import Range, Work

MASKING = 1.1  # a padded program's time at its bound, over that of the exact one

_LEAST_BOUND = 8
_REMEMBERED = 1024  # requests whose work is kept
_LARGE = 2**22  # elements, past which a bound is rounded up by less, to spare memory
_NEGLIGIBLE = 0.06  # of the work
_LEAST_SAVING = 0.03  # of the recent requests' time, for which a program is compiled


class Addition(NamedTuple):
    shapes: Bucket | Dims
    saving: float  # as a share of the recent requests' time


def next_multiple(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def rounded_up(size: int, steps: int) -> int:
    """To one of `steps` values in each doubling: for 2, those are 4, 6, 8, 12, 16 and so on."""
    return next_multiple(size, max((1 << (size - 1).bit_length()) // (2 * steps), 1))


class Policy:
    """For requests whose arrays have these ranks.

    ways: the number of devices over which the first axis of each array is split.
    """

    def __init__(self, ranks: Sequence[int], ways: int) -> None:
        self._ways = ways
        starts = np.cumsum([0, *ranks])[:-1]
        self._leading = [int(start) for start, rank in zip(starts, ranks) if rank]
        self._spans = [slice(int(start), int(start) + rank) for start, rank in zip(starts, ranks)]
        self._varying: list[slice] = []  # the arrays that have a symbol in some bucket
        self._freedom = 0  # the number of axes that vary in the trace from which `work` comes
        self.work: Callable[[Dims], float] = self.volume  # about how long a request takes at its exact shapes

    def note(self, bucket: Bucket) -> None:
        """A bucket that is to be compiled. It may change every `volume`."""
        self._varying = [
            span
            for span in self._spans
            if span in self._varying or any(axis.symbol is not None for axis in bucket.axes[span])
        ]

    def learn(self, bucket: Bucket, work: Work | None) -> None:
        """From a bucket's trace. It may change every `work`."""
        fixed = {at: axis.offset for at, axis in enumerate(bucket.axes) if axis.symbol is None}
        if work is None or len(bucket.axes) - len(fixed) < self._freedom:
            return
        places = dict(zip(bucket.symbols, founders(bucket.axes)))

        @functools.lru_cache(_REMEMBERED)
        def at_sizes(dims: Dims) -> float:
            as_traced = tuple(fixed.get(at, size) for at, size in enumerate(dims))
            found = work({name: dims[at] for name, at in places.items()})
            return found * self.volume(dims) / self.volume(as_traced)

        self._freedom, self.work = len(bucket.axes) - len(fixed), at_sizes

    def uneven(self, dims: Dims) -> list[int]:
        """The axes that must be padded if they are to be split."""
        return [at for at in self._leading if dims[at] > 1 and dims[at] % self._ways]

    def _bucket(self, dims: Dims, seen: np.ndarray, bounds: Sequence[int]) -> Bucket:
        axes = pattern(dims, seen, self.uneven(dims))
        split = {axes[at].symbol for at in self._leading}
        return Bucket(
            axes,
            tuple(
                Range(2, next_multiple(bounds[at], self._ways if symbol in split else 1))
                for symbol, at in enumerate(founders(axes))
            ),
        )

    def cost(self, bucket: Bucket) -> float:
        return MASKING * self.work(bucket.bounds)

    def volume(self, dims: Dims) -> float:
        """The number of elements in those of a request's arrays that vary."""
        return 1.0 + sum(math.prod(filter(None, dims[span])) for span in self._varying)

    def generous(self, dims: Dims, recent: Sequence[Dims]) -> Bucket:
        """A bucket that holds this request, and if it can the others, so that few more have to wait."""
        seen = np.array([*recent, dims], int)
        self.note(Bucket(pattern(dims, seen, self.uneven(dims)), ()))
        largest = max(map(self.volume, {*recent, dims}))
        steps, most = 1 if largest < _LARGE else 4, seen.max(0).tolist()
        # Long and thin requests beside short and wide ones would make one bucket for all far too large.
        if self.volume(tuple(most)) > 4 * largest:
            most = list(dims)
        least = _LEAST_BOUND if largest < _LARGE / 2**12 else 2
        return self._bucket(dims, seen, [rounded_up(max(n, least), steps) for n in most])

    def narrowed(self, bucket: Bucket, dims: Dims, recent: Sequence[Dims]) -> Bucket:
        """Without the sizes far below those seen. A kernel may need to know that a size is not tiny."""
        seen = np.array([*recent, dims], int)
        lows = [int(seen[seen[:, at] > 1, at].min()) for at in founders(bucket.axes)]
        return bucket._replace(ranges=tuple(Range(low, high) for low, (_, high) in zip(lows, bucket.ranges)))

    def _tight(self, dims: Dims, seen: np.ndarray, usual_work: float) -> Bucket:
        """Just large enough in the sizes that take time, and generous in the others.

        The time for some crops of a photo follows their number, and not the size of the photo.
        """
        bucket = self._bucket(dims, seen, [rounded_up(max(n, 1), 8) for n in dims])
        most = (work := self.work(bucket.bounds)) + _NEGLIGIBLE * max(work, usual_work)
        for symbol, at in enumerate(founders(bucket.axes)):
            if (wider := self._widened(bucket, symbol, min(seen[:, at].max(), 4 * dims[at]))) != bucket:
                bucket = wider if self.work(wider.bounds) <= most else bucket
        return bucket

    def _widened(self, bucket: Bucket, symbol: int, size: int) -> Bucket:
        ranges = list(bucket.ranges)
        high = next_multiple(rounded_up(int(size), 1), self._ways)
        ranges[symbol] = ranges[symbol]._replace(high=max(high, ranges[symbol].high))
        return bucket._replace(ranges=tuple(ranges))

    def spare(self, largest: Bucket, recent: Sequence[Dims]) -> Bucket:
        """The bucket, made wider where the sizes seen suggest that a rare request will outgrow it.

        The next record is taken to exceed the last by as much as that one leads the third.
        """
        ordered = np.sort(np.array(list(dict.fromkeys(recent)), int), 0)
        expected = 2 * ordered[-1] - ordered[-min(3, len(ordered))]
        for symbol, at in enumerate(founders(largest.axes)):
            if expected[at] > largest.bounds[at] and self.volume(largest.bounds) < _LARGE:
                largest = self._widened(largest, symbol, expected[at])
        return largest

    def best_additions(
        self,
        recent: Sequence[Dims],
        cost_now: Callable[[Dims], float],
        allowed: Callable[[Bucket], Bucket | None],
        most: int,
    ) -> list[Addition]:
        """The programs that would have saved the recent requests most, as long as each saves enough.

        allowed: gives a bucket in the form in which it can be compiled, if there is one.
        """
        seen, now = np.array(recent, int), np.array([*map(cost_now, recent)])
        usual_work = float(np.mean([*map(self.work, recent)]))
        costs: dict[Bucket | Dims, np.ndarray] = {}  # of each request, with that program
        for dims, count in collections.Counter(recent).items():
            if count > 1 and not self.uneven(dims):
                costs[dims] = np.where((seen == dims).all(1), self.work(dims), np.inf)
            tight = self._tight(dims, seen, usual_work)
            if tight.ranges and tight not in costs and (bucket := allowed(tight)):
                is_fixed, bounds = np.array([axis.symbol is None for axis in bucket.axes]), bucket.bounds
                holds = np.where(is_fixed, seen == bounds, (seen > 1) & (seen <= bounds)).all(1)
                costs[bucket] = np.where(holds, self.cost(bucket), np.inf)
        additions, total = list[Addition](), now.sum()
        while costs and len(additions) < most:
            savings = {shapes: np.maximum(now - cost, 0).sum() for shapes, cost in costs.items()}
            best = max(savings, key=savings.__getitem__)
            if savings[best] <= _LEAST_SAVING * now.sum():
                break
            additions.append(Addition(best, savings[best] / total))
            now = np.minimum(now, costs.pop(best))
        return additions
