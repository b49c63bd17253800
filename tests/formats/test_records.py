import itertools
import random

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from jaxops import errors
from jaxops.formats import streams
from jaxops.formats.records import RecordReader, write_records

COMPRESSIONS = ["", "GZIP", "ZLIB"]
RECORDS = [b"", b"first\0", bytes(3 * streams.CHUNK), random.Random(0).randbytes(streams.CHUNK), b"last"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):

    return tmp_path_factory.mktemp("records") / "file"


@pytest.fixture(scope="class")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK", 7)
        yield


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_files_go_both_ways(path, compression):
    write_records(path, RECORDS, compression=compression)
    assert list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator()) == RECORDS
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in RECORDS:
            writer.write(record)
    assert list(RecordReader(path, compression=compression)) == RECORDS


@pytest.mark.parametrize(
    ("damage", "word"),
    [(lambda data: data[:-1], "truncated"), (lambda data: data[:-5] + b"?" + data[-4:], "corrupt")],
)
def test_damage_is_reported_with_the_file_and_offset(path, damage, word):
    write_records(path, [b"good", b"harmed"])
    path.write_bytes(damage(path.read_bytes()))
    records = iter(RecordReader(path))
    assert next(records) == b"good"
    with pytest.raises(errors.DataLossError, match=f"{path}: {word} record at offset 20"):
        next(records)


def test_a_failed_write_leaves_the_old_file(path):
    write_records(path, [b"old"])
    with pytest.raises(ZeroDivisionError):
        write_records(path, (b"%d" % (1 // number) for number in (1, 0)))
    assert list(RecordReader(path)) == [b"old"]


def resumed(make, stop):
    """All items, read by one reader up to a point and by another from its offset."""
    first = make(0)
    return [*itertools.islice(first, stop), *make(first.offset)]


@pytest.mark.usefixtures("small_chunks")
class TestAcrossChunks:
    @given(st.lists(st.binary(max_size=30)), st.sampled_from(COMPRESSIONS), st.integers(0, 3))
    def test_records_round_trip(self, path, records, compression, stop):
        write_records(path, records, compression=compression)
        assert (
            resumed(lambda offset: RecordReader(path, compression=compression, offset=offset), stop)
            == records
        )

    @given(st.sampled_from(COMPRESSIONS), st.integers(0, 999), st.integers(1, 255), st.booleans())
    def test_a_changed_byte_never_gives_a_wrong_record(self, path, compression, place, flip, cut):
        records = [b"one", b"", b"three" * 5]
        write_records(path, records, compression=compression)
        data = bytearray(path.read_bytes())
        data[place % len(data)] ^= flip
        path.write_bytes(data[: place % len(data)] if cut else data)
        found = []
        try:
            found.extend(RecordReader(path, compression=compression))
            assert cut or found == records  # a compressed stream's header has bytes that do not matter
        except errors.DataLossError as error:
            assert str(path) in str(error)
        assert found == records[: len(found)]

    @given(st.text("ab\n\r", max_size=40), st.integers(0, 3))
    def test_lines(self, path, text, stop):
        path.write_bytes(text.encode())
        wanted = text.replace("\r", "").encode().splitlines()
        assert resumed(lambda offset: streams.LineReader(path, offset=offset), stop) == wanted

    @given(
        st.binary(max_size=60), st.integers(1, 9), st.integers(0, 9), st.integers(1, 20), st.integers(0, 3)
    )
    def test_fixed_lengths(self, path, data, size, footer, hop, stop):
        path.write_bytes(data)
        wanted = [data[at : at + size] for at in range(0, len(data) - footer - size + 1, hop)]
        sizes = {"size": size, "footer": footer, "hop": hop}
        assert resumed(lambda offset: streams.FixedLengthReader(path, offset=offset, **sizes), stop) == wanted
