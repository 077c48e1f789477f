"""A last line on the terminal that gives way to all other output.

rich's Live would do, but it renders what the user prints: it reads brackets as markup and ends partial lines.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from typing import Any

_ERASE = "\r\x1b[K"


def is_terminal(stream: Any) -> bool:
    """Whether `stream` is a terminal that can erase a line."""
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


class StatusLine(logging.Filter):
    """Owns the terminal's last line, and the standard streams until `close`.

    It filters the run's logger too, as the user's log handlers hold the streams that it does not see.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger, self._terminal, self._process = logger, sys.stderr, os.getpid()
        self._lock = threading.RLock()  # A save in the background logs too.
        self._is_shown = self._is_mid_line = False
        streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
        self._proxies = {name: _Proxy(stream, self) for name, stream in streams.items() if is_terminal(stream)}
        for name, proxy in self._proxies.items():
            setattr(sys, name, proxy)
        logger.addFilter(self)

    @property
    def width(self) -> int:
        """One less than the terminal's, since some terminals wrap a line that fills them."""
        try:
            return (os.get_terminal_size(self._terminal.fileno()).columns or 80) - 1
        except (OSError, ValueError):
            return 79

    def show(self, text: str) -> None:
        with self._lock:
            if not self._is_mid_line:
                self._send(_ERASE + text)
                self._is_shown = True

    def filter(self, record: logging.LogRecord) -> bool:
        self.write(None, "")
        return True

    def write(self, stream: Any, text: str) -> Any:
        """Take the line down, and pass `text` on as it is."""
        if os.getpid() != self._process:  # A forked worker, whose copy of the lock may be held for ever.
            return stream and stream.write(text)
        with self._lock:
            if self._is_shown:
                self._is_shown = False
                self._send(_ERASE)
            if text:
                self._is_mid_line = not text.endswith("\n")
            return stream and stream.write(text)

    def close(self) -> None:
        self.write(None, "")
        self._logger.removeFilter(self)
        for name, proxy in self._proxies.items():
            if getattr(sys, name) is proxy:
                setattr(sys, name, proxy.stream)

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A terminal that is gone must not end a run.
            self._terminal.write(text)
            self._terminal.flush()


class _Proxy:
    """Stands in for standard output or error, and takes the line down before each write."""

    def __init__(self, stream: Any, line: StatusLine) -> None:
        self.stream, self._line = stream, line

    def write(self, text: str) -> Any:
        return self._line.write(self.stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
