import jax
import numpy as np
import tensorflow as tf

from jaxops import raw_ops
from jaxops.kernels.values import PADDING_INDEX

from oracle import assert_same, floats, ints, row, table

data, ids, unsorted = floats(5, 2).round(), [0, 0, 2, 2, 2], [2, -1, 0, 2, 2]
sparse = {"indices": [4, 0, 0, 3, 1], "segment_ids": ids}
KINDS = ["Sum", "Prod", "Max", "Min"]
SPARSE_KINDS = ["Sum", "Mean", "SqrtN"]


def like_unsorted(kind):
    return lambda data, ids, count: getattr(tf.math, f"unsorted_segment_{kind.lower()}")(data, ids, count)


test_sorted = table(
    *[row(f"Segment{kind}", data=data, segment_ids=ids).grad() for kind in [*KINDS, "Mean"]],
    row("SegmentMean", data=ints(5, low=-9), segment_ids=ids),
    row("SegmentSum", data=data, segment_ids=ids[::-1]).fails(),
    *[
        row(f"Segment{kind}V2", data=data, segment_ids=ids, num_segments=4).like(like_unsorted(kind))
        for kind in KINDS
    ],
)

test_unsorted = table(
    *[
        row(f"UnsortedSegment{kind}", data=data, segment_ids=unsorted, num_segments=4).grad()
        for kind in KINDS
    ],
    row("UnsortedSegmentMax", data=ints(2, 2, 3), segment_ids=np.int64([[0, 2], [2, 0]]), num_segments=3),
    row("UnsortedSegmentSum", data=data, segment_ids=unsorted, num_segments=2).fails(),
)

wide = floats(5, 2, 8)
test_far_more_segments_than_rows = table(
    row("UnsortedSegmentSum", data=wide, segment_ids=[49, -1, 0, 49, 7], num_segments=50).grad(),
    row("UnsortedSegmentSum", data=wide, segment_ids=np.int64([3, 3, -(2**40), 3, 0]), num_segments=50),
    row("UnsortedSegmentSum", data=ints(5, 16), segment_ids=[-1] * 5, num_segments=50),
    row("UnsortedSegmentSum", data=wide * np.float32(np.inf), segment_ids=[9, -2, 1, 9, 7], num_segments=50),
    row("UnsortedSegmentSum", data=wide, segment_ids=[50, 1, 0, 49, 7], num_segments=50).fails(),
    row("SparseSegmentMeanGrad", grad=wide[:3], **sparse, output_dim0=50),
)


def test_only_a_cpu_looks_up_the_sums_of_few_rows():
    def total(data, ids):
        return raw_ops.UnsortedSegmentSum(data=data, segment_ids=ids, num_segments=50)

    traced = jax.jit(total).trace(wide, np.int32(unsorted))
    programs = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "tpu")]
    assert ["stablehlo.gather" in program for program in programs] == [True, False]


test_sparse = table(
    *[row(f"SparseSegment{kind}", data=data, **sparse).grad() for kind in SPARSE_KINDS],
    *[
        row(f"SparseSegment{kind}WithNumSegments", data=data, **sparse, num_segments=4)
        for kind in SPARSE_KINDS
    ],
    *[row(f"SparseSegment{kind}Grad", grad=data[:3], **sparse, output_dim0=6) for kind in SPARSE_KINDS],
    *[
        row(f"SparseSegment{kind}GradV2", grad=data[:3], **sparse, dense_output_dim0=6)
        for kind in SPARSE_KINDS
    ],
    row("SparseSegmentSum", data=data[:4], **sparse).fails(),
)


def test_padding_is_dropped():
    def total(ids):
        return raw_ops.UnsortedSegmentSum(data=np.float32([1, 2]), segment_ids=ids, num_segments=2)

    for run in total, jax.jit(total):
        assert_same(run(np.int32([1, PADDING_INDEX])), np.float32([0, 1]))
