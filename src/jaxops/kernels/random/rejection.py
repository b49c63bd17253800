"""Gamma, Poisson and binomial draws. Each sample has a stretch of the stream to itself.

TensorFlow computes these in float64, as we do with x64 on. The tests for acceptance are arranged so that
nothing cancels in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.kernels import Array, Cell, Offset, Static, kernel, require
from jaxops.kernels.math.numbers import bounds
from jaxops.kernels.random.distributions import Shape, normal_in, sample_shape
from jaxops.kernels.random.philox import Block, block, positions, unit_double, until_accepted
from jaxops.kernels.random.streams import (
    BLOCKS_PER_SAMPLE,
    from_key,
    from_seed,
    from_variable,
    require_philox,
    reserve,
    seeded_kernel,
)
from jaxops.kernels.values import device_dtype


def require_ends_with(shape: Shape, batch: Shape) -> None:
    ends = len(batch) <= len(shape) and shape[len(shape) - len(batch) :] == batch
    require(ends, f"shape = {list(shape)} must end with the parameters' shape {list(batch)}")


def _places(shape: Shape, batch: Shape) -> Array:
    """Each sample's turn: TensorFlow draws all samples of one parameter before those of the next."""
    require_ends_with(shape, batch)
    draws = shape[: len(shape) - len(batch)]
    return positions((math.prod(batch), math.prod(draws))).T.reshape(shape)


def _widest(parameter: Array, shape: Shape) -> Array:
    return jnp.broadcast_to(lax.stop_gradient(parameter).astype(device_dtype(np.float64)), shape)


def _uniforms(words: Block) -> tuple[Array, Array]:
    """A block's two values in the order in which TensorFlow uses them: last first."""
    return unit_double(*words[2:]), unit_double(*words[:2])


def _normals(words: Block) -> tuple[Array, Array]:
    return normal_in(words, 1, np.dtype(np.float64)), normal_in(words, 0, np.dtype(np.float64))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
@functools.partial(jax.jit, static_argnums=2)
def gamma(stream: Array, alpha: Array, shape: Shape) -> Array:
    """Marsaglia and Tsang's method."""
    places, a = _places(shape, alpha.shape), _widest(alpha, shape)
    d = a + jnp.where(a < 1, 2 / 3, -1 / 3)
    c = 1 / 3 / jnp.sqrt(d)

    def take(pair: Callable[[Block], Any], at: Array, spare: Array) -> tuple[Array, Array, Array]:
        """The spare value of an earlier block or, if that is NaN, the first of the block at `at`."""
        first, second = pair(block(stream, places, BLOCKS_PER_SAMPLE, at))
        empty = jnp.isnan(spare)
        return jnp.where(empty, first, spare), at + empty, jnp.where(empty, second, np.nan)

    def attempt(_: Array, state: Any) -> Any:
        _, at, spare_normal, spare = state
        x, at, spare_normal = take(_normals, at, spare_normal)
        u, after, spare_after = take(_uniforms, at, spare)
        y = c * x
        usable = y > -1
        growth = y * (3 + y * (3 + y))
        fits = (u < 1 - 0.0331 * x**4) | (jnp.log(u) < x * x / 2 + d * (3 * jnp.log1p(y) - growth))
        at, spare = jnp.where(usable, after, at), jnp.where(usable, spare_after, spare)
        return usable & fits, (d * (1 + y) ** 3, at, spare_normal, spare)

    nothing = jnp.full_like(a, np.nan)
    start = (nothing, np.uint32(0), nothing, nothing)
    value, at, _, spare = until_accepted(attempt, (a == 1) | ~(d > 0), start)
    u = take(_uniforms, at, spare)[0]
    value = jnp.where(a == 1, -jnp.log1p(-u), jnp.where(a < 1, value * u ** (1 / a), value))
    return value.astype(alpha.dtype)


@gamma.defjvp
def _gamma_jvp(shape: Shape, primals: Any, tangents: Any) -> tuple[Array, Array]:
    sample = gamma(*primals, shape)
    return sample, gamma_grad(primals[1], sample) * tangents[1]


@kernel("RandomGammaGrad")
def gamma_grad(alpha: Array, sample: Array) -> Array:
    return lax.random_gamma_grad(*jnp.broadcast_arrays(alpha, sample))


@seeded_kernel("RandomGamma")
def random_gamma(shape: Static, alpha: Array, *, cell: Cell) -> Array:
    dims = sample_shape(shape, *alpha.shape)
    return gamma(reserve(cell, math.prod(dims) * BLOCKS_PER_SAMPLE), alpha, dims)


@kernel("StatelessRandomGammaV2")
def stateless_gamma(shape: Static, seed: Offset, alpha: Array) -> Array:
    return gamma(from_seed(seed), alpha, sample_shape(shape))


@kernel("StatelessRandomGammaV3")
def keyed_gamma(shape: Static, key: Offset, counter: Offset, alg: Static, alpha: Array) -> Array:
    return gamma(from_key(key, counter, alg), alpha, sample_shape(shape))


_STIRLING_ERRORS = [
    math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + k + 1 - math.log(2 * math.pi) / 2 for k in range(10)
]


def _stirling_error(k: Array) -> Array:
    """What log(k!) has over Stirling's formula at k + 1."""
    square = (k + 1) ** 2
    series = (1 / 12 - (1 / 360 - 1 / 1260 / square) / square) / (k + 1)
    return jnp.where(
        k <= 9, jnp.asarray(_STIRLING_ERRORS, k.dtype)[jnp.clip(k, 0, 9).astype(np.int32)], series
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def poisson(stream: Array, rate: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Knuth's product of uniform values for a rate under 10, else Hörmann's transformed rejection."""
    places, rate = _places(shape, rate.shape), _widest(rate, shape)
    highest = min(float(bounds(dtype, finite=True)[1]), float(np.finfo(rate.dtype).max))
    small, floor = rate < 10, jnp.exp(-rate)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def attempt(number: Array, state: Any) -> Any:
        u, v = _uniforms(block(stream, places, BLOCKS_PER_SAMPLE, number))
        product = state[1] * u
        events = 2 * number.astype(rate.dtype) + (product > floor)
        product *= v

        edge = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
        excess = k - rate + 1
        log_mass = (
            excess - k * jnp.log1p(excess / rate) - jnp.log(2 * np.pi * (k + 1)) / 2 - _stirling_error(k)
        )
        under = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)) <= log_mass
        sure = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        fits = (k <= highest) & (sure | ((k >= 0) & ((edge >= 0.013) | (v <= edge)) & under))
        return jnp.where(small, product <= floor, fits), (jnp.where(small, events, k), product)

    unbounded = ~(rate < np.inf)
    return until_accepted(attempt, unbounded, (rate, jnp.ones_like(rate)))[0].astype(dtype)


@seeded_kernel("RandomPoisson", "RandomPoissonV2")
def random_poisson(shape: Static, rate: Array, *, dtype: np.dtype, cell: Cell) -> Array:
    dims = sample_shape(shape, *rate.shape)
    return poisson(reserve(cell, math.prod(dims) * BLOCKS_PER_SAMPLE), rate, dims, dtype)


@kernel("StatelessRandomPoisson")
def stateless_poisson(shape: Static, seed: Offset, lam: Array, *, dtype: np.dtype) -> Array:
    return poisson(from_seed(seed), lam, sample_shape(shape), dtype)


@functools.partial(jax.jit, static_argnums=3)
def binomial(stream: Array, counts: Array, probs: Array, shape: Shape) -> Array:
    """A sum of geometric gaps for a mean under 10, else Hörmann's transformed rejection."""
    places = _places(shape, jnp.broadcast_shapes(counts.shape, probs.shape))
    mirrored = probs > 0.5
    lesser = jnp.where(mirrored, 1 - probs, probs)
    small, n, p = counts * lesser < 10, _widest(counts, shape), _widest(lesser, shape)
    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    mode = jnp.floor((n + 1) * p)

    def attempt(number: Array, state: Any) -> Any:
        u, v = _uniforms(block(stream, places, jnp.where(small, 42, BLOCKS_PER_SAMPLE), number))
        trials = state[1] + jnp.ceil(jnp.log(u) / jnp.log1p(-p))
        successes = 2 * number.astype(n.dtype) + (trials <= n)
        trials += jnp.ceil(jnp.log(v) / jnp.log1p(-p))

        edge = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + n * p + 0.5)
        log_ratio = (
            (k - mode) * jnp.log(p / (1 - p) * (n - mode + 1) / (mode + 1))
            + (n - k + 0.5) * jnp.log1p((k - mode) / (n - k + 1))
            + (k + 0.5) * jnp.log1p((mode - k) / (k + 1))
            + (
                _stirling_error(mode)
                + _stirling_error(n - mode)
                - _stirling_error(k)
                - _stirling_error(n - k)
            )
        )
        under = jnp.log(v * (2.83 + 5.1 / b) * spread / (a / edge**2 + b)) <= log_ratio
        fits = ((edge >= 0.07) & (v <= 0.92 - 4.2 / b)) | ((k >= 0) & (k <= n) & under)
        return jnp.where(small, trials > n, fits), (jnp.where(small, successes, k), trials)

    start = (jnp.where(jnp.isnan(n * p), n * p, 0), jnp.zeros_like(n))
    drawn = until_accepted(attempt, ~((n > 0) & (p > 0)), start)[0]
    return jnp.where(n <= 0, 0, jnp.where(mirrored, n - drawn, drawn))


@kernel("StatelessRandomBinomial")
def stateless_binomial(shape: Static, seed: Offset, counts: Array, probs: Array) -> Array:
    return binomial(from_seed(seed), counts, probs, sample_shape(shape))


@kernel("StatefulRandomBinomial")
def stateful_binomial(resource: Cell, algorithm: Static, shape: Static, counts: Array, probs: Array) -> Array:
    require_philox(algorithm)
    dims, batch = sample_shape(shape), jnp.broadcast_shapes(counts.shape, probs.shape)
    require_ends_with(dims, batch)
    return binomial(
        from_variable(resource, 50 * (math.prod(dims) + 3 * math.prod(batch))), counts, probs, dims
    )
