"""Launches a stage's compiled program, and stores the variables that it gives back.

A variable is written in place: its buffer is donated, and the old array is deleted. From reading the cells to
storing the results, the stage therefore holds the store's lock and holds back interrupts. Compiling comes
before that, and waiting for the program after it, so neither holds up another thread.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops import ir
from jaxops.errors import FailedPreconditionError
from jaxops.executor.buckets.launch import Launch, Paddings
from jaxops.executor.buckets.programs import Programs
from jaxops.executor.buckets.shapes import Bucket
from jaxops.executor.buckets.tightening import Pace
from jaxops.executor.executables import NotCompiled
from jaxops.executor.hosts import is_on_mesh
from jaxops.executor.packing import CellKind, Layout, Packer, unpack
from jaxops.executor.partition import Segment
from jaxops.executor.stage_program import Given, Learned, Made, StageProgram
from jaxops.interrupts import uninterrupted
from jaxops.kernels.binder import SMALL
from jaxops.kernels.store import Store
from jaxops.kernels.symbols import NeedsExactSizes
from jaxops.kernels.undo import UndoLog
from jaxops.kernels.values import Cell, is_traced, size_of
from jaxops.padded import PaddedArray

_MOST_GUESSED_STEPS = 2**15
_AS_IT_IS = contextlib.nullcontext()
_STORED, _DONATABLE = operator.attrgetter("stored"), operator.attrgetter("donatable")


class CheckFailed(Exception):
    """A run-time check failed. No cell has changed."""


class BoundOutgrown(CheckFailed):
    """A size that depends on data was past its bound."""

    def __init__(self, guesses: Learned) -> None:
        self.guesses = guesses


class LoopStopped(Exception):
    """A loop was stopped before its end. No cell has changed."""


class _Uncompiled(NamedTuple):
    launch: Launch
    args: tuple[Any, ...]


class Running(NamedTuple):
    """A program that changes no cell, and that nothing has waited for."""

    bytes: int  # of its results
    is_current: Callable[[], bool]  # whether the cells still hold what it read
    outputs: Callable[[], list[Any] | None]  # waits for them. None if a check failed


@functools.cache
def _are_arrays(kinds: frozenset[type]) -> bool:
    return all(issubclass(kind, jax.Array) for kind in kinds)


def _is_plain(value: Any) -> bool:
    return value.dtype.kind != "O" if type(value) is np.ndarray else isinstance(value, jax.Array)


def _refuse_if_traced(results: Sequence[Any]) -> None:
    if any(map(is_traced, results)):
        raise FailedPreconditionError(
            "a Session or signature cannot run inside jax.jit or a JAX loop; use jaxops.convert there"
        ) from None


class DeviceStage:
    def __init__(self, segment: Segment, store: Store, bounded: bool, pace: Pace) -> None:
        self.segment, self.store = segment, store
        self.program = program = StageProgram(segment, store, bounded)
        self.programs = Programs(program, store.buckets, store.placement, pace=pace)
        self._written = [program.cells[at] for at in program.donated]
        self._donated = frozenset(program.donated)
        self._read = [cell for at, cell in enumerate(program.cells) if at not in self._donated]
        self._wide = any(
            dtype and dtype.is_wide
            for node in ir.walk([*segment.nodes, *(node for node, _ in segment.inputs)])
            for dtype in node.dtypes
        )
        direct = {n.inputs[index] for n in segment.nodes if n.call for index in n.static}
        helpful = {n.inputs[index] for n in segment.nodes for index in n.static}
        helpful |= {ref for ref in segment.inputs if ref[0].likely and ref[0].fold}
        # The largest value of each input that joins the compile key.
        self._keyed = [np.inf if ref in direct else SMALL if ref in helpful else -1 for ref in segment.inputs]
        # The usual call, in which every input and variable is an array of numbers, needs no packing.
        self._plain: Given | None = None
        self._learned = Learned()
        if store.placement is None and all(most < 0 for most in self._keyed):
            self._plain = Given(
                (None,) * len(segment.inputs),
                (None,) * len(program.cells),
                (),
                program.donated,
                self._learned,
            )
        self._changes_cells = bool(self._written) or any(node.writes for node in segment.nodes)

    @property
    def compilations(self) -> int:
        return self.programs.compilations

    def let_loops_run_on(self) -> None:
        """From now on, a long loop asks whether to stop, where it gave up before."""
        self._learn(self._learned._replace(asks=True))

    def guess_again(self, failed: Learned) -> bool:
        """After a run with these guesses has failed. Says whether others are worth a try."""
        if failed != self._learned:  # another thread has been here
            return True
        if self.program.guesses_full and not failed.misses_ids:
            self._learn(failed._replace(misses_ids=True))
        elif self.program.guesses_steps and failed.steps < _MOST_GUESSED_STEPS:
            self._learn(failed._replace(steps=failed.steps * 8))
        return failed != self._learned

    def _learn(self, learned: Learned) -> None:
        self._learned, self._plain = learned, self._plain and self._plain._replace(learned=learned)

    def takes_arrays(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs need no packing."""
        return self._plain is not None and all(map(_is_plain, inputs))

    def run(
        self,
        inputs: list[Any],
        undo: UndoLog | None = None,
        final: bool = True,
        arrays: bool = False,
        paddings: Paddings | None = None,
    ) -> list[Any]:
        """The stage's outputs.

        undo: the log of the run. With `final`, no later stage writes, so this one makes the step whole.
        arrays: the caller knows that `takes_arrays` holds, and will read every output.
        """
        if self._wide and not jax.enable_x64.value:
            # An interrupt can skip the end of one `with`, but not of both.
            with jax.enable_x64(False), jax.enable_x64(True):
                return self.run(inputs, undo, final, arrays, paddings)
        outputs = self._attempt(inputs, undo, final, arrays, paddings)
        while isinstance(outputs, _Uncompiled):
            _refuse_if_traced([jax.device_put(False)])
            with outputs.launch.compiling(*outputs.args):
                outputs = self._attempt(inputs, undo, final, arrays, paddings)
        return outputs

    def _attempt(
        self, inputs: list[Any], undo: UndoLog | None, final: bool, arrays: bool, paddings: Paddings | None
    ) -> list[Any] | _Uncompiled:
        constants, log = self.program.constant_arrays, None if final else undo
        with uninterrupted() if self._changes_cells or self._learned.asks else _AS_IT_IS:
            with self.store.lock:
                heap: list[Any] = list(self.program.cells)
                donated, read = [*map(_STORED, self._written)], [*map(_STORED, self._read)]
                if (arrays or self.takes_arrays(inputs)) and _are_arrays(
                    frozenset(map(type, donated + read))
                ):
                    given, flat = self._plain, inputs
                else:
                    given, donated, flat, read = self._pack(inputs, heap)
                assert given is not None
                launch = self.programs.launch(given, flat, self._key(given), paddings)
                if log or not all(map(_DONATABLE, self._written)):
                    donated = [_to_donate(heap[at], log) for at in given.donated]
                try:
                    made, results, olds, code = launch(donated, (read, constants))
                except NotCompiled:
                    return _Uncompiled(launch, (donated, (read, constants)))
                except ValueError:  # a jit with options cannot be nested
                    _refuse_if_traced([jax.device_put(False)])
                    raise
                _refuse_if_traced(results[:1])
                del donated
                marks = undo.marks() if undo and final else None
                if made.is_plain and not log:
                    # The program has gated its writes on the code, so they are right whatever that is.
                    for cell, content in zip(self._written, results):
                        cell.stored, cell.donatable, cell.writer = content, True, ()
                    outputs = results[len(self._written) :]
                else:
                    outputs = self._commit(made, heap, results, olds, code, log)
                for cell, mark in marks.items() if marks else ():  # in case this stage has failed
                    cell.writer = mark
            if code is not None and (number := int(np.asarray(code))):
                if number in made.outgrown:
                    raise BoundOutgrown(given.learned)
                raise LoopStopped if number in made.stops else CheckFailed
            if undo and final:
                undo.forget()
            will_be_read = arrays and outputs and made.is_plain and not self._changes_cells
            if code is None and results and not will_be_read:
                results[-1].block_until_ready()  # the inputs may be the caller's, which XLA reads in place
        return _trimmed(launch, made, outputs)

    def start(self, inputs: list[Any], paddings: Paddings | None) -> Running | None:
        """Launch a stage that writes nothing, if it is compiled for these inputs. It needs x64 to be on."""
        with self.store.lock:
            heap: list[Any] = list(self.program.cells)
            given, donated, flat, read = self._pack(inputs, heap)
            held = [(cell, cell.stored) for cell in heap if isinstance(cell, Cell)]
            launch = self.programs.launch(given, flat, self._key(given), paddings)
            if donated or launch.is_timed:  # its time would take in the programs that are queued before it
                return None
            try:
                made, results, _, code = launch([], (read, self.program.constant_arrays))
            except NotCompiled:
                return None

        def outputs() -> list[Any] | None:
            if made.contents or (code is not None and np.asarray(code)):
                return None
            if results:
                results[-1].block_until_ready()
            return _trimmed(launch, made, self._commit(made, heap, results, [], None, None))

        size = launch.result_bytes
        return Running(size, lambda: all(cell.stored is stored for cell, stored in held), outputs)

    def _key(self, given: Given) -> Hashable:
        return self._learned if given is self._plain or given == self._plain else given

    def compile_ahead(self, inputs: list[Any], buckets: Sequence[Bucket]) -> None:
        """For inputs like these, which are plain arrays, but with the sizes of each bucket."""
        if any(most >= 0 for most in self._keyed):
            raise NeedsExactSizes("the value of an input decides a shape")
        if any(node.call and node.call.when_full for node in ir.walk(self.segment.nodes)):
            self._learn(self._learned._replace(misses_ids=True))  # or the first request to do so would wait
        with jax.enable_x64(self._wide or jax.enable_x64.value):
            with self.store.lock:
                given, donated, flat, read = self._pack(inputs, list(self.program.cells))
            args = given, donated, flat, (read, self.program.constant_arrays)
            self.programs.compile_ahead(self._key(given), buckets, args)

    def _commit(
        self, made: Made, heap: list[Any], arrays: list[Any], olds: list[Any], code: Any, log: UndoLog | None
    ) -> list[Any]:
        """Set the cells, and give the outputs. After a failed check, each cell gets its old value."""
        must_know = code is not None and (made.ungated or made.replaced)
        failed = must_know and bool(np.asarray(code))
        heap += [item.create() if isinstance(item, CellKind) else item for item in made.created]
        remaining, replaced = iter(arrays), dict(zip(made.replaced, olds))
        for position, layout in made.contents:
            content = unpack(layout, remaining, heap)
            if not (failed and position in made.ungated):
                content = replaced.get(position, content) if failed else content
                heap[position].write(content, log, donatable=layout is None)
        return [unpack(layout, remaining, heap) for layout in made.outputs]

    def _pack(self, inputs: list[Any], heap: list[Any]) -> tuple[Given, list[Any], list[Any], list[Any]]:
        """The key, the arrays to donate, those of the inputs, and those of the other cells."""
        packer, flat, kept, donated = Packer(heap), list[Any](), list[Any](), dict[int, Any]()
        layouts = [
            packer.pack(value, flat, size_of(value, np.inf) <= most)
            for value, most in zip(inputs, self._keyed)
        ]
        contents: list[Layout] = []
        for position, item in enumerate(heap):  # it grows as the contents are packed
            content = item.stored if isinstance(item, Cell) else None
            is_astray = self.store.placement and isinstance(content, jax.Array) and not content.committed
            if is_astray or (type(content) is np.ndarray and content.dtype.kind != "O"):
                content = self.program.placed(item.name, content)
                _refuse_if_traced([content])
                item.stored, item.donatable = content, True
            if position in self._donated and isinstance(content, jax.Array):
                donated[position] = content
                contents.append(None)
            else:
                contents.append(packer.pack(content, kept))
        strangers = [
            CellKind.of(item) if isinstance(item, Cell) else None for item in heap[len(self.program.cells) :]
        ]
        given = Given(tuple(layouts), tuple(contents), tuple(strangers), tuple(donated), self._learned)
        return given, list(donated.values()), flat, kept


def _trimmed(launch: Launch, made: Made, outputs: list[Any]) -> list[Any]:
    outputs = launch.trimmed(outputs)
    return outputs if made.is_plain else [x.trim() if type(x) is PaddedArray else x for x in outputs]


def _to_donate(cell: Cell, log: UndoLog | None) -> Any:
    """The cell's array, or a copy if something has read it or the log will need it."""
    if cell.donatable and (log is None or log.wrote_last(cell)):
        return cell.stored
    return jax.device_put(
        cell.stored, cell.stored.sharding if is_on_mesh(cell.stored) else None, may_alias=False
    )
