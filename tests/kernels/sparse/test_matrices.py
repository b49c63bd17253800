import numpy as np
import pytest
import tensorflow as tf

from oracle import agree, agree_like, floats, ints

ops = tf.raw_ops


def thinned(*shape, dtype=np.float32, seed=0):
    return floats(*shape, dtype=dtype, seed=seed) * (ints(*shape, seed=seed) > 3)


def csr(dense):
    return ops.DenseToCSRSparseMatrix(dense_input=dense, indices=np.argwhere(dense))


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


def coo(dense):
    return tf.sparse.from_dense(dense)


def softmax_gradient(logits, grad):
    """At the entries of the logits, wherever those of the incoming gradient are."""
    logits = coo(logits)
    softmax = tf.sparse.softmax(logits)
    return logits.with_values(
        *tf.gradients(softmax.values, logits.values, tf.gather_nd(grad, logits.indices))
    )


FLOAT = {"type": tf.float32}
WITHOUT_CPU_KERNEL = {
    "Zeros": (lambda a, b: {"dense_shape": a.shape, **FLOAT}, lambda a, b: coo(0 * a)),
    "Add": (
        lambda a, b: {"a": csr(a), "b": csr(b), "alpha": 2.0, "beta": -1.0},
        lambda a, b: tf.sparse.add(coo(a) * 2.0, coo(b) * -1.0),
    ),
    "Mul": (lambda a, b: {"a": csr(a), "b": factors(a)}, lambda a, b: coo(a) * factors(a)),
    "Softmax": (lambda a, b: {"logits": csr(a), **FLOAT}, lambda a, b: tf.sparse.softmax(coo(a))),
    "SoftmaxGrad": (
        lambda a, b: {"softmax": softmax_of(a), "grad_softmax": csr(b), **FLOAT},
        softmax_gradient,
    ),
}


def factors(a):
    return floats(len(a), 1, 1) if a.ndim == 3 else np.float32(3)


def softmax_of(a):
    found = tf.sparse.softmax(coo(a))
    return ops.SparseTensorToCSRSparseMatrix(indices=found.indices, values=found.values, dense_shape=a.shape)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("name", WITHOUT_CPU_KERNEL)
def test_the_ops_that_tensorflow_runs_only_on_a_gpu(name, batch):
    a, b = thinned(*batch, 3, 4), thinned(*batch, 3, 4, seed=1)
    a[..., 1, :] = 0
    op, (arguments, equivalent) = f"SparseMatrix{name}", WITHOUT_CPU_KERNEL[name]

    def reference():
        found = equivalent(a, b)
        return [[found.indices, found.values, found.dense_shape]]

    agree_like(
        lambda: [entries(getattr(ops, op)(**arguments(a, b)), tf.float32)],
        reference,
        f"No OpKernel was registered to support Op '{op}'",
    )
