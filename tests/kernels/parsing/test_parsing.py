import gzip
import zlib

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2

from jaxops import errors, raw_ops

from oracle import agree, floats, ints, row, strings, table

NONE = strings([])


def feature(values):
    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])] if values else None
    return {kind: {"value": values}} if kind else {}


def example(**features):
    return tf.train.Example(
        features={"feature": {k: feature(v) for k, v in features.items()}}
    ).SerializeToString()


def sequence(context, **lists):
    return tf.train.SequenceExample(
        context={"feature": {key: feature(values) for key, values in context.items()}},
        feature_lists={
            "feature_list": {key: {"feature": map(feature, steps)} for key, steps in lists.items()}
        },
    ).SerializeToString()


FULL = example(i=[1, -(2**63), 300], f=[0.5, 1.5], s=[b"a\0", b""], r=[5, 2**40], unused=[1.0])
EXAMPLES = strings([FULL, example(i=[], s=[b"\xff"]), b"", FULL + example(f=[7.0, 8.0])])
DENSE = {
    "dense_defaults": [np.float32([9, 9]), np.int64(-1)],
    "dense_shapes": [[2], [None]],
    "sparse_types": [tf.string],
}


def parse(serialized, **changes):
    keys = {"sparse_keys": ["s"], "dense_keys": ["f", "i"], "ragged_keys": ["r"]}
    ragged = {"ragged_value_types": [tf.int64], "ragged_split_types": [tf.int32]}
    return row(
        "ParseExampleV2", serialized=serialized, names=NONE, num_sparse=1, **keys | ragged | DENSE | changes
    )


test_examples = table(
    parse(EXAMPLES),
    parse(np.tile(EXAMPLES, 8)),
    parse(np.tile(EXAMPLES[:3], 30)),
    parse(strings([FULL] * 64)),
    parse(EXAMPLES[:1]),
    parse(strings(example(s=[b"a"] * 200, i=[5]))),
    parse(strings(FULL)),
    parse(strings(b"")),
    parse(NONE),
    parse(np.tile(EXAMPLES, 8), sparse_keys=["unused"]).fails(),
    parse(EXAMPLES, dense_defaults=[np.float32([]), np.int64(0)]).fails(),
    parse(EXAMPLES, dense_shapes=[[2], [None, 2]]).fails(),
    parse(strings([FULL[:-3]] + [FULL] * 16)).fails(),
    row("ParseExample", serialized=EXAMPLES, names=NONE, sparse_keys=["s"], dense_keys=["f", "i"], **DENSE),
    row(
        "ParseSingleExample", serialized=FULL, num_sparse=1, sparse_keys=["s"], dense_keys=["f", "i"], **DENSE
    ),
    row(
        "DecodeJSONExample",
        json_examples=[
            '{"features": {"feature": {"b": {"int64List": {"value": [1, "-2"]}}, "a": {}}}}',
            "{}",
        ],
    ),
    row("DecodeJSONExample", json_examples="{").fails(),
)

SEQUENCES = strings(
    [
        sequence(
            {"c": [1, 2], "e": [3], "r": [4, 5]},
            d=[[1.0, 2.0], [3.0, 4.0]],
            w=[[], [b"x", b"y"]],
            v=[[b"a"], [], [b"b", b"c"]],
        ),
        sequence({}),
    ]
)
LISTS = {
    "context_sparse_keys": ["e"],
    "context_dense_keys": ["c"],
    "feature_list_sparse_keys": ["v"],
    "feature_list_dense_keys": ["d"],
    "context_dense_defaults": [np.int64([8, 9])],
    "context_sparse_types": [tf.int64],
    "context_dense_shapes": [[2]],
    "feature_list_sparse_types": [tf.string],
    "feature_list_dense_types": [tf.float32],
    "feature_list_dense_shapes": [[2]],
}
COUNTS = {"Ncontext_sparse": 1, "Nfeature_list_sparse": 1, "Nfeature_list_dense": 1}


def parse_sequences(serialized, optional=True, **changes):
    ragged = {
        "context_ragged_keys": ["r"],
        "context_ragged_value_types": [tf.int64],
        "context_ragged_split_types": [tf.int64],
        "feature_list_ragged_keys": ["w"],
        "feature_list_ragged_value_types": [tf.string],
        "feature_list_ragged_split_types": [tf.int32],
        "feature_list_dense_missing_assumed_empty": [optional],
    }
    return row(
        "ParseSequenceExampleV2", serialized=serialized, debug_name=NONE, **LISTS | COUNTS | ragged | changes
    )


test_sequences = table(
    parse_sequences(np.tile(SEQUENCES, 12)),
    parse_sequences(SEQUENCES, optional=False).fails(),
    parse_sequences(SEQUENCES, feature_list_dense_shapes=[[3]]).fails(),
    row(
        "ParseSequenceExample",
        serialized=SEQUENCES,
        debug_name=NONE,
        feature_list_dense_missing_assumed_empty=["d"],
        Ncontext_dense=1,
        **LISTS,
        **COUNTS,
    ),
    row(
        "ParseSingleSequenceExample",
        serialized=SEQUENCES[0],
        debug_name="",
        feature_list_dense_missing_assumed_empty=NONE,
        **LISTS,
    ),
)


def test_a_single_sequence_example():
    def build():
        context = {"r": tf.io.RaggedFeature(tf.int64), "e": tf.io.VarLenFeature(tf.int64)}
        lists = {"d": tf.io.FixedLenSequenceFeature([2], tf.float32), "w": tf.io.RaggedFeature(tf.string)}
        parsed = tf.io.parse_single_sequence_example(SEQUENCES[0], context, lists)
        return [tf.nest.flatten(parsed, expand_composites=True)]

    agree(build)


DEFAULTS = [np.int32([7]), strings(["none"]), np.float32([])]

test_text = table(
    row("StringToNumber", string_tensor=[" +1.5\n", "-inf", "0x1p3", "1e99", "nan(1)", ".5"]),
    row("StringToNumber", string_tensor=[str(2**64 - 1)], out_type=tf.uint64),
    row("StringToNumber", string_tensor=["1_0"], out_type=tf.int64).fails(),
    row("StringToNumber", string_tensor=[str(2**31)], out_type=tf.int32).fails(),
    row(
        "DecodeCSV",
        records=[['1,"a,""b""\r\n",2.5', ",,1"], ["NA,x, 3 ", '"4","","5"']],
        record_defaults=DEFAULTS,
        na_value="NA",
    ),
    row(
        "DecodeCSV",
        records=['1;0;"a;2;"'],
        record_defaults=DEFAULTS,
        field_delim=";",
        use_quote_delim=False,
        select_cols=[0, 2, 3],
    ),
    row("DecodeCSV", records=["1,a,"], record_defaults=DEFAULTS).fails(),
    row("DecodeCSV", records=["1,a"], record_defaults=DEFAULTS).fails(),
    row("DecodeCSV", records=["1,a,2\r"], record_defaults=DEFAULTS).fails(),
    row("DecodeCSV", records=["\ufeff1,a,2"], record_defaults=DEFAULTS).fails(),
    row("DecodeCSV", records=['1,"a"b,2'], record_defaults=DEFAULTS).fails(),
)

test_bytes = table(
    row("DecodeRaw", bytes=strings([b"abcdefg\0"] * 2), out_type=tf.complex64, little_endian=False),
    row("DecodeRaw", bytes=strings([b""]), out_type=tf.int16),
    row("DecodeRaw", bytes=["ab", "abcd"], out_type=tf.int16).fails(),
    row(
        "DecodePaddedRaw", input_bytes=["a", "abcdef"], fixed_length=4, out_type=tf.int16, little_endian=False
    ),
    row("DecodeCompressed", bytes=strings([gzip.compress(b"a" * 600_000)]), compression_type="GZIP"),
    row(
        "DecodeCompressed", bytes=strings([zlib.compress(b""), zlib.compress(b"b")]), compression_type="ZLIB"
    ),
    row("DecodeCompressed", bytes=["plain text"], compression_type="ZLIB").fails(),
    row("SerializeTensor", tensor=floats(2, 3, dtype=np.float16)),
    row("SerializeTensor", tensor=strings(["a", ""])),
    row("ParseTensor", serialized=tf.make_tensor_proto(ints(2, 2)).SerializeToString(), out_type=tf.int32),
    row("ParseTensor", serialized=tf.make_tensor_proto(1).SerializeToString(), out_type=tf.int64).fails(),
)


def test_a_serialised_ragged_tensor_goes_both_ways():
    splits, values = np.int64([0, 1, 3]), floats(3)
    types = {"input_ragged_rank": 0, "output_ragged_rank": 1, "Tvalues": np.float32}
    for writer, reader in (raw_ops, tf.raw_ops), (tf.raw_ops, raw_ops):
        encoded = writer.RaggedTensorToVariant(
            rt_nested_splits=[splits], rt_dense_values=values, batched_input=True
        )
        data = np.asarray(writer.SerializeTensor(tensor=encoded), object).item()
        data = data if isinstance(data, bytes) else data.numpy()
        found = reader.RaggedTensorFromVariant(
            encoded_ragged=reader.ParseTensor(serialized=data, out_type=tf.variant), **types
        )
        np.testing.assert_array_equal(found[0][0], splits)
        np.testing.assert_array_equal(found[1], values)


def schema():
    kinds = descriptor_pb2.FieldDescriptorProto
    fields = [
        {"name": "id", "number": 2, "type": kinds.TYPE_SINT32, "label": 1, "default_value": "-4"},
        {"name": "scores", "number": 1, "type": kinds.TYPE_FLOAT, "label": 3, "options": {"packed": True}},
        {"name": "names", "number": 3, "type": kinds.TYPE_STRING, "label": 3},
        {"name": "next", "number": 4, "type": kinds.TYPE_MESSAGE, "type_name": ".Item", "label": 1},
    ]
    files = [{"name": "item.proto", "message_type": [{"name": "Item", "field": fields}]}]
    return b"bytes://" + descriptor_pb2.FileDescriptorSet(file=files).SerializeToString()


ITEM = {
    "message_type": "Item",
    "field_names": ["id", "scores", "names", "next"],
    "descriptor_source": schema(),
}
ITEM_TYPES = [tf.int64, tf.float32, tf.string, tf.string]

test_protos = table(
    row(
        "DecodeProtoV2",
        bytes=["id: 3 scores: [1, 2] next {id: 1}", ""],
        message_format="text",
        output_types=ITEM_TYPES,
        **ITEM,
    ),
    row(
        "DecodeProtoV2", bytes=strings([b"\x10\x01\x10\x04"]), sanitize=True, output_types=ITEM_TYPES, **ITEM
    ),
    row("DecodeProtoV2", bytes=strings([b"\x1a\x05a"]), output_types=ITEM_TYPES, **ITEM).fails(),
    row("DecodeProtoV2", bytes=[""], output_types=[tf.float32] * 4, **ITEM).fails(),
    row(
        "DecodeProtoV2",
        bytes=strings(FULL),
        message_type="tensorflow.Example",
        field_names=["features"],
        output_types=[tf.string],
    ),
)


def test_a_proto_is_encoded_and_decoded():
    def build():
        values = [np.int64([[-1], [0]]), floats(2, 2), [["a", "b"], ["c", "d"]], [[b"\x10\x02"], [b""]]]
        encoded = tf.raw_ops.EncodeProto(sizes=[[1, 2, 1, 1], [0, 0, 2, 0]], values=values, **ITEM)
        return [
            [
                encoded,
                *tf.nest.flatten(tf.raw_ops.DecodeProtoV2(bytes=encoded, output_types=ITEM_TYPES, **ITEM)),
            ]
        ]

    agree(build)


def test_an_error_names_the_feature_and_the_row():
    with pytest.raises(
        errors.InvalidArgumentError, match="the feature 'f': it is required, but row 1 lacks it"
    ):
        raw_ops.ParseExample(
            serialized=EXAMPLES,
            names=NONE,
            sparse_keys=[],
            dense_keys=["f"],
            dense_defaults=[np.float32([])],
            sparse_types=[],
            dense_shapes=[[2]],
        )
