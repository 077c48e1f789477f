"""A loader's worker processes: how they are made and started, and started again when one dies.

The workers live through a signal to the whole job, so that the trainer can still finish its iteration and save.
`shield.py` has the means for that.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..errors import EngineError, signal_name
from ..trees import is_expanded, leaves, map_tensors
from . import shield
from .source import DataSource, as_is

Starting = Callable[[], AbstractContextManager[None]]

MAX_RESTARTS = 3
_STEADY_BATCHES = 1000  # After so many without a death, the count of restarts begins anew.
_DEATH = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")  # How torch's errors say that a worker has died.
_START_SECONDS = 10  # From a worker's fork to its first line of ours.

_PROCESSES: weakref.WeakKeyDictionary[DataLoader[Any], list[BaseProcess]] = weakref.WeakKeyDictionary()
_awaited: list[BaseProcess] = []  # The workers whose batch the main thread is waiting for.
_roll_call: set[multiprocessing.connection.Connection] = set()  # A forked worker answers by closing its copies.
_handler: Any = None  # Our handler of SIGCHLD, once it is installed.


def make_loader(adapter: Any, source: DataSource, seed: int, **options: Any) -> DataLoader[Any]:
    """A loader whose workers each read from `adapter`, a `Fetcher` or a `StreamReader`, which makes whole batches.

    `options` are arguments of `DataLoader`, and win over those of `source`.
    """
    pins = source.pin_memory and torch.cuda.is_available()
    return DataLoader(
        adapter,
        batch_size=None,
        collate_fn=_pinnable if pins else as_is,
        pin_memory=pins,
        worker_init_fn=_WorkerStart(source, os.getpid()),
        generator=torch.Generator().manual_seed(seed),  # Or else `iter` draws from the global stream.
        **{"num_workers": source.workers, **source.worker_options, **options},
    )


def _pinnable(batch: Any) -> Any:
    """Make a batch's expanded tensors contiguous. torch can't pin them, since their elements share memory."""
    if not any(isinstance(leaf, torch.Tensor) and is_expanded(leaf) for _, leaf in leaves(batch)):
        return batch
    return map_tensors(lambda tensor: tensor.contiguous() if is_expanded(tensor) else tensor, batch)


def _start(loader: DataLoader[Any]) -> tuple[Iterator[Any], bool]:
    """Start the loader's workers with the stop signals blocked. Return its iterator, and whether all have come up.

    A forked process hangs if another thread held one of its locks.
    """
    if sys.platform != "linux":
        return iter(loader), True
    context = loader.multiprocessing_context or torch.multiprocessing
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours:
        _roll_call.add(theirs)
        try:
            with theirs, shield.starting_workers(context.get_start_method()):
                items = iter(loader)
        finally:
            _roll_call.remove(theirs)
        return items, ours.poll(_START_SECONDS)


@dataclass
class _WorkerStart:
    """Prepares a new worker, and then calls the user's `worker_init_fn`."""

    source: DataSource
    parent: int

    def __call__(self, worker: int) -> None:
        """In a new worker: shield it from training's signals, and call the user's `worker_init_fn`."""
        for each in _roll_call:
            each.close()
        if sys.platform == "linux":
            shield.obey_only(self.parent)
        else:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if sys.platform != "win32":
                os.setpgid(0, 0)
        # User code expects to find its own dataset here, not our adapter.
        object.__setattr__(get_worker_info(), "dataset", self.source.dataset)
        if self.source.worker_init_fn is not None:
            self.source.worker_init_fn(worker)


class Supervisor:
    """Reads from a loader, and replaces its workers when one of them dies.

    `report`, the feed's, gets the cause of each death. After `MAX_RESTARTS` restarts in close succession it gives up.
    """

    def __init__(self, report: Callable[[str, None], None]) -> None:
        self._report = report
        self._restarts = self._batches_since_death = 0

    def read(
        self, begin: Callable[[bool], DataLoader[Any]], place: Callable[[], str], starting: Starting
    ) -> Iterator[Any]:
        """Yield all of a loader's items.

        Args:
            begin: Returns a loader for the items that have not come yet. Its argument says whether a worker has died,
                in which case the loader must be a new one.
            place: Says which item the run is waiting for, for the error.
            starting: Returns the context in which workers are started, and so take their copies of the data.

        Raises:
            EngineError: The workers have died too often.
        """
        cause = yield from self._until_death(begin(False), starting)
        while cause is not None:
            self._restarts = 1 if self._batches_since_death >= _STEADY_BATCHES else self._restarts + 1
            self._batches_since_death = 0
            if self._restarts > MAX_RESTARTS:
                self._restarts = 0
                raise EngineError(
                    f"The loader's workers have died {MAX_RESTARTS + 1} times, now while the run waited for {place()}. "
                    f"{cause} With workers_per_gpu: 0, the dataset is read in the run's own process."
                )
            self._report(cause, None)
            cause = yield from self._until_death(begin(True), starting)

    def _until_death(self, loader: DataLoader[Any], starting: Starting) -> Generator[Any, None, str | None]:
        """Yield the loader's items. Return None at their end, or the cause as soon as a worker has died."""
        items = None
        processes = _PROCESSES.get(loader, []) if loader.persistent_workers else []
        while not (cause := _cause_of_death(processes)):
            try:
                try:
                    _awaited[:] = processes
                    if items is None:
                        others = multiprocessing.active_children()
                        with starting():
                            items, have_come_up = _start(loader)
                        processes = processes or [one for one in multiprocessing.active_children() if one not in others]
                        _PROCESSES[loader] = processes
                        _keep_deaths_out_of_steps()
                        if have_come_up:
                            continue
                        cause = "A worker hangs since it was forked."
                        break
                    item = next(items)
                finally:
                    _awaited.clear()
            except StopIteration:
                return None
            except Exception as error:
                if isinstance(error, (OSError, EOFError)) and processes:  # A dying worker's tensors can't be received.
                    _await_end(processes)
                cause = _cause_of_death(processes) or (str(error) if _DEATH.match(str(error)) else None)
                if cause:
                    break
                raise
            self._batches_since_death += 1
            yield item
        for each in processes:  # They may wait for a lock that the dead one held.
            each.kill()
            each.join()
        return cause


def _await_end(processes: list[BaseProcess]) -> None:
    """Wait a second at most for one of the processes to end. It closes its files before it has a status."""
    living = {each.sentinel: each for each in processes if each.exitcode is None}
    for sentinel in multiprocessing.connection.wait(list(living), 1):
        living[sentinel].join()  # type: ignore[index]


def _cause_of_death(processes: list[BaseProcess]) -> str | None:
    """A sentence on how the first dead one among `processes` has ended, or None if none has died."""
    for each in processes:
        status = each.exitcode
        if status:
            how = f"was killed by {signal_name(-status)}" if status < 0 else f"has exited with status {status}"
            return f"A worker {how}.{' Memory may be short.' * (status == -signal.SIGKILL)}"
    return None


def _keep_deaths_out_of_steps() -> None:
    """Wrap torch's handler of SIGCHLD, so that the death of one of our workers raises only inside a fetch.

    torch raises wherever the main thread happens to be. But only a fetch can be made again, and the next one finds the
    dead worker anyway.
    """
    global _handler
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGCHLD"):
        return
    torch_handler = signal.getsignal(signal.SIGCHLD)
    if torch_handler is _handler or not callable(torch_handler):
        return

    def handle(number: int, frame: Any) -> None:
        try:
            torch_handler(number, frame)
        except RuntimeError as error:
            found = _DEATH.match(str(error))
            dead = int(found[1]) if found else None
            is_ours = any(each.pid == dead for processes in list(_PROCESSES.values()) for each in processes)
            if not is_ours or any(each.pid == dead for each in _awaited):
                raise

    _handler = handle
    signal.signal(signal.SIGCHLD, handle)
