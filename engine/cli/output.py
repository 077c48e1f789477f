"""What commands write: lines and tables for people, JSON for programs, and output files."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import EngineError
from ..redaction import escape, guard_tracebacks, hide, note_environment, safe_line, safe_message
from ..storage import disk


def set_up_output() -> None:
    """Keep secrets out of this process's warnings and tracebacks."""
    warnings.formatwarning = _format_warning
    guard_tracebacks()
    note_environment(os.environ)


def _format_warning(message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
    """Show our own warnings without a file and a line, which would mean nothing to the user."""
    is_ours = filename.startswith(os.path.dirname(os.path.dirname(__file__)))
    text = safe_message(str(message))
    return f"WARNING: {text}\n" if is_ours else f"{filename}:{lineno}: {category.__name__}: {text}\n"


def print_table(rows: Sequence[Iterable[Any]], indent: str = "", limit: int | None = None) -> None:
    """Print rows in aligned columns, and after the first `limit` only how many more there are.

    Lines are not wrapped to the terminal, so that a name can be copied or searched for whole.
    """
    cells = [[safe_line(as_text(cell)) for cell in row] for row in rows[:limit]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say(*((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells))
    if len(rows) > len(cells):
        say(f"{indent}and {len(rows) - len(cells)} more (--all shows them)")


def say(*lines: str) -> None:
    """Print lines, with secrets hidden and control characters escaped.

    Use it for any text that may come from a file, such as a tensor's name, which must not steer the terminal.
    """
    for line in lines:
        print(escape(hide(line)))


def as_text(value: Any) -> str:
    """A value as people read it. A float has six significant digits."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def as_pairs(values: Mapping[str, Any]) -> str:
    """The scalars among `values` on one line, as in `epoch=2 loss=0.31`."""
    return " ".join(f"{key}={as_text(value)}" for key, value in values.items() if not isinstance(value, (list, dict)))


def print_json(value: Any) -> None:
    """Print strict JSON on one line. NaN and infinity become null, and objects of other types become text."""
    loose = json.dumps(value, default=str)
    print(json.dumps(json.loads(loose, parse_constant=lambda _: None)))


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send all that is printed inside the block to standard error, so that standard output holds the result alone.

    It redirects the file descriptor too, which covers C libraries and worker processes.
    """
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def output_file(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    """Open a command's output file, which appears whole when the block ends, or not at all.

    Do the command's work inside the block. A path that can't be written is then found before the work is done.

    Raises:
        EngineError: `path` is a folder, exists although `replace` is false, or can't be written.
    """

    def check() -> None:
        if os.path.isdir(path):
            raise EngineError(f"{path} is a folder. Name a file.")
        if os.path.lexists(path) and not replace:
            raise EngineError(f"{path} exists. Choose another name, or pass --force to replace it.")

    check()
    with contextlib.ExitStack() as stack:
        with disk.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(stack.enter_context(disk.replacing(path)).open("wb"))
        try:
            yield file
        except OSError as error:
            # Only a full disk is ours to report. Any other error may be the user's, and keeps its traceback.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename:
                raise
            with disk.writing(path), stack:
                raise
        check()  # Another program may have made the file meanwhile.
        with disk.writing(path):
            stack.close()
