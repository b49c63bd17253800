"""Random permutations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.kernels import Array, Cell, Offset, Static, check, kernel, require
from jaxops.kernels.random.philox import word_at
from jaxops.kernels.random.streams import from_key, reserve, seeded_kernel
from jaxops.kernels.symbols import as_number
from jaxops.kernels.traits import KEEPS_SHAPE


@functools.partial(jax.jit, static_argnums=1)
def permutation(stream: Array, size: int) -> Array:
    """What Fisher and Yates's shuffle gives, without making its swaps one after another.

    Step i swaps place i with a partner at or after it. It takes what the last earlier step with that partner
    left there, which is what stood at that step's own place, and so on back to a place that no step touched.
    """
    steps = jnp.arange(size, dtype=np.uint32)
    partners = (steps + word_at(stream, steps) % (as_number(size, np.uint32) - steps)).astype(np.int32)
    steps = steps.astype(np.int32)
    last_writer = (
        jnp.full(size, -1, np.int32).at[jnp.where(partners > steps, partners, size)].max(steps, mode="drop")
    )
    origins = jnp.where(last_writer < 0, steps, last_writer)
    origins = lax.while_loop(lambda links: (links[links] != links).any(), lambda links: links[links], origins)
    grouped, order = lax.sort_key_val(partners, steps)
    repeated = (grouped == jnp.roll(grouped, 1)) & (steps > 0)
    return jnp.zeros_like(steps).at[order].set(jnp.where(repeated, origins[jnp.roll(order, 1)], grouped))


def _can_shuffle(value: Array) -> bool:
    return value.size > 1 and value.shape[0] > 1


def _shuffled(stream: Array, value: Array) -> Array:
    order = permutation(stream, value.shape[0])
    return value[order if isinstance(value, jax.Array) else np.asarray(order)]


@seeded_kernel("RandomShuffle", traits=KEEPS_SHAPE)
def random_shuffle(value: Array, *, cell: Cell) -> Array:
    return _shuffled(reserve(cell, (value.shape[0] + 2) // 4), value) if _can_shuffle(value) else value


@kernel("StatelessShuffle")
def stateless_shuffle(value: Array, key: Offset, counter: Offset, alg: Static) -> Array:
    stream = from_key(key, counter, alg)
    return _shuffled(stream, value) if _can_shuffle(value) else value


_SIMON_SEQUENCE = 0x7369F885192C0EF5


@functools.partial(jax.jit, static_argnums=3)
def _cycle_walk(index: Array, seed: Array, limit: Array, rounds: int) -> Array:
    """Encrypt with the Simon cipher, on a block just wide enough, until the result is within the limit."""
    unsigned = limit.dtype.type
    bits = 8 * limit.dtype.itemsize - lax.clz(jnp.maximum(limit, 1) - 1)
    width = jnp.maximum((bits + 1) // 2, 8)
    mask = (unsigned(1) << width) - 1

    def rotated(word: Array, left: Any) -> Array:
        return (word << left | word >> (width - left)) & mask

    def mixed(word: Array) -> Array:
        return rotated(word, 1) & rotated(word, 8) ^ rotated(word, 2)

    def next_key(last: list[Array], number: Array) -> tuple[list[Array], Array]:
        constant = unsigned(0xFFFFFFFC) ^ ((unsigned(_SIMON_SEQUENCE & 0xFFFFFFFF) & mask) >> number & 1)
        new = constant ^ last[0] ^ rotated(last[2], width - 3) ^ rotated(last[2], width - 4)
        return [*last[1:], new & mask], last[0]

    # The rounds are loops, since unrolled they take seconds to compile.
    first = [seed[..., at].astype(np.uint32).astype(unsigned) & mask for at in range(3)]
    keys = lax.scan(next_key, first, np.arange(rounds, dtype=unsigned))[1]

    def one_round(halves: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        return (halves[1], halves[0] ^ mixed(halves[1]) ^ key), None

    def encrypted(value: Array) -> Array:
        left, right = lax.scan(one_round, (value >> width & mask, value & mask), keys)[0]
        return left << width | right

    return lax.while_loop(
        lambda value: (value > limit).any(),
        lambda value: jnp.where(value > limit, encrypted(value), value),
        encrypted(index),
    )


@kernel("RandomIndexShuffle")
def index_shuffle(index: Array, seed: Array, max_index: Array, *, rounds: int) -> Array:
    require(4 <= rounds <= 1000 and rounds % 2 == 0, f"rounds = {rounds} must be even and in [4, 1000]")
    batches = {index.shape, seed.shape[:-1], max_index.shape} - {()}
    require(
        seed.shape[-1:] == (3,) and len(batches) <= 1 and all(len(batch) == 1 for batch in batches),
        "index, seed and max_index must have shapes [], [3] and [] or [n], [n, 3] and [n], not "
        f"{list(index.shape)}, {list(seed.shape)} and {list(max_index.shape)}",
    )
    index, max_index = jnp.broadcast_arrays(index, max_index, seed[..., 0].astype(index.dtype))[:2]
    valid = (index >= 0) & (index <= max_index)
    check(valid, "index{at} = {} is not in [0, {}]", index, max_index)
    unsigned = np.dtype(f"u{index.dtype.itemsize}")
    start, limit = (jnp.where(valid, x, 0).astype(unsigned) for x in (index, max_index))
    return _cycle_walk(start, seed, limit, rounds)
