import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import assert_same, floats, row, table

A = floats(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)
Z = floats(2, 3, 3, dtype=np.complex128)
B, W = floats(2, 3, 2), floats(2, 3, 2, dtype=np.complex128)
SINGULAR = np.float32([[1, 2], [2, 4]])

test_solvers = table(
    row("MatrixSolve", matrix=A, rhs=B).grad(),
    row("MatrixSolve", matrix=Z, rhs=W, adjoint=True).grad(),
    row("MatrixSolve", matrix=A, rhs=B[0]).fails(),
    row("MatrixSolve", matrix=SINGULAR, rhs=floats(2, 1)).fails(),
    row("BatchMatrixSolve", matrix=A, rhs=B),
    row("MatrixInverse", input=A, adjoint=True).grad(),
    row("MatrixInverse", input=floats(2, 0, 0)),
    row("MatrixInverse", input=SINGULAR).fails(),
    row("BatchMatrixInverse", input=A),
    row("MatrixTriangularSolve", matrix=A[0], rhs=B).grad(),
    row("MatrixTriangularSolve", matrix=Z, rhs=W[0], lower=False, adjoint=True).grad(),
    row("MatrixTriangularSolve", matrix=A, rhs=B.mT).fails(),
    row("BatchMatrixTriangularSolve", matrix=A, rhs=B),
    row("MatrixSolveLs", matrix=B, rhs=A, l2_regularizer=0.5).grad().tol(1e-4),
    row("MatrixSolveLs", matrix=W.mT, rhs=W[:, :2], l2_regularizer=0.0),
    row("MatrixSolveLs", matrix=SINGULAR, rhs=floats(2, 1), l2_regularizer=1.0, fast=False),
    row("MatrixSolveLs", matrix=SINGULAR * 0, rhs=floats(2, 1), l2_regularizer=0.0).fails(),
    row("BatchMatrixSolveLs", matrix=A, rhs=B, l2_regularizer=0.0),
)

test_determinants = table(
    row("MatrixDeterminant", input=Z).grad(),
    row("MatrixDeterminant", input=SINGULAR).grad(),
    row("MatrixDeterminant", input=floats(2, 0, 0)),
    row("BatchMatrixDeterminant", input=A),
    row("LogMatrixDeterminant", input=Z),
    row("LogMatrixDeterminant", input=SINGULAR),
)


@pytest.mark.parametrize("a", [A, SINGULAR])
def test_the_log_determinants_gradient(a):
    x = tf.constant(a)
    with tf.GradientTape() as tape:
        tape.watch(x)
        log = tf.linalg.slogdet(x)[1]
    got = jax.jit(jax.grad(lambda x: jaxops.raw_ops.LogMatrixDeterminant(input=x)[1].sum()))(a)
    assert_same(got, tape.gradient(log, x))
