import numpy as np
import pytest

import jaxops

from oracle import floats, ints, row, table

X = floats(2, 5, 7, 2)
BOXES = {
    "boxes": np.float32([[0.1, 0.2, 0.9, 0.7], [1.2, 0.9, 0.1, -0.3], [0, 0, 1, 1]]),
    "box_ind": [1, 0, 1],
}
# Whether the last sample of a box that ends at 1 is inside the image depends on rounding.
TO_THE_EDGE = {
    "boxes": np.hstack([floats(300, 2, low=0, high=1), np.ones((300, 2), np.float32)]),
    "box_ind": [0] * 300,
}
GLIMPSE = {
    "input": X,
    "size": [3, 4],
    "offsets": np.float32([[0.3, -0.6], [1.0, 2.0]]),
    "uniform_noise": False,
    "noise": "zero",
}

test_crops = table(
    row("CropAndResize", image=X, **BOXES, crop_size=[4, 3], extrapolation_value=9.0).grad(),
    row("CropAndResize", image=X, **BOXES, crop_size=[1, 5], method="nearest").grad(),
    row(
        "CropAndResize",
        image=ints(1, 20, 38, 1, dtype=np.uint8),
        **TO_THE_EDGE,
        crop_size=[7, 14],
        extrapolation_value=-9.0,
    ).tol(1e-4),
    row("CropAndResize", image=X, boxes=floats(0, 4), box_ind=ints(0), crop_size=[2, 2]),
    row("CropAndResize", image=X[:1], **BOXES, crop_size=[2, 2]).fails(),
    row("CropAndResize", image=X, boxes=[[0, 0, np.nan, 1]], box_ind=[0], crop_size=[2, 2]).fails(),
    row(
        "CropAndResizeGradImage",
        grads=floats(3, 4, 3, 2),
        **BOXES,
        image_size=X.shape,
        T=np.float16,
        method="nearest",
    ),
    row("CropAndResizeGradBoxes", grads=floats(3, 4, 1, 2), image=X, **BOXES),
)

test_glimpses = table(
    *(
        row(op, **GLIMPSE, centered=centered, normalized=normalized)
        for op in ("ExtractGlimpse", "ExtractGlimpseV2")
        for centered in (False, True)
        for normalized in (False, True)
    ),
    row("ExtractGlimpseV2", **GLIMPSE | {"uniform_noise": True}).fails(),
)


@pytest.mark.parametrize("noise", ["uniform", "gaussian"])
def test_noise_is_fresh_and_within_the_images_range(noise):
    given = GLIMPSE | {"noise": noise, "offsets": np.float32([[9, 9]] * 2)}
    first, second = (np.asarray(jaxops.raw_ops.ExtractGlimpseV2(**given)) for _ in range(2))
    assert X.min() <= first.min() < first.max() <= X.max()
    assert not np.array_equal(first, second)
