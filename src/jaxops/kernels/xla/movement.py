"""XLA's ops that move elements. Unlike TensorFlow's, they clamp an offset that is out of range."""

import jax.numpy as jnp
from jax import lax

from jaxops.kernels import Array, Static, kernel
from jaxops.kernels.xla.numbers import dims, parsed


@kernel("XlaDynamicSlice")
def dynamic_slice(input: Array, start_indices: Array, size_indices: Static) -> Array:
    return lax.dynamic_slice(input, list(start_indices), dims(size_indices), allow_negative_indices=False)


@kernel("XlaDynamicUpdateSlice")
def dynamic_update_slice(input: Array, update: Array, indices: Array) -> Array:
    return lax.dynamic_update_slice(input, update, list(indices), allow_negative_indices=False)


@kernel("XlaPad")
def pad(input: Array, padding_value: Array, low: Static, high: Static, interior: Static) -> Array:
    return lax.pad(input, padding_value, list(zip(dims(low), dims(high), dims(interior), strict=True)))


def vectors_last(indices: Array, axis: int, batching: list[int]) -> tuple[Array, tuple[int, ...]]:
    """JAX keeps the index vectors on the last axis. The batching axes after theirs move down."""
    indices = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    return indices, tuple(other - (other > axis) for other in batching)


@kernel("XlaGather")
def gather(
    operand: Array,
    start_indices: Array,
    slice_sizes: Static,
    *,
    dimension_numbers: bytes,
    indices_are_sorted: bool,
) -> Array:
    d = parsed("GatherDimensionNumbers", dimension_numbers)
    indices, batching = vectors_last(start_indices, d.index_vector_dim, d.start_indices_batching_dims)
    fields = d.offset_dims, d.collapsed_slice_dims, d.start_index_map, d.operand_batching_dims, batching
    numbers = lax.GatherDimensionNumbers(*map(tuple, fields))
    return lax.gather(
        operand, indices, numbers, dims(slice_sizes), indices_are_sorted=indices_are_sorted, mode="clip"
    )


@kernel("XlaOptimizationBarrier")
def optimization_barrier(input: list[Array]) -> list[Array]:
    return lax.optimization_barrier(input)
