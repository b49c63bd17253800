"""Uniform, normal and categorical draws, each behind up to four ops that differ in their stream's source."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import limits
from jaxops.kernels import Array, Cell, Offset, Static, check, kernel, require
from jaxops.kernels.array.arguments import require_rank, scalar, sizes
from jaxops.kernels.array.positions import upper_bound
from jaxops.kernels.matching import resized
from jaxops.kernels.random import philox
from jaxops.kernels.random.philox import Block, block, box_muller, positions, unit_double, unit_float
from jaxops.kernels.random.streams import (
    BLOCKS_PER_SAMPLE,
    from_key,
    from_seed,
    from_variable,
    require_philox,
    reserve,
    seeded_kernel,
)
from jaxops.kernels.symbols import steps_in, surely_at_most
from jaxops.kernels.traits import FILLS
from jaxops.kernels.values import device_dtype
from jaxops.schema.dtypes import DType

Shape = tuple[int, ...]
Draw = Callable[..., Array]

# A draw's type is the declared one, which decides how many words a value takes even with x64 off.
_compiled = functools.partial(jax.jit, static_argnums=(1, 2))


def sample_shape(shape: np.ndarray, *more: int) -> Shape:
    dims = (*sizes(shape, "shape"), *more)
    limits.check_tensor_size(dims, 4)
    require(
        not surely_at_most(2**32 + 1, math.prod(dims)),
        f"one draw is limited to 2**32 values, but the shape is {list(dims)}",
    )
    return dims


@_compiled
def uniform(stream: Array, shape: Shape, dtype: np.dtype) -> Array:
    if dtype == np.float64:
        return unit_double(*philox.pair_at(stream, positions(shape)))
    return unit_float(philox.word_at(stream, positions(shape)), dtype)


def normal_in(words: Block, lane: Array | int, dtype: np.dtype) -> Array:
    """One of the normal values that a block gives: two in float64, else four in float32."""
    if dtype == np.float64:
        return box_muller(unit_double(*words[:2]), unit_double(*words[2:]), lane & 1)
    radial, angular = philox.word_pair(words, lane & 2)
    return box_muller(unit_float(radial), unit_float(angular), lane & 1)


def per_block(dtype: np.dtype) -> int:
    return 2 if dtype.itemsize == 8 else 4


@_compiled
def normal(stream: Array, shape: Shape, dtype: np.dtype) -> Array:
    index = positions(shape)
    return normal_in(block(stream, index // per_block(dtype)), index, dtype).astype(device_dtype(dtype))


@_compiled
def truncated_normal(stream: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Each group of outputs takes the first values under 2 in size from its own stretch of the stream."""
    size, lanes = math.prod(shape), per_block(dtype)
    groups = jnp.arange(steps_in(size, lanes), dtype=np.uint32)

    slots = np.arange(lanes, dtype=np.int32)[:, None]

    def draw(number: Array) -> Array:
        return normal_in(block(stream, groups, lanes * BLOCKS_PER_SAMPLE // 4, number), slots, dtype)

    def keep(number: Array | np.uint32, filled: Array, kept: Array, values: Array) -> Any:
        for value in values:
            kept = jnp.where(filled == slots, value, kept)
            filled += jnp.abs(value) < 2
        # Handed to the next step, a draw is computed once; used in this one, it is fused into each reader.
        values = lax.cond((filled < lanes).any(), draw, lambda _: values, number)
        return number + 1, filled, kept, values

    blank = jnp.full((lanes, groups.size), np.inf, device_dtype(np.promote_types(dtype, np.float32)))
    start = (np.uint32(0), jnp.zeros(groups.size, np.int32), blank, blank)
    kept = lax.while_loop(lambda state: (state[1] < lanes).any(), lambda state: keep(*state), start)[2]
    return resized(kept.T.reshape(-1), [size]).reshape(shape).astype(device_dtype(dtype))


@_compiled
def full_int(stream: Array, shape: Shape, dtype: np.dtype) -> Array:
    require(dtype.kind in "iu" and dtype.itemsize >= 4, f"dtype must be a 32- or 64-bit integer, not {dtype}")
    if dtype.itemsize == 4:
        return philox.word_at(stream, positions(shape)).astype(dtype)
    low, high = philox.pair_at(stream, positions(shape))
    held = device_dtype(dtype)
    return (high.astype(np.uint64) << 32 | low if held == dtype else low).astype(held)


@_compiled
def _bounded_int(stream: Array, shape: Shape, dtype: np.dtype, minval: Array, maxval: Array) -> Array:
    span = (maxval - minval).astype(f"u{minval.dtype.itemsize}")
    if dtype.itemsize == 8:
        offset = philox.wide_remainder(*philox.pair_at(stream, positions(shape)), span)
    else:
        offset = philox.word_at(stream, positions(shape)) % span
    return minval + offset.astype(minval.dtype)


def uniform_int(stream: Array, shape: Shape, dtype: np.dtype, minval: Array, maxval: Array) -> Array:
    require(dtype.kind in "iu" and dtype.itemsize >= 4, f"dtype must be a 32- or 64-bit integer, not {dtype}")
    require_rank(minval, "minval", 0, 0)
    require_rank(maxval, "maxval", 0, 0)
    if math.prod(shape):
        check(minval < maxval, "minval = {} must be less than maxval = {}", minval, maxval)
    return _bounded_int(stream, shape, dtype, minval, maxval)


def _register(draw: Draw, by_node: str, by_seed: str, by_key: str, by_variable: str) -> None:
    @seeded_kernel(by_node, traits=FILLS)
    def from_node(
        shape: Static, *bounds: Array, cell: Cell, dtype: DType | None = None, Tout: DType | None = None
    ) -> Array:
        dims, declared = sample_shape(shape), dtype or Tout
        assert declared is not None
        return draw(reserve(cell, math.prod(dims) * BLOCKS_PER_SAMPLE), dims, declared.numpy, *bounds)

    @kernel(by_seed, traits=FILLS)
    def stateless(shape: Static, seed: Offset, *bounds: Array, dtype: DType) -> Array:
        return draw(from_seed(seed), sample_shape(shape), dtype.numpy, *bounds)

    @kernel(by_key, traits=FILLS)
    def keyed(
        shape: Static, key: Offset, counter: Offset, alg: Static, *bounds: Array, dtype: DType
    ) -> Array:
        return draw(from_key(key, counter, alg), sample_shape(shape), dtype.numpy, *bounds)

    @kernel(by_variable)
    def stateful(resource: Cell, algorithm: Static, shape: Static, *bounds: Array, dtype: DType) -> Array:
        require_philox(algorithm)
        dims = sample_shape(shape)
        return draw(from_variable(resource, math.prod(dims)), dims, dtype.numpy, *bounds)


_register(uniform, "RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2", "StatefulUniform")
_register(
    normal,
    "RandomStandardNormal",
    "StatelessRandomNormal",
    "StatelessRandomNormalV2",
    "StatefulStandardNormalV2",
)
_register(
    truncated_normal,
    "TruncatedNormal",
    "StatelessTruncatedNormal",
    "StatelessTruncatedNormalV2",
    "StatefulTruncatedNormal",
)
_register(
    uniform_int,
    "RandomUniformInt",
    "StatelessRandomUniformInt",
    "StatelessRandomUniformIntV2",
    "StatefulUniformInt",
)
_register(
    full_int,
    "NonDeterministicInts",
    "StatelessRandomUniformFullInt",
    "StatelessRandomUniformFullIntV2",
    "StatefulUniformFullInt",
)


@kernel("StatefulStandardNormal")
def stateful_standard_normal(resource: Cell, shape: Static, *, dtype: DType) -> Array:
    """The variable's first element names the algorithm."""
    dims = sample_shape(shape)
    stream = from_variable(resource, math.prod(dims), start=1)
    check(resource.value[0] == 1, "there is no random algorithm {}", resource.value[0])
    return normal(stream, dims, dtype.numpy)


@functools.partial(jax.jit, static_argnums=2)
def _categorical(stream: Array, logits: Array, count: int) -> Array:
    targets = uniform(stream, (logits.shape[0], count), np.dtype(np.float64))
    logits = lax.stop_gradient(logits).astype(targets.dtype)
    finite = jnp.isfinite(logits)
    top = jnp.max(logits, -1, keepdims=True, where=finite, initial=-np.inf)
    totals = jnp.cumsum(jnp.where(finite, jnp.exp(logits - top), 0), -1)
    # A parallel sum may rise by rounding at a class that has no weight, which must never be drawn.
    totals = lax.cummax(jnp.where(jnp.exp(logits - top) * finite > 0, totals, 0), 1)
    return upper_bound(totals, targets * totals[:, -1:], xp=jnp)


def _sample_count(logits: Array, num_samples: np.ndarray) -> int:
    require_rank(logits, "logits", 2, 2)
    require(logits.shape[1], "logits must have at least one class")
    return sample_shape(np.array([logits.shape[0], scalar(num_samples, "num_samples")]))[1]


@seeded_kernel("Multinomial")
def multinomial(logits: Array, num_samples: Static, *, cell: Cell) -> Array:
    count = _sample_count(logits, num_samples)
    words = logits.shape[0] * steps_in(count, 4) * 8
    return _categorical(reserve(cell, words * BLOCKS_PER_SAMPLE), logits, count)


@kernel("StatelessMultinomial")
def stateless_multinomial(logits: Array, num_samples: Static, seed: Offset) -> Array:
    return _categorical(from_seed(seed), logits, _sample_count(logits, num_samples))


@kernel("SobolSample", light=True)
def sobol_sample(dim: Static, num_results: Static, skip: Static) -> np.ndarray:
    from scipy.stats import qmc

    width, count, start = scalar(dim, "dim"), scalar(num_results, "num_results"), scalar(skip, "skip")
    require(1 <= width <= qmc.Sobol.MAXDIM, f"dim = {width} is not in [1, {qmc.Sobol.MAXDIM}]")
    require(
        count >= 1 and start >= 0, f"num_results = {count} must be positive and skip = {start} not negative"
    )
    require(start + count < 2**31 - 1, f"skip + num_results = {start + count} must be under 2**31 - 1")
    limits.check_tensor_size((count, width), 8)
    return qmc.Sobol(width, scramble=False, bits=32).fast_forward(start + 1).random(count)
