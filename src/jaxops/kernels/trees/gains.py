"""A leaf's best logits, and how much they lower the loss.

Splits that tie on paper are told apart by rounding, so all of this is in float32 and in TensorFlow's order.
"""

import numpy as np

from jaxops.kernels.trees.least_squares import solve
from jaxops.kernels.trees.sums import vector_sum

TOLERANCE = np.float32(1e-15)
NO_GAIN = np.finfo(np.float32).min


def weights_and_gains(
    stats: np.ndarray, size: int, l1: np.float32, l2: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """The last axis of `stats` holds `size` gradients, then the Hessian or its diagonal."""
    gradient, hessian = stats[..., :size], stats[..., size:]
    if size == 1:
        is_zero = hessian + l2 <= TOLERANCE
        if l1 > 0:
            is_zero |= ~(np.abs(gradient) > l1)
            gradient = gradient - np.copysign(l1, gradient)
        weights = np.where(is_zero, 0, -gradient / (hessian + l2))
        return weights, np.where(is_zero, 0, -gradient * weights)[..., 0]
    identity = np.eye(size, dtype=np.float32)
    if hessian.shape[-1] == size:
        diagonal = hessian + l2
        weights, singular = -(1 / diagonal) * gradient, (diagonal == 0).any(axis=-1)
        weights[singular] = -solve(diagonal[singular][:, None] * identity, gradient[singular])
    else:
        matrices = hessian.reshape(-1, size, size).swapaxes(1, 2) + l2 * identity
        weights = -solve(matrices, gradient.reshape(-1, size)).reshape(gradient.shape)
    return weights, vector_sum(-gradient * weights, -1)


def first_best(gains: np.ndarray) -> int | None:
    """The place of the largest gain, where a later one must lead by the tolerance. NaN never wins."""
    earlier = np.fmax.accumulate(np.concatenate([[NO_GAIN], gains]))[:-1]
    best, found = NO_GAIN, None
    for place in np.flatnonzero(gains > earlier):
        if gains[place] - best >= TOLERANCE:
            best, found = gains[place], int(place)
    return found
