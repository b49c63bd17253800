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
