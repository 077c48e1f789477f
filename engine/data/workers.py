"""Loader processes that live through a signal to the whole job, so that the trainer can still save."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from .source import Source, as_is

_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)}


def make_loader(adapter: Any, source: Source, seed: int, **options: Any) -> DataLoader[Any]:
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
    source: Source
    parent: int

    def __call__(self, worker: int) -> None:
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            threading.Thread(target=self._obey_parent_only, daemon=True).start()
        else:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if sys.platform != "win32":
                os.setpgid(0, 0)
        # User code expects to find its own dataset here, not our adapter.
        object.__setattr__(get_worker_info(), "dataset", self.source.dataset)
        if self.source.worker_init_fn is not None:
            self.source.worker_init_fn(worker)

    def _obey_parent_only(self) -> None:
        """SIGTERM from the parent is how loaders and multiprocessing end a worker."""
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            if received.si_signo == signal.SIGTERM and received.si_pid == self.parent:
                os._exit(0)
