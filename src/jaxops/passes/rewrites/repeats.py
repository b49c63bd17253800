"""Computes once what a graph computes several times, as `tf.boolean_mask` does for each tensor with one mask.

mask -> Where -> Gather(boxes)          mask -> Where -> Gather(boxes)
mask -> Where -> Gather(scores)                       -> Gather(scores)

XLA would do the same within a program. This spares the tracing too, and the work of a host stage.
"""

from collections.abc import Hashable

from jaxops import ir
from jaxops.ir import Kind, Node, Program, Ref
from jaxops.ir.analysis import is_pure
from jaxops.kernels.registry import is_custom
from jaxops.schema.dtypes import DType

_FEW = 16  # elements of a constant that is told by its value
_PLAIN = frozenset([bool, int, float, str, bytes, type(None)])


def merge_repeats(program: Program) -> None:
    first: dict[Hashable, Node] = {}
    names: dict[Ref, Hashable] = {}  # equal for tensors that are equal
    replacements: dict[Ref, Ref] = {}
    for node in program.nodes:
        for body in node.bodies if node.kind in (Kind.BRANCH, Kind.LOOP) else ():
            merge_repeats(body)
        if not _is_mergeable(node):
            continue
        inputs = tuple(names.get(ref, ref) for ref in node.inputs)
        if node.op == "Identity":
            names[node, 0] = inputs[0]
        elif node.op == "Const":
            if (value := node.attrs["value"]).size <= _FEW:
                names[node, 0] = node.dtypes, value.shape, value.tobytes()
        elif (earlier := first.setdefault((node.op, inputs, repr(node.attrs)), node)) is not node:
            for port in range(len(node.dtypes)):
                names[node, port] = replacements[node, port] = earlier, port
    if replacements:
        program.replace(replacements, program.nodes)
        program.effects = [replacements.get((node, 0), (node, 0))[0] for node in program.effects]
        program.sort()


def _is_mergeable(node: Node) -> bool:
    """A reference variable is read when its consumer runs, so two consumers may see two values."""
    if node.call is None or node.problem or node.control or any(map(ir.is_ref, node.inputs)):
        return False
    if is_custom(node.op) or not (node.inputs or node.op == "Const"):
        return False
    is_numeric = all(dtype and dtype.is_numeric for dtype in node.dtypes)
    return is_numeric and is_pure(node) and (node.op == "Const" or all(map(_is_plain, node.attrs.values())))


def _is_plain(attribute: object) -> bool:
    """Whether its text says all about it."""
    if type(attribute) is tuple:
        return all(map(_is_plain, attribute))
    return type(attribute) in _PLAIN or isinstance(attribute, DType)
