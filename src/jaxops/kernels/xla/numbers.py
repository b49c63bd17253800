"""XLA's serialised attributes, and vectors of dimensions."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from jax import lax

from jaxops.errors import InvalidArgumentError
from jaxops.schema import messages


def parsed(name: str, data: bytes) -> Any:
    try:
        return messages.message_class(f"xla.{name}").FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"an attribute is not a serialised xla.{name}") from None


def precision(config: bytes) -> lax.Precision | None:
    """XLA's default leaves the choice to the caller."""
    most = max(parsed("PrecisionConfig", config).operand_precision, default=0)
    return {1: lax.Precision.HIGH, 2: lax.Precision.HIGHEST}.get(most)


def dims(vector: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, vector))


def pairs(matrix: np.ndarray) -> list[tuple[int, int]]:
    return [(int(low), int(high)) for low, high in matrix]
