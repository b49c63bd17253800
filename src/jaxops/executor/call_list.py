"""A host stage's nodes, bound once into a flat list of calls on numbered slots.

Small NumPy ops take a few microseconds, which is less than the general interpreter spends around each. Here
constants and copies cost nothing, and a kernel on arrays is called directly. Shape arithmetic becomes a
formula (see `size_formulas`), or is remembered.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.errors import OpError
from jaxops.executor.size_formulas import formulas, only_in_formulas
from jaxops.interpreter.evaluate import apply_node
from jaxops.interpreter.tracing import Run
from jaxops.ir import Node, Ref
from jaxops.ir.analysis import is_pure
from jaxops.kernels.binder import SMALL
from jaxops.kernels.context import Context
from jaxops.kernels.failures import located
from jaxops.kernels.registry import Role
from jaxops.kernels.values import size_of, to_host

Direct = Callable[[Sequence[Any]], Sequence[Any]]
Getter = Callable[[list[Any]], Sequence[Any]]

_ARRAYS = frozenset([np.ndarray])
_FEW = 16  # elements of an input whose value may be a key
_REMEMBERED = 64  # results of each node
_CREDIT, _MISS = 256, 4  # a call adds 1 to a node's credit, and a miss costs more. With none left, it forgets


class _Step(NamedTuple):
    node: Node
    direct: Direct | None  # for inputs that are all NumPy arrays, or the resources that it asks for
    types: Callable[[Iterable[type]], bool]  # says at a glance that they are
    inputs: Getter
    outputs: slice


def can_be_listed(nodes: Sequence[Node]) -> bool:
    return not any(node.tapes for node in nodes)


class CallList:
    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], context: Context
    ) -> None:
        slots = {ref: at for at, ref in enumerate(inputs)}
        self._steps, self._start = list[_Step](), list[Any]()
        constants: dict[Ref, Any] = {}
        sizes = formulas(nodes)
        inner = only_in_formulas(sizes, nodes, outputs)
        for node in nodes:
            first = len(inputs) + len(self._start)
            if node in inner:
                continue
            if node in sizes:
                slots[node, 0] = first
                self._start.append(None)
                given = getter([slots[ref] for ref in sizes[node].sources])
                made = slice(first, first + 1)
                self._steps.append(_Step(node, sizes[node].bound(), lambda _: True, given, made))
                continue
            if node.call and node.op == "Identity":
                slots[node, 0] = slots[node.inputs[0]]
                if node.inputs[0] in constants:
                    constants[node, 0] = constants[node.inputs[0]]
                continue
            slots |= {(node, port): first + port for port in range(len(node.dtypes))}
            if (known := _folded(node, constants, context)) is not None:
                self._start += known
                constants |= {(node, port): value for port, value in enumerate(known)}
            elif node.op != "NoOp":
                self._start += [None] * len(node.dtypes)
                given = getter([slots[ref] for ref in node.inputs])
                made = slice(first, first + len(node.dtypes))
                takes_arrays = node.call and not any(port.kind for port in node.call.inputs)
                types = (_ARRAYS if takes_arrays else frozenset()).issuperset
                self._steps.append(_Step(node, _direct(node, constants, context), types, given, made))
        self._outputs = getter([slots[ref] for ref in outputs])

    def run(self, inputs: list[Any], context: Context, run: Run) -> list[Any]:
        """run: evaluates the programs within the nodes."""
        slots = [*inputs, *self._start]
        with np.errstate(all="ignore"):
            for node, direct, types, given, made in self._steps:
                values = given(slots)
                if direct and (types(map(type, values)) or _fetch(node, values := list(values))):
                    try:
                        slots[made] = direct(values)
                    except Exception as error:
                        raise located(error, node.name, node.label, values)  # noqa: B904 (it sets the cause)
                else:
                    slots[made] = apply_node(node, list(values), context, run)[: len(node.dtypes)]
        return list(self._outputs(slots))


def _fetch(node: Node, values: list[Any]) -> bool:
    """Bring to the host the device arrays whose values are read. Says whether a direct call takes them."""
    assert node.call is not None
    for at, (role, kind) in enumerate(node.call.inputs):
        if kind:
            if not isinstance(values[at], kind):
                return False
        elif type(values[at]) is not np.ndarray:
            if role is Role.SHAPED or not isinstance(values[at], jax.Array):
                return False
            values[at] = to_host(values[at])
    return True


def _folded(node: Node, constants: dict[Ref, Any], context: Context) -> list[Any] | None:
    """The outputs of a node that gives the same in every run, if it is a constant or they are small."""
    if node.call is None:
        return None
    if node.op == "Const":
        return node.call(context, [], True)
    if not (node.constant and is_pure(node) and node.call.on_arrays and constants.keys() >= {*node.inputs}):
        return None
    try:
        return _kept(node.call(context, [constants[ref] for ref in node.inputs], True))
    except OpError:  # it fails in its turn
        return None


def _kept(results: Sequence[Any]) -> list[Any] | None:
    """Copies for later runs to share, if all are small arrays."""
    if any(size_of(result, np.inf) > SMALL for result in results):
        return None
    copies = [np.array(result) for result in results]
    for copy in copies:
        copy.flags.writeable = False
    return copies


def getter(places: list[int]) -> Getter:
    """Picks these places of a list."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _direct(node: Node, constants: dict[Ref, Any], context: Context) -> Direct | None:
    if node.call is None:
        return None
    if (call := node.call.on_arrays) is None or node.writes:
        call = None if node.bodies else node.call.on_resources(context)
        return _locking(call, context.store.lock) if call and node.writes else call
    is_numeric = all(dtype.is_numeric for dtype in node.call.output_dtypes)
    is_about_shapes = is_numeric and (node.fold or node.constant) and is_pure(node)
    return _remembering(node, call, constants) if is_about_shapes else call


def _locking(call: Direct, lock: contextlib.AbstractContextManager[Any]) -> Direct:
    def locked(values: Sequence[Any]) -> Sequence[Any]:
        with lock:
            return call(values)

    return locked


def _remembering(node: Node, call: Direct, constants: dict[Ref, Any]) -> Direct:
    """The key holds all that the call reads, and the call is made on arrays that are rebuilt from it."""
    assert node.call is not None
    fixed = [constants.get(ref) for ref in node.inputs]
    varying = [at for at, ref in enumerate(node.inputs) if ref not in constants]
    read = [at for at in varying if node.call.inputs[at].role is not Role.SHAPED]
    if not read or not all(node.call.input_dtypes[at].is_numeric for at in read):
        return call
    credit = _CREDIT

    @functools.lru_cache(_REMEMBERED)
    def remembered(*keys: tuple[np.dtype, tuple[int, ...], bytes | None]) -> Sequence[Any] | None:
        nonlocal credit
        values, credit = list(fixed), credit - _MISS
        for at, (dtype, shape, data) in zip(varying, keys):
            is_read = data is not None
            values[at] = (
                np.ndarray(shape, dtype, data) if is_read else np.broadcast_to(np.empty((), dtype), shape)
            )
        return _kept(call(values))

    ports = [(at, at in read) for at in varying]

    def direct(values: Sequence[Any]) -> Sequence[Any]:
        nonlocal credit
        if credit < 0:
            return call(values)
        keys, credit = [], min(credit + 1, _CREDIT)
        for at, is_read in ports:
            if is_read and values[at].size > _FEW:
                credit -= _MISS
                return call(values)
            keys.append((values[at].dtype, values[at].shape, values[at].tobytes() if is_read else None))
        return remembered(*keys) or call(values)

    return direct
