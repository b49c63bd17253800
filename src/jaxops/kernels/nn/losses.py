"""Softmax and the losses."""

import jax
import jax.numpy as jnp

from jaxops.kernels import Array, check, kernel, require
from jaxops.kernels.array.arguments import as_index
from jaxops.kernels.matching import broadcastable, in_shape, picked_along
from jaxops.kernels.math.derivatives import derivatives
from jaxops.kernels.math.numbers import widened
from jaxops.kernels.symbols import is_symbolic
from jaxops.kernels.traits import KEEPS_SHAPE

kernel("L2Loss")(lambda t: jnp.sum(jnp.square(widened(t))) / 2)


def _logits(logits: Array) -> Array:
    require(logits.ndim >= 1, "the logits must not be a scalar")
    return widened(logits)


@derivatives(lambda t, y, x: y * (t - jnp.sum(t * y, -1, keepdims=True)))
def _softmax(logits: Array) -> Array:
    if is_symbolic(logits.shape[-1]) or logits.shape[-1] != 2:
        return jax.nn.softmax(logits)
    first, second = logits[..., :1], logits[..., 1:]  # XLA is slow to reduce over so short an axis
    top = jnp.maximum(first, second)
    return jnp.exp(logits - top) / (jnp.exp(first - top) + jnp.exp(second - top))


kernel("Softmax", traits=KEEPS_SHAPE)(lambda logits: _softmax(_logits(logits)))
kernel("LogSoftmax", traits=KEEPS_SHAPE)(lambda logits: jax.nn.log_softmax(_logits(logits)))


# TensorFlow's gradient for the logits assumes that each row of labels sums to 1, even when it does not.
@derivatives(
    lambda t, loss, logits, labels: jnp.sum(t * (_softmax(logits) - labels), -1),
    lambda t, loss, logits, labels: jnp.sum(t * -jax.nn.log_softmax(logits), -1),
)
def _cross_entropy(logits: Array, labels: Array) -> Array:
    return jnp.sum(labels * -jax.nn.log_softmax(logits), -1)


@kernel("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    logits, labels = jnp.broadcast_arrays(*broadcastable([widened(features), widened(labels)]))
    require(logits.ndim == 2, f"the logits and labels must broadcast to a matrix, not {list(logits.shape)}")
    return _cross_entropy(logits, labels), _softmax(logits) - labels


@kernel("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    require(features.ndim == 2, f"the logits must be a matrix, not of shape {list(features.shape)}")
    labels = in_shape(labels, features.shape[:1], "labels")
    logits, classes = widened(features), features.shape[1]
    require(classes, "there must be at least one class")
    labels = as_index(labels, classes)
    check((labels >= 0) & (labels < classes), "labels{at} = {} is not in [0, {})", labels, classes)
    chosen = picked_along(jax.nn.log_softmax(logits), labels[:, None], 1, wrap_negative_indices=False)
    return -chosen[:, 0], _softmax(logits) - jax.nn.one_hot(labels, classes, dtype=logits.dtype)
