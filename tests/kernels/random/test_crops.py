import jax
import numpy as np
import tensorflow as tf

import jaxops

from oracle import agree, assert_same, floats, row, table

BOXES = np.float32([[[0.1, 0.2, 0.5, 0.9], [0.6, 0.6, 0.6, 1]]])
GIVEN = {"image_size": [40, 55, 3], "bounding_boxes": BOXES, "min_object_covered": 0.7}
OP = "StatelessSampleDistortedBoundingBox"

test_stateless = table(
    row(OP, **GIVEN, seed=[1, 2], area_range=[0.01, 0.02], max_attempts=2),
    row(OP, **GIVEN | {"bounding_boxes": floats(1, 0, 4)}, seed=[1, 2], use_image_if_no_bounding_boxes=True),
    row(OP, **GIVEN | {"bounding_boxes": floats(1, 0, 4)}, seed=[1, 2]).fails(),
    row(OP, **GIVEN | {"bounding_boxes": BOXES * 2}, seed=[1, 2]).fails(),
)


def test_many_seeds():
    def crop(ops, seed):
        return list(getattr(ops, OP)(**GIVEN, seed=seed, aspect_ratio_range=[0.3, 3]))

    seeds = np.arange(200, dtype=np.int32).reshape(-1, 2)
    wanted = zip(*(crop(tf.raw_ops, seed) for seed in seeds))
    for got, want in zip(jax.jit(jax.vmap(lambda seed: crop(jaxops.raw_ops, seed)))(seeds), wanted):
        assert_same(got, np.stack(want))


def test_seeded_ops_follow_tensorflow_call_after_call():
    ops = tf.raw_ops.SampleDistortedBoundingBox, tf.raw_ops.SampleDistortedBoundingBoxV2
    agree(lambda: [[list(op(**GIVEN, seed=3)) for op in ops]] * 3)
