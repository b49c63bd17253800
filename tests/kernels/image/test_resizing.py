import numpy as np

from oracle import bfloat16, floats, ints, row, table

X = floats(2, 5, 7, 2)
BYTES = ints(1, 5, 7, 3, dtype=np.uint8, high=255)
GRIDS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
METHODS = ["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"]
FILTERS = ["lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "MitchellCubic"]
MOVED = {"scale": [1.7, 0.4], "translation": [-1.5, 0.6]}

test_grids = table(
    *(row(op, images=X, size=[9, 3], **grid).grad() for op in METHODS for grid in GRIDS),
    row("ResizeBilinear", images=BYTES, size=[1, 14], align_corners=True),
    row("ResizeBilinear", images=X.astype(bfloat16), size=[5, 7]),
    row("ResizeBilinear", images=X[:0], size=[2, 2]),
    row("ResizeBilinear", images=X, size=[0, 2]).fails(),
    row("ResizeBicubic", images=X, size=[2, 2], align_corners=True, half_pixel_centers=True).fails(),
    row("ResizeNearestNeighbor", images=BYTES, size=[10, 7]),
    row("ResizeNearestNeighbor", images=X[0], size=[2, 2]).fails(),
    row("ResizeArea", images=X, size=[12, 3]),
    row("ResizeArea", images=BYTES, size=[2, 9], align_corners=True),
    row("ResizeArea", images=floats(1, 40, 2, 1), size=[2, 2]),
)

test_gradient_ops = table(
    row(
        "ResizeBilinearGrad",
        grads=X,
        original_image=floats(2, 3, 9, 2, dtype=np.float16),
        half_pixel_centers=True,
    ),
    row(
        "ResizeBicubicGrad", grads=X, original_image=floats(2, 3, 9, 2, dtype=np.float64), align_corners=True
    ).tol(1e-5),
    row("ResizeNearestNeighborGrad", grads=X, size=[3, 9], half_pixel_centers=True),
    row("ScaleAndTranslateGrad", grads=X, original_image=floats(2, 3, 9, 2), **MOVED),
)

test_filters = table(
    *(row("ScaleAndTranslate", images=X, size=[9, 4], kernel_type=name, **MOVED) for name in FILTERS),
    row("ScaleAndTranslate", images=X, size=[9, 4], antialias=False, **MOVED).grad(),
    row("ScaleAndTranslate", images=X, size=[9, 4], kernel_type="sharp", **MOVED).fails(),
    row("ScaleAndTranslate", images=X, size=[9, 4], scale=[1.0, 0], translation=[0.0, 0]).fails(),
)
