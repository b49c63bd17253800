import numpy as np

from oracle import floats, ints, row, strings, table

test_constant = table(
    row("Pad", input=floats(2, 3), paddings=[[1, 0], [2, 1]]).grad(),
    row("Pad", input=strings(["a"]), paddings=np.int64([[1, 1]])),
    row("Pad", input=floats(), paddings=ints(0, 2)),
    row("Pad", input=floats(2), paddings=[[-1, 0]]).fails(),
    row("Pad", input=floats(2), paddings=[[1, 0], [0, 0]]).fails(),
    row("PadV2", input=floats(0, 2), paddings=[[1, 1], [0, 1]], constant_values=7.0),
    row("PadV2", input=strings(["a"]), paddings=[[1, 1]], constant_values=strings("b")),
    row("PadV2", input=floats(2), paddings=[[1, 1]], constant_values=[7.0]).fails(),
)

test_mirrored = table(
    row("MirrorPad", input=floats(2, 3), paddings=[[1, 0], [2, 2]], mode="REFLECT").grad(),
    row("MirrorPad", input=floats(2, 3), paddings=[[2, 1], [0, 3]], mode="SYMMETRIC").grad(),
    row("MirrorPad", input=strings(["a", "b"]), paddings=[[1, 1]], mode="REFLECT"),
    row("MirrorPad", input=floats(2), paddings=[[2, 0]], mode="REFLECT").fails(),
    row("MirrorPadGrad", input=floats(3, 7), paddings=[[1, 0], [2, 2]], mode="REFLECT").grad(),
    row("MirrorPadGrad", input=ints(5, 6), paddings=[[2, 1], [0, 3]], mode="SYMMETRIC"),
    row("MirrorPadGrad", input=floats(3), paddings=[[1, 1]], mode="REFLECT").fails(),
)
