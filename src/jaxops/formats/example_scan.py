"""Reads a large batch of Examples with NumPy, stepping through all of them at once.

It takes only the layout that every protobuf library writes, and leaves anything else to `examples`.
"""

from collections.abc import Sequence

import numpy as np

from jaxops.formats.examples import KINDS, Column, packed_numbers
from jaxops.formats.ragged import splits_of

LEAST_RECORDS = 128  # with fewer, NumPy's calls cost more than they save

_FIRST, _SECOND = 0x0A, 0x12  # the tags of delimited fields 1 and 2
_SHIFTS = np.arange(64, -1, -8).astype(np.uint64)  # by the number of high bytes to keep
_Spans = tuple[np.ndarray, np.ndarray]


def _word(data: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(data, "little"))


class Irregular(Exception):
    """The batch needs the general parser."""


class Scan:
    """The map entries of a batch, as positions in its joined bytes."""

    def __init__(self, records: Sequence[bytes]) -> None:
        self._count = len(records)
        self._data = b"".join([bytes(8), *records, bytes(8)])
        self._raw = np.frombuffer(self._data, np.uint8)
        bounds = splits_of(np.fromiter(map(len, records), np.int64, len(records))) + 8
        rows = (bounds[1:] > bounds[:-1]).nonzero()[0]
        ends = bounds[1:][rows]
        owners, starts, self._ends = self._repeated(self._filling(bounds[rows], ends, _FIRST), ends, 4096)
        self._rows = rows[owners]
        self._keys, key_ends = self._field(starts, _FIRST)
        self._key_sizes, self._starts = key_ends - self._keys, self._filling(key_ends, self._ends, _SECOND)
        self._words = np.ndarray(len(self._data) - 7, "<u8", self._data, strides=(1,))  # one at each byte
        # A key's last eight bytes tell it from nearly all others.
        self._tails = self._words[key_ends - 8] >> _SHIFTS[np.minimum(self._key_sizes, 8)]

    def _field(self, at: np.ndarray, tag: int) -> _Spans:
        """Where the contents start and end of the delimited fields at these positions."""
        take = self._raw.take
        if (take(at, mode="clip") != tag).any():
            raise Irregular
        sizes, starts = take(at + 1, mode="clip").astype(np.int64), at + 2
        for bits in (7, 14, 21, 28):
            more = sizes >> bits
            if not more.any():
                return starts, starts + sizes
            sizes += (take(starts, mode="clip") * more - more) << bits
            starts += more
        raise Irregular

    def _filling(self, at: np.ndarray, ends: np.ndarray, tag: int) -> np.ndarray:
        """Where the contents start of fields that must reach exactly to `ends`."""
        starts, found = self._field(at, tag)
        if (found != ends).any():
            raise Irregular
        return starts

    def _repeated(self, at: np.ndarray, ends: np.ndarray, most: int) -> tuple[np.ndarray, ...]:
        """For the items of a repeated field 1: whose each is, and its span. All first items come first."""
        owners, none = np.arange(len(at)), np.zeros(0, np.int64)
        found = [(none, none, none)]
        for _ in range(most):
            if not (going := at < ends).all():
                if (at > ends).any():
                    raise Irregular
                owners, at, ends = owners[going], at[going], ends[going]
            if not len(at):
                return tuple(map(np.concatenate, zip(*found)))
            starts, at = self._field(at, _FIRST)
            found.append((owners, starts, at))
        raise Irregular

    def _entries(self, key: bytes) -> np.ndarray:
        """The entry of this key in each row that has a list for it. The last of two wins."""
        chosen = (self._tails == _word(key[-8:])).nonzero()[0]
        chosen = chosen[self._key_sizes[chosen] == len(key)]
        for at in range(0, len(key) - 8, 8):
            chosen = chosen[self._words[self._keys[chosen] + at] == _word(key[at : at + 8])]
        by_row = np.full(self._count, -1)
        np.maximum.at(by_row, self._rows[chosen], chosen)
        chosen = by_row[by_row >= 0]
        return chosen[self._starts[chosen] < self._ends[chosen]]

    def _strings(self, starts: np.ndarray, ends: np.ndarray) -> _Spans:
        owners, firsts, lasts = self._repeated(starts, ends, 8 + self._count // 16)
        order, data = owners.argsort(kind="stable"), self._data
        items = [data[first:last] for first, last in zip(firsts[order].tolist(), lasts[order].tolist())]
        return np.fromiter(items, object, len(items)), np.bincount(owners, minlength=len(starts))

    def _numbers(self, starts: np.ndarray, ends: np.ndarray, dtype: np.dtype) -> _Spans:
        filled = starts < ends
        starts[filled] = self._filling(starts[filled], ends[filled], _FIRST)
        sizes = ends - starts
        splits = splits_of(sizes)
        if splits[-1] > 256 * len(sizes):
            runs = [self._data[start:end] for start, end in zip(starts.tolist(), ends.tolist())]
            raw = np.frombuffer(b"".join(runs), np.uint8)
        elif splits[-1] and (sizes == sizes[0]).all():
            raw = np.ndarray(len(self._data) - sizes[0] + 1, f"V{sizes[0]}", self._data, strides=(1,))[starts]
        else:
            raw = self._raw[(starts - splits[:-1]).repeat(sizes) + np.arange(splits[-1])]
        if (decoded := packed_numbers(raw.view(np.uint8), splits, dtype)) is None:
            raise Irregular
        return decoded[0], decoded[1][1:] - decoded[1][:-1]

    def column(self, key: bytes, dtype: np.dtype) -> Column:
        entries = self._entries(key)
        rows, ends = self._rows[entries], self._ends[entries]
        starts = self._filling(self._starts[entries], ends, KINDS[dtype.kind][1] << 3 | 2)
        values, counts = (
            self._strings(starts, ends) if dtype.kind == "O" else self._numbers(starts, ends, dtype)
        )
        lengths, present = np.zeros(self._count, np.int64), np.zeros(self._count, bool)
        lengths[rows], present[rows] = counts, True
        return Column(values, lengths, present)
