"""Constants, placeholders and the ops that pass their input on."""

from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Array, kernel, require
from jaxops.schema.tensors import PartialShape, compatible, format_shape


@kernel("Const", "HostConst")
def const(*, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    require(value.dtype == dtype, f"its value is {value.dtype}, but its dtype is {dtype}")
    return value


@kernel("Placeholder", "PlaceholderV2")
def placeholder(*, dtype: np.dtype, shape: PartialShape) -> Array:
    raise InvalidArgumentError(f"it must be fed a {dtype} value of shape {format_shape(shape)}")


@kernel("PlaceholderWithDefault", forwards=True)
def placeholder_with_default(input: Any, *, shape: PartialShape) -> Any:
    found = getattr(input, "shape", None)
    require(
        compatible(shape, found), f"its default has shape {format_shape(found)}, not {format_shape(shape)}"
    )
    return input


@kernel(
    "Identity", "IdentityN", "RefIdentity", "DebugGradientIdentity", "DebugGradientRefIdentity", forwards=True
)
def identity(input: Any) -> Any:
    return input
