"""Loader processes that live through a signal to the whole job, so that the trainer can still save."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from .source import DataSource, as_is

T = TypeVar("T")

_reading = threading.local()
_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)}


def make_loader(adapter: Any, source: DataSource, seed: int, **options: Any) -> DataLoader[Any]:
    """A loader whose workers each run `adapter`, which yields whole batches."""
    return DataLoader(
        adapter,
        batch_size=None,
        collate_fn=as_is,
        pin_memory=source.pin_memory and torch.cuda.is_available(),
        worker_init_fn=_WorkerStart(source, os.getpid()),
        generator=torch.Generator().manual_seed(seed),  # Or else `iter` draws from the global stream.
        **{"num_workers": source.workers, **source.worker_options, **options},
    )


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    if sys.platform != "linux":
        return iter(loader)
    context = loader.multiprocessing_context or torch.multiprocessing
    if context.get_start_method() != "fork":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # Its own start would unblock the signals.
    # Workers inherit the mask, so they are covered while they start, too.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass
class _WorkerStart:
    """Prepares a new worker, and then calls the user's `worker_init_fn`."""

    source: DataSource
    parent: int

    def __call__(self, worker: int) -> None:
        if sys.platform == "linux":
            _obey_only(self.parent)
        else:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if sys.platform != "win32":
                os.setpgid(0, 0)
        # User code expects to find its own dataset here, not our adapter.
        object.__setattr__(get_worker_info(), "dataset", self.source.dataset)
        if self.source.worker_init_fn is not None:
            self.source.worker_init_fn(worker)


def _obey_only(parent: int) -> None:
    """SIGTERM from the parent is how loaders and multiprocessing end a worker."""

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            if received.si_signo == signal.SIGTERM and received.si_pid == parent:
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=listen, daemon=True).start()


def shielding_forks(items: Iterator[T]) -> Iterator[T]:
    """For a loader of the user's own: a process that it forks while we read from it is taken for a worker."""
    while True:
        _reading.is_on = True
        try:
            item = next(items, None)
        finally:
            _reading.is_on = False
        if item is None:
            return
        yield item


def _after_fork() -> None:
    if getattr(_reading, "is_on", False):
        _obey_only(os.getppid())


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)
