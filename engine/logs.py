"""Loggers that leave the process's logging as they found it."""

from __future__ import annotations

import contextlib
import logging
import sys

_PUBLIC = logging.getLogger("engine")


class _Console(logging.Handler):
    """Passes records to the user's handlers if there are any, and else writes them to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < _PUBLIC.level:
            return
        if _PUBLIC.hasHandlers():
            _PUBLIC.handle(record)
            return
        level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        with contextlib.suppress(OSError, ValueError, AttributeError):  # A closed pipe must not end a run.
            sys.stderr.write(f"{level}{self.format(record) if record.exc_info else record.getMessage()}\n")
            sys.stderr.flush()


class _Logger(logging.Logger):
    """A logger whose lines cost little."""

    def findCaller(self, stack_info: bool = False, stacklevel: int = 1) -> tuple[str, int, str, None]:
        """Walking the stack is a good part of a line's cost, and our lines say where they are from."""
        return "engine", 0, "", None


def make_logger(is_main: bool) -> logging.Logger:
    """A logger of one's own, outside the global registry. Ranks other than the first log errors alone."""
    logger = _Logger("engine", logging.INFO if is_main else logging.ERROR)
    logger.addHandler(_Console())
    return logger
