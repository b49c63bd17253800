import numpy as np

import jaxops

from oracle import floats, row, table

A, Z = floats(2, 3, 3), floats(2, 4, 4, dtype=np.complex64)
POSITIVE = A @ A.mT + np.eye(3, dtype=np.float32)
L = np.linalg.cholesky(POSITIVE)

test_factors = table(
    row("Cholesky", input=np.tril(POSITIVE)).grad(),
    row("Cholesky", input=Z @ Z.mT.conj() + np.eye(4, dtype=np.complex64)).grad(),
    row("Cholesky", input=floats(0, 0)),
    row("Cholesky", input=floats(2, 3)).fails(),
    row("BatchCholesky", input=POSITIVE),
    row("CholeskyGrad", l=L, grad=A),
    row("BatchCholeskyGrad", l=L, grad=A),
    row("Lu", input=A, output_idx_type=np.int64),
    row("Lu", input=Z),
    row("Lu", input=np.float32([[1, 2], [2, 4]])).fails(),
    row("Qr", input=floats(2, 4, 3)).grad(),
    row("Qr", input=floats(2, 4), full_matrices=True).grad(),
    row("Qr", input=Z[..., :2], full_matrices=True),
    row("Qr", input=floats(2, 0), full_matrices=True),
)


def test_an_indefinite_matrix_has_nan_for_its_factor():
    factors = np.asarray(jaxops.raw_ops.Cholesky(input=np.float32([[[1, 2], [2, 1]], [[4, 0], [0, 9]]])))
    np.testing.assert_array_equal(factors, [[[np.nan, 0], [np.nan, np.nan]], [[2, 0], [0, 3]]])
