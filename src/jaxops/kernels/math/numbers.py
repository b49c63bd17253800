"""Facts about element types that many kernels need."""

from typing import Any

import ml_dtypes
import numpy as np

from jaxops.kernels import Array


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def is_complex(x: Array) -> bool:
    return x.dtype.kind == "c"


def widened(x: Array) -> Array:
    """A 16-bit float array as float32, in which to accumulate; any other as it is."""
    return x.astype(np.float32) if x.dtype in (np.float16, ml_dtypes.bfloat16) else x


def bounds(dtype: np.dtype, finite: bool = False) -> tuple[Any, Any]:
    """The least and the greatest value of a real type, as scalars of that type."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    greatest = float(ml_dtypes.finfo(dtype).max) if finite else np.inf
    return dtype.type(-greatest), dtype.type(greatest)
