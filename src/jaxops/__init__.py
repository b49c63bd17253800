"""TensorFlow's operations on JAX."""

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
