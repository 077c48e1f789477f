"""Loader processes that live through a signal to the whole job, so that the trainer can still save."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..trees import is_expanded, leaves, map_tensors
from . import shield
from .source import DataSource, as_is


def make_loader(adapter: Any, source: DataSource, seed: int, **options: Any) -> DataLoader[Any]:
    """A loader whose workers each run `adapter`, which yields whole batches."""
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
    """torch can't pin an expanded tensor, whose elements share their memory."""
    if not any(isinstance(leaf, torch.Tensor) and is_expanded(leaf) for _, leaf in leaves(batch)):
        return batch
    return map_tensors(lambda tensor: tensor.contiguous() if is_expanded(tensor) else tensor, batch)


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    if sys.platform != "linux":
        return iter(loader)
    context = loader.multiprocessing_context or torch.multiprocessing
    if context.get_start_method() != "fork":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # Its own start would unblock the signals.
    # Workers inherit the mask, so they are covered while they start, too.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, shield.SIGNALS)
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
            shield.obey_only(self.parent)
        else:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if sys.platform != "win32":
                os.setpgid(0, 0)
        # User code expects to find its own dataset here, not our adapter.
        object.__setattr__(get_worker_info(), "dataset", self.source.dataset)
        if self.source.worker_init_fn is not None:
            self.source.worker_init_fn(worker)
