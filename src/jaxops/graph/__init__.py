"""Graphs as objects: their nodes and tensors, and the means to add more."""

from jaxops.graph.graph import Graph, load_graph
from jaxops.graph.op import Op
from jaxops.graph.output import Output
from jaxops.graph.scope import Scope
from jaxops.graph.variable import Variable

__all__ = ["Graph", "Op", "Output", "Scope", "Variable", "load_graph"]
