"""Reads a batch of Examples with NumPy, stepping through all of them, and all their features, at once.

It takes only the layout that every protobuf library writes, and leaves anything else to `examples`. Arrays
here are short, so each call's own cost counts: they are tested as bytes, and selected from with `take`.
"""

import collections
import functools
import itertools
from typing import Any

import numpy as np

from jaxops.formats.examples import KINDS, Columns, Wanted, items_in, packed_numbers
from jaxops.schema.tensors import object_array

_LEAST_FEATURES, _LEAST_BYTES = 160, 2**18  # in a batch; with less, NumPy's calls cost more than they save
_MOST_CELLS = 2**24  # keys times records, or steps times records
_LEAST_PIECE, _PIECE_BYTES = 512, 2**18  # a large batch goes in pieces, which stay in the cache
_WIDEST = 128  # the bytes that are read at once from the start of a key or a short string
_FIRST, _SECOND = b"\x0a", b"\x12"  # the tags of delimited fields 1 and 2
_LIST_TAGS = {letter: bytes([number << 3 | 2]) for letter, (_, number) in KINDS.items()}
_Spans = tuple[np.ndarray, np.ndarray]


class Irregular(Exception):
    """The batch needs the general parser."""


def is_worth_a_scan(records: list[bytes], wanted: Wanted) -> bool:
    cells = len(records) * len(wanted)
    is_enough = cells >= _LEAST_FEATURES or len(records[0] if records else b"") * len(records) >= _LEAST_BYTES
    return is_enough and len(records) > 3 and 0 < cells <= _MOST_CELLS


def _any(flags: np.ndarray) -> bool:
    return 1 in flags.tobytes()


def _runs(data: bytes, dtype: str) -> np.ndarray:
    """The item of this type that starts at each byte."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


@functools.cache
def _masks(words: int) -> np.ndarray:
    """For each size in bytes, the words that keep so many."""
    return (np.tri(8 * words + 1, 8 * words, -1, np.uint8) * 255).view(np.uint64)


def _words(data: bytes, starts: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """Each span as a row of `count` words, cut short or filled up with zeros."""
    words = _runs(data, f"V{8 * count}")[starts].view(np.uint64).reshape(len(starts), count)
    words &= _masks(count).take(sizes, 0, mode="clip")
    return words


class _Keys:
    """Finds which of the wanted keys some bytes spell, by a hash of their words and then a comparison."""

    def __init__(self, wanted: Wanted) -> None:
        keys = dict.fromkeys(key for key, _ in wanted)
        self._width = max(map(len, keys)) // 8 + 1  # in words, with the byte that gives the size
        if 8 * self._width > _WIDEST:
            raise Irregular
        spelt = b"".join((bytes([len(key)]) + key).ljust(8 * self._width, b"\0") for key in keys)
        words = np.frombuffer(spelt, np.uint64).reshape(len(keys), -1)
        self._factors = np.random.default_rng(0).integers(2**64, size=self._width, dtype=np.uint64) | 1
        self._hashes, order = np.unique(self._hashed(words), return_index=True)
        if len(order) < len(keys):
            raise Irregular
        self.count, self._words = len(keys), words[order]
        # Features are read in the order of their types. These lead from that order to `wanted`, and to a key.
        self.places = sorted(range(len(wanted)), key=lambda place: wanted[place][1].kind)
        numbers = dict(zip(keys, order.argsort().tolist()))
        self.key_numbers = np.array([numbers[wanted[place][0]] for place in self.places])
        self.unsorted = np.argsort(self.places)
        self.types = collections.Counter(wanted[place][1] for place in self.places)

    def _hashed(self, words: np.ndarray) -> np.ndarray:
        return (words ^ words >> 29) @ self._factors

    def numbers(self, data: bytes, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The number of the key in each span, which starts with its size. An unwanted key gets `count`."""
        words = _words(data, starts, sizes, self._width)
        numbers = self._hashes.searchsorted(self._hashed(words))
        words ^= self._words.take(numbers, 0, mode="clip")
        np.putmask(numbers, functools.reduce(np.bitwise_or, words.T) != 0, self.count)
        return numbers


_keys = functools.lru_cache(64)(_Keys)


class _Joined:
    """Messages end to end. Each method reads at many positions."""

    def __init__(self, records: list[bytes]) -> None:
        self.data = b"\0\0".join([*records, bytes(_WIDEST)])  # a step from a record's end reads a size of 0
        self._raw = np.frombuffer(self.data, np.uint8)
        self._next = self._raw[1:]

    def _contents(self, at: np.ndarray) -> _Spans:
        """Where the contents start and end of the delimited fields at these positions."""
        sizes, starts = self._next.take(at, mode="clip"), at + 2
        ends = starts + sizes
        for bits in (7, 14, 21, 28):
            if sizes.tobytes().isascii():
                return starts, ends
            more = sizes >> 7
            sizes = self._raw.take(starts, mode="clip") * more
            starts += more
            ends += ((sizes.astype(np.int64) - more) << bits) + more
        raise Irregular

    def field(self, at: np.ndarray, tags: bytes) -> _Spans:
        """The same, for fields that must have these tags, or all this one."""
        if self._raw.take(at, mode="clip").tobytes() != (tags * len(at) if len(tags) == 1 else tags):
            raise Irregular
        return self._contents(at)

    def filling(self, at: np.ndarray, ends: np.ndarray, tags: bytes) -> np.ndarray:
        """Where the contents start of fields that must reach exactly to `ends`."""
        starts, found = self.field(at, tags)
        if _any(found != ends):
            raise Irregular
        return starts

    def filling_if_any(self, at: np.ndarray, ends: np.ndarray, tag: bytes) -> np.ndarray:
        """The same, but an empty span stays one."""
        if not _any(at == ends):
            return self.filling(at, ends, tag)
        starts, filled = at.copy(), (at < ends).nonzero()[0]
        starts[filled] = self.filling(at.take(filled), ends.take(filled), tag)
        return starts

    def repeated(self, at: np.ndarray, limits: np.ndarray, most: int) -> tuple[np.ndarray, ...]:
        """For the items of a repeated field 1: whose each is, and its span. All first items come first."""
        steps, done, sizes_at = [at], limits.tobytes(), self._next.take
        while at.tobytes() != done:
            if len(steps) > most or len(steps) * len(at) > _MOST_CELLS:
                raise Irregular
            sizes = sizes_at(at)
            at = np.minimum(at + sizes + 2 if sizes.tobytes().isascii() else self._contents(at)[1], limits)
            steps.append(at)
        places = np.array(steps)
        items = (places < limits).ravel().nonzero()[0]
        owners = items - items // len(at) * len(at)
        starts, ends = self.field(places.take(items), _FIRST)
        if _any(ends > limits.take(owners)):
            raise Irregular
        return owners, starts, ends

    def _slices(self, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
        data = self.data
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist())]

    def _strings(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        sizes = ends - starts
        if (count := np.maximum.reduce(sizes, initial=0) // 8 + 1) * 8 <= _WIDEST:
            fixed = _words(self.data, starts, sizes, count).view(f"S{8 * count}").ravel()
            if not _any(np.strings.str_len(fixed) != sizes):  # NumPy drops the zeros at a string's end
                return fixed.astype(object)
        return object_array(self._slices(starts, ends))

    def _numbers(self, starts: np.ndarray, ends: np.ndarray, dtype: np.dtype) -> _Spans:
        sizes = ends - starts
        run_ends = sizes.cumsum()
        if run_ends[-1] and not _any(sizes != sizes[0]):
            raw = _runs(self.data, f"V{sizes[0]}")[starts].view(np.uint8)
        elif run_ends[-1] > 64 * len(sizes):
            raw = np.frombuffer(b"".join(self._slices(starts, ends)), np.uint8)
        else:
            raw = self._raw.take((ends - run_ends).repeat(sizes) + np.arange(run_ends[-1]))
        if (decoded := packed_numbers(raw, sizes, dtype)) is None:
            raise Irregular
        return decoded

    def items(self, starts: np.ndarray, ends: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, Any]:
        """The values in these strings or packed runs, and how many each has."""
        return (self._strings(starts, ends), 1) if dtype.kind == "O" else self._numbers(starts, ends, dtype)

    def lists(self, starts: np.ndarray, ends: np.ndarray, dtype: np.dtype) -> _Spans:
        """The same for lists, which may be empty or hold many strings."""
        if dtype.kind != "O":
            return self._numbers(self.filling_if_any(starts, ends, _FIRST), ends, dtype)
        try:
            owners, firsts, lasts = self.repeated(starts, ends, 4 + len(starts) // 8)
        except Irregular:  # long lists are quicker one by one
            lists = list(map(items_in, self._slices(starts, ends)))
            return object_array(itertools.chain.from_iterable(lists)), np.array([*map(len, lists)])
        order = owners.argsort(kind="stable")
        return self._strings(firsts.take(order), lasts.take(order)), np.bincount(owners, None, len(starts))


def _entries(joined: _Joined, records: list[bytes], keys: _Keys) -> tuple[np.ndarray, ...]:
    """The spans of all Features, and which of them is each wanted one's in each record, or -1."""
    count = len(records)
    sizes = np.fromiter(map(len, records), np.int64, count)
    ends = (sizes + 2).cumsum() - 2
    rows, starts, ends = joined.repeated(joined.filling_if_any(ends - sizes, ends, _FIRST), ends, 4096)
    key_ends = joined.field(starts, _FIRST)[1]
    features = joined.filling(key_ends, ends, _SECOND)
    starts += 1
    cells = keys.numbers(joined.data, starts, key_ends - starts) * count + rows

    # The last of two entries wins, even if it has no list.
    entries, numbers = np.full((keys.count + 1, count), -1), np.arange(len(cells))
    np.putmask(numbers, features == ends, -1)
    entries.ravel()[cells] = numbers
    return features, ends, entries.take(keys.key_numbers, 0)


def _columns(records: list[bytes], wanted: Wanted) -> Columns:
    keys, joined = _keys(wanted), _Joined(records)
    features, ends, entries = _entries(joined, records, keys)
    present = entries >= 0
    cells = present.ravel().nonzero()[0]
    chosen = entries.take(cells)

    key_bounds = [0, *itertools.accumulate(keys.types.values())]
    bounds = cells.searchsorted([key * len(records) for key in key_bounds]).tolist()
    parts = list(zip(keys.types, itertools.starmap(slice, itertools.pairwise(bounds))))
    tags = b"".join([_LIST_TAGS[dtype.kind] * (part.stop - part.start) for dtype, part in parts])
    ends = ends.take(chosen)
    starts = joined.filling(features.take(chosen), ends, tags)
    try:
        starts, read = joined.filling(starts, ends, _FIRST), joined.items  # most lists hold one string or run
    except Irregular:
        read = joined.lists
    values, lengths = {}, np.zeros(entries.shape, np.int64)
    for dtype, part in parts:
        values[dtype] = np.zeros(0, dtype)
        if part.start < part.stop:
            values[dtype], lengths.ravel()[cells[part]] = read(starts[part], ends[part], dtype)

    columns = [ends] * len(wanted)
    for place, total in zip(keys.places, np.add.reduce(lengths, 1).tolist()):
        rest = values[dtype := wanted[place][1]]
        columns[place], values[dtype] = rest[:total], rest[total:]
    return Columns(columns, lengths.take(keys.unsorted, 0), present.take(keys.unsorted, 0))


def scan(records: list[bytes], wanted: Wanted) -> Columns:
    """If it raises Irregular or InvalidArgumentError, the general parser can say more."""
    step = max(_LEAST_PIECE, _PIECE_BYTES // max(1, len(records[0]), len(records[-1])))
    if len(records) < 2 * step:
        return _columns(records, wanted)
    values, lengths, present = zip(
        *(_columns(records[at : at + step], wanted) for at in range(0, len(records), step))
    )
    return Columns([*map(np.concatenate, zip(*values))], np.hstack(lengths), np.hstack(present))
