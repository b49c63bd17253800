import gzip

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors, raw_ops
from jaxops.formats.records import write_records

from oracle import agree, imported

ops = tf.raw_ops


def test_whole_files(tmp_path):
    (tmp_path / "numbers").write_bytes(np.arange(6, dtype=np.int32).tobytes())

    def build():
        names = ["a/x.txt", "a/.y.txt", "b/deep/z.txt", "b/[1].txt"]
        patterns = [
            f"{tmp_path}/{end}"
            for end in ("*/*.txt", "?", "a/[^x]*", r"b/\[1\].txt", "numbers", "none/*", "b/*/*")
        ]
        return [
            *(ops.WriteFile(filename=f"{tmp_path}/{name}", contents=b"\xff\0") for name in names),
            *(ops.ReadFile(filename=f"{tmp_path}/{name}") for name in ("b/deep/z.txt", "missing", "a")),
            *(ops.MatchingFiles(pattern=pattern) for pattern in [*patterns, patterns[:2]]),
            ops.ImmutableConst(dtype=tf.int32, shape=[2, 2], memory_region_name=f"{tmp_path}/numbers"),
        ]

    agree(build)


def test_remote_files():
    raw_ops.WriteFile(filename="memory://bucket/in/a.txt", contents="text")
    assert raw_ops.MatchingFiles(pattern="memory://bucket/*/*.txt").tolist() == [b"memory://bucket/in/a.txt"]
    assert raw_ops.ReadFile(filename="memory://bucket/in/a.txt").item() == b"text"


def reader_of(op, options):
    """Most of the first readers run only in a graph from before their retirement."""
    attrs = {
        key: {"s": value.encode()} if isinstance(value, str) else {"i": value}
        for key, value in options.items()
    }
    if op == "FixedLengthRecordReader":
        attrs["encoding"] = {"s": b""}  # its OpDef has none, but TensorFlow's kernel asks for it
    graph = tf.compat.v1.GraphDef(
        node=[{"name": "reader", "op": op, "attr": attrs}], versions={"producer": 25}
    )
    return tf.import_graph_def(graph, return_elements=["reader:0"])[0]


def reading(kind, suffix, names, **options):
    def op(name, **arguments):
        return getattr(ops, name + suffix)(**arguments)

    queue, reader = op("FIFOQueue", component_types=[tf.string]), reader_of(kind + suffix, options)
    both = {"reader_handle": reader, "queue_handle": queue}
    fill = op("QueueEnqueueMany", handle=queue, components=[names])
    counts = [
        op("ReaderNumRecordsProduced", reader_handle=reader),
        op("ReaderNumWorkUnitsCompleted", reader_handle=reader),
    ]
    read, some = list(op("ReaderRead", **both)), list(op("ReaderReadUpTo", **both, num_records=5))
    state = op("ReaderSerializeState", reader_handle=reader)
    restore = op("ReaderRestoreState", reader_handle=reader, state=b"\x08\x07\x10\x07\x18\x09")
    ending = [
        op("ReaderReset", reader_handle=reader),
        counts,
        *([restore, counts] if kind[0] in "IW" else []),
    ]
    return [
        fill,
        op("QueueClose", handle=queue),
        read,
        counts,
        state,
        some,
        counts,
        read,
        some,
        some,
        counts,
        *ending,
    ]


@pytest.mark.parametrize("suffix", ["", "V2"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("IdentityReader", {}),
        ("WholeFileReader", {}),
        ("TextLineReader", {"skip_header_lines": 1}),
        (
            "FixedLengthRecordReader",
            {"header_bytes": 1, "record_bytes": 3, "footer_bytes": 2, "hop_bytes": 4},
        ),
        ("TFRecordReader", {"compression_type": "ZLIB"}),
    ],
)
def test_readers(tmp_path, suffix, kind, options):
    names = [str(tmp_path / name) for name in "abc"]
    for name, content in zip(names, [b"\xef\xbb\xbfhead\r\none\r\n\r\nt\rwo", b"x", b'head\n"three"\n']):
        if kind == "TFRecordReader":
            write_records(name, content.split(), compression="ZLIB")
        else:
            (tmp_path / name).write_bytes(content)
    agree(lambda: reading(kind, suffix, names, **options))


def test_compressed_records_that_overlap(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(b"0123456789"))
    options = {"record_bytes": 3, "hop_bytes": 2, "footer_bytes": 1, "encoding": "GZIP"}
    agree(lambda: reading("FixedLengthRecordReader", "V2", [str(tmp_path / "a")], **options))


def read_with(kind, **options):
    def build(path):
        queue = ops.FIFOQueueV2(component_types=[tf.string])
        with tf.control_dependencies([ops.QueueEnqueueV2(handle=queue, components=[path])]):
            return ops.ReaderReadV2(reader_handle=getattr(ops, kind)(**options), queue_handle=queue)[1]

    return build


def vocabulary(path):
    table = ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
    return ops.InitializeTableFromTextFileV2(table_handle=table, filename=path, key_index=-2, value_index=-1)


def event_file(folder, suffix=""):
    return ops.CreateSummaryFileWriter(
        writer=ops.SummaryWriter(), logdir=folder, max_queue=1, flush_millis=1, filename_suffix=suffix
    )


TOUCHING = {
    "ReadFile": lambda path: ops.ReadFile(filename=path),
    "WriteFile": lambda path: ops.WriteFile(filename=path, contents="new"),
    "WriteFile in a new folder": lambda path: ops.WriteFile(filename=f"{path}/../new/file", contents="new"),
    "MatchingFiles": lambda path: ops.MatchingFiles(pattern=path),
    "ImmutableConst": lambda path: ops.ImmutableConst(dtype=tf.int8, shape=[1], memory_region_name=path),
    "WholeFileReader": read_with("WholeFileReaderV2"),
    "TextLineReader": read_with("TextLineReaderV2"),
    "TFRecordReader": read_with("TFRecordReaderV2"),
    "FixedLengthRecordReader": read_with("FixedLengthRecordReaderV2", record_bytes=1),
    "RecordInput": lambda path: ops.RecordInput(file_pattern=path),
    "InitializeTableFromTextFile": vocabulary,
    "CreateSummaryFileWriter": lambda path: event_file(f"{path}/../logs"),
}


@pytest.fixture
def allowed(tmp_path):
    for name in "inside", "outside":
        (tmp_path / name).mkdir()
        write_records(tmp_path / name / "data", [b"record"])
    (tmp_path / "inside/link").symlink_to(tmp_path / "outside/data")
    (tmp_path / "inside/door").symlink_to(tmp_path / "outside")
    return tmp_path / "inside"


def run_confined(build, folder):
    with tf.Graph().as_default() as graph:
        fetch = build()
    with jaxops.Session(imported(graph), allow_write=folder) as session:
        return session.run(fetch.name)


@pytest.mark.parametrize("op", TOUCHING)
def test_file_ops_are_confined(allowed, op):
    outside = allowed.parent / "outside"
    before = (outside / "data").read_bytes()
    for way_out in "../outside/data", "link", "door/data":
        with pytest.raises(errors.PermissionDeniedError):
            run_confined(lambda: TOUCHING[op](f"{allowed}/{way_out}"), allowed)  # noqa: B023
    assert [path.read_bytes() for path in outside.iterdir()] == [before]
    run_confined(lambda: TOUCHING[op](f"{allowed}/data"), allowed)


def test_patterns_schemas_and_suffixes_are_confined(allowed):
    found = run_confined(
        lambda: ops.MatchingFiles(pattern=[f"{allowed}/*", f"{allowed}/*/*", f"{allowed}/*/../../*"]), allowed
    )
    assert found.tolist() == [f"{allowed}/data".encode()]
    schema = {
        "message_type": "Item",
        "field_names": [],
        "output_types": [],
        "descriptor_source": f"{allowed}/link",
    }
    for build in (
        lambda: ops.DecodeProtoV2(bytes="", **schema)[0],
        lambda: event_file(str(allowed), "/../../events"),
    ):
        with pytest.raises(errors.PermissionDeniedError):
            run_confined(build, allowed)
