"""The compiler's private copy of a graph, which its passes rewrite in place."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError, OpError
from jaxops.kernels import registry
from jaxops.kernels.binder import Call
from jaxops.kernels.registry import Role
from jaxops.kernels.traits import Trait
from jaxops.kernels.values import Cell
from jaxops.schema import opdefs
from jaxops.schema.dtypes import DType, variant
from jaxops.schema.messages import Message


class Kind(enum.Enum):
    KERNEL = enum.auto()
    ARG = enum.auto()
    CALL = enum.auto()  # bodies: the function
    BRANCH = enum.auto()  # inputs: the selector, then the arguments; bodies: else and then, or the cases
    LOOP = enum.auto()  # bodies: the condition and the body
    FLOW = enum.auto()  # one of TensorFlow 1's Switch, Merge, Enter and so on, before it is rewritten
    REPLICAS = enum.auto()  # inputs: each argument, once per replica; bodies: what every replica runs
    DATAFLOW = enum.auto()  # bodies: a program whose FLOW nodes could not be rewritten


class Node:
    __slots__ = (
        *("name", "op", "kind", "attrs", "inputs", "control", "dtypes", "refs", "call", "bodies", "problem"),
        *(
            "constant",
            "likely",
            "fold",
            "host",
            "static",
            "reads",
            "writes",
            "effectful",
            "untraceable",
            "definition",
            "tapes",
            "position",
        ),
    )

    def __init__(
        self,
        name: str,
        op: str,
        kind: Kind,
        dtypes: Sequence[DType | None],
        inputs: Iterable["Ref"] = (),
        control: Iterable["Node"] = (),
    ) -> None:
        self.name, self.op, self.kind, self.dtypes = name, op, kind, tuple(dtypes)
        self.inputs, self.control = list(inputs), list(control)
        self.attrs: dict[str, Any] = {}
        self.definition: Message | None = None  # the NodeDef, for the attributes that no OpDef declares
        self.position = 0  # among the arguments or the results of a call that was inlined
        self.refs: Sequence[int] = ()  # the outputs that are reference variables
        self.call: Call | None = None
        self.bodies: Sequence[Program] = ()
        self.problem: OpError | None = None  # why it cannot run; raised only if it survives pruning
        self.effectful = False  # whether it must run when the function that holds it does
        # The inputs in which it is differentiated, for each order. The tapes leave by ports -1, -2 and so on.
        self.tapes: Sequence[set[int]] = ()
        # Set by the analysis:
        self.constant = False  # follows from constants and shapes alone
        self.likely = False  # will probably be known at trace time, as a list's length usually is
        self.fold = False  # a Static input needs its value
        self.host: str | None = None  # why it cannot be traced
        self.static: Sequence[int] = ()  # the inputs whose values it needs at trace time
        self.reads = self.writes = False  # of variables
        self.untraceable: str | None = None  # why a Session, having tried to trace it, runs it on the host

    @property
    def forwards(self) -> bool:
        return self.call is not None and self.call.kernel.forwards

    def has(self, traits: Trait) -> bool:
        """Whether its kernel states all of these traits."""
        return self.call is not None and traits in self.call.kernel.traits

    @property
    def label(self) -> str:
        return self.call.label if self.call else self.op

    def hint(self, name: str) -> Message | None:
        """One of the attributes, with a leading underscore, by which TensorFlow's passes mark a node."""
        return self.definition.attr.get(name) if self.definition else None

    def predecessors(self) -> list["Node"]:
        return [source for source, _ in self.inputs] + self.control

    def become(self, other: "Node") -> None:
        """Take another node's place in the graph while keeping this one's identity, and so its consumers."""
        for slot in self.__slots__:
            setattr(self, slot, getattr(other, slot))

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r}>"


Ref = tuple[Node, int]


@dataclass(eq=False)
class Program:
    """A graph with arguments and results: the main graph, a function, a branch or a loop's body."""

    args: list[Node]
    results: list[Ref]
    effects: list[Node] = field(default_factory=list)  # run although no result needs them
    nodes: list[Node] = field(default_factory=list)  # all but the arguments, in the order of execution

    def roots(self) -> list[Node]:
        return [node for node, _ in self.results] + self.effects

    def sort(self) -> "Program":
        self.nodes = [node for node in ancestors(self.roots()) if node.kind is not Kind.ARG]
        return self

    def replace(self, replacements: dict[Ref, Ref], nodes: Iterable[Node]) -> None:
        """Redirect the results, and these nodes' inputs."""

        def resolved(ref: Ref) -> Ref:
            while ref in replacements:
                ref = replacements[ref]
            return ref

        for node in nodes:
            node.inputs = [resolved(ref) for ref in node.inputs]
        self.results = [resolved(ref) for ref in self.results]


def ancestors(
    roots: Iterable[Node], before: Callable[[Node], Iterable[Node]] = Node.predecessors, cyclic: bool = False
) -> list[Node]:
    """The roots and all that they depend on, each after its predecessors."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        for other in pending:
            if other not in finished:
                finished[other] = False
                stack.append((other, iter(before(other))))
                break
            if not finished[other] and not cyclic:
                path = [entry.name for entry, _ in stack if entry and not finished[entry]]
                cycle = path[path.index(other.name) :]
                shown = " <- ".join(map(repr, cycle[:6])) + (" <- ..." if len(cycle) > 6 else "")
                raise InvalidArgumentError(
                    f"the graph has a cycle, {shown} <- {other.name!r}; feed one of these tensors to break it"
                )
        else:
            stack.pop()
            if node is not None:
                finished[node] = True
                order.append(node)
    return order


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and those of every program nested in them."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def source(ref: Ref) -> Ref:
    """The tensor that this one is a plain copy of."""
    while ref[0].forwards:
        ref = ref[0].inputs[ref[1]]
    return ref


def constant_value(ref: Ref) -> np.ndarray | None:
    """The value of a Const, or of a plain copy of one."""
    node, _ = source(ref)
    return node.attrs["value"] if node.op == "Const" and node.call else None


def uses(program: Program) -> collections.Counter[Ref]:
    """How often each tensor is an input or a result, itself or through plain copies."""
    inputs = [ref for node in program.nodes if not node.forwards for ref in node.inputs]
    return collections.Counter(map(source, [*inputs, *program.results]))


def dtype_of(ref: Ref) -> DType | None:
    """None for an output of an unknown op."""
    node, index = ref
    return variant if index < 0 else node.dtypes[index] if index < len(node.dtypes) else None


def is_ref(ref: Ref) -> bool:
    return ref[1] in ref[0].refs


def argument(name: str, dtype: DType | None, ref: bool = False) -> Node:
    node = Node(name, "Argument", Kind.ARG, [dtype])
    node.refs = (0,) if ref else ()
    return node


def argument_for(ref: Ref) -> Node:
    return argument(ref[0].name, dtype_of(ref), is_ref(ref))


def bind(node: Node, kernel: registry.Kernel) -> None:
    node.call = Call(kernel, node.attrs, node.name)
    changes = any(given.role is Role.WRITE for given in node.call.inputs)
    node.effectful = changes or (node.call.spec.is_stateful and not node.dtypes)


def make(op: str, name: str, inputs: Iterable[Ref] = (), control: Iterable[Node] = (), **attrs: Any) -> Node:
    """A node that a pass adds."""
    spec, kernel = opdefs.get(op), registry.find(op)
    assert kernel is not None
    attrs = {key: attr.default for key, attr in spec.attrs.items() if key not in attrs} | attrs
    node = Node(name, op, Kind.KERNEL, spec.output_dtypes(attrs), inputs, control)
    node.attrs = attrs
    bind(node, kernel)
    return node


def apply(
    like: Node,
    function: Callable[..., Any],
    inputs: list[Ref],
    dtypes: Sequence[DType | None],
    light: bool = False,
    host: str | bool = False,
    takes_bounded: bool = False,
) -> Node:
    """A node that applies a JAX function from tensors to a list of them, and is reported as another node."""
    node = Node(like.name, opdefs.JAX_CALL, Kind.KERNEL, [dtype or variant for dtype in dtypes], inputs)
    node.attrs = {
        "Tin": tuple(dtype_of(ref) or variant for ref in inputs),
        "Tout": node.dtypes,
        "f": function,
    }
    kernel = registry.find(opdefs.JAX_CALL)
    assert kernel is not None
    if light or host or takes_bounded:  # a copy has to read the kernel's signature again
        kernel = dataclasses.replace(kernel, light=light, host=host, takes_bounded=takes_bounded)
    node.call = Call(kernel, node.attrs, node.name)
    node.call.label = like.label
    return node


def identity(name: str, ref: Ref, control: Iterable[Node] = (), keep_ref: bool = True) -> Node:
    node = make("Identity", name, [ref], control, T=dtype_of(ref) or variant)
    node.refs = (0,) if keep_ref and is_ref(ref) else ()
    return node


def touches_variable(node: Node, role: Role) -> bool:
    return node.call is not None and any(given == (role, Cell) for given in node.call.inputs)


def duplicate(node: Node, inputs: list[Ref], control: list[Node], deep: bool = True) -> Node:
    """A copy of a node on other inputs, with copies of its branches or loop bodies if `deep`."""
    twin = object.__new__(Node)
    twin.become(node)
    twin.inputs, twin.control = inputs, control
    if deep and node.kind is not Kind.KERNEL:
        twin.bodies = [duplicate_program(body) for body in node.bodies]
    return twin


def duplicate_program(program: Program) -> Program:
    copies = {node: duplicate(node, [], []) for node in [*program.args, *program.nodes]}
    for node, twin in copies.items():
        twin.inputs = [(copies[other], port) for other, port in node.inputs]
        twin.control = [copies[other] for other in node.control]
    return Program(
        [copies[node] for node in program.args],
        [(copies[node], port) for node, port in program.results],
        [copies[node] for node in program.effects],
        [copies[node] for node in program.nodes],
    )


def invariants(loop: Node) -> list[bool]:
    """For each variable of a loop, whether the body returns it unchanged."""
    body = loop.bodies[1]
    return [source(result) == (arg, 0) for arg, result in zip(body.args, body.results)]


def flow_op(node: Node) -> str | None:
    """Switch, Merge, Enter and so on, without the prefix Ref. None for any other node."""
    return node.op.removeprefix("Ref") if node.kind is Kind.FLOW else None
