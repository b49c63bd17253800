"""Drops the copies of arguments within branches and loops, and the control edges that come from them.

TensorFlow 1 ties each constant of a branch or a loop to such a copy, so that it runs only when the rest does.
Within a body the edge orders nothing, but it would keep the constant from being shared or folded. And a copy
in a compiled stage would send its argument to the device and back.

    While(i, x):                          While(i, x):
        copy = Identity(i)                    return i + Const, x
        return copy + Const(^copy), x
"""

from jaxops import ir
from jaxops.ir import Kind, Node, Program, Ref


def drop_argument_copies(program: Program) -> None:
    """No gradient may be wanted."""
    for node in program.nodes:
        for body in node.bodies if node.kind in (Kind.BRANCH, Kind.LOOP) else ():
            _drop_within(body)
            drop_argument_copies(body)


def _drop_within(body: Program) -> None:
    arguments: dict[Ref, Ref] = {}  # by copy
    for node in body.nodes:
        node.control = [other for other in node.control if (other, 0) not in arguments]
        if _is_a_plain_copy(node):
            given = arguments.get(node.inputs[0], node.inputs[0])
            if given[0].kind is Kind.ARG:
                arguments[node, 0] = given
    if arguments:
        body.replace(arguments, body.nodes)
        body.effects = [node for node in body.effects if (node, 0) not in arguments]
        body.sort()


def _is_a_plain_copy(node: Node) -> bool:
    """A reference variable's copy is no reference, and that decides when the variable is read."""
    is_copy = node.op == "Identity" and node.call is not None and not (node.control or node.problem)
    return is_copy and not ir.is_ref(node.inputs[0])
