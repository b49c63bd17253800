"""Reading a tensor's bytes as another type."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.errors import UnimplementedError
from jaxops.kernels import Array, NumPyLike, kernel, require
from jaxops.kernels.values import device_dtype
from jaxops.schema.dtypes import DType


@kernel("Bitcast")
def bitcast(input: Array, *, T: DType, type: DType, xp: NumPyLike) -> Array:
    source, target = T.numpy, type.numpy
    shape = input.shape
    if source.itemsize > target.itemsize:
        shape = (*shape, source.itemsize // target.itemsize)
    elif source.itemsize < target.itemsize:
        ratio = target.itemsize // source.itemsize
        require(
            shape[-1:] == (ratio,),
            f"to read {T} as {type} the last dimension must be {ratio}, but the shape is {list(shape)}",
        )
        shape = shape[:-1]
    if xp is np:
        return np.ascontiguousarray(input).reshape(-1).view(target).reshape(shape)
    require(
        device_dtype(source) == source and device_dtype(target) == target,
        f"reading {T} as {type} needs 64 bits; call the function under jax.enable_x64(True), "
        "or set jax_enable_x64",
        UnimplementedError,
    )
    # XLA has no bitcast for complex numbers, so they go as pairs of reals.
    if source.kind == "c":
        input = jnp.stack([input.real, input.imag], -1)
    part = np.finfo(target).dtype if target.kind == "c" else target
    ratio = part.itemsize // input.dtype.itemsize
    result = lax.bitcast_convert_type(input.reshape(-1, ratio) if ratio > 1 else input, part)
    if target.kind == "c":
        return lax.complex(*jnp.unstack(result.reshape(*shape, 2), axis=-1))
    return result.reshape(shape)
