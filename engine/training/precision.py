"""Mixed precision and deterministic kernels."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from ..config.schema import TrainSettings

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = contextlib.nullcontext()


def prepare(settings: TrainSettings) -> None:
    """Before CUDA starts, since cuBLAS reads this once."""
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextlib.contextmanager
def kernels(settings: TrainSettings) -> Iterator[None]:
    if not settings.deterministic:
        yield
        return
    was_on, warned_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    benchmarked, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        torch.backends.cudnn.benchmark = benchmarked


def autocast(settings: TrainSettings, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return _NOTHING if settings.precision == "fp32" else torch.autocast(device.type, _TYPES[settings.precision])


def outside_autocast(settings: TrainSettings, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For an update that `train_step` makes itself."""
    return _NOTHING if settings.precision == "fp32" else _suspended(device)


@contextlib.contextmanager
def _suspended(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False):
        yield
    torch.clear_autocast_cache()  # Its casts are of the weights before the step.
