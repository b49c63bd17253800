"""A bucket: the shapes that one program can take."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxops.padded import Range

T = TypeVar("T")
Dims = tuple[int, ...]  # the sizes of all the axes of a request's arrays, one array after another


class Axis(NamedTuple):
    """Its size is a symbol's value plus the offset or, with no symbol, just the offset."""

    symbol: int | None
    offset: int


class Bucket(NamedTuple):
    axes: tuple[Axis, ...]
    ranges: tuple[Range, ...]  # of each symbol

    def sizes_for(self, dims: Dims) -> list[int] | None:
        """The value of each symbol, or None if the bucket does not hold the request."""
        sizes: dict[int | None, int] = {None: 0}
        if any(
            sizes.setdefault(symbol, n - offset) != n - offset for (symbol, offset), n in zip(self.axes, dims)
        ):
            return None
        found = [sizes[symbol] for symbol in range(len(self.ranges))]
        return found if all(low <= n <= high for n, (low, high) in zip(found, self.ranges)) else None

    def holds(self, other: "Bucket") -> bool:
        return self.axes == other.axes and all(
            mine.low <= theirs.low and theirs.high <= mine.high
            for mine, theirs in zip(self.ranges, other.ranges)
        )

    @property
    def bounds(self) -> Dims:
        return tuple(
            offset + (0 if symbol is None else self.ranges[symbol].high) for symbol, offset in self.axes
        )

    @property
    def symbols(self) -> dict[str, Range]:
        return {_name(symbol): each for symbol, each in enumerate(self.ranges)}

    def specs(self, ranks: Sequence[int]) -> list[str | None]:
        """Each array's shape as JAX spells it, or None if it is fixed."""
        return [
            ", ".join(map(_spelt, axes)) if any(symbol is not None for symbol, _ in axes) else None
            for axes in by_array(self.axes, ranks)
        ]

    def describe(self, ranks: Sequence[int]) -> str:
        shapes = dict.fromkeys(f"[{spec}]" for spec in self.specs(ranks) if spec)
        ranges = [f"{name} from {low} to {high}" for name, (low, high) in self.symbols.items()]
        return f"{' '.join(shapes)} with {', '.join(ranges)}"


def _name(symbol: int) -> str:
    return f"n{symbol}" if symbol >= 4 else "nmpq"[symbol]


def _spelt(axis: Axis) -> str:
    if axis.symbol is None:
        return str(axis.offset)
    return _name(axis.symbol) + (f" + {axis.offset}" if axis.offset else "")


def by_array(flat: Sequence[T], ranks: Sequence[int]) -> Iterator[tuple[T, ...]]:
    remaining = iter(flat)
    return (tuple(itertools.islice(remaining, rank)) for rank in ranks)


def pattern(dims: Dims, requests: np.ndarray, also: Sequence[int] = ()) -> tuple[Axis, ...]:
    """Which axes of a request get symbols: those that have varied among `requests`, and those in `also`.

    Sizes of 0 and 1 stay fixed, because kernels treat them apart: 1 broadcasts. Axes that have always been
    equal share a symbol, as two inputs of one batch must. So do axes that have always differed by one, as a
    ragged tensor's row splits and its batch do.
    """
    axes, founders = dict[int, Axis](), list[int]()
    for at in sorted(range(len(dims)), key=dims.__getitem__):
        column = requests[:, at]
        if dims[at] < 2 or (at not in also and (column == dims[at]).all()):
            axes[at] = Axis(None, dims[at])
            continue
        gaps = ((first, dims[at] - dims[first]) for first in founders)
        found = next(
            ((f, gap) for f, gap in gaps if gap < 2 and (column == requests[:, f] + gap).all()), None
        )
        founders += [] if found else [at]
        axes[at] = Axis(*(found or (at, 0)))
    numbers: dict[int | None, int] = {first: number for number, first in enumerate(sorted(founders))}
    return tuple(Axis(numbers.get(axes[at].symbol), axes[at].offset) for at in range(len(dims)))


def founders(axes: Sequence[Axis]) -> list[int]:
    """For each symbol, the first axis whose size it is."""
    count = len({symbol for symbol, _ in axes} - {None})
    return [axes.index(Axis(symbol, 0)) for symbol in range(count)]
