import numpy as np

from oracle import floats, row, table

BANDS, RHS = floats(2, 3, 5, dtype=np.float64), floats(2, 5, 2, dtype=np.float64)
SINGULAR = {"diagonals": np.float32([[1, 1, 0], [1, 1, 0], [0, 1, 0]]), "rhs": np.float32([[1], [2], [3]])}

test_banded = table(
    *(
        row("BandedTriangularSolve", matrix=BANDS, rhs=RHS[0], lower=lower, adjoint=adjoint).grad()
        for lower in (True, False)
        for adjoint in (False, True)
    ),
    row(
        "BandedTriangularSolve",
        matrix=floats(1, 3, dtype=np.complex64),
        rhs=floats(3, 1, dtype=np.complex64),
        adjoint=True,
    ),
    row("BandedTriangularSolve", matrix=BANDS * 0, rhs=RHS).fails(),
    row("TridiagonalSolve", diagonals=BANDS, rhs=RHS).grad(),
    row("TridiagonalSolve", diagonals=BANDS * 1j + 1, rhs=RHS + 1j, partial_pivoting=False),
    row("TridiagonalSolve", diagonals=BANDS[..., :1], rhs=RHS[:, :1]),
    row("TridiagonalSolve", **SINGULAR),
    row("TridiagonalSolve", **SINGULAR, perturb_singular=True),
    row("TridiagonalSolve", diagonals=BANDS[:, :2], rhs=RHS).fails(),
    row(
        "TridiagonalMatMul", superdiag=BANDS[:, :1], maindiag=BANDS[:, 1:2], subdiag=BANDS[:, 2:], rhs=RHS
    ).grad(),
)
