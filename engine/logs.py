"""Loggers that leave the process's logging as they found it."""

from __future__ import annotations

import contextlib
import logging
import sys

from .redaction import safe_lines, safe_traceback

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
            sys.stderr.write(f"{level}{record.getMessage()}\n")
            sys.stderr.flush()


class _Logger(logging.Logger):
    """A logger whose lines cost little, and reach no handler with a secret or a control code in them."""

    def handle(self, record: logging.LogRecord) -> None:
        """A traceback becomes a part of the message, so that no handler can format the error's own text."""
        try:
            message = safe_lines(record.getMessage())
        except (TypeError, ValueError):  # As in any logger, a format that does not fit its arguments ends nothing.
            message = safe_lines(f"{record.msg} {record.args}")
        if record.exc_info and record.exc_info[1] is not None:
            message += f"\n{safe_traceback(record.exc_info[1]).rstrip()}"
        record.msg = message
        record.args = ()
        record.exc_info = None
        super().handle(record)

    def isEnabledFor(self, level: int) -> bool:
        """`setLevel` does not clear the cache of a logger outside the registry."""
        return level >= self.level and level > self.manager.disable

    def findCaller(self, stack_info: bool = False, stacklevel: int = 1) -> tuple[str, int, str, None]:
        """Walking the stack is a good part of a line's cost, and our lines say where they are from."""
        return "engine", 0, "", None


def make_logger(is_main: bool) -> logging.Logger:
    """A logger of one's own, outside the global registry. Ranks other than the first log errors alone."""
    logger = _Logger("engine", logging.INFO if is_main else logging.ERROR)
    logger.addHandler(_Console())
    return logger
