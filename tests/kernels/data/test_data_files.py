import gzip
import sqlite3

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.experimental.ops import distribute

import jaxops
from jaxops import errors
from jaxops.formats.records import write_records

from op_coverage import compared_with
from oracle import agree, imported, tf1, tf_session
from pipelines import as_op, fetched, flat, same, unoptimised, wrapped

D, X, ops = tf.data.Dataset, tf.data.experimental, tf.raw_ops
STRINGS = tf.TensorSpec([], tf.string)


def strings(variant):
    return unoptimised(X.from_variant(variant, STRINGS))


@pytest.fixture
def records(tmp_path):
    paths = [str(tmp_path / f"part-{n}.tfrecord") for n in range(4)]
    for n, path in enumerate(paths):
        write_records(path, [b"%d/%d" % (n, at) for at in range(n + 1)])
    return paths


def test_records(records, tmp_path):
    (tmp_path / "cut").write_bytes((tmp_path / "part-2.tfrecord").read_bytes()[:-3])
    same(lambda: tf.data.TFRecordDataset([records[1], str(tmp_path / "cut"), records[0]]))
    same(lambda: tf.data.TFRecordDataset(records, num_parallel_reads=2))
    options = {"compression_type": "", "buffer_size": 0, "byte_offsets": [19, 38]}
    same(lambda: strings(ops.TFRecordDatasetV2(filenames=records[2:], **options)))


@pytest.mark.parametrize("policy", ["AUTO", "FILE", "DATA", "OFF", "HINT"])
def test_sharding(records, policy):
    def build():
        files = D.from_tensor_slices(records)
        dataset = (files.shard(X.SHARD_HINT, X.SHARD_HINT) if policy == "HINT" else files).flat_map(
            tf.data.TFRecordDataset
        )
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = X.AutoShardPolicy[policy]
        return distribute._AutoShardDataset(dataset.batch(2).with_options(options), 2, 1)

    same(build)


@pytest.mark.parametrize("op", ["MatchingFilesDataset", "ExperimentalMatchingFilesDataset"])
def test_matching(records, tmp_path, op):
    same(lambda: strings(getattr(ops, op)(patterns=[f"{tmp_path}/*[23].tfrecord", records[0]])), 5)
    same(lambda: strings(getattr(ops, op)(patterns=f"{tmp_path}/none*")), 1)


@pytest.mark.parametrize("op", ["DatasetToTFRecord", "ExperimentalDatasetToTFRecord"])
@pytest.mark.parametrize("compression", ["", "GZIP"])
@compared_with("tensorflow")
def test_writing_records(tmp_path, op, compression):
    with tf.Graph().as_default() as graph:
        source, path = D.from_tensor_slices([b"a", b"", b"\xff\0"]), tf1.placeholder(tf.string, [])
        write = getattr(ops, op)(
            input_dataset=source._variant_tensor, filename=path, compression_type=compression
        )
    for name, session in ("theirs", tf_session(graph)), ("ours", jaxops.Session(imported(graph))):
        with session:
            session.run(write.name, {path.name: str(tmp_path / name)})
    unpacked = gzip.decompress if compression else bytes
    assert unpacked((tmp_path / "ours").read_bytes()) == unpacked((tmp_path / "theirs").read_bytes()) != b""


@pytest.mark.parametrize("op", ["DatasetToTFRecord", "ExperimentalDatasetToTFRecord"])
def test_only_scalar_strings_are_records(tmp_path, op):
    where = {"filename": str(tmp_path / "out"), "compression_type": ""}
    results = agree(
        lambda: [
            getattr(ops, op)(input_dataset=D.from_tensors(element)._variant_tensor, **where)
            for element in (1, ["a", "b"], ("a", "b"))
        ]
    )
    assert all(isinstance(result, errors.InvalidArgumentError) for result in results)


def test_lines_and_fixed_lengths(tmp_path):
    content = b"\xef\xbb\xbfone\r\n\ntwo\nlast"
    (plain := tmp_path / "plain").write_bytes(content)
    (packed := tmp_path / "packed").write_bytes(gzip.compress(content))
    same(lambda: tf.data.TextLineDataset([str(plain)] * 2))
    same(lambda: tf.data.TextLineDataset(str(packed), "GZIP"))
    same(lambda: tf.data.FixedLengthRecordDataset(str(packed), 4, 3, 2, compression_type="GZIP"))
    for size in (4, 5):
        sizes = {"header_bytes": 3, "record_bytes": size, "footer_bytes": 2, "buffer_size": 0}
        same(
            lambda sizes=sizes: strings(ops.FixedLengthRecordDataset(filenames=str(plain), **sizes)),
            1 if size == 5 else 5,
        )


@pytest.mark.parametrize(
    "content, options",
    [
        (b'1,a\r\n2,"b,""c""\r\nd"\r3,\n,e', {}),
        (b"\xef\xbb\xbfn,s\n1,a\n", {"header": True}),
        (b'1,a\n\nx,b\n1,2,3\n4,c"d\n5,"e"f"\n6,g\n', {}),
        (b'1;"a\nNA;NA\n', {"field_delim": ";", "use_quote_delim": False, "na_value": "NA"}),
        (b"x,1,y,a\nx,2,y,b,z\nx,3\n", {"select_cols": [1, 3]}),
        (b"x,1,y,a\nx,2,y,b\n", {"exclude_cols": [0, 2]}),
        (b'1,"open', {}),
    ],
)
def test_csv(tmp_path, content, options):
    (path := tmp_path / "table.csv").write_bytes(content)
    same(lambda: X.CsvDataset(str(path), [7, "none"], **options), 9)


@pytest.mark.parametrize("op", ["CSVDataset", "ExperimentalCSVDataset"])
def test_older_csv(tmp_path, op):
    (path := tmp_path / "table.csv").write_bytes(b"1.5,2\n,3\n")
    same(lambda: as_op(op, X.CsvDataset(str(path), [tf.float32, tf.int64])), 3)


def test_csv_across_chunks(tmp_path):
    (path := tmp_path / "table.csv").write_bytes(
        b"".join(b'%d,"a\r\n%d"\r\n' % (n, n) for n in range(40_000))
    )
    _, dataset = fetched(lambda: X.CsvDataset(str(path), [0, ""]).batch(40_000))
    ((numbers, texts),) = dataset
    assert numbers.tolist() == list(range(40_000))
    assert texts.tolist() == [b"a\r\n%d" % n for n in range(40_000)]


@pytest.fixture
def database(tmp_path):
    connection = sqlite3.connect(path := str(tmp_path / "a b.sqlite"))
    connection.executescript(
        "CREATE TABLE t (a, b); INSERT INTO t VALUES (300, 'x'), ('12ab', 1.5), (NULL, NULL);"
    )
    connection.close()
    return path


@pytest.mark.parametrize("op", ["SqlDataset", "ExperimentalSqlDataset"])
@pytest.mark.parametrize(
    "query", ["SELECT a, b, a FROM t", "SELECT a FROM t", "SELECT c, b, a FROM t", "SELEKT"]
)
def test_sql(database, op, query):
    same(
        lambda: as_op(op, X.SqlDataset("sqlite", database, query, (tf.uint8, tf.string, tf.float64))),
        4 if "a, b" in query else 1,
    )


def test_confinement(records, database, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for build in (
        lambda: tf.data.TFRecordDataset(records),
        lambda: tf.data.TextLineDataset(f"{allowed}/../part-0.tfrecord"),
        lambda: X.CsvDataset(records[0], [""]),
        lambda: X.SqlDataset("sqlite", database, "SELECT a FROM t", (tf.int32,)),
        lambda: D.range(2).cache(str(allowed / "cache")),
    ):
        with pytest.raises(errors.PermissionDeniedError):
            list(fetched(build, allow_read=allowed)[1])


def mixed():
    return D.range(5).map(lambda n: (n, tf.as_string(tf.range(n)), tf.sparse.from_dense([n, 0])))


def drained(session, iterator, count=5):
    initializer, parts = iterator
    session.run(initializer)
    found = [[np.asarray(part).tolist() for part in session.run(parts)] for _ in range(count)]
    with pytest.raises((tf.errors.OutOfRangeError, errors.OutOfRangeError)):
        session.run(parts)
    return found


def named(dataset):
    iterator = tf1.data.make_initializable_iterator(dataset)
    return iterator.initializer.name, [part.name for part in flat(iterator.get_next())]


@pytest.mark.parametrize("we_write", [True, False])
def test_cache_files_go_both_ways(tmp_path, we_write):
    with tf.Graph().as_default() as graph:
        writing, reading = (
            named(source.cache(str(tmp_path / "cache"))) for source in (mixed(), mixed().take(0))
        )
    writer, reader = [jaxops.Session(imported(graph)), tf_session(graph)][:: 1 if we_write else -1]
    assert drained(writer, writing) == drained(reader, reading)


def test_unfinished_cache_leaves_nothing(tmp_path):
    _, dataset = fetched(lambda: D.range(5).cache(str(tmp_path / "cache")))
    assert next(iter(dataset)) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("we_write", [True, False])
@pytest.mark.parametrize("compression", ["", "GZIP", "SNAPPY"])
@pytest.mark.parametrize("op", ["SaveDataset", "SaveDatasetV2"])
@compared_with("tensorflow")
def test_saved_datasets_go_both_ways(tmp_path, we_write, compression, op):
    with tf.Graph().as_default() as graph:
        source, where = mixed(), {"path": str(tmp_path), "compression": compression}
        shard = tf.function(lambda n, *rest: n % 2).get_concrete_function(
            *source.element_spec[:2], tf.TensorSpec([3], tf.variant)
        )
        options = {
            "input_dataset": source._variant_tensor,
            "shard_func": shard,
            "shard_func_other_args": [],
            **where,
        }
        save, plain = ops.SaveDataset(**options).name, named(source)
        saving = named(wrapped(ops.SaveDatasetV2(**options, **source._flat_structure), source))
        reader = tf.function(lambda shards: X.to_variant(
            X.from_variant(shards, tf.data.DatasetSpec(source.element_spec)).interleave(lambda x: x, 2)
        )).get_concrete_function(tf.TensorSpec([], tf.variant))  # fmt: skip
        loaded = ops.LoadDataset(
            reader_func=reader, reader_func_other_args=[], **where, **source._flat_structure
        )
        loading = named(wrapped(loaded, source))
    writer, reader = [jaxops.Session(imported(graph)), tf_session(graph)][:: 1 if we_write else -1]
    wanted = drained(reader, plain)
    if op == "SaveDataset":
        writer.run(save)
    else:
        assert drained(writer, saving) == wanted
    assert drained(reader, loading) == wanted


def test_positions_in_files(tmp_path, database):
    (tmp_path / "table.csv").write_bytes(b"n\n1\n2\n3\n4\n")
    D.range(4).save(str(tmp_path / "saved"), "SNAPPY", lambda n: n % 2)
    for build in (
        lambda: X.CsvDataset([str(tmp_path / "table.csv")] * 2, [tf.int64], header=True),
        lambda: X.SqlDataset("sqlite", database, "SELECT a FROM t", (tf.int64,)),
        lambda: D.load(
            str(tmp_path / "saved"), tf.TensorSpec([], tf.int64), "SNAPPY", lambda x: x.flat_map(lambda y: y)
        ),
        lambda: D.range(4).cache(str(tmp_path / "cache")),
    ):
        _, dataset = fetched(build)
        wanted, found, position = list(dataset), [], None
        structure = {"output_types": [np.int64], "output_shapes": [[]]}
        for _ in wanted:
            iterator = jaxops.raw_ops.AnonymousIteratorV3(**structure)
            jaxops.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
            if position is not None:
                jaxops.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=position)
            found += jaxops.raw_ops.IteratorGetNext(iterator=iterator, **structure)
            position = jaxops.raw_ops.SerializeIterator(resource_handle=iterator)
        assert len(found) > 2 and found == wanted
