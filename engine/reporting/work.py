"""Counts the samples and tokens that are trained on, for the speeds in a row's `time`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..trees import leaves
from .stopwatch import Stopwatch

_SEQUENCES = (list, tuple)


class Amounts(NamedTuple):
    """One rank's totals."""

    batches: int = 0
    samples: int = 0
    tokens: int = 0
    peak_bytes: int = 0


class Work:
    """Owns the totals. They are no part of a checkpoint, and a step does not wait for a device to count.

    Tokens are those of `input_ids` without padding, or of a pair of integer matrices, as in `(inputs, targets)`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restart()

    def restart(self) -> None:
        self._batches = self.samples = 0
        self._tokens: Any = 0
        self._may_have_pairs = True
        self._shared = self._reported = Amounts()  # Over all ranks.
        self._timed = 0, 0.0

    def add(self, batch: Any) -> None:
        self._batches += 1
        if type(batch) in _SEQUENCES and batch and type(first := batch[0]) is torch.Tensor:
            try:
                self.samples += first.size(0)
            except IndexError:  # It has no axes.
                self.samples += 1
            if self._may_have_pairs:
                self._add_pair(batch)
        elif isinstance(batch, Mapping) and type(ids := batch.get("input_ids")) is torch.Tensor and not ids.is_nested:
            mask = batch.get("attention_mask")
            is_masked = type(mask) is torch.Tensor and mask.shape == ids.shape
            self.samples += ids.shape[0] if ids.ndim > 1 else 1
            self._tokens = self._tokens + (mask.count_nonzero() if is_masked else ids.numel())  # type: ignore[union-attr]
        else:
            self.samples += size_of(batch)

    def count_as_one(self, batches: int) -> None:
        """The last `batches` were this rank's part of one global batch."""
        self._batches += 1 - batches

    def _add_pair(self, batch: Sequence[Any]) -> None:
        """The first batch that is no pair of tokens ends the looking, which a tiny step would feel."""
        self._may_have_pairs = len(batch) == 2 and all(map(_is_tokens, batch)) and batch[0].shape == batch[1].shape
        if self._may_have_pairs:
            self._tokens += batch[0].numel()

    def own(self) -> Amounts:
        peak = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0
        return Amounts(self._batches, self.samples, int(self._tokens), peak)

    def share(self, ranks: Sequence[Amounts]) -> None:
        """Take what `own` gave on each rank."""
        batches, samples, tokens, peaks = zip(*ranks, strict=True)
        self._shared = Amounts(batches[0], sum(samples), sum(tokens), max(peaks))

    def report(self, stopwatch: Stopwatch) -> dict[str, float]:
        """The speeds of all ranks together since the last report, and the largest of their peaks.

        The stopwatch does not have the batch in hand yet, so both are taken per batch.
        """
        before, now, timed = self._reported, self._shared, (stopwatch.iterations, stopwatch.data + stopwatch.step)
        iterations, seconds = timed[0] - self._timed[0], timed[1] - self._timed[1]
        self._reported, self._timed, found = now, timed, dict[str, float]()
        iter_time = seconds / iterations if iterations > 0 and seconds > 0 else None
        if iter_time and (batches := now.batches - before.batches):
            found["samples_per_second"] = (now.samples - before.samples) / batches / iter_time
            if now.tokens > before.tokens:
                found["tokens_per_second"] = (now.tokens - before.tokens) / batches / iter_time
        return found | ({"peak_gpu_bytes": now.peak_bytes} if now.peak_bytes else {})


def size_of(batch: Any) -> int:
    """The samples in a batch: the length of its first array."""
    arrays = (leaf for _, leaf in leaves(batch) if isinstance(getattr(leaf, "ndim", None), int) and leaf.ndim)
    return next((leaf.size(0) if isinstance(leaf, torch.Tensor) else len(leaf) for leaf in arrays), 1)


def _is_tokens(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dtype is torch.int64 and value.ndim == 2 and not value.is_nested
