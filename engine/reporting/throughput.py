"""Counts the samples and the tokens that a run trains on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..metrics.task import TARGET_KEYS
from ..trees import leaves
from .stopwatch import Stopwatch


class Amounts(NamedTuple):
    """What one rank, or all together, have trained on in this call of `train()`, and the tokens of the whole run."""

    batches: int = 0
    samples: int = 0
    tokens: int = 0
    tokens_of_run: int = 0
    peak_bytes: int = 0


class Throughput:
    """Counts without waiting for a device. With a global batch each rank counts for all, and else for itself.

    Tokens are those of `input_ids` without padding, or of a pair of integer matrices, as in `(inputs, targets)`.

    Attributes:
        tokens_of_run: The count that a checkpoint holds. None after one that has none.
        speeds: What `report` has last found.
    """

    def __init__(self, device: torch.device, *, is_global: bool) -> None:
        self._device = device
        self._is_global = is_global
        self.tokens_of_run: Any = 0
        self.restart()

    def restart(self) -> None:
        self.batches = self.samples = 0
        self.speeds: dict[str, float] = {}
        self._tokens: Any = 0
        self._shared = self._reported = Amounts()  # Over all ranks.
        self._timed = 0, 0.0

    def add(self, samples: int, tokens: Any) -> None:
        self.samples += samples
        self._tokens = self._tokens + tokens
        if self.tokens_of_run is not None:
            self.tokens_of_run = self.tokens_of_run + tokens

    def tokens_in(self, batch: Any) -> Any:
        """A number or a tensor."""
        if type(batch) in (list, tuple):
            is_pair = len(batch) == 2 and _is_tokens(batch[0]) and _is_tokens(batch[1])
            return batch[0].numel() if is_pair and batch[0].shape == batch[1].shape else 0
        ids = _ids_of(batch)
        if ids is None:
            parts = batch.values() if isinstance(batch, Mapping) else ()
            return sum(self.tokens_in(each) for each in parts if isinstance(each, Mapping))
        mask, positions = batch.get("attention_mask"), batch.get("position_ids")
        if type(mask) is torch.Tensor and mask.shape == ids.shape:
            return mask.count_nonzero()
        if type(positions) is torch.Tensor and positions.shape == ids.shape and ids.ndim:
            # Packed rows have no mask. Their padding has the position 0, and so has all that follows it.
            return (positions | functional.pad(positions[..., 1:], (0, 1))).count_nonzero()
        return ids.numel()

    def own(self) -> Amounts:
        """This rank's totals."""
        peak = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0
        of_run = 0 if self.tokens_of_run is None else int(self.tokens_of_run)
        return Amounts(self.batches, self.samples, int(self._tokens), of_run, peak)

    def share(self, ranks: Sequence[Amounts]) -> None:
        """Take what `own` has given on each rank."""
        batches, samples, tokens, of_run, _ = zip(*(ranks[:1] if self._is_global else ranks), strict=True)
        peak = max(each.peak_bytes for each in ranks)
        self._shared = Amounts(batches[0], sum(samples), sum(tokens), sum(of_run), peak)

    @property
    def shared_tokens(self) -> int:
        """The run's tokens on all ranks, as of the last `share`. It is 0 if they are not known."""
        return self._shared.tokens_of_run

    def report(self, stopwatch: Stopwatch) -> dict[str, float]:
        """The speeds of all ranks together since the last report, and the largest of their peaks.

        The stopwatch does not have the batch in hand yet, so both are taken per batch.
        """
        before, now = self._reported, self._shared
        iterations = stopwatch.iterations - self._timed[0]
        seconds = stopwatch.data + stopwatch.step - self._timed[1]
        self._reported = now
        self._timed = stopwatch.iterations, stopwatch.data + stopwatch.step
        found: dict[str, float] = {}
        if iterations > 0 and seconds > 0 and now.batches != before.batches:
            elapsed = (now.batches - before.batches) * seconds / iterations
            found["samples_per_second"] = (now.samples - before.samples) / elapsed
            if now.tokens > before.tokens:
                found["tokens_per_second"] = (now.tokens - before.tokens) / elapsed
        self.speeds = found
        return found | ({"peak_gpu_bytes": now.peak_bytes} if now.peak_bytes else {})


def _ids_of(batch: Any) -> torch.Tensor | None:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return ids if type(ids) is torch.Tensor and not ids.is_nested else None


def size_of(batch: Any) -> int:
    """The samples in a batch: the length of its labels, or else of its first array, which may have time in front."""
    if type(batch) in (list, tuple) and batch and isinstance(batch[-1], torch.Tensor) and batch[-1].ndim:
        return batch[-1].size(0)
    if isinstance(batch, Mapping):
        batch = [next((batch[key] for key in TARGET_KEYS if key in batch), None), batch]
    arrays = (leaf for _, leaf in leaves(batch) if isinstance(getattr(leaf, "ndim", None), int) and leaf.ndim)
    return next((leaf.size(0) if isinstance(leaf, torch.Tensor) else len(leaf) for leaf in arrays), 1)


def _is_tokens(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dtype is torch.int64 and value.ndim == 2 and not value.is_nested
