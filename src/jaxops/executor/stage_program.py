"""A device stage as a pure function, from its inputs and cell contents to its outputs and new contents.

JAX takes only arrays, so the call is split into arrays and a `Given`, which says how to rebuild the values
from them. The result is split likewise, into arrays and a `Made`. Cells and other objects keep their identity
through the heap, a list that starts with the stage's own cells (see `packing`).
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops import ir
from jaxops.errors import CancelledError, OpError
from jaxops.executor import stopping
from jaxops.executor.packing import CellKind, Layout, Opaque, Packer, is_nested, unpack
from jaxops.executor.partition import Segment, written_cells
from jaxops.executor.rollback import Gate
from jaxops.interpreter.evaluate import evaluate, run_nodes
from jaxops.interpreter.numerics import matmul_precision
from jaxops.interpreter.tape import Cotangent, Tape
from jaxops.ir.analysis import large_constants, owned_cells
from jaxops.kernels.bounded import Bounded, as_result, holds_bounded
from jaxops.kernels.checks import Outgrown
from jaxops.kernels.context import Context, NeedsHost, current
from jaxops.kernels.store import Store
from jaxops.kernels.symbols import NeedsExactSizes, has_symbols
from jaxops.kernels.values import Cell, as_data, is_traced, to_device
from jaxops.padded import PaddedArray


class Untraceable(Exception):
    """A node of the stage has to run on the host."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node


class WrongGuess(Exception):
    """The trace failed after a guess that no id is missing, which may be why."""

    def __init__(self, guesses: "Learned") -> None:
        self.guesses = guesses


Fixed = tuple[list[Any], list[Any]]  # the arrays of the cells that are not donated, and the large constants


class Given(NamedTuple):
    """The compile key, apart from shapes."""

    inputs: tuple[Layout, ...]
    contents: tuple[Layout, ...]  # of each object on the heap
    strangers: tuple[CellKind | None, ...]  # the objects on the heap after the stage's own cells
    donated: tuple[int, ...]  # heap positions
    learned: "Learned"


class Learned(NamedTuple):
    """What a stage has learned from the runs that did not go through."""

    asks: bool = False  # whether its loops that have no bound ask if they must stop (see `stopping`)
    steps: int = 64  # the guess at a bound, for one in which something grows
    misses_ids: bool = False  # whether a sparse lookup may lack some ids (see `kernels/sparse/when_full`)


@jax.tree_util.register_static
class Made:
    """How to read what the compiled function returns."""

    def __init__(self) -> None:
        self.outputs: list[Layout] = []
        self.contents: list[tuple[int, Layout]] = []  # of the cells that changed or are new, by heap position
        self.created: list[Any] = []
        self.replaced: list[int] = []  # the donated cells whose old value comes back apart from the new one
        self.ungated: list[int] = []  # the cells that changed and were not donated
        self.is_plain = False  # whether it returns the stage's written cells and its outputs, each an array
        self.outgrown: set[int] = set()  # the error codes that say that a size was past its bound
        self.stops: set[int] = set()  # the error codes that say that a loop was stopped


class StageProgram:
    def __init__(self, segment: Segment, store: Store, bounded: bool) -> None:
        self.segment, self.store, self._bounded = segment, store, bounded
        self.guesses_steps = False  # whether a trace has guessed a loop's bound
        self.guesses_full = False  # whether a trace has guessed that no id is missing
        self.used_bounds = False  # whether a trace has met a size that depends on data
        specs, written = owned_cells(segment.nodes), written_cells(segment.nodes)
        self.cells = [store.cell(spec) for spec in specs.values()]
        self.donated = tuple(at for at, cell in enumerate(self.cells) if cell.name in written)
        self._streams = {name for name, spec in specs.items() if spec.role == "rng"}
        self._constants = large_constants(segment.nodes)

    @functools.cached_property
    def constant_arrays(self) -> list[Any]:
        held = self.store.constants
        return [
            held[node.name]
            if node.name in held
            else held.setdefault(node.name, self.placed(node.name, node.attrs["value"]))
            for node in self._constants
        ]

    def placed(self, name: str, value: Any) -> Any:
        """A variable's or constant's value in its place on the devices."""
        if (placement := self.store.placement) is None:
            if is_traced(value):
                return value
            # What was read from a file cannot change, so a CPU may use it where it lies.
            with jax.ensure_compile_time_eval():  # it is kept, so it must be no caller's tracer
                return jax.device_put(value, may_alias=False if value.flags.writeable else None)
        if not is_traced(value):  # each host may have drawn its own
            value = placement.agreed(np.asarray(value))
        return placement.everywhere(value) if name in self._streams else placement.variable(name, value)

    def __call__(self, given: Given, donated: list[Any], inputs: list[Any], fixed: Fixed) -> Any:
        """Gives a `Made`, its arrays, the old values of the `replaced` cells, and any error code."""
        contents, constants = fixed
        is_padded = any(map(has_symbols, inputs))
        heap: list[Any] = [cell.holding(None) for cell in self.cells]
        heap += [kind.create() if kind else Opaque() for kind in given.strangers]
        remaining, olds = iter(inputs + contents), dict(zip(given.donated, donated))
        values = {
            ref: unpack(layout, remaining, heap) for ref, layout in zip(self.segment.inputs, given.inputs)
        }
        for position, layout in enumerate(given.contents):
            heap[position].content = olds[position] if position in olds else unpack(layout, remaining, heap)
        code, journal = Cell("error code", content=np.zeros((), np.int32)), dict[Cell, Any]()
        gate = Gate(code, journal, {heap[position]: old for position, old in olds.items()})
        context = Context(
            self.store,
            {cell.name: cell for cell in heap[: len(self.cells)]},
            tracing=True,
            code=code,
            journal=journal,
            bounded=self._bounded,
            guesses=True,
            guessed_steps=given.learned.steps if self._bounded else None,
            guesses_full=self._bounded and not given.learned.misses_ids,
            spares_cpu=jax.default_backend() == "cpu",
            row_writes=gate.row_writes,
            constants={node.name: array for node, array in zip(self._constants, constants)},
        )
        if self.store.placement is None:  # the devices of a mesh must all take the same steps
            context.stop = (
                functools.partial(stopping.asks, self.store) if given.learned.asks else stopping.gives_up
            )
        with context.active(), matmul_precision(self.store.precision):
            try:
                self._evaluate(values, gate, is_padded)
                results = [self._leaving(ref, values[ref]) for ref in self.segment.outputs]
            except OpError as error:
                if context.guessed_full and not is_padded:
                    raise WrongGuess(given.learned) from error
                raise
            finally:
                self.used_bounds |= context.used_bounds
                self.guesses_steps |= context.used_guessed_steps
                self.guesses_full |= context.guessed_full
        if context.used_bounds and holds_bounded([cell.content for cell in heap if cell in journal]):
            raise self._refusal(self.segment.nodes[-1])
        made, arrays = self._results(given, results, heap, olds, journal)
        if is_padded:
            _require_trimmable(made, results, arrays[: len(made.contents)])
        made.outgrown = {number for failure, number in context.codes.items() if failure.error is Outgrown}
        made.stops = {number for failure, number in context.codes.items() if failure.error is CancelledError}
        return made, arrays, [olds[at] for at in made.replaced], code.value if code in journal else None

    def _refusal(self, node: ir.Node) -> Untraceable:
        node.untraceable = "a list or a tape that holds sizes that depend on data leaves the stage"
        return Untraceable(node)

    def _leaving(self, ref: ir.Ref, value: Any) -> Any:
        if type(value) is Bounded:
            return as_result(value)
        # A tape's arrays are padded with no sign of it, and the cotangents of a later stage would not be.
        if holds_bounded(value) or (current().used_bounds and isinstance(value, Tape | Cotangent)):
            raise self._refusal(ref[0])
        return as_data(value)

    def _evaluate(self, values: dict[ir.Ref, Any], gate: Gate, is_padded: bool) -> None:
        for node in self.segment.nodes:
            try:
                run_nodes([node], values, evaluate)
            except OpError as error:
                # An error inside a branch or loop counts only if that code runs, which the host can tell.
                if is_padded or (node.call and not isinstance(error, NeedsHost)):
                    raise
                node.untraceable = error.message
                raise Untraceable(node) from error
            if node.writes and node.call:
                gate.after_write(values[ref] for ref in node.inputs)
        gate.finish()

    def _results(
        self, given: Given, values: list[Any], heap: list[Any], olds: dict[int, Any], journal: dict[Cell, Any]
    ) -> tuple[Made, list[Any]]:
        made, packer, outputs, arrays = Made(), Packer(heap, keep_known=True), list[Any](), list[Any]()
        made.outputs = [packer.pack(value, outputs) for value in values]
        if self.store.placement and jax.process_count() > 1:
            outputs = [*map(self.store.placement.everywhere, outputs)]  # so that every process can fetch them
        for position, item in enumerate(heap):  # it grows as the contents are packed
            is_new = position >= len(given.contents)
            if is_new:
                made.created.append(CellKind.of(item) if isinstance(item, Cell) else item)
            if isinstance(item, Cell) and (is_new or item in journal or position in olds):
                content, old = to_device(item.content), olds.get(position)
                if old is None:
                    made.ungated.append(position)
                elif getattr(content, "shape", None) != old.shape:
                    made.replaced.append(position)
                content = self.placed(item.name, content) if is_traced(content) else content
                made.contents.append((position, packer.pack(content, arrays)))
        made.is_plain = (
            made.contents == [(at, None) for at in self.donated]
            and not (made.created or made.ungated or made.replaced)
            and all(layout is None for layout in made.outputs)
        )
        return made, arrays + outputs


def _require_trimmable(made: Made, results: list[Any], contents: list[Any]) -> None:
    """Padding may leave a stage only in plain outputs."""
    outputs = (layout for layout, value in zip(made.outputs, results) if type(value) is not PaddedArray)
    if any(map(is_nested, [*outputs, *(layout for _, layout in made.contents)])):
        raise NeedsExactSizes("a list or a gradient's tape leaves the stage")
    if any(map(has_symbols, contents)):
        raise NeedsExactSizes("the shape of a variable follows that of an input")
