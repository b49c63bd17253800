"""The primitives in which no element of the padding can reach a real one, and those that make an axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.padded.rules.moving import reshaped
from jaxops.padded.site import Array, Padded, Site, rule
from jaxops.padded.sizes import Dim, Shape

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag integer_pow
    is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow real reduce_precision rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan
    tanh tanpi threefry2x32 xor zeta
""".split()  # noqa: SIM905
_MARKERS = ("device_put", "name", "optimization_barrier", "reshard", "sharding_constraint", "stop_gradient")


@rule(*ELEMENTWISE, *_MARKERS, "transpose", "squeeze", "stack")
def as_it_is(at: Site, *operands: Padded, **_: Any) -> Any:
    return at.bind(*(x.array for x in operands))


@rule("unstack")
def unstack(at: Site, x: Padded, *, axis: int) -> Any:
    return at.bind(x.array)  # the number of results is fixed, and so is the axis


@rule("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta")
def iterated(at: Site, *operands: Padded) -> Any:
    """These loop until every element has converged, which an odd value in the padding might never do."""
    return at.bind(*(at.filled(x, range(len(x.shape)), 1) for x in operands))


@rule("broadcast_in_dim", "iota", "empty")
def to_shape(at: Site, *operands: Padded, shape: Shape, **_: Any) -> Array:
    return at.bind(*(x.array for x in operands), shape=at.sizes.bounds(shape))


@rule("dim_as_value")
def size_as_value(at: Site, *, dim: Dim) -> Array:
    value = at.sizes.value(dim, at.result.dtype)
    return lax.full_like(jnp.asarray(0), value, shape=()) if at.result.weak_type else value


@rule("random_bits")
def random_bits(at: Site, key: Padded, *, shape: Shape, num_streams: int = 1, **_: Any) -> Array:
    """With JAX's default generator, an element's bits follow from its place in the flattened array."""
    is_default = "threefry2x32" in str(jax.random.key_impl(key.array))
    if (
        key.shape
        or num_streams > 1
        or not (is_default and getattr(jax.config, "jax_threefry_partitionable", True))
    ):
        raise at.refuse("this generator")
    count = math.prod(shape)
    (bits,) = jax.tree.leaves(at.bind(key.array, shape=(at.sizes.bound(count),)))
    return reshaped(at, Padded(bits, (count,)), shape)


@rule("fft")
def fft(at: Site, x: Padded, *, fft_lengths: Shape, **_: Any) -> Array:
    if x.varies(*range(-len(fft_lengths), 0)):
        raise at.refuse("a length that varies")
    return at.bind(x.array)


@rule("cholesky", "lu", "triangular_solve")
def of_square_matrices(at: Site, matrix: Padded, *sides: Padded, **_: Any) -> Any:
    """A matrix goes on as the identity, whose factors and solutions leave those of the real block alone."""
    rank, (rows, columns) = len(matrix.shape), matrix.shape[-2:]
    if rows != columns:
        return of_matrices(at, matrix, *sides)
    eye = lax.broadcast(jnp.eye(matrix.array.shape[-1], dtype=matrix.array.dtype), matrix.array.shape[:-2])
    real = at.real(matrix.shape, range(rank))
    whole = matrix.array if real is None else lax.select(real, matrix.array, eye)
    return at.bind(whole, *(at.filled(x, range(rank)) for x in sides))


@rule("eigh", "qr", "svd", "tridiagonal_solve")
def of_matrices(at: Site, *operands: Padded, **_: Any) -> Any:
    """Only the number of matrices may vary. Those of the padding are zeros, on which every method ends."""
    batch = len(operands[-1].shape) - 2
    if any(x.varies(*range(batch, len(x.shape))) for x in operands):
        raise at.refuse("matrices whose size varies")
    return at.bind(*(at.filled(x, range(batch)) for x in operands))
