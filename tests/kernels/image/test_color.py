import numpy as np

from oracle import floats, ints, row, table

RGB = floats(2, 3, 4, 3, low=0, high=1)
TIES = np.float32(ints(60, 3, high=4)) / 4
BOXES = floats(2, 12, 4, low=-0.2, high=0.6) + np.float32([0, 0, 0.5, 0.5])

test_color = table(
    row("RGBToHSV", images=RGB).grad().tol(1e-4),
    row("RGBToHSV", images=TIES).grad(),
    row("RGBToHSV", images=np.float64([[0, 0, 0], [-1, -2, -3]])),
    row("RGBToHSV", images=floats(2, 4)).fails(),
    row("HSVToRGB", images=floats(30, 3)),
    row("AdjustHue", images=RGB * 255, delta=-0.7).tol(1e-4),
    row("AdjustHue", images=RGB[0, 0], delta=0.1).fails(),
    row("AdjustSaturation", images=RGB - 0.4, scale=1.5),
    row("AdjustContrastv2", images=RGB, contrast_factor=1.5).grad(),
    row(
        "AdjustContrast",
        images=ints(3, 4, 2, dtype=np.uint8),
        contrast_factor=2.0,
        min_value=1.0,
        max_value=8.0,
    ),
)

test_drawing = table(
    row("DrawBoundingBoxes", images=floats(2, 9, 11, 4), boxes=BOXES),
    row("DrawBoundingBoxes", images=floats(2, 9, 11, 1), boxes=BOXES),
    row("DrawBoundingBoxesV2", images=floats(2, 9, 11, 3), boxes=BOXES, colors=floats(2, 4)),
    row("DrawBoundingBoxesV2", images=floats(2, 9, 11, 3), boxes=BOXES, colors=floats(2, 2)).fails(),
)
