"""The training workloads written by hand in JAX, as the standard for speed and for the TPU compiler's costs.

`BY_HAND[name](weights)` takes Keras' `get_weights()` and gives `step` and the first state, for
`loss, state = step(state, x, labels)`. The step is not jitted.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.workloads import LEARNING_RATE

Array = Any
Weights = list[Array]
_KERAS_EPSILON = 1e-3  # of its normalisations
_LAYOUT = ("NHWC", "HWIO", "NHWC")


def mlp(weights: Weights, moving: Weights, x: Array) -> tuple[Array, Weights]:
    w1, b1, w2, b2, w3, b3 = weights
    return jax.nn.relu(jax.nn.relu(x @ w1 + b1) @ w2 + b2) @ w3 + b3, moving


def cnn(weights: Weights, moving: Weights, x: Array) -> tuple[Array, Weights]:
    filters, gamma, beta, depthwise, pointwise, bias, head, head_bias = weights
    x = lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=_LAYOUT)
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    x = jax.nn.relu((x - mean) * (lax.rsqrt(variance + _KERAS_EPSILON) * gamma) + beta)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = lax.conv_general_dilated(
        x,
        depthwise.swapaxes(2, 3),
        (1, 1),
        "SAME",
        dimension_numbers=_LAYOUT,
        feature_group_count=x.shape[-1],
    )
    x = jax.nn.relu(x @ pointwise[0, 0] + bias).mean((1, 2))
    return x @ head + head_bias, [0.99 * old + 0.01 * new for old, new in zip(moving, (mean, variance))]


def recurrent(weights: Weights, moving: Weights, x: Array) -> tuple[Array, Weights]:
    lstm_in, lstm_state, lstm_bias, gru_in, gru_state, gru_bias, head, head_bias = weights

    def lstm(carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = carry
        i, f, g, o = jnp.split(x @ lstm_in + h @ lstm_state + lstm_bias, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def gru(h: Array, x: Array) -> tuple[Array, None]:
        xz, xr, xh = jnp.split(x @ gru_in + gru_bias[0], 3, -1)
        hz, hr, hh = jnp.split(h @ gru_state + gru_bias[1], 3, -1)
        z = jax.nn.sigmoid(xz + hz)
        return z * h + (1 - z) * jnp.tanh(xh + jax.nn.sigmoid(xr + hr) * hh), None

    zeros = jnp.zeros((len(x), len(lstm_state)))
    sequence = lax.scan(lstm, (zeros, zeros), x.swapaxes(0, 1))[1]
    return lax.scan(gru, zeros, sequence)[0] @ head + head_bias, moving


def _layer_norm(x: Array, gamma: Array, beta: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(
        x.var(-1, keepdims=True) + _KERAS_EPSILON
    ) * gamma + beta


def transformer(weights: Weights, moving: Weights, x: Array) -> tuple[Array, Weights]:
    *blocks, head, head_bias = weights
    for at in range(0, len(blocks), 16):
        *projections, wo, bo, g1, n1, w1, b1, w2, b2, g2, n2 = blocks[at : at + 16]
        q, k, v = (jnp.einsum("btd,dhk->bthk", x, w) + b for w, b in zip(projections[::2], projections[1::2]))
        scores = jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", q * q.shape[-1] ** -0.5, k))
        attended = jnp.einsum("bthk,hkd->btd", jnp.einsum("bhts,bshk->bthk", scores, v), wo) + bo
        x = _layer_norm(x + attended, g1, n1)
        x = _layer_norm(x + jax.nn.gelu(x @ w1 + b1, approximate=False) @ w2 + b2, g2, n2)
    return x.mean(1) @ head + head_bias, moving


def _training(
    model: Callable[..., Any], untrained: slice, weights: Weights
) -> tuple[Callable[..., Any], Any]:
    params = [jnp.asarray(value) for value in weights]
    moving = params[untrained]
    del params[untrained]
    optimizer = optax.adam(LEARNING_RATE, eps=1e-7)

    def objective(params: Weights, moving: Weights, x: Array, labels: Array) -> tuple[Array, Weights]:
        logits, moving = model(params, moving, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), moving

    def step(state: Any, x: Array, labels: Array) -> tuple[Array, Any]:
        params, moving, slots = state
        with jax.default_matmul_precision("highest"):  # as jaxops has it
            (loss, moving), grads = jax.value_and_grad(objective, has_aux=True)(params, moving, x, labels)
        updates, slots = optimizer.update(grads, slots)
        return loss, (optax.apply_updates(params, updates), moving, slots)

    return step, (params, moving, optimizer.init(params))


BY_HAND = {
    "mlp-train": functools.partial(_training, mlp, slice(0)),
    "cnn-train": functools.partial(_training, cnn, slice(3, 5)),
    "recurrent-train": functools.partial(_training, recurrent, slice(0)),
    "transformer-train": functools.partial(_training, transformer, slice(0)),
}
