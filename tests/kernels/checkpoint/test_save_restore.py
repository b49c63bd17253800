import contextlib
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxops
from jaxops import raw_ops

from oracle import assert_same, bfloat16, floats, ints, row, strings, table

VALUES = [
    floats(3, 2),
    ints(4, dtype=np.int64),
    floats(2, dtype=bfloat16),
    strings(["a\0", "", "é"]),
    np.array(True),
]
NAMES, TYPES = [f"layer/{i}" for i in range(5)], [tf.as_dtype(value.dtype) for value in VALUES]
SIDES = pytest.mark.parametrize(
    ("writer", "reader"), [(raw_ops, tf.raw_ops), (tf.raw_ops, raw_ops)], ids=["out", "in"]
)


def plain(value):
    return value.numpy() if hasattr(value, "numpy") else value


@SIDES
def test_merged_shards_with_slices_go_both_ways(writer, reader, tmp_path):
    shards, whole = [str(tmp_path / f"part-{i}") for i in range(2)], floats(4, 2)
    writer.SaveV2(
        prefix=shards[0],
        tensor_names=[*NAMES, "p"],
        shape_and_slices=[""] * 5 + ["4 2 0,1:-"],
        tensors=[*VALUES, whole[:1]],
    )
    writer.SaveV2(prefix=shards[1], tensor_names=["p"], shape_and_slices=["4 2 1,3:-"], tensors=[whole[1:]])
    writer.MergeV2Checkpoints(
        checkpoint_prefixes=shards, destination_prefix=str(tmp_path / "all"), delete_old_dirs=False
    )
    found = reader.RestoreV2(
        prefix=str(tmp_path / "all"),
        tensor_names=[*NAMES, "p", "p"],
        shape_and_slices=[""] * 6 + ["4 2 0,2:1,1"],
        dtypes=[*TYPES, tf.float32, tf.float32],
    )
    for got, want in zip(found, [*VALUES, whole, whole[:2, 1:]], strict=True):
        assert_same(plain(got), want)


@SIDES
def test_the_single_file_format_goes_both_ways(writer, reader, tmp_path):
    writer.Save(filename=str(tmp_path / "one"), tensor_names=NAMES[:2], data=VALUES[:2])
    assert_same(
        plain(reader.Restore(file_pattern=str(tmp_path / "one"), tensor_name=NAMES[1], dt=tf.int64)),
        VALUES[1],
    )
    for i in range(3):
        name = str(tmp_path / f"cut-{i}")
        writer.SaveSlices(
            filename=name, tensor_names=["p"], shapes_and_slices=[f"3 2 {i},1:-"], data=[VALUES[0][i : i + 1]]
        )
    found = reader.RestoreSlice(
        file_pattern=str(tmp_path / "cut-*"), tensor_name="p", shape_and_slice="3 2 1,2:-", dt=tf.float32
    )
    assert_same(plain(found), VALUES[0][1:])


def test_warm_starting_with_a_new_vocabulary(tmp_path):
    (tmp_path / "old").write_text("a\nb\nc\n")
    (tmp_path / "new").write_text("c\nz\na")
    raw_ops.SaveV2(
        prefix=str(tmp_path / "ckpt"), tensor_names=["m"], shape_and_slices=[""], tensors=[floats(3, 2)]
    )
    files = {"new_vocab_file": str(tmp_path / "new"), "old_vocab_file": str(tmp_path / "old")}
    row("GenerateVocabRemapping", **files, new_vocab_offset=0, num_new_vocab=3).check()
    row(
        "LoadAndRemapMatrix", ckpt_path=str(tmp_path / "ckpt"), old_tensor_name="m", row_remapping=[2, -1, 0],
        col_remapping=[1], initializing_values=[9.0], num_rows=3, num_cols=1,
    ).check()  # fmt: skip


test_names = table(
    row("ShardedFilename", basename="a/b", shard=1, num_shards=12),
    row("ShardedFilespec", basename="a/b", num_shards=12),
)


def restored(prefix, like):
    return raw_ops.RestoreV2(prefix=prefix, tensor_names=["x"], shape_and_slices=[""], dtypes=[like.dtype])[0]


@given(
    arrays.arrays(
        st.sampled_from(["f4", "i8", "?", "c8", "u1"]), arrays.array_shapes(min_dims=0, min_side=0)
    ),
    st.data(),
)
def test_a_checkpoint_round_trips_and_damage_is_an_op_error(tmp_path_factory, value, data):
    folder = tmp_path_factory.mktemp("ckpt")
    raw_ops.SaveV2(prefix=f"{folder}/c", tensor_names=["x"], shape_and_slices=[""], tensors=[value])
    assert_same(restored(f"{folder}/c", value), value, 0)
    file = data.draw(st.sampled_from(sorted(path for path in folder.iterdir() if path.stat().st_size)))
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content)
    with contextlib.suppress(jaxops.errors.OpError):
        assert_same(restored(f"{folder}/c", value), value, 0)  # a change in padding is harmless


def test_restoring_makes_no_second_copy(tmp_path):
    value = np.ones(2**23, np.float32)
    raw_ops.SaveV2(prefix=f"{tmp_path}/c", tensor_names=["x"], shape_and_slices=[""], tensors=[value])
    tracemalloc.start()
    found = restored(f"{tmp_path}/c", value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.shape == value.shape and peak < 1.3 * value.nbytes
