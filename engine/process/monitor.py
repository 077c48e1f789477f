"""Signals, the time limit and stalls, during `train()`.

A signal or the clock only sets a flag, and the loop saves after the current update. But Python runs signal handlers on
the main thread, which may hang in a step or wait for a worker. So one thread beside it hears of each signal at once,
says what is going to happen, and ends the process on a second SIGTERM. Between signals it looks for a stall.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

from ..config.schema import TrainSettings
from . import link
from .threads import start_thread

OUT_OF_TIME = 75  # The exit status EX_TEMPFAIL: "run me again".
# Launchers pass on a signal that the scheduler has sent to every process too. That is not a second one.
ECHO_SECONDS = 10.0
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]

_has_wakeup_socket = False


class Periodic(Protocol):
    """Work for the monitor's thread."""

    period: float  # In seconds.

    def tick(self) -> None: ...


class SignalMonitor:
    """Has the signal handlers, the deadline and the thread for the length of `watching`.

    Args:
        settings: Say whether to handle signals, and the time limit.
        logger: Gets a line for each signal.
        is_saving: Whether a save is under way, which a second SIGTERM does not cut short.
        is_launched: Whether a launcher passes on a Ctrl-C that the terminal has sent to this process too.

    Attributes:
        is_forced: Whether a second Ctrl-C has asked to wait for nothing.
    """

    def __init__(
        self, settings: TrainSettings, logger: logging.Logger, is_saving: Callable[[], bool], *, is_launched: bool
    ) -> None:
        self.is_forced = False
        self._settings = settings
        self._logger = logger
        self._is_saving = is_saving
        self._ctrl_c_echo = 1.0 if is_launched else 0.0
        self._status: int | None = None
        self._deadline: float | None = None
        self._first_ctrl_c: float | None = None
        self._first_signal: float | None = None
        self._pid = os.getpid()

    def pending(self) -> int | None:
        """The exit status that a signal or the clock asks for."""
        if self._status is None and self._deadline is not None and time.monotonic() >= self._deadline:
            return OUT_OF_TIME
        return self._status

    @contextlib.contextmanager
    def watching(self, periodic: Periodic | None = None) -> Iterator[None]:
        """Python lets only the main thread handle signals, so on another they are left alone."""
        minutes = self._settings.max_minutes
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes - link.attempt().spent
        self._status = self._first_ctrl_c = self._first_signal = None
        self._pid = os.getpid()
        self.is_forced = False
        can_handle = self._settings.checkpoint.on_signal and threading.current_thread() is threading.main_thread()
        # None is a handler from outside Python, which could not be put back.
        signals = [number for number in _SIGNALS if can_handle and signal.getsignal(number) is not None]
        found = {number: signal.signal(number, self._handle) for number in signals}
        try:
            with self._listening(signals, periodic) if signals or periodic else contextlib.nullcontext():
                yield
        finally:
            for number, handler in found.items():
                signal.signal(number, handler)
            self._status = self._deadline = None

    def _handle(self, number: int, frame: Any) -> None:
        """On the main thread, whenever that next runs Python."""
        if os.getpid() != self._pid:  # A child that user code has forked must still be able to be terminated.
            signal.signal(number, signal.SIG_DFL)
            if number != signal.SIGINT:
                signal.raise_signal(number)
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            if self._first_ctrl_c is None:
                self._first_ctrl_c = time.monotonic()
            elif time.monotonic() - self._first_ctrl_c >= self._ctrl_c_echo:
                self.is_forced = True
                raise KeyboardInterrupt
        self._status = self._status or 128 + number

    # The thread

    @contextlib.contextmanager
    def _listening(self, signals: list[int], periodic: Periodic | None) -> Iterator[None]:
        """Python writes each signal's number to a socket as it arrives. The thread reads them until that is shut."""
        writer, reader = socket.socketpair()
        writer.setblocking(False)
        with writer, reader, _wakeup_socket(writer) if signals else contextlib.nullcontext(-1) as other_listener:
            thread = None
            # Without room for a thread, training can do without the answers, but not without a watch that it asked for.
            with contextlib.suppress(RuntimeError) if periodic is None else contextlib.nullcontext():
                thread = start_thread("monitor", self._listen, reader, signals, other_listener, periodic)
            try:
                yield
            finally:
                writer.shutdown(socket.SHUT_WR)  # Unlike closing it, this also holds where a child has a copy.
                if thread is not None:
                    thread.join()  # If it has found a stall, its status is the one to exit with.

    def _listen(self, reader: socket.socket, signals: list[int], other_listener: int, work: Periodic | None) -> None:
        """The monitor's thread: answer each signal whose number comes through `reader`, and do `work` in its period.

        Python writes that number at once, also while the main thread is inside C code and can't run a handler.
        """
        last_tick = time.monotonic()
        while True:
            patience = None if work is None else last_tick + work.period - time.monotonic()
            if work is not None and patience is not None and patience <= 0:
                work.tick()
                last_tick = time.monotonic()
                continue
            reader.settimeout(patience)
            try:
                heard = reader.recv(1)
            except TimeoutError:
                continue
            if not heard:
                return
            if heard[0] in signals:
                self._answer(heard[0])
            elif other_listener != -1:  # Such as a notebook's event loop.
                with contextlib.suppress(OSError):
                    os.write(other_listener, heard)

    def _answer(self, number: int) -> None:
        """Acknowledge the first signal.

        A later SIGTERM ends the process, unless it is a mere echo of the first or a save is under way.
        """
        if self._first_signal is None:
            self._first_signal = time.monotonic()
            self._logger.warning(f"Got {signal.Signals(number).name}. The run saves and stops when its window closes.")
            return
        waited = time.monotonic() - self._first_signal
        if number != signal.SIGTERM or waited < ECHO_SECONDS:
            return
        if self._is_saving():
            self._logger.warning("Got SIGTERM again. A save is under way, so the run goes on with it.")
            return
        self._logger.error(f"Got SIGTERM again after {waited:.0f} s. The run ends without a save, from here:")
        faulthandler.dump_traceback(2)
        end_process(128 + signal.SIGTERM)


def end_process(status: int) -> NoReturn:
    """From any thread, while the main one hangs. The loader's workers end too, since a hung one would outlive us."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


def describe(status: int) -> str:
    """What has asked for an exit status: a signal's name, or the config's key."""
    return "max_minutes" if status == OUT_OF_TIME else signal.Signals(status - 128).name


def as_exception(status: int) -> BaseException:
    """What `train()` raises, so that a script ends with that status."""
    return KeyboardInterrupt() if status == 128 + signal.SIGINT else SystemExit(status)


@contextlib.contextmanager
def _wakeup_socket(writer: socket.socket) -> Iterator[int]:
    """Gives the descriptor that the signals went to before, or -1."""
    global _has_wakeup_socket
    found = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    had_one = _has_wakeup_socket
    _has_wakeup_socket = True
    try:
        yield found
    finally:
        _has_wakeup_socket = had_one
        signal.set_wakeup_fd(found)


def _after_fork() -> None:
    """A child's signals are not the run's."""
    if _has_wakeup_socket:
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
