"""Signals and the time limit. They only set a flag, and the loop saves when its window closes."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from .sentry import Sentry

# EX_TEMPFAIL: "run me again".
OUT_OF_TIME = 75
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Interrupts:
    """Owns the signal handlers and the deadline during `train()`."""

    def __init__(self) -> None:
        self._status: int | None = None
        self._deadline: float | None = None
        self._first_ctrl_c: float | None = None
        self.is_forced = False

    def pending(self) -> int | None:
        """The exit status that a signal or the clock asks for."""
        if self._status is None and self._deadline is not None and time.monotonic() >= self._deadline:
            return OUT_OF_TIME
        return self._status

    @contextlib.contextmanager
    def watching(self, on_signal: bool, max_minutes: float | None, *, relayed: bool, sentry: Sentry) -> Iterator[None]:
        """Python lets only the main thread handle signals, so on another the clock alone is watched."""
        self._status, self._first_ctrl_c, self.is_forced = None, None, False
        self._deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        # A launcher passes on a Ctrl-C that the terminal has sent us too. That is not a second one.
        self._echo = 1.0 if relayed else 0.0
        found: dict[int, Any] = {}
        self._owner = os.getpid()
        if on_signal and threading.current_thread() is threading.main_thread():
            # None is a handler from outside Python, which could not be put back.
            found = {
                number: signal.signal(number, self._handle)
                for number in _SIGNALS
                if signal.getsignal(number) is not None
            }
        try:
            with sentry.watching(found.keys()) if found else contextlib.nullcontext():
                yield
        finally:
            for number, handler in found.items():
                signal.signal(number, handler)
            self._status = self._deadline = None

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._owner:  # A child that user code forked must still be able to be terminated.
            signal.signal(number, signal.SIG_DFL)
            if number != signal.SIGINT:
                signal.raise_signal(number)
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            if self._first_ctrl_c is None:
                self._first_ctrl_c = time.monotonic()
            elif time.monotonic() - self._first_ctrl_c >= self._echo:
                self.is_forced = True
                raise KeyboardInterrupt
        self._status = self._status or 128 + number


def describe(status: int) -> str:
    return "max_minutes" if status == OUT_OF_TIME else signal.Signals(status - 128).name


def as_exception(status: int) -> BaseException:
    return KeyboardInterrupt() if status == 128 + signal.SIGINT else SystemExit(status)
