"""Lays the features of a batch of Examples out as dense, sparse and ragged tensors."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError
from jaxops.formats.example_scan import Irregular, is_worth_a_scan, scan
from jaxops.formats.examples import (
    FEATURE_LISTS,
    Columns,
    Wanted,
    entries_of,
    find_entries,
    items_in,
    listed,
    read_column,
)
from jaxops.formats.ragged import coordinates, padded, positions, splits_of
from jaxops.kernels import require
from jaxops.schema.tensors import PartialShape, format_shape

Sparse = tuple[np.ndarray, np.ndarray, np.ndarray]


class _About:
    """Names the feature in an error."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidArgumentError):
            name = self._key.decode(errors="replace")
            raise InvalidArgumentError(f"the feature {name!r}: {error.message}") from None


def _require_lengths(fits: np.ndarray, lengths: np.ndarray, shape: PartialShape) -> None:
    if not fits.all():
        row = fits.argmin()
        raise InvalidArgumentError(
            f"row {row} has {lengths[row]} values, which do not fit {format_shape(shape)}"
        )


def _defined(shape: PartialShape) -> tuple[int, ...]:
    require(shape is not None and None not in shape, f"the shape {format_shape(shape)} must be fully defined")
    return shape  # type: ignore[return-value]


def _records(serialized: np.ndarray) -> list[bytes]:
    if serialized.ndim > 1:
        raise InvalidArgumentError(f"serialized must be a scalar or vector, not {list(serialized.shape)}")
    return serialized.ravel().tolist()


def _of_few(records: list[bytes], wanted: Wanted) -> Columns:
    maps = [entries_of(record).get for record in records]
    lists = [listed(get(key), dtype) for key, dtype in wanted for get in maps]
    count, shape = len(records), (len(wanted), len(records))
    rows = joined = [row or () for row in lists]
    if count > 1:
        joined = [[*itertools.chain(*rows[at : at + count])] for at in range(0, len(rows), count)]
    return Columns(
        [np.array(row, dtype) for row, (_, dtype) in zip(joined, wanted)],
        np.fromiter(map(len, rows), np.int64, len(rows)).reshape(shape),
        np.array([row is not None for row in lists], bool).reshape(shape),
    )


def _columns(records: list[bytes], wanted: Wanted) -> Columns:
    """Two quick ways are tried first. The last reads anything, and names the culprit in an error."""
    with contextlib.suppress(Irregular, InvalidArgumentError):
        if is_worth_a_scan(records, wanted):
            return scan(records, wanted)
        if records:
            return _of_few(records, wanted)
    entries, shape = find_entries(records, [key for key, _ in wanted]), (len(wanted), len(records))
    found = Columns([], np.empty(shape, np.int64), np.empty(shape, bool))
    for at, (key, dtype) in enumerate(wanted):
        with _About(key):
            values, found.lengths[at], found.present[at] = read_column(entries[key], dtype)
        found.values.append(values)
    return found


@functools.lru_cache(128)
def _one_row(length: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and the shape of a sparse feature of one record, as a server is mostly asked."""
    indices, shape = np.zeros((length, rank), np.int64), np.array([1, length][-rank:], np.int64)
    indices[:, -1] = np.arange(length)
    indices.flags.writeable = shape.flags.writeable = False
    return indices, shape


class Features:
    """The features of Examples, or the context of SequenceExamples. Each goes by its place in `wanted`.

    The messages are a vector or a scalar. For a scalar, results lack the batch dimension.
    """

    def __init__(self, serialized: np.ndarray, wanted: Wanted) -> None:
        self._shape, self._count, self._wanted = serialized.shape, serialized.size, wanted
        self._values, self._lengths, self._present = _columns(_records(serialized), wanted)
        self._longest = np.maximum.reduce(self._lengths, 1, initial=0).tolist()

    def sparse(self, count: int) -> list[list[np.ndarray]]:
        """The indices, the values and the shapes of the first features."""
        values, longest, rank = self._values[:count], self._longest[:count], len(self._shape) + 1
        if not count:
            return [[], [], []]
        if self._count == 1 and max(longest) < 128:
            parts = [_one_row(length, rank) for length in longest]
            return [[part[0] for part in parts], values, [part[1] for part in parts]]
        lengths, bounds = self._lengths[:count].ravel(), [0, *itertools.accumulate(map(len, values))]
        indices = np.zeros((bounds[-1], rank), np.int64)
        if max(longest) > 1:
            cells = np.arange(len(lengths)).repeat(lengths)
            indices[:, -1] = positions(lengths)
        else:  # as for optional scalars
            cells = (lengths > 0).nonzero()[0]
        if self._shape:
            indices[:, 0] = cells - cells // self._count * self._count
        shapes = np.full((count, rank), self._count)
        shapes[:, -1] = longest
        return [[indices[start:end] for start, end in itertools.pairwise(bounds)], values, list(shapes)]

    def rows(self, at: int, width: int | None, default: np.ndarray) -> np.ndarray:
        """A sparse feature with its rows filled up to this width, or to the longest."""
        values, longest = self._values[at], self._longest[at]
        if width is not None and (longest > width or not self._shape):
            with _About(self._wanted[at][0]):
                require(self._shape, "it has no rows, since the message is a scalar")
                _require_lengths(self._lengths[at] <= width, self._lengths[at], (width,))
        shape = (*self._shape, longest if width is None else width)
        if len(values) == self._count * shape[-1]:
            return values.reshape(shape)
        limits.check_tensor_size(shape, values.itemsize)
        rows = default.repeat(self._count * shape[1]).reshape(shape)
        if longest:
            rows[np.arange(shape[1]) < self._lengths[at, :, None]] = values
        return rows

    def ragged(self, at: int) -> tuple[np.ndarray, np.ndarray]:
        return self._values[at], splits_of(self._lengths[at])

    def dense(self, at: int, default: np.ndarray, shape: PartialShape) -> np.ndarray:
        """With an unknown first dimension, rows are padded with the default. An empty default is none."""
        values, size = self._values[at], self._longest[at]
        is_even = size and len(values) == size * self._count and shape is not None and None not in shape
        if is_even and size == math.prod(shape) and (not default.size or default.shape == shape):  # type: ignore[arg-type]
            return values.reshape(self._shape + shape)  # type: ignore[operator]
        with _About(self._wanted[at][0]):
            if shape and shape[0] is None:
                return self._variable(at, default, _defined(shape[1:]))
            return self._fixed(at, default, _defined(shape))

    def _fixed(self, at: int, default: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        values, lengths, present = self._values[at], self._lengths[at], self._present[at]
        size = math.prod(shape)
        if default.size and default.shape != shape:
            raise InvalidArgumentError(f"its default has shape {list(default.shape)}, expected {list(shape)}")
        _require_lengths((lengths == size) | ~present, lengths, shape)
        if present.all():
            return values.reshape(self._shape + shape)
        require(default.size, f"it is required, but row {present.argmin()} lacks it")
        limits.check_tensor_size([len(present), size], default.itemsize)
        result = default.reshape(1, size).repeat(len(present), 0)
        result[present] = values.reshape(-1, size)
        return result.reshape(self._shape + shape)

    def _variable(self, at: int, filler: np.ndarray, inner: tuple[int, ...]) -> np.ndarray:
        values, lengths, stride = self._values[at], self._lengths[at], math.prod(inner)
        require(filler.size == 1, f"its padding must be one value, not of shape {list(filler.shape)}")
        require(stride, f"its steps of shape {list(inner)} hold no values")
        _require_lengths(lengths % stride == 0, lengths, (None, *inner))
        rows = padded(values.reshape(-1, *inner), lengths // stride, filler.reshape(()))
        return rows if self._shape else rows[0]


class FeatureLists:
    """The feature lists of SequenceExamples, which are a vector or a scalar as for `Features`."""

    def __init__(self, serialized: np.ndarray, keys: Sequence[bytes]) -> None:
        self.shape, self.entries = serialized.shape, find_entries(_records(serialized), keys, FEATURE_LISTS)

    def _steps(self, key: bytes, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values, the number of steps in each message, and the number of values in each step."""
        with _About(key):
            lists = list(map(items_in, self.entries[key]))
            values, lengths, _ = read_column(list(itertools.chain.from_iterable(lists)), dtype)
        return values, np.fromiter(map(len, lists), np.int64, len(lists)), lengths

    def sparse(self, key: bytes, dtype: np.dtype) -> Sparse:
        values, *nested_lengths = self._steps(key, dtype)
        indices = coordinates(nested_lengths)
        shape = np.array([*self.shape, *(lengths.max(initial=0) for lengths in nested_lengths)], np.int64)
        return indices if self.shape else indices[:, 1:], values, shape

    def ragged(self, key: bytes, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values, steps, lengths = self._steps(key, dtype)
        return values, splits_of(steps), splits_of(lengths)

    def dense(self, key: bytes, dtype: np.dtype, shape: PartialShape, optional: bool) -> tuple[Any, Any]:
        """The steps, padded with zeros, and their number in each message."""
        values, steps, lengths = self._steps(key, dtype)
        with _About(key):
            shape = _defined(shape)
            require(optional or None not in self.entries[key], "it is required, but a message lacks it")
            _require_lengths(lengths == math.prod(shape), lengths, shape)
        rows = padded(values.reshape(len(lengths), *shape), steps)
        return (rows, steps) if self.shape else (rows[0], steps[0])


def require_matching(*arguments: Sequence[Any]) -> None:
    if len(set(counts := [*map(len, arguments)])) > 1:
        raise InvalidArgumentError(f"the numbers of keys, types, shapes and defaults differ: {counts}")


def each(layout: Any, outputs: int, *arguments: Sequence[Any]) -> list[list[Any]]:
    """Lay out each of several features, and give a list for each of the layout's outputs."""
    require_matching(*arguments)
    results = list(map(layout, *arguments))
    return [[result[at] for result in results] for at in range(outputs)]
