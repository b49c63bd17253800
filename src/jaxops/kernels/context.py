"""What an evaluation carries besides its tensors. Kernels reach it only through cells and checks."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxops.errors import OpError, UnimplementedError

if TYPE_CHECKING:
    from jaxops.kernels.store import Store
    from jaxops.kernels.undo import UndoLog
    from jaxops.kernels.values import Cell


class NeedsHost(UnimplementedError):
    """A node cannot be traced. A Session then runs it on the host; a pure function cannot."""


class NeedsBound(NeedsHost):
    """Something grows in a loop whose number of steps has no bound."""


class Failure(NamedTuple):
    """What an error code stands for."""

    error: type[OpError]
    message: str
    node: str | None
    op_type: str | None

    def exception(self) -> OpError:
        return self.error(self.message, self.node, self.op_type)


@dataclass
class Context:
    store: "Store"
    # The cells that nodes own, by name: the store's on the host, stand-ins holding tracers in a trace.
    cells: "dict[str, Cell]"
    tracing: bool = False
    # Whether every value is concrete and x64 is on, as in a Session's host stage.
    on_host: bool = False
    # The code of the first check that failed at run time, or None to skip such checks.
    code: "Cell | None" = None
    checks: bool = True  # without it, the code records only that a bound was outgrown
    codes: dict[Failure, int] = field(default_factory=dict)
    # The first value of each cell written in the current region, by which writes are found and undone.
    journal: "dict[Cell, Any] | None" = None
    # Outside any region, what takes back the writes of a stage that fails.
    undo: "UndoLog | None" = None
    # Gives, from its count of steps, whether a compiled loop that might never end must stop now.
    stop: Callable[[Any], Any] | None = None
    # For each table that differs from another in some rows only, by its id: it, the other, and those rows.
    row_writes: dict[int, tuple[Any, Any, Any]] | None = None
    # Whether the code being traced may not run, in which case even a sure failure is only a code.
    conditional: bool = False
    # Values that stand in for large or trainable constants, by node name.
    constants: dict[str, Any] = field(default_factory=dict)
    differentiable: bool = False
    reversible: bool = False  # whether reverse mode is sure to follow
    max_iterations: int | None = None
    # Whether a size may depend on data (see `bounded`), and whether one has.
    bounded: bool = False
    used_bounds: bool = False
    max_size: int | None = None  # the bound of such a size, where the graph has none
    spares_cpu: bool = (
        False  # whether to refuse a bound that is loose enough to cost more than the host would
    )
    guesses: bool = (
        False  # whether a bound may be a guess, since there is another way to run if it is outgrown
    )
    guessed_steps: int | None = None  # such a bound for a loop in which something grows
    used_guessed_steps: bool = False
    # Whether a sparse lookup may guess that no id is missing (see `sparse/when_full`), and whether one has.
    guesses_full: bool = False
    guessed_full: bool = False
    # A size with no bound gets this one for the time being. If it then has to equal a size that is no larger,
    # that proves the bound. Until then its refusal waits here, by the id of its symbol's value.
    provisional: int | None = None
    unproven: dict[int, tuple[NeedsHost, Any]] = field(default_factory=dict)
    scope: Any = None  # of their symbols
    # The least and the most that some integers can be, such as a loop's counter, by the id of their tracer.
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    # For an input of the current node, by its position: how large each entry can be (see `estimates`).
    estimate: Callable[[int], Any] | None = None
    # Is shown each node of a graph, with its inputs and outputs.
    observer: Callable[[Any, list[Any], list[Any]], None] | None = None
    node: str | None = None
    op_type: str | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator["Context"]:
        token = CURRENT.set(self)
        try:
            yield self
        finally:
            CURRENT.reset(token)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator["dict[Cell, Any]"]:
        """Undo every write to a cell on leaving. Yields the journal of the cells written."""
        outer, self.journal = self.journal, {}
        journal = self.journal
        try:
            yield journal
        finally:
            self.journal = outer
            for cell, value in journal.items():
                cell.content = value


CURRENT: contextvars.ContextVar[Context | None] = contextvars.ContextVar("jaxops_context", default=None)


class Waiter:
    """Links an op that may block to the run that started it, which has other ops to get on with."""

    def __init__(self, waits: Callable[[], None]) -> None:
        self.waits, self.cancelled = waits, False
        self.wake: Callable[[], None] = lambda: None

    def cancel(self) -> None:
        self.cancelled = True
        self.wake()


WAITER: contextvars.ContextVar[Waiter | None] = contextvars.ContextVar("jaxops_waiter", default=None)


def current() -> Context:
    context = CURRENT.get()
    assert context is not None, "kernels run inside a context"
    return context
