"""A node of a graph."""

import functools
from typing import TYPE_CHECKING, Any

from jaxops.errors import OpError, UnimplementedError
from jaxops.graph.output import Output
from jaxops.schema.dtypes import DType
from jaxops.schema.messages import Message
from jaxops.schema.opdefs import OpSpec

if TYPE_CHECKING:
    from jaxops.graph.graph import Graph

# Up to this version of the graph format, a placeholder's shape [] meant that the shape is unknown.
_LAST_WITHOUT_SCALAR_PLACEHOLDERS = 21


class Op:
    """A node. A graph has one such object per node, so equality is identity."""

    def __init__(self, graph: "Graph", node_def: Message) -> None:
        self.graph = graph
        self.node_def = node_def

    @property
    def name(self) -> str:
        return self.node_def.name

    @property
    def op_type(self) -> str:
        return self.node_def.op

    @property
    def inputs(self) -> list[Output]:
        return [self.graph.tensor(name) for name in self.node_def.input if not name.startswith("^")]

    @property
    def control_inputs(self) -> list["Op"]:
        return [self.graph.operation(name[1:]) for name in self.node_def.input if name.startswith("^")]

    @property
    def outputs(self) -> list[Output]:
        return [Output(self, index) for index in range(self.num_outputs)]

    @property
    def num_outputs(self) -> int:
        return len(self._dtypes)

    @property
    def _spec(self) -> OpSpec | None:
        return self.graph._spec(self.op_type)

    @functools.cached_property
    def _attrs(self) -> dict[str, Any]:
        """The attributes that the OpDef declares, decoded, with defaults."""
        spec = self._spec
        if spec is None:
            raise UnimplementedError(
                "the op is unknown; jaxops.register_op adds one", self.name, self.op_type
            )
        try:
            attrs = spec.decode_attrs(self.node_def.attr)
        except OpError as error:
            error.node, error.op_type = self.name, self.op_type
            raise
        is_old = self.graph._def.versions.producer <= _LAST_WITHOUT_SCALAR_PLACEHOLDERS
        if is_old and spec.name == "Placeholder" and attrs["shape"] == ():
            attrs["shape"] = None
        return attrs

    @functools.cached_property
    def _dtypes(self) -> tuple[DType, ...]:
        attrs, spec = self._attrs, self._spec
        assert spec is not None
        return spec.output_dtypes(attrs)

    def __repr__(self) -> str:
        return f"<Op {self.name!r} {self.op_type}>"
