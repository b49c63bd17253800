"""Reads the features of tf.Example and tf.SequenceExample messages into columns.

Joined messages parse as one, with their repeated fields concatenated. So a batch is joined, with a marker
between the messages to show where each ends, and parsed in one call; then each wanted feature likewise.
Anything irregular is read again a message at a time, which also finds whom to blame.
"""

import functools
import itertools
import os
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxops.errors import InvalidArgumentError
from jaxops.formats.ragged import splits_of
from jaxops.formats.wire import INT64, Field, delimited, view
from jaxops.schema import messages
from jaxops.schema.tensors import object_array, varint

FEATURES, FEATURE_LISTS = 1, 2  # the field numbers of the two maps; a SequenceExample's context is the first

KINDS = {"O": ("bytes_list", 1), "f": ("float_list", 2), "i": ("int64_list", 3)}
# A Feature with one short string or packed run starts with four bytes that follow from its type and size.
_HEADS = {
    letter: {size: bytes([number << 3 | 2, size - 2, 0x0A, size - 4]) for size in range(4, 130)}
    for letter, (_, number) in KINDS.items()
}
_FLOATS = {4 + 4 * count: struct.Struct(f"<4x{count}f") for count in range(32)}
_ITEMS, _INTEGERS = Field("items", 1), Field("value", 1, INT64)
_MARKER = os.urandom(12)
_FEW = 12  # below this many messages, joining them does not pay

Wanted = tuple[tuple[bytes, np.dtype], ...]  # the key and the type of each of some features
_Split = tuple[np.ndarray, np.ndarray]  # values, and where each row of them starts, then the end


class Column(NamedTuple):
    """The values of one feature in many messages."""

    values: np.ndarray
    lengths: np.ndarray  # how many of the values each message has
    present: np.ndarray  # whether it has a list at all, if only an empty one


class Columns(NamedTuple):
    """The same for several features, with an item or a row for each."""

    values: list[np.ndarray]
    lengths: np.ndarray
    present: np.ndarray


@functools.cache
def _map_view(field: int) -> tuple[Any, bytes]:
    """A class that gives a map's keys and values as two lists, and a message that holds just the marker."""
    entry = Field("entry", 1, (Field("keys", 1), Field("values", 2)))
    marker = delimited(field, delimited(1, delimited(1, _MARKER) + delimited(2, b"")))
    return view(Field("map", field, (entry,))), marker


@functools.cache
def _feature_view(number: int) -> tuple[Any, bytes]:
    """A class that gives a Feature's strings or packed runs of numbers, and a Feature with the marker."""
    return view(Field("list", number, (_ITEMS,))), delimited(number, delimited(1, _MARKER))


def entries_of(record: bytes, field: int = FEATURES, number: int = 0) -> dict[bytes, bytes]:
    """The serialised Feature or FeatureList under each key of one record."""
    try:
        entry = _map_view(field)[0].FromString(record).map.entry
        return dict(zip(entry.keys[:], entry.values[:], strict=True))
    except (DecodeError, ValueError):
        message = f"record {number} is not a valid Example; it starts with {record[:40]!r}"
        raise InvalidArgumentError(message) from None


def _joined_entries(records: Sequence[bytes], keys: list[bytes], field: int) -> list[list[Any]] | None:
    parser, marker = _map_view(field)
    try:
        entry = parser.FromString(marker.join(records)).map.entry
    except DecodeError:
        return None
    places = {key: place for place, key in enumerate([*keys, _MARKER])}
    other = len(places)
    columns = np.fromiter(map(places.get, entry.keys[:], itertools.repeat(other)), np.intp, len(entry.keys))
    rows = (columns == places[_MARKER]).cumsum()
    if len(columns) != len(entry.values) or not len(rows) or rows[-1] != len(records) - 1:
        return None
    # Where each key's value is in each record. The last of two wins, and -1 picks the None.
    found = np.full((other + 1) * len(records), -1)
    np.maximum.at(found, columns * len(records) + rows, np.arange(len(columns)))
    values = object_array([*entry.values[:], None])
    return values[found.reshape(other + 1, -1)[: len(keys)]].tolist()


def find_entries(
    records: Sequence[bytes], keys: Iterable[bytes], field: int = FEATURES
) -> dict[bytes, list[bytes | None]]:
    """For each key, the serialised Feature or FeatureList of each record, or None where it has none."""
    wanted = list(dict.fromkeys(keys))
    found = _joined_entries(records, wanted, field) if len(records) >= _FEW else None
    if found is None:
        maps = [entries_of(record, field, number) for number, record in enumerate(records)]
        found = [[entries.get(key) for entries in maps] for key in wanted]
    return dict(zip(wanted, found))


def items_in(message: bytes | None) -> list[bytes]:
    """The serialised Features of a FeatureList, or the strings of a BytesList."""
    try:
        return view(_ITEMS).FromString(message or b"").items[:]
    except DecodeError:
        raise InvalidArgumentError("a list is malformed") from None


def packed_numbers(
    raw: np.ndarray, sizes: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray] | None:
    """The numbers in packed runs of these many bytes, and how many each run has."""
    if dtype.kind == "f":
        return None if np.bitwise_or.reduce(sizes) & 3 else (raw.view("<f4"), sizes >> 2)
    data = raw.tobytes()
    if data.isascii():
        return raw.astype(np.int64), sizes
    is_last, lasts = raw < 0x80, sizes.cumsum() - 1  # of a varint, and of a run
    if 0 in is_last.take(lasts).tobytes():
        return None
    try:
        numbers = np.array(view(_INTEGERS).FromString(b"\n" + varint(len(data)) + data).value, np.int64)
    except DecodeError:
        return None
    if len(numbers) == len(sizes) == np.count_nonzero(sizes):
        return numbers, np.ones(len(sizes), np.int64)
    so_far = splits_of(is_last).take(lasts + 1)
    so_far[1:] -= so_far[:-1].copy()
    return numbers, so_far


def _short_numbers(features: list[Any], dtype: np.dtype) -> _Split | None:
    """A short list of numbers is four bytes that follow from its size, then one run. NumPy reads those."""
    sizes = np.fromiter(map(len, features), np.int64, len(features))
    if sizes.min() < 4 or sizes.max() > 129:
        return None
    raw, bounds = np.frombuffer(b"".join(features), np.uint8), splits_of(sizes)
    heads = bounds[:-1, None] + np.arange(4)
    expected = KINDS[dtype.kind][1] << 3 | 2 | sizes - 2 << 8 | 0x0A << 16 | sizes - 4 << 24
    if (raw[heads].view("<u4")[:, 0] != expected).any():
        return None
    in_run = np.ones(len(raw), bool)
    in_run[heads] = False
    decoded = packed_numbers(raw[in_run], sizes - 4, dtype)
    return decoded and (decoded[0], splits_of(decoded[1]))


def _joined_values(features: list[Any], dtype: np.dtype) -> _Split | None:
    """The values of Features that are all of this type and packed, else None."""
    parser, marker = _feature_view(KINDS[dtype.kind][1])
    try:
        parsed = parser.FromString(marker.join(features))
    except DecodeError:
        return None
    if len(UnknownFieldSet(parsed)) or len(UnknownFieldSet(parsed.list)):
        return None
    items, count = parsed.list.items[:], len(features)
    if len(items) == 2 * count - 1 and items[1::2].count(_MARKER) == count - 1:
        items, splits = items[::2], np.arange(count + 1)
    else:
        every = object_array(items)
        is_mark = every == object_array([_MARKER])
        marks = is_mark.nonzero()[0]
        if len(marks) != count - 1:
            return None
        items = every[~is_mark]
        splits = np.concatenate([[0], marks - np.arange(count - 1), [len(items)]])
    if dtype.kind == "O":
        return items if isinstance(items, np.ndarray) else object_array(items), splits
    sizes = np.fromiter(map(len, items), np.int64, len(items))
    decoded = packed_numbers(np.frombuffer(b"".join(items), np.uint8), sizes, dtype)
    return decoded and (decoded[0], splits_of(decoded[1])[splits])


def listed(data: bytes | None, dtype: np.dtype, row: int = 0) -> Sequence[Any] | None:
    """The values of one Feature, or None if it has no list."""
    if not data:
        return None
    if data[:4] == _HEADS[(letter := dtype.kind)].get(len(data)):  # most often it is one short value
        if letter == "O":
            return [data[4:]]
        if letter == "f" and len(data) in _FLOATS:
            return _FLOATS[len(data)].unpack(data)
        if letter == "i" and len(data) == 5 and data[4] < 0x80:
            return [data[4]]
    try:
        feature = messages.Feature.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"it is malformed in row {row}") from None
    kind, wanted = feature.WhichOneof("kind"), KINDS[dtype.kind][0]
    if kind not in (wanted, None):
        raise InvalidArgumentError(f"row {row} holds a {kind}, expected a {wanted}")
    return getattr(feature, wanted).value[:] if kind else None


def _one_at_a_time(features: Sequence[bytes | None], dtype: np.dtype) -> Column:
    rows = [listed(data, dtype, row) for row, data in enumerate(features)]
    values = [value for row in rows if row for value in row]
    lengths, present = [len(row or ()) for row in rows], [row is not None for row in rows]
    return Column(
        np.fromiter(values, dtype, len(values)), np.array(lengths, np.int64), np.array(present, bool)
    )


def read_column(features: Sequence[bytes | None], dtype: np.dtype) -> Column:
    """Decode Features as strings, float32 or int64. One that is None or has no list counts as absent."""
    given, split = list(filter(None, features)), None
    if len(given) >= _FEW:
        split = (dtype.kind != "O" and _short_numbers(given, dtype)) or _joined_values(given, dtype)
    if split is None:
        return _one_at_a_time(features, dtype)
    values, counts = split[0], split[1][1:] - split[1][:-1]
    if len(given) == len(features):
        return Column(values, counts, np.ones(len(features), bool))
    present, lengths = (
        np.fromiter(map(bool, features), bool, len(features)),
        np.zeros(len(features), np.int64),
    )
    lengths[present] = counts
    return Column(values, lengths, present)
