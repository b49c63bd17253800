import numpy as np

from oracle import floats, row, table

A = floats(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)
Z = floats(2, 3, 3, dtype=np.complex128)

test_functions = table(
    row("MatrixSquareRoot", input=A).grad(),
    row("MatrixSquareRoot", input=Z),
    row("MatrixSquareRoot", input=np.float32([[1, 2], [2, 1]])),
    row("MatrixSquareRoot", input=floats(0, 0)),
    row("MatrixLogarithm", input=Z),
    row("MatrixLogarithm", input=np.complex64([[1, 2], [2, 1]])),
    row("MatrixExponential", input=A / 3),
    row("MatrixExponential", input=floats(2, 3)).fails(),
)
