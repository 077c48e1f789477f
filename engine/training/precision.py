"""Mixed precision and deterministic kernels."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from ..config.schema import TrainSettings

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def prepare(settings: TrainSettings) -> None:
    """Before CUDA starts, since cuBLAS reads this once."""
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


class Precision:
    """How a run computes. It changes torch's settings only inside its `with` blocks."""

    def __init__(self, settings: TrainSettings, device: torch.device) -> None:
        self._type, self._device = _TYPES.get(settings.precision), device
        self._is_deterministic = settings.deterministic
        self.is_mixed = self._type is not None

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._type) if self.is_mixed else contextlib.nullcontext()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Without autocast, for an update that `train_step` makes itself."""
        with torch.autocast(self._device.type, enabled=False):
            yield
        torch.clear_autocast_cache()  # Its casts are of the weights before the step.

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        if not self._is_deterministic:
            yield
            return
        was_on = torch.are_deterministic_algorithms_enabled()
        warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
        benchmarked, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
            torch.backends.cudnn.benchmark = benchmarked
