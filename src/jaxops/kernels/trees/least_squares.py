"""Solving many small linear systems, which may be singular, by QR with column pivoting.

A softmax's Hessian is singular, so the answer depends on which columns are judged to be negligible. This
takes the thresholds of TensorFlow's solver and rounds in float32, which LAPACK's solvers do not.
"""

import numpy as np

from jaxops.kernels.trees.sums import vector_sum

_EPSILON, _TINY = np.finfo(np.float32).eps, np.finfo(np.float32).tiny


def _swap_columns(array: np.ndarray, column: int, others: np.ndarray) -> None:
    systems = np.arange(len(array))
    moved = array[systems, ..., others]
    array[systems, ..., others] = array[..., column]
    array[..., column] = moved


def _reflect(block: np.ndarray) -> None:
    """Apply the Householder reflection that clears each first column below its top."""
    top, tail = block[:, 0, 0].copy(), block[:, 1:, 0]
    tail_square = vector_sum(tail * tail, 1)
    is_clear = tail_square <= _TINY
    length = np.sqrt(top * top + tail_square)
    pivot = np.where(is_clear, top, np.where(top >= 0, -length, length))
    direction = np.where(is_clear[:, None], 0, tail / (top - pivot)[:, None])[:, :, None]
    scale = np.where(is_clear, 0, (pivot - top) / pivot)[:, None]
    along = vector_sum(direction * block[:, 1:, 1:], 1) + block[:, 0, 1:]
    block[:, 0, 0] = pivot
    block[:, 0, 1:] -= scale * along
    block[:, 1:, 1:] -= scale[:, None] * direction * along[:, None]


def solve(matrices: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """An x with `matrix @ x = target` for each. The unknowns of negligible columns are 0."""
    count, size = targets.shape
    work = np.concatenate([matrices, targets[:, :, None]], axis=2)
    order, rank = np.tile(np.arange(size), (count, 1)), np.full(count, size)
    measured = np.sqrt(vector_sum(matrices * matrices, 1))
    norms = measured.copy()  # of what is left of each column: estimated, and measured again when that is poor
    negligible = np.square(norms.max(axis=1) * _EPSILON) / np.float32(size)
    for k in range(size):
        rank[(rank == size) & (np.square(norms[:, k:].max(axis=1)) < negligible * np.float32(size - k))] = k
        largest = k + norms[:, k:].argmax(axis=1)
        for array in (work, order, norms, measured):
            _swap_columns(array, k, largest)
        _reflect(work[:, k:, k:])
        rest = np.s_[:, k + 1 : size]
        share = np.abs(work[:, k][rest]) / norms[rest]
        left = np.maximum((1 + share) * (1 - share), 0)
        is_poor = left * np.square(norms[rest] / measured[rest]) <= np.sqrt(_EPSILON)
        anew = np.sqrt(vector_sum(np.square(work[:, k + 1 :, k + 1 : size]), 1))
        norms[rest] = np.where(norms[rest] == 0, 0, np.where(is_poor, anew, norms[rest] * np.sqrt(left)))
        measured[rest] = np.where(is_poor, anew, measured[rest])
    unknowns = work[:, :, size].copy()
    for k in reversed(range(size)):
        unknowns[:, k] = np.where((k < rank) & (unknowns[:, k] != 0), unknowns[:, k] / work[:, k, k], 0)
        unknowns[:, :k] -= unknowns[:, k, None] * work[:, :k, k]
    return np.take_along_axis(unknowns, order.argsort(axis=1), axis=1)
