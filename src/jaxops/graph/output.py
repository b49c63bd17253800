"""A tensor of a graph."""

from typing import TYPE_CHECKING

from jaxops.schema.dtypes import DType

if TYPE_CHECKING:
    from jaxops.graph.op import Op


class Output:
    """One output of a node."""

    def __init__(self, op: "Op", index: int) -> None:
        self.op, self.index = op, index

    @property
    def name(self) -> str:
        return f"{self.op.name}:{self.index}"

    @property
    def dtype(self) -> DType:
        return self.op._dtypes[self.index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and self.op is other.op and self.index == other.index

    def __hash__(self) -> int:
        return hash((self.op, self.index))

    def __repr__(self) -> str:
        return f"<Output {self.name!r}>"
