import numpy as np

from oracle import floats, ints, row, strings, table

odd = np.float32([-np.inf, 0, 1, np.nan])
p, q = np.array([[True], [False]]), np.array([True, False])

test_comparisons = table(
    *[row(op, x=odd, y=odd[:, None]) for op in ["Less", "LessEqual", "Greater", "GreaterEqual", "NotEqual"]],
    row("Equal", x=strings(["a", "b"]), y=strings("a")),
    *[row(op, x=ints(2), y=ints(3), incompatible_shape_error=False) for op in ["Equal", "NotEqual"]],
    row("Equal", x=ints(2), y=ints(3)).fails(),
    row("ApproximateEqual", x=floats(4), y=floats(4).round(), tolerance=0.25),
    *[row(op, x=odd) for op in ["IsNan", "IsInf", "IsFinite"]],
)

test_bits = table(
    *[row(op, x=p, y=q) for op in ["LogicalAnd", "LogicalOr"]],
    row("LogicalNot", x=q),
    *[row(op, x=ints(4, low=-9), y=ints(4)) for op in ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]],
    *[row(op, x=np.int16([-1, 0, 5])) for op in ["Invert", "PopulationCount"]],
    *[row(op, x=np.int32([[-5], [5]]), y=[-1, 1, 32]) for op in ["LeftShift", "RightShift"]],
)

test_selection = table(
    row("Select", condition=q, t=floats(2, 3), e=floats(2, 3, seed=1)).grad(),
    row("Select", condition=q, t=floats(3, 2), e=floats(3, 2)).fails(),
    row("SelectV2", condition=p, t=floats(3), e=floats()).grad(),
    row("SelectV2", condition=q, t=strings("a"), e=strings(["b", "c"])),
)
