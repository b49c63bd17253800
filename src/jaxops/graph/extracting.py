"""The part of a graph that some outputs need."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jaxops.errors import InvalidArgumentError
from jaxops.graph.op import Op
from jaxops.graph.output import Output
from jaxops.schema import messages
from jaxops.schema.messages import Message

if TYPE_CHECKING:
    from jaxops.graph.graph import Graph


def called_by(node: Message) -> Iterator[str]:
    """The names by which a node may call functions: its op's, and those in its attributes."""
    yield node.op
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


def extract(graph: "Graph", outputs: Iterable[str | Op | Output]) -> Message:
    pending = []
    for output in [outputs] if isinstance(outputs, str | Op | Output) else outputs:
        if (
            not isinstance(output, str)
            and (output if isinstance(output, Op) else output.op).graph is not graph
        ):
            raise InvalidArgumentError(f"{output.name!r} belongs to another graph")
        pending.append(output if isinstance(output, str) else output.name)
    kept: set[str] = set()
    while pending:
        if (name := pending.pop().lstrip("^").partition(":")[0]) not in kept:
            kept.add(name)
            pending += graph.operation(name).node_def.input
    part = messages.GraphDef(
        node=[node for node in graph._def.node if node.name in kept], versions=graph._def.versions
    )
    for node in part.node:
        if "_class" in node.attr:  # TensorFlow refuses colocation with a node that is gone
            groups = node.attr["_class"].list.s
            groups[:] = [g for g in groups if g.removeprefix(b"loc:@").decode(errors="replace") in kept]
    library, called = graph._def.library, set[str]()
    pending = [name for node in part.node for name in called_by(node)]
    while pending:
        if (name := pending.pop()) in graph._functions and name not in called:
            called.add(name)
            pending += [inner for node in graph._functions[name].node_def for inner in called_by(node)]
            pending += [pair.gradient_func for pair in library.gradient if pair.function_name == name]
    part.library.function.extend(f for f in library.function if f.signature.name in called)
    part.library.gradient.extend(pair for pair in library.gradient if pair.function_name in called)
    return part
