"""Graphs as objects: their nodes and tensors, by name."""

from jaxops.graph.graph import Graph, load_graph
from jaxops.graph.op import Op
from jaxops.graph.output import Output

__all__ = ["Graph", "Op", "Output", "load_graph"]
