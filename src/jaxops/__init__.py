"""TensorFlow's operations on JAX."""

import importlib
from typing import Any

from jaxops import errors, raw_ops
from jaxops.graph import Graph, Op, Output, load_graph
from jaxops.kernels import Static, kernel
from jaxops.runtime.converting import convert
from jaxops.runtime.function import Function
from jaxops.runtime.loading import load
from jaxops.runtime.model import Model, Signature
from jaxops.runtime.session import Session
from jaxops.runtime.state import State

__all__ = [
    "Function",
    "Graph",
    "Model",
    "Op",
    "Output",
    "Session",
    "Signature",
    "State",
    "Static",
    "convert",
    "errors",
    "kernel",
    "load",
    "load_graph",
    "raw_ops",
]

# These load on first use, which keeps start-up at JAX's.
_LAZY_MODULES = ("train",)


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
