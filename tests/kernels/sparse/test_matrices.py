import numpy as np
import pytest
import tensorflow as tf

from jaxops import raw_ops

from oracle import agree, assert_same, floats, ints

ops = tf.raw_ops


def thinned(*shape, dtype=np.float32, seed=0):
    return floats(*shape, dtype=dtype, seed=seed) * (ints(*shape, seed=seed) > 3)


def csr(dense, module=ops):
    return module.DenseToCSRSparseMatrix(dense_input=dense, indices=np.argwhere(dense))


def entries(matrix, dtype):
    return list(ops.CSRSparseMatrixToSparseTensor(sparse_matrix=matrix, type=dtype))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_conversions_and_products(batch):
    a, b, kind = (
        thinned(*batch, 3, 4, dtype=np.complex64),
        thinned(*batch, 3, 2, dtype=np.complex64, seed=1),
        tf.complex64,
    )

    def build():
        matrix = ops.SparseTensorToCSRSparseMatrix(
            indices=np.argwhere(a), values=a[a != 0], dense_shape=a.shape
        )
        return [
            [
                ops.CSRSparseMatrixToDense(sparse_input=matrix, type=kind),
                ops.SparseMatrixNNZ(sparse_matrix=matrix),
            ],
            list(ops.CSRSparseMatrixComponents(csr_sparse_matrix=matrix, index=len(batch), type=kind)),
            entries(ops.SparseMatrixTranspose(input=matrix, conjugate=True, type=kind), kind),
            ops.SparseMatrixMatMul(
                a=matrix, b=b, adjoint_a=True, transpose_output=True, conjugate_output=True
            ),
            ops.SparseMatrixMatMul(a=matrix, b=a, transpose_b=True),
            entries(ops.SparseMatrixSparseMatMul(a=matrix, b=csr(b), type=kind, adjoint_a=True), kind),
            entries(
                ops.SparseMatrixSparseMatMul(
                    a=csr(np.float32([[1, 1]])), b=csr(np.float32([[1], [-1]])), type=tf.float32
                ),
                tf.float32,
            ),
        ]

    agree(build)


def test_cholesky_reads_the_lower_triangle_and_permutes():
    root = thinned(2, 5, 5, dtype=np.complex128)
    lower = np.tril(root @ root.conj().mT + np.eye(5))

    def build():
        permutations = [[3, 0, 4, 1, 2], [0, 1, 2, 3, 4]]
        factors = [
            ops.SparseMatrixSparseCholesky(input=csr(x), permutation=permutations, type=tf.complex128)
            for x in (lower, -lower)
        ]
        return [ops.CSRSparseMatrixToDense(sparse_input=factor, type=tf.complex128) for factor in factors]

    agree(build)


def test_the_ordering_avoids_fill_as_well_as_tensorflows():
    arrow = np.eye(8, dtype=np.float32) * 9
    arrow[0, 1:] = arrow[1:, 0] = 1

    def build():
        order = ops.SparseMatrixOrderingAMD(input=csr(arrow))
        factor = ops.SparseMatrixSparseCholesky(input=csr(arrow), permutation=order, type=tf.float32)
        return [ops.SparseMatrixNNZ(sparse_matrix=factor)]

    assert agree(build) == [15]


def test_the_ops_that_tensorflow_runs_only_on_a_gpu():
    a, b = thinned(2, 3, 4), thinned(2, 3, 4, seed=1)
    a[..., 0] = 1
    x, y, typed = csr(a, raw_ops), csr(b, raw_ops), {"type": np.float32}

    def check(matrix, wanted):
        assert_same(raw_ops.CSRSparseMatrixToDense(sparse_input=matrix, **typed), wanted)

    check(raw_ops.SparseMatrixZeros(dense_shape=np.int64([2, 3]), **typed), tf.zeros([2, 3]))
    check(raw_ops.SparseMatrixAdd(a=x, b=y, alpha=2.0, beta=-1.0), 2 * a - b)
    check(raw_ops.SparseMatrixMul(a=x, b=floats(2, 1, 1)), a * floats(2, 1, 1))
    with tf.GradientTape() as tape:
        tape.watch(logits := tf.constant(np.where(a, a, -np.inf)))
        wanted = tf.nn.softmax(logits)
    check(softmax := raw_ops.SparseMatrixSoftmax(logits=x, **typed), wanted)
    check(
        raw_ops.SparseMatrixSoftmaxGrad(softmax=softmax, grad_softmax=y, **typed),
        tape.gradient(wanted, logits, tf.constant(b)),
    )
