"""Answers signals while the training thread can't, because a step or a worker hangs."""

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
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

# Launchers pass on a signal that the scheduler has sent to every process too. That is not a second one.
ECHO_SECONDS = 10.0

_is_watching = False


@dataclass
class Sentry:
    """Owns a thread that hears of each signal at once, whereas Python's handlers wait for the main thread."""

    logger: logging.Logger
    is_saving: Callable[[], bool]

    @contextlib.contextmanager
    def watching(self, signals: Collection[int]) -> Iterator[None]:
        """On the main thread, while `signals` have handlers."""
        global _is_watching
        bell, ear = socket.socketpair()
        bell.setblocking(False)
        found = signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
        thread = threading.Thread(target=self._listen, args=(ear, signals, found), name="engine-sentry", daemon=True)
        was_watching, _is_watching = _is_watching, True
        with contextlib.suppress(RuntimeError):  # There is no room for a thread. Training can do without.
            thread.start()
        try:
            yield
        finally:
            _is_watching = was_watching
            signal.set_wakeup_fd(found)
            bell.shutdown(socket.SHUT_WR)  # Unlike closing it, this also holds where a child has a copy.
            if thread.is_alive():
                thread.join()
            bell.close()
            ear.close()

    def _listen(self, ear: socket.socket, signals: Collection[int], other_listener: int) -> None:
        first: float | None = None
        while heard := ear.recv(1):
            if heard[0] not in signals:
                if other_listener != -1:  # Such as a notebook's event loop.
                    with contextlib.suppress(OSError):
                        os.write(other_listener, heard)
                continue
            name = signal.Signals(heard[0]).name
            if first is None:
                first = time.monotonic()
                self.logger.warning(f"Got {name}. The run saves and stops when its window closes.")
            elif heard[0] == signal.SIGTERM and time.monotonic() - first >= ECHO_SECONDS:
                self._end(time.monotonic() - first)

    def _end(self, waited: float) -> None:
        if self.is_saving():
            self.logger.warning("Got SIGTERM again. A save is under way, so the run goes on with it.")
        else:
            self.logger.error(f"Got SIGTERM again after {waited:.0f} s. The run ends without a save, from here:")
            faulthandler.dump_traceback(2)
            for child in multiprocessing.active_children():  # A hung worker would outlive us.
                child.kill()
            os._exit(128 + signal.SIGTERM)


def _after_fork() -> None:
    """A child's signals are not the run's."""
    if _is_watching:
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
