"""Loggers that leave the process's logging as they found it."""

from __future__ import annotations

import contextlib
import logging
import sys


class _Console(logging.Handler):
    """Passes records to the user's handlers if there are any, and else writes them to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        public = logging.getLogger("engine")
        if record.levelno < public.level:
            return
        if public.hasHandlers():
            public.handle(record)
            return
        level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        with contextlib.suppress(OSError, ValueError, AttributeError):  # A closed pipe must not end a run.
            sys.stderr.write(f"{level}{self.format(record)}\n")
            sys.stderr.flush()


def make_logger(is_main: bool) -> logging.Logger:
    """A logger of one's own, outside the global registry. Ranks other than the first log errors alone."""
    logger = logging.Logger("engine", logging.INFO if is_main else logging.ERROR)
    logger.addHandler(_Console())
    return logger
