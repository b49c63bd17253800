"""The forms of the ops in a sparse embedding lookup, on the guess that no id is missing.

Feature columns make a dense batch of ids sparse, drop the invalid ones and fill the rows that are then empty.
Usually none is invalid, and then no size depends on data. Each form checks the guess, and fails as a size
past its bound does, so a Session runs the stage again without it.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.kernels import Array, Offset, Static, check, namespace, require
from jaxops.kernels.array.arguments import places, require_rank, sizes
from jaxops.kernels.checks import Outgrown
from jaxops.kernels.registry import KernelFunction
from jaxops.kernels.sparse.layout import require_sparse
from jaxops.kernels.symbols import is_symbolic

_MOST_KNOWN = 512  # indices that are worked out at trace time


def where(input: Array) -> Array:
    require_rank(input, "input", 1)
    check(input != 0, "an id is missing", error=Outgrown)
    if not is_symbolic(*input.shape) and input.size <= _MOST_KNOWN:
        return np.argwhere(np.ones(input.shape, bool))
    columns = [lax.broadcasted_iota(np.int32, input.shape, axis) for axis in range(input.ndim)]
    return jnp.stack([column.reshape(input.size) for column in columns], 1)


def fill_empty_rows(
    indices: Offset, values: Array, dense_shape: Static, default_value: Array
) -> tuple[Array, ...]:
    require_sparse(indices, values, None)
    require_rank(default_value, "default_value", 0, 0)
    require(dense_shape.size and indices.shape[1], "the sparse tensor must have rows")
    height, rows = sizes(dense_shape, "dense_shape")[0], indices[:, 0]
    xp = jnp if is_symbolic(height) else namespace(rows)
    ends = [xp.asarray(end, rows.dtype).reshape(1) for end in (-1, height)]
    steps = xp.concatenate([rows, ends[1]]) - xp.concatenate([ends[0], rows])
    in_order = ((steps == 0) | (steps == 1)).all() & ((rows >= 0) & (rows < height)).all()
    check(in_order, "a row is empty or out of order", error=Outgrown)
    return indices, values, xp.zeros(height, bool), places(rows.shape[0], xp)


FORMS: dict[str, KernelFunction] = {"Where": where, "SparseFillEmptyRows": fill_empty_rows}
