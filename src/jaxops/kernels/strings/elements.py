"""Applying a Python function to each string of a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError

STRINGS = "it works on strings"


def mapped(function: Callable[[Any], Any], tensor: np.ndarray, dtype: Any = object) -> np.ndarray:
    items = tensor.ravel().tolist()
    return np.fromiter(map(function, items), dtype, len(items)).reshape(tensor.shape)


def one(tensor: np.ndarray, name: str) -> Any:
    """The Python value of a scalar."""
    if tensor.ndim:
        raise InvalidArgumentError(f"{name} must be a scalar, not of shape {list(tensor.shape)}")
    return tensor.item()
