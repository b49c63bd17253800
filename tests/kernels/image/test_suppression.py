import jax
import numpy as np
import tensorflow as tf

import jaxops

from oracle import assert_same, floats, ints, row, table

BOXES = floats(300, 4, low=-0.2, high=1.2)
BOXES[:5, :2] = BOXES[:5, 2:]
TIED = np.float32(ints(300, high=30)) / 30
GIVEN = {"boxes": BOXES, "scores": TIED, "max_output_size": 200, "iou_threshold": 0.3}
SOFT = GIVEN | {"scores": floats(300, low=0, high=1), "score_threshold": 0.3}
COMBINED = {"scores": floats(2, 40, 3), "iou_threshold": 0.2, "score_threshold": -0.5}

test_suppression = table(
    row("NonMaxSuppression", **GIVEN),
    row("NonMaxSuppressionV2", **GIVEN | {"max_output_size": 3}),
    row("NonMaxSuppressionV2", **GIVEN | {"iou_threshold": 1.5}).fails(),
    row("NonMaxSuppressionV2", **GIVEN | {"scores": TIED[1:]}).fails(),
    row("NonMaxSuppressionV3", **GIVEN | {"boxes": BOXES[:0], "scores": TIED[:0]}, score_threshold=0.0),
    row(
        "NonMaxSuppressionV3",
        **GIVEN | {"boxes": np.float16(BOXES), "scores": np.float16(TIED)},
        score_threshold=0.5,
    ),
    *(
        row("NonMaxSuppressionV4", **GIVEN, score_threshold=0.5, pad_to_max_output_size=pad)
        for pad in (False, True)
    ),
    *(
        row("NonMaxSuppressionV5", **SOFT, soft_nms_sigma=sigma, pad_to_max_output_size=pad)
        for pad in (False, True)
        for sigma in (0.0, 0.4)
    ),
    row("NonMaxSuppressionV5", **SOFT, soft_nms_sigma=-1.0).fails(),
    row(
        "NonMaxSuppressionWithOverlaps",
        overlaps=floats(30, 30),
        scores=TIED[:30],
        max_output_size=20,
        overlap_threshold=1.0,
        score_threshold=0.1,
    ),
)

test_combined = table(
    row(
        "CombinedNonMaxSuppression",
        boxes=BOXES[:80].reshape(2, 40, 1, 4),
        max_output_size_per_class=4,
        max_total_size=15,
        **COMBINED,
    ),
    row(
        "CombinedNonMaxSuppression",
        boxes=BOXES[:240].reshape(2, 40, 3, 4),
        max_output_size_per_class=30,
        max_total_size=99,
        pad_per_class=True,
        clip_boxes=False,
        **COMBINED,
    ),
    row(
        "CombinedNonMaxSuppression",
        boxes=BOXES[:160].reshape(2, 40, 2, 4),
        max_output_size_per_class=4,
        max_total_size=5,
        **COMBINED,
    ).fails(),
)


def test_padded_suppression_compiles_and_maps():
    def select(ops, scores):
        return ops.NonMaxSuppressionV4(
            **GIVEN | {"scores": scores}, score_threshold=0.2, pad_to_max_output_size=True
        )[0]

    scores = np.stack([TIED, 1 - TIED])
    got = jax.jit(jax.vmap(lambda x: select(jaxops.raw_ops, x)))(scores)
    assert_same(got, np.stack([select(tf.raw_ops, x) for x in scores]))


def _proposals(scores, deltas, info, anchors, threshold, considered, min_size):
    scores, order = tf.math.top_k(tf.reshape(scores, [-1]), considered)
    anchors, deltas = (tf.gather(tf.reshape(x, [-1, 4]), order) for x in (anchors, deltas))
    size = anchors[:, 2:] - anchors[:, :2]
    center = (anchors[:, :2] + anchors[:, 2:]) / 2 + size * deltas[:, :2]
    size *= tf.exp(deltas[:, 2:])
    boxes = tf.clip_by_value(
        tf.concat([center - size / 2, center + size / 2], 1), 0, tf.tile(info[0, :2], [2])
    )
    large = tf.reduce_min(boxes[:, 2:] - boxes[:, :2], 1) >= min_size * info[0, 2]
    kept = tf.image.non_max_suppression(boxes[large], scores[large], 20, threshold)
    missing = [0, 20 - tf.size(kept)]
    return tf.pad(tf.gather(boxes[large], kept), [missing, [0, 0]])[None], tf.pad(
        tf.gather(scores[large], kept), [missing]
    )[None]


test_proposals = table(
    row(
        "GenerateBoundingBoxProposals",
        scores=floats(1, 3, 4, 2),
        bbox_deltas=floats(1, 3, 4, 8) / 4,
        image_info=np.float32([[20, 16, 2, 0, 0]]),
        anchors=floats(3, 4, 8, low=0, high=9) + np.float32([0, 0, 9, 9] * 2),
        nms_threshold=0.4,
        pre_nms_topn=18,
        min_size=2.0,
        post_nms_topn=20,
    ).like(_proposals),
)
