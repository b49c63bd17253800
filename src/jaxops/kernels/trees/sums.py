"""Sums in the order in which TensorFlow 2.8's AVX build adds, since rounding decides between tied splits."""

import numpy as np

_LANES = 8


def sum_in_order(values: np.ndarray, axis: int) -> np.ndarray:
    """NumPy's own sum adds in pairs, which rounds differently."""
    return values.cumsum(axis).take(-1, axis) if values.shape[axis] else values.sum(axis)


def vector_sum(values: np.ndarray, axis: int) -> np.ndarray:
    """Whole groups of eight are added lane by lane and then folded in halves. The rest follows in order."""
    values = np.moveaxis(values, axis, 0)
    whole = len(values) // _LANES * _LANES
    if whole:
        lanes = sum_in_order(values[:whole].reshape(whole // _LANES, _LANES, *values.shape[1:]), 0)
        for half in (4, 2, 1):
            lanes = lanes[:half] + lanes[half:]
        values = np.concatenate([lanes, values[whole:]])
    return sum_in_order(values, 0)


def column_sums(matrices: np.ndarray) -> np.ndarray:
    """Columns that fill a group of eight take their rows four at a time, after the first."""
    _, height, width = matrices.shape
    wide, end = matrices[:, :, : width // _LANES * _LANES], 1 + (height - 1) // 4 * 4
    a, b, c, d = (wide[:, start:end:4] for start in range(1, 5))
    grouped = np.concatenate([wide[:, :1], (a + b) + (c + d), wide[:, end:]], axis=1)
    return np.hstack([sum_in_order(grouped, 1), sum_in_order(matrices[:, :, wide.shape[2] :], 1)])
