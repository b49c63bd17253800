"""The weighted quantile sketch of Chen and Guestrin's XGBoost paper, with TensorFlow's sizes and rounding.

A summary is a float32 matrix with a row for each value that it keeps, in ascending order: the value, its
weight, and the least and the greatest rank that it may have.
"""

import dataclasses
import functools
import math

import numpy as np

from jaxops.kernels import require

Summary = np.ndarray
EMPTY = np.zeros((0, 4), np.float32)


def exact(values: np.ndarray, weights: np.ndarray) -> Summary:
    distinct, first, slots = np.unique(values, return_index=True, return_inverse=True)
    sums = np.zeros(len(distinct), np.float32)
    np.add.at(sums, slots, weights)
    ranks = np.concatenate([np.zeros(1, np.float32), sums.cumsum()])
    return np.column_stack([values[first], sums, ranks[:-1], ranks[1:]])


def _gaps(summary: Summary) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the most weight that can lie before it, and the least up to and including it."""
    _, weight, least, greatest = summary.T
    return greatest - weight, least + weight


def _ranks_at(summary: Summary, values: np.ndarray) -> np.ndarray:
    """The weight and the bounds on the rank of each of these values, whether the summary has it or not."""
    before, through = _gaps(summary)
    at = np.searchsorted(summary[:, 0], values)
    ranks = np.zeros((len(values), 3), np.float32)
    ranks[:, 1], ranks[:, 2] = np.append(0, through)[at], np.append(before, summary[-1, 3])[at]
    is_kept = np.searchsorted(summary[:, 0], values, side="right") > at
    ranks[is_kept] = summary[at[is_kept], 1:]
    return ranks


def merged(first: Summary, second: Summary) -> Summary:
    if not len(first) or not len(second):
        return first if len(first) else second
    values = np.union1d(first[:, 0], second[:, 0])
    return np.column_stack([values, _ranks_at(first, values) + _ranks_at(second, values)])


def compressed(summary: Summary, size: int, epsilon: float) -> Summary:
    """About `size` rows, both ends among them, at the cost of an error of `epsilon` or `1 / size`."""
    size, count = max(size, 2), len(summary)
    if count <= size:
        return summary
    widest = float(summary[-1, 3]) * max(1 / size, epsilon)
    before, through = map(list, _gaps(summary))
    kept, debt = [0], 0  # the debt spreads the kept rows out, even where a few hold all the weight
    while (start := kept[-1]) < count - 1:
        end = start + 1
        while end < count and debt < count and float(before[end] - through[start]) <= widest:
            end, debt = end + 1, debt + size
        kept.append(max(end - 1, start + 1))
        debt -= count
    return summary[kept]


def boundaries(summary: Summary, count: int) -> np.ndarray:
    """Distinct values that represent the distribution. There are `count` at most."""
    if not len(summary):
        return summary[:, 0]
    (_, weight, least, greatest), (before, through) = summary[1:].T, _gaps(summary)
    gap = np.fmax.reduce(np.concatenate([greatest - least - weight, before[1:] - through[:-1]]), initial=0)
    epsilon = np.float32(np.float64(gap) / summary[-1, 3] + 1 / np.float64(count))
    kept = compressed(summary, count, float(epsilon))
    while len(kept) > count >= 0:  # drop the row whose neighbours have the least weight between them
        require(count >= 2, f"num_buckets = {count} is too few to hold the least and the greatest value")
        before, through = _gaps(kept)
        kept = np.delete(kept, 1 + np.argmin(before[2:] - through[:-2]), axis=0)
    values = kept[:, 0]
    return values[np.append(True, values[1:] != values[:-1])]


def quantiles(summary: Summary, count: int) -> np.ndarray:
    """The values nearest to `count` evenly spaced ranks, from the least value to the greatest."""
    if not len(summary):
        return summary[:, 0]
    before, through = _gaps(summary)
    doubled = 2 * (np.arange(count, dtype=np.float32) * summary[-1, 3] / np.float32(count - 1))
    below = np.searchsorted(np.maximum.accumulate(summary[1:, 2] + summary[1:, 3]), doubled, side="right")
    above = np.minimum(below + 1, len(summary) - 1)
    return summary[np.where(doubled < through[below] + before[above], below, above), 0]


def _block_size(epsilon: float, max_elements: int) -> int:
    """The rows that a level needs, for the error to stay below `epsilon` through all the levels."""
    if epsilon <= np.finfo(np.float64).eps:
        return max(max_elements, 2)
    levels, size = 1, 2
    while size << levels < max_elements:
        levels, size = levels + 1, math.ceil(levels / epsilon) + 1
    return size


@dataclasses.dataclass(frozen=True)
class Stream:
    """Summaries by level. One that outgrows a block is compressed and carried to the next level."""

    epsilon: float
    block_size: int
    levels: tuple[Summary, ...] = ()

    @classmethod
    def empty(cls, epsilon: float, max_elements: int) -> "Stream":
        require(0 < epsilon < 1, f"epsilon = {epsilon} is not between 0 and 1")
        require(max_elements > 0, f"max_elements = {max_elements} is not positive")
        return cls(epsilon, _block_size(epsilon, max_elements))

    def adding(self, summary: Summary) -> "Stream":
        if not len(summary):
            return self
        levels = list(self.levels)
        for index, held in enumerate([*levels, EMPTY]):
            summary = merged(compressed(summary, self.block_size, self.epsilon), held)
            settles = not len(held) or len(summary) <= self.block_size + 1
            levels[index : index + 1] = [summary if settles else EMPTY]
            if settles:
                break
        return dataclasses.replace(self, levels=tuple(levels))

    def summary(self) -> Summary:
        return functools.reduce(merged, self.levels, EMPTY)


def summarised(values: np.ndarray, weights: np.ndarray, epsilon: float) -> Summary:
    """A batch's summary. Values without a positive weight are left out."""
    stream, counts = Stream.empty(epsilon, len(values) + 1), ~(weights <= 0)
    values, weights, step = values[counts], weights[counts], 2 * stream.block_size
    for start in range(0, len(values), step):
        stream = stream.adding(exact(values[start : start + step], weights[start : start + step]))
    return stream.summary()
