"""What an optimizer such as LBFGS or SAM needs in order to have a window's loss computed again, at other weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import rng
from ..errors import ConfigError
from ..optim.buffer_copy import BufferCopy
from ..reporting.log_buffer import LogBuffer
from ..trees import map_tensors
from .attributes import Batch


class WindowRecord:
    """Owns the open window's batches, the random streams that each began with, and the buffers before the first."""

    def __init__(self, modules: Sequence[nn.Module], batch: Batch, log_buffer: LogBuffer) -> None:
        self._modules, self._batch, self._log_buffer = modules, batch, log_buffer
        self._buffers = BufferCopy()
        self._batches: list[tuple[Any, dict[str, Any]]] = []
        self._losses: dict[str, tuple[Any, int]] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def open(self) -> None:
        self._buffers, self._batches = BufferCopy(*self._modules), []

    def note_batch(self) -> None:
        """Before `train_step`, which may change its batch."""
        self._batches.append((_copy_of(self._batch.data_batch), rng.capture()))
        self._losses = {}

    def note_losses(self, outputs: Mapping[str, Any], keys: Sequence[str]) -> None:
        """After `train_step`."""
        self._losses = {key: (outputs.get(key), getattr(outputs.get(key), "_version", 0)) for key in keys}

    def check_losses(self) -> None:
        """No hook is called in a closure, so what one has added to the loss would be lost."""
        for key, (loss, version) in self._losses.items():
            if self._batch.train_outputs.get(key) is not loss or getattr(loss, "_version", 0) != version:
                raise ConfigError(
                    f"A hook has changed {key!r}, but the optimizer's closure runs train_step alone. Change it there."
                )

    @contextmanager
    def again(self) -> Iterator[Iterator[int]]:
        """Gives each batch's index, with all as it was before that batch. Afterwards all is as it is now."""
        batch, buffers, unlog = self._batch, BufferCopy(*self._modules), self._log_buffer.mark()
        found = batch.data_batch, batch.train_outputs
        try:
            self._buffers.put_back()
            torch.clear_autocast_cache()  # Its casts are of the weights as they were.
            with rng.preserved(), torch.enable_grad():
                yield self._turns()
        finally:
            buffers.put_back()
            unlog()
            batch.data_batch, batch.train_outputs = found

    def _turns(self) -> Iterator[int]:
        for index, (data, streams) in enumerate(self._batches):
            rng.restore(streams)
            self._batch.data_batch = _copy_of(data)
            yield index


def _copy_of(data: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), data)
