import numpy as np
import tensorflow as tf

from oracle import floats, ints, row, table

test_batch = table(
    row("SpaceToBatchND", input=floats(2, 3, 4, 2), block_shape=[2, 3], paddings=[[1, 0], [1, 1]]).grad(),
    row("SpaceToBatchND", input=floats(2, 3), block_shape=[2], paddings=[[0, 0]]).fails(),
    row("SpaceToBatchND", input=floats(2, 3), block_shape=[0], paddings=[[0, 0]]).fails(),
    row("BatchToSpaceND", input=floats(12, 2, 2, 2), block_shape=[2, 3], crops=[[1, 0], [1, 2]]).grad(),
    row("BatchToSpaceND", input=floats(2, 1), block_shape=[2], crops=[[1, 1]]),
    row("BatchToSpaceND", input=floats(3, 1), block_shape=[2], crops=[[0, 0]]).fails(),
    row("BatchToSpaceND", input=floats(2, 1), block_shape=[2], crops=[[2, 1]]).fails(),
    row("SpaceToBatch", input=floats(1, 3, 4, 2), paddings=[[0, 1], [0, 0]], block_size=2).grad(),
    row("BatchToSpace", input=floats(4, 2, 2, 1), crops=[[0, 1], [1, 0]], block_size=2).grad(),
)


def channels_first(op):
    return lambda x: tf.transpose(op(tf.transpose(x, [0, 2, 3, 1]), 2), [0, 3, 1, 2])


def vectorised(op):
    def reference(x):
        image = op(tf.reshape(tf.transpose(x, [0, 2, 3, 1, 4]), [1, *x.shape[2:4], -1]), 2)
        return tf.transpose(tf.reshape(image, [*image.shape[:3], -1, 4]), [0, 3, 1, 2, 4])

    return reference


test_depth = table(
    row("SpaceToDepth", input=floats(2, 4, 6, 3), block_size=2).grad(),
    row("SpaceToDepth", input=floats(1, 3, 4, 1), block_size=2).fails(),
    row("DepthToSpace", input=floats(2, 2, 3, 8), block_size=2).grad(),
    row("DepthToSpace", input=floats(1, 1, 1, 6), block_size=2).fails(),
    *[
        row(name, input=ints(*shape, high=99), block_size=2, data_format=data_format).like(layout(op))
        for name, op in [("SpaceToDepth", tf.nn.space_to_depth), ("DepthToSpace", tf.nn.depth_to_space)]
        for shape, data_format, layout in [
            ((1, 8, 2, 4), "NCHW", channels_first),
            ((1, 4, 2, 4, 4), "NCHW_VECT_C", vectorised),
        ]
    ],
)


def patches(images, ksizes, strides, rates, padding):
    geometry = {"ksizes": [1, *ksizes, 1], "strides": [1, *strides, 1], "rates": [1, *rates, 1]}
    return row("ExtractImagePatches", images=images, padding=padding, **geometry)


test_patches = table(
    patches(floats(2, 6, 7, 2), (2, 3), (2, 1), (1, 2), "SAME").grad(),
    patches(floats(1, 7, 7, 2), (3, 2), (3, 3), (1, 2), "VALID").grad(),
    patches(floats(1, 5, 5, 1, dtype=np.complex64), (2, 1), (2, 3), (1, 1), "SAME"),
    patches(floats(1, 2, 2, 1), (3, 1), (1, 1), (1, 1), "VALID"),
    patches(floats(1, 2, 2, 1), (4, 1), (1, 1), (1, 1), "VALID").fails(),
    *[
        row(
            "ExtractVolumePatches",
            input=floats(1, 3, 4, 5, 2),
            ksizes=[1, 2, 3, 2, 1],
            strides=[1, 2, 1, 3, 1],
            padding=padding,
        ).grad()
        for padding in ("SAME", "VALID")
    ],
)
