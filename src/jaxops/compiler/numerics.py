"""The numeric settings under which graphs are traced."""

import contextlib
from typing import Any

import jax


def matmul_precision(precision: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Full float32 on every device, unless the caller or JAX's own setting asks for less."""
    chosen = precision or getattr(jax.config, "jax_default_matmul_precision")  # noqa: B009 (it is untyped)
    return jax.default_matmul_precision(chosen or "highest")
