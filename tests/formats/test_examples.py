import contextlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxops import errors
from jaxops.formats.example_scan import Irregular, scan
from jaxops.formats.examples import find_entries, read_column
from jaxops.schema import messages

KINDS = {
    "bytes_list": (np.dtype(object), st.binary(max_size=4)),
    "float_list": (np.dtype(np.float32), st.floats(width=32, allow_nan=False)),
    "int64_list": (np.dtype(np.int64), st.integers(-(2**63), 2**63 - 1) | st.integers(0, 200)),
}
EXAMPLE = st.fixed_dictionaries(
    {}, optional={kind: st.lists(values, max_size=3) for kind, (_, values) in KINDS.items()}
)


def serialized(example):
    features = {kind: {kind: {"value": values}} for kind, values in example.items()}
    return messages.Example(features={"feature": features}).SerializeToString(deterministic=True)


def rows(records):
    """Each record's features, read as one batch."""
    entries, found = find_entries(records, map(str.encode, KINDS)), [{} for _ in records]
    for kind, (dtype, _) in KINDS.items():
        values, lengths, present = read_column(entries[kind.encode()], dtype)
        for example, row, there in zip(found, np.split(values, lengths.cumsum()), present):
            if there:
                example[kind] = row.tolist()
    return found


@given(st.lists(EXAMPLE, max_size=5), st.sampled_from([1, 13]))
def test_examples_round_trip(examples, copies):
    assert rows(list(map(serialized, examples)) * copies) == examples * copies


def scanned(records, key, dtype):
    others = [(kind.encode(), other) for kind, (other, _) in KINDS.items()]
    return [part[1].tolist() for part in scan(records, ((b"other", dtype), (key, dtype), *others))]


def read(records, key, dtype):
    return [part.tolist() for part in read_column(find_entries(records, [key])[key], dtype)]


LONG = [{"bytes_list": [bytes(20_000)], "int64_list": range(900)}, {"bytes_list": [b"word"] * 50}, {}]


@given(st.lists(EXAMPLE, max_size=5), st.sampled_from(LONG))
def test_a_scan_reads_the_same(examples, last):
    records = [b"", *map(serialized, [*examples, last])]
    for kind, (dtype, _) in KINDS.items():
        assert scanned(records, kind.encode(), dtype) == read(records, kind.encode(), dtype)


def test_a_large_batch_is_scanned_in_pieces():
    records = [serialized({"bytes_list": [bytes(600)], "int64_list": range(at % 3)}) for at in range(1100)]
    for kind, (dtype, _) in KINDS.items():
        assert scanned(records, kind.encode(), dtype) == read(records, kind.encode(), dtype)


def test_a_scan_tells_keys_apart():
    keys = ["", "\0", "a", "ba", "eight888", "xeight888", "yeight888", "a" * 20, "a" * 9 + "b" + "a" * 10]
    features = {key: {"int64_list": {"value": [at]}} for at, key in enumerate(keys)}
    record = messages.Example(features={"feature": features}).SerializeToString()
    for at, key in enumerate(keys):
        assert scanned([record] * 2, key.encode(), np.dtype(np.int64))[0] == [at, at]


@given(st.randoms(use_true_random=False))
def test_a_scan_of_damaged_bytes_agrees_or_gives_up(random):
    good = serialized({"bytes_list": [b"ab", b""], "float_list": [1.0, 2.0], "int64_list": [-1, 300]})
    for _ in range(10):
        place = random.randrange(len(good))
        records = [good, good[:place] + bytes([random.randrange(256)]) + good[place + 1 :]]
        for kind, (dtype, _) in KINDS.items():
            with contextlib.suppress(Irregular):
                found = outcome(lambda: scanned(records, kind.encode(), dtype))  # noqa: B023
                assert found in ("refused", outcome(lambda: read(records, kind.encode(), dtype)))  # noqa: B023


def test_numbers_that_are_not_packed():
    feature = b"\x1a\x05\x08\x01\x08\xac\x02"
    values, lengths, _ = read_column([feature] * 16, np.dtype(np.int64))
    assert (values.tolist(), lengths.tolist()) == ([1, 300] * 16, [2] * 16)


def outcome(read):
    try:
        return repr(read())
    except errors.InvalidArgumentError:
        return "refused"


@given(st.randoms(use_true_random=False))
def test_a_damaged_example_is_read_alone_as_in_a_batch(random):
    good = serialized({"bytes_list": [b"ab", b""], "float_list": [1.0, 2.0], "int64_list": [-1, 300]})
    for _ in range(10):
        place = random.randrange(len(good))
        bad = good[:place] + random.choice([b"", bytes([random.randrange(256)]) + good[place + 1 :]])
        assert outcome(lambda: rows([bad])[0]) == outcome(lambda: rows([good] * 4 + [bad] + [good] * 12)[4])  # noqa: B023
