import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops import errors, raw_ops
from jaxops.kernels.ragged import dense_results

from oracle import agree, assert_same, floats, ints, row, strings, table

ops, i64 = tf.raw_ops, np.int64
OUTER, INNER, ROW_IDS, VALUES = i64([0, 2, 2, 3]), i64([0, 3, 3, 5]), i64([0, 0, 0, 2, 2]), floats(5, 2)
WORDS = strings(["a", "b\0", "a", "c", "a"])


def to_tensor(shape, partitions, kinds, values=VALUES, default=VALUES[0]):
    return row(
        "RaggedTensorToTensor",
        shape=i64(shape),
        values=values,
        default_value=default,
        row_partition_tensors=partitions,
        row_partition_types=kinds,
    )


test_dense_results = table(
    to_tensor([2, 3, 2, 2], [OUTER, INNER], ["ROW_SPLITS"] * 2),
    to_tensor([4, 2, -1], [INNER], ["ROW_SPLITS"], default=np.float32(1)).grad(),
    to_tensor([-1] * 3, [OUTER, INNER], ["ROW_SPLITS"] * 2, WORDS, "-"),
    to_tensor(
        [-1, -1, 2],
        [i64(4), i64([0, 0, 3]), ROW_IDS],
        ["FIRST_DIM_SIZE", "VALUE_ROWIDS", "VALUE_ROWIDS"],
        WORDS,
        "-",
    ),
    to_tensor([-1, -1], [i64([0])], ["ROW_SPLITS"], WORDS[:0], "-"),
    to_tensor([3, 3, 5], [INNER], ["ROW_SPLITS"]).fails(),
    row("RaggedBincount", splits=INNER, values=[1, 1, 9, 0, 2], size=3, weights=floats(5)),
    row("RaggedBincount", splits=INNER, values=ints(5, high=3), size=3, weights=ints(0), binary_output=True),
    row("RaggedBincount", splits=OUTER, values=ints(5), size=3, weights=ints(0)).fails(),
    row("RaggedFillEmptyRowsGrad", reverse_index_map=i64([1, 2]), grad_values=floats(4)),
)


def test_row_ids_may_be_traced_when_the_shape_is_given():
    def dense(values, row_ids):
        kinds = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
        return raw_ops.RaggedTensorToTensor(
            shape=[3, 2],
            values=values,
            default_value=0.0,
            row_partition_tensors=[np.int32(3), row_ids],
            row_partition_types=kinds,
        )

    found = jax.jit(dense)(np.float32([1, 2, 3, 4, 5]), ROW_IDS.astype(np.int32))
    assert_same(found, np.float32([[1, 2], [0, 0], [4, 5]]))


def cross(hashed):
    return row(
        "RaggedCross",
        ragged_values=[WORDS],
        ragged_row_splits=[INNER],
        sparse_indices=[i64([[0, 0], [2, 0], [2, 1]])],
        sparse_values=[i64([-1, 2**40, 3])],
        sparse_shape=[i64([3, 2])],
        dense_inputs=[strings([["x", "y"]] * 3)],
        input_order="SDR",
        hashed_output=hashed,
        num_buckets=0,
        hash_key=7,
        out_values_type=tf.int64 if hashed else tf.string,
        out_row_splits_type=tf.int64,
    )


test_structure = table(
    row("RaggedRange", starts=[0, 5, 2, 9], limits=[7, 0, 2, 1], deltas=[3, -2, 1, 1]),
    row("RaggedRange", starts=0.5, limits=[2.0, 1.0], deltas=0.4, Tsplits=tf.int32),
    row("RaggedRange", starts=0, limits=5, deltas=0).fails(),
    row(
        "RaggedGather",
        params_nested_splits=[OUTER, INNER],
        params_dense_values=VALUES,
        indices=[[2, 0], [1, 2]],
        OUTPUT_RAGGED_RANK=3,
    ),
    row(
        "RaggedGather",
        params_nested_splits=[INNER],
        params_dense_values=WORDS,
        indices=[3],
        OUTPUT_RAGGED_RANK=1,
    ).fails(),
    row("RaggedTensorToSparse", rt_nested_splits=[OUTER, INNER], rt_dense_values=VALUES),
    row("RaggedTensorToSparse", rt_nested_splits=[OUTER], rt_dense_values=VALUES).fails(),
    row("RaggedFillEmptyRows", value_rowids=ROW_IDS, values=floats(5), nrows=i64(4), default_value=9.0),
    row(
        "RaggedCountSparseOutput",
        splits=INNER,
        values=[1, 1, 9, 0, 2],
        weights=floats(5),
        binary_output=False,
        maxlength=5,
    ),
    cross(hashed=True),
    cross(hashed=False),
)


@pytest.mark.parametrize("batched", [True, False])
def test_variants_and_their_gradient(batched):
    def build():
        values = tf.constant(VALUES)
        encoded = ops.RaggedTensorToVariant(
            rt_nested_splits=[OUTER, INNER], rt_dense_values=values, batched_input=batched
        )

        def decoded(variant, rank):
            return tf.nest.flatten(
                ops.RaggedTensorFromVariant(
                    encoded_ragged=variant, input_ragged_rank=-1, output_ragged_rank=rank, Tvalues=tf.float32
                )
            )

        same = decoded(encoded, 2)
        return [same, decoded(tf.stack([encoded, encoded]), 3), tf.gradients(same[-1] ** 2, values)]

    agree(build)


@pytest.mark.parametrize("values", [WORDS, floats(5)])
@pytest.mark.parametrize(
    "partitions",
    [
        [i64(4), ROW_IDS],
        [i64(3), ROW_IDS],
        [INNER],
        [i64([0, 0, 2, 4])],
        [i64(2), ROW_IDS],
        [i64([0, 4, 3, 5])],
    ],
)
def test_one_level_of_rows_is_filled_up_as_any_other(values, partitions, monkeypatch):
    def outcome():
        kinds = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"] if len(partitions) == 2 else ["ROW_SPLITS"]
        try:
            return raw_ops.RaggedTensorToTensor(
                shape=i64(-1),
                values=values,
                default_value=values[1, ...],
                row_partition_tensors=partitions,
                row_partition_types=kinds,
            ).tolist()
        except errors.InvalidArgumentError as error:
            return str(error)

    quickly = outcome()
    monkeypatch.setattr(dense_results, "_row_lengths", lambda *_: None)
    assert quickly == outcome()
