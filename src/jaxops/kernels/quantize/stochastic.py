"""Rounding at random, up or down, so that the mean is the input."""

import jax.numpy as jnp
import numpy as np

from jaxops.kernels import Array, Offset, Static, kernel
from jaxops.kernels.math.numbers import widened
from jaxops.kernels.quantize.rounding import saturated
from jaxops.kernels.random.distributions import uniform
from jaxops.kernels.random.streams import from_key


@kernel("StochasticCastToInt")
def stochastic_cast(input: Array, key: Offset, counter: Offset, alg: Static, *, Tout: np.dtype) -> Array:
    x = widened(input)
    floor = jnp.floor(x)
    return saturated(floor + (uniform(from_key(key, counter, alg), x.shape, x.dtype) < x - floor), Tout)
