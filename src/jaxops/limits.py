"""The sizes past which input is refused before anything is allocated. docs/loading.md states them."""

import math
import numbers
import os
from collections.abc import Iterable

import numpy as np

from jaxops.errors import InvalidArgumentError, ResourceExhaustedError

GIB = 2**30

GRAPH_FILE_BYTES = 2 * GIB  # protocol buffers cannot be larger
TENSOR_BYTES = int(os.environ.get("JAXOPS_MAX_TENSOR_BYTES", 16 * GIB))
ARCHIVE_BYTES = int(os.environ.get("JAXOPS_MAX_ARCHIVE_BYTES", 32 * GIB))
CALL_DEPTH = 64
INLINED_NODES = 2_000_000

_NUMBERS = int, np.ndarray, numbers.Number  # the abstract class is slow to test for


def check_tensor_size(shape: Iterable[int], itemsize: int = 1) -> None:
    """Refuse a tensor that is larger than the limit. A size that is a symbol counts as 1."""
    dims = [dim if type(dim) is int else int(dim) if isinstance(dim, _NUMBERS) else 1 for dim in shape]
    if (count := math.prod(dims)) >= 2**63:
        raise InvalidArgumentError(f"the shape {dims} has more elements than an int64 can count")
    if count * itemsize > TENSOR_BYTES:
        raise ResourceExhaustedError(
            f"a tensor of shape {dims} is past the limit of {TENSOR_BYTES:,} bytes; "
            "set JAXOPS_MAX_TENSOR_BYTES to raise it"
        )
