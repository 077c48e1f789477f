"""Lines and tables for people."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


def print_table(rows: Sequence[Iterable[Any]], indent: str = "", limit: int | None = None) -> None:
    """Not wrapped to the terminal, so that a name can be copied or searched for whole."""
    cells = [[as_text(cell) for cell in row] for row in rows[:limit]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say(*((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells))
    if len(rows) > len(cells):
        say(f"{indent}and {len(rows) - len(cells)} more (--all shows them)")


def say(*lines: str) -> None:
    """Names come from files, and must not steer the terminal."""
    for line in lines:
        print("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line))


def as_text(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def as_size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
