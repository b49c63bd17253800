"""Makes a smooth function that SciPy can evaluate into one that JAX can trace."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.kernels import Array

_DEGREE = 16


def _coefficients(function: Callable[[np.ndarray], np.ndarray], low: float, high: float) -> np.ndarray:
    """The polynomial through the Chebyshev points of an interval mapped to [-1, 1], highest power first."""
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    points = 2 * low / (nodes + 1) if high == np.inf else low + (nodes + 1) * (high - low) / 2
    series = np.polynomial.chebyshev.chebfit(nodes, function(points), _DEGREE)
    powers = np.polynomial.chebyshev.cheb2poly(series)
    return np.pad(powers, (0, _DEGREE + 1 - len(powers)))[::-1]


def fitted(function: Callable[[Any, np.ndarray], np.ndarray], *edges: float) -> Callable[[Array], Array]:
    """A piecewise polynomial that follows `function(scipy.special, x)` between the edges.

    The pieces must be short enough for float64's precision. If the last edge is infinite, the last
    piece is a polynomial in 1/x, so the function must have a limit. The fit is made on first use.
    """

    @functools.cache
    def table() -> np.ndarray:
        from scipy import special

        bound = functools.partial(function, special)
        return np.array([_coefficients(bound, low, high) for low, high in itertools.pairwise(edges)]).T

    def evaluate(x: Array) -> Array:
        ends = jnp.asarray(edges, x.dtype)
        piece = jnp.sum(x[..., None] >= ends[1:-1], -1, np.int32)
        low, high = ends[piece], ends[piece + 1]
        t = 2 * jnp.where(high == np.inf, low / x, (x - low) / (high - low)) - 1
        return jnp.polyval(jnp.asarray(table(), x.dtype)[:, piece], t)

    return evaluate
