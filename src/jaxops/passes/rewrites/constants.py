"""Moves weights that are constants into the branches and loops that use them.

A branch or loop may run on the host, around compiled stages. An argument goes to the device at each call of
such a stage, but a constant of its own stays there.

    w = Const                         If(p, x):
    If(p, x, w):                          w = Const
        return MatMul(x, w)               return MatMul(x, w)
"""

from jaxops import ir
from jaxops.ir import Kind, Node, Program, Ref


def sink_constants(program: Program) -> bool:
    """Says whether it has moved any, whose arguments are then left to prune. No gradient may be wanted."""
    moved = False
    for node in program.nodes:
        if node.kind is Kind.BRANCH:
            given = list(enumerate(node.inputs[1:]))
        elif node.kind is Kind.LOOP:
            given = [(at, node.inputs[at]) for at, fixed in enumerate(ir.invariants(node)) if fixed]
        else:
            continue
        weights = {at: constant for at, ref in given if (constant := _weights(ref))}
        for body in node.bodies:
            copies = {(body.args[at], 0): (ir.duplicate(each, [], []), 0) for at, each in weights.items()}
            if copies:
                body.replace(copies, body.nodes)
                if node.kind is Kind.LOOP and body is node.bodies[1]:  # they must still be seen not to change
                    body.results = [
                        (body.args[at], 0) if at in weights else x for at, x in enumerate(body.results)
                    ]
                body.sort()
            moved |= sink_constants(body) or bool(copies)
    return moved


def _weights(ref: Ref) -> Node | None:
    """The constant of several floats that this is a copy of, if nothing is ordered before it."""
    while not ref[0].control and ref[0].forwards:
        ref = ref[0].inputs[ref[1]]
    node = ref[0]
    is_free = node.op == "Const" and node.call and not node.control
    return node if is_free and node.attrs["dtype"].is_floating and node.attrs["value"].size > 1 else None
