"""A graph: a GraphDef with its nodes and functions indexed by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxops.errors import InvalidArgumentError, NotFoundError
from jaxops.formats.access import PathLike
from jaxops.graph.op import Op
from jaxops.graph.output import Output
from jaxops.schema import messages, opdefs
from jaxops.schema.messages import Message
from jaxops.schema.names import suggest


class SavedGradient(NamedTuple):
    """A `tf.custom_gradient` that a SavedModel kept."""

    function: str
    captures: list[tuple[str | None, str]]  # each a function's name, or None for the main graph, and a tensor
    gives: list[bool]  # for each input of the node, whether the function has a result for it


class Graph:
    """A TensorFlow graph. Nodes are examined only when they are used, so a dead one can do no harm."""

    def __init__(self, graph_def: Message | None = None) -> None:
        self._def = messages.GraphDef() if graph_def is None else graph_def
        self._ops = {node.name: Op(self, node) for node in self._def.node}
        if len(self._ops) != len(self._def.node):
            twice = next(node.name for node in self._def.node if self._ops[node.name].node_def is not node)
            raise InvalidArgumentError(f"the graph has two nodes named {twice!r}")
        self._functions = {function.signature.name: function for function in self._def.library.function}
        self._gradients: dict[str, SavedGradient] = {}  # by a node's `_gradient_op_type`
        self._callables: dict[str, Callable[..., Any]] = {}  # what the `f` of a _JaxCall node names
        self._has_gradients = any(node.op == opdefs.GRADIENTS for node in self._def.node)

    @property
    def operations(self) -> list[Op]:
        return list(self._ops.values())

    def operation(self, name: str) -> Op:
        """The node of this name."""
        if name not in self._ops:
            raise NotFoundError(f"the graph has no node {name!r}{suggest(name, self._ops)}")
        return self._ops[name]

    def tensor(self, name: str) -> Output:
        """The tensor named `node:index`. A node's name alone means its output 0."""
        node, _, index = name.partition(":")
        op = self.operation(node)
        if index and not index.isdecimal():
            raise InvalidArgumentError(f"{name!r} is not a tensor name; write it as '{node}:0'")
        if op._spec and int(index or 0) >= op.num_outputs:
            raise NotFoundError(f"there is no tensor {name!r}: the node has {op.num_outputs} outputs")
        return Output(op, int(index or 0))

    def as_graph_def(self) -> Message:
        """A copy of the GraphDef. Its class is our own, so give TensorFlow its `SerializeToString()`."""
        copy = messages.GraphDef()
        copy.CopyFrom(self._def)
        return copy

    def _spec(self, op_type: str) -> opdefs.OpSpec | None:
        """The definition of an op, or of a function that nodes call by its name."""
        function = self._functions.get(op_type)
        return opdefs.OpSpec(function.signature) if function else opdefs.find(op_type)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._ops)} nodes>"


def load_graph(source: PathLike) -> Graph:
    """The graph in a GraphDef, binary or text, given as a path or as bytes."""
    from jaxops.formats.graphs import read_graph_def

    return Graph(read_graph_def(source))
