import numpy as np

from oracle import floats, ints, row, table

TRANSFORMS = np.float32([[1.9, -1.3, -6.2, 1.4, 2.8, -9.1, 0.01, 0.02], [1, 0, 0.5, 0, 1, -1.5, -0.25, 0]])
GIVEN = {"images": floats(2, 4, 5, 2), "transforms": TRANSFORMS, "output_shape": [7, 9]}
V2, V3 = "ImageProjectiveTransformV2", "ImageProjectiveTransformV3"

test_transforms = table(
    *(
        row(V3, **GIVEN, fill_value=3.0, interpolation="BILINEAR", fill_mode=mode).grad().tol(1e-4)
        for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
    ),
    row(V2, **GIVEN, interpolation="NEAREST", fill_mode="REFLECT"),
    row(
        V2,
        images=ints(2, 4, 5, 1, dtype=np.uint8, high=255),
        transforms=TRANSFORMS[:1] / 4,
        output_shape=[7, 9],
        interpolation="BILINEAR",
    ),
    row(V2, **GIVEN | {"transforms": floats(3, 8)}, interpolation="NEAREST").fails(),
)
