"""Starts a loader's workers again when one of them has died."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import re
import signal
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from ..errors import EngineError
from . import workers

MAX_RESTARTS = 3
_STEADY_BATCHES = 1000  # After so many without a death, the count begins anew.
_DEATH = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")

_CREWS: weakref.WeakKeyDictionary[DataLoader[Any], list[BaseProcess]] = weakref.WeakKeyDictionary()
_awaited: list[BaseProcess] = []  # Those whose batch the main thread is waiting for.
_handler: Any = None


class Supervisor:
    """Owns the count of restarts."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._restarts = self._steady = 0

    def read(self, begin: Callable[[bool], DataLoader[Any]], place: Callable[[], str]) -> Iterator[Any]:
        """`begin` gives a loader for the items that have not come yet: a new one, if it is told that a worker died."""
        cause = yield from self._until_death(begin(False))
        while cause is not None:
            self._restarts, self._steady = 1 if self._steady >= _STEADY_BATCHES else self._restarts + 1, 0
            if self._restarts > MAX_RESTARTS:
                self._restarts = 0
                raise EngineError(
                    f"The loader's workers have died {MAX_RESTARTS + 1} times, now while the run waited for {place()}. "
                    f"{cause} With workers_per_gpu: 0, the dataset is read in the run's own process."
                )
            self._report(cause)
            cause = yield from self._until_death(begin(True))

    def _until_death(self, loader: DataLoader[Any]) -> Generator[Any, None, str | None]:
        """It returns the cause if a worker has died."""
        items, crew = None, _CREWS.get(loader, []) if loader.persistent_workers else []
        while not (cause := _cause_among(crew)):
            try:
                try:
                    _awaited[:] = crew
                    if items is None:
                        others = multiprocessing.active_children()
                        items = workers.start(loader)
                        crew = _CREWS[loader] = crew or [
                            one for one in multiprocessing.active_children() if one not in others
                        ]
                        _keep_deaths_out_of_steps()
                        continue
                    item = next(items)
                finally:
                    _awaited.clear()
            except StopIteration:
                return None
            except Exception as error:
                if isinstance(error, (OSError, EOFError)) and crew:  # A dying worker's tensors can't be received.
                    _await_end(crew)
                if cause := _cause_among(crew) or (str(error) if _DEATH.match(str(error)) else None):
                    break
                raise
            self._steady += 1
            yield item
        for each in crew:  # They may wait for a lock that the dead one held.
            each.kill()
            each.join()
        return cause


def _await_end(crew: list[BaseProcess]) -> None:
    """A process closes its files a moment before it has a status."""
    living = {each.sentinel: each for each in crew if each.exitcode is None}
    for sentinel in multiprocessing.connection.wait(list(living), 1):
        living[sentinel].join()  # type: ignore[index]


def _cause_among(crew: list[BaseProcess]) -> str | None:
    for each in crew:
        if status := each.exitcode:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"has exited with status {status}"
            return f"A worker {how}.{' Memory may be short.' * (status == -signal.SIGKILL)}"
    return None


def _keep_deaths_out_of_steps() -> None:
    """torch raises from a handler of SIGCHLD, wherever the main thread is. Only a fetch can be made again."""
    global _handler
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGCHLD"):
        return
    if (torchs := signal.getsignal(signal.SIGCHLD)) is _handler or not callable(torchs):
        return

    def handle(number: int, frame: Any) -> None:
        try:
            torchs(number, frame)
        except RuntimeError as error:
            dead = int(found[1]) if (found := _DEATH.match(str(error))) else None
            is_ours = any(each.pid == dead for crew in list(_CREWS.values()) for each in crew)
            if not is_ours or any(each.pid == dead for each in _awaited):
                raise

    signal.signal(signal.SIGCHLD, _handler := handle)
