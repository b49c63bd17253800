"""Decides when NumPy runs a device stage, because a compiled program would not pay."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxops.ir import Node
from jaxops.kernels.binder import SMALL
from jaxops.kernels.traits import PRODUCT
from jaxops.kernels.values import size_of

_FEW_NODES = 32  # on small inputs, which NumPy finishes sooner than a program is dispatched
_SOME_NODES, _MODERATE = 100, 2**16  # and elements of an input, for which padding would cost as much
_COMPILATIONS = 3  # for exact shapes, after which no bucket is to be expected


def runs_in_numpy(node: Node) -> bool:
    return node.call is not None and node.call.numpy_capable and not node.tapes


class InNumPy:
    """among_others: the stage is not all of the run, so its shapes may follow from what the host found."""

    def __init__(self, nodes: Sequence[Node], among_others: bool) -> None:
        can = all(map(runs_in_numpy, nodes))
        self.always = can and all(node.constant or (node.call and node.call.kernel.light) for node in nodes)
        self._may = can and among_others and not any(node.writes for node in nodes)
        is_stateless = not any(node.reads or (node.call and node.call.owned) for node in nodes)
        working = [node for node in nodes if node.inputs and not node.forwards]
        self._is_slight = is_stateless and len(working) <= _FEW_NODES
        self._is_light = (
            is_stateless and len(working) <= _SOME_NODES and not any(node.has(PRODUCT) for node in nodes)
        )
        self._first_shapes: list[Any] | None = None
        self.shapes_vary = False

    def takes(self, inputs: Sequence[Any], exact_compilations: Callable[[], int]) -> bool:
        if not self._may:
            return False
        largest = max([0, *map(size_of, inputs, itertools.repeat(0))])
        if self._is_slight and largest <= SMALL:
            return True
        if self._is_light and not self.shapes_vary:
            shapes = [getattr(x, "shape", None) for x in inputs]
            self._first_shapes = self._first_shapes or shapes
            self.shapes_vary = shapes != self._first_shapes
        return (self.shapes_vary and largest <= _MODERATE) or exact_compilations() >= _COMPILATIONS
