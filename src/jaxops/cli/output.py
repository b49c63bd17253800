"""Plain text for a terminal or a pipe."""

from collections.abc import Iterable, Sequence
from typing import Any


def printable(value: Any) -> str:
    """Names come from the model's file, so their control characters are spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def say(line: Any = "", indent: int = 0) -> None:
    print("  " * indent + printable(line))


def columns(rows: Iterable[Sequence[Any]], indent: int = 1) -> None:
    """Aligned, and never wrapped or cut, so that a name can be copied or searched for."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip(), indent)
