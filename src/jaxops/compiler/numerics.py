"""The numeric settings under which graphs are traced."""

import contextlib
from typing import Any

import jax


def matmul_precision(precision: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Full float32 on every device, unless the caller or JAX's own setting asks for less."""
    return jax.default_matmul_precision(precision or jax.config.jax_default_matmul_precision or "highest")
