import numpy as np

from oracle import bfloat16, floats, ints, row, strings, table

z = floats(4, dtype=np.complex64)

test_cast = table(
    row("Cast", x=np.float32([-1.7, 1.7, 3e9, -3e9, np.nan]), DstT=np.int32),
    row("Cast", x=np.float32([0, 0.5, np.nan]), DstT=np.bool_),
    row("Cast", x=ints(4, low=-300, high=300), DstT=np.uint8),
    row("Cast", x=np.int64([2**40]), DstT=np.float32),
    row("Cast", x=floats(8), DstT=bfloat16).tol(0).grad(),
    row("Cast", x=floats(8), DstT=bfloat16, Truncate=True).tol(0),
    row("Cast", x=z, DstT=np.float32),
    row("Cast", x=strings("1"), DstT=np.float32).fails(),
)

test_complex = table(
    row("Complex", real=floats(2, 1), imag=floats(3)).grad(),
    *[row(op, input=z).grad() for op in ["Real", "Imag", "Angle", "Conj"]],
    row("ComplexAbs", x=np.complex64([0, 3 - 4j])).grad(),
)
