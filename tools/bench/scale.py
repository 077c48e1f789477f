"""What a global batch costs in memory on a rank, and what the size of a dataset costs before a batch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn

from engine import EpochBasedTrainer, Hook

from .estimate import Estimate
from .memory import forget_what_is_freed, megabytes, resident, restart_peak
from .ranks import on_ranks
from .setting import Row, Setting
from .workloads import Samples, Tower, mlp

_SAMPLES = (10**4, 10**10)


class _Peak(Hook):
    """The most that is resident during the updates after the first, above what is between two."""

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if trainer.updates == 1 and not hasattr(self, "before"):
            self.before = restart_peak()

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self.peak = resident("VmHWM")


def _training_peak(folder: Path, way: str, is_global: bool, layers: int, width: int) -> int:
    forget_what_is_freed()
    x = torch.randn(1024, width)
    train = {
        "max_updates": 3,
        "parallel": way,
        "checkpoint": False,
        "dataloader": {"batch_size_per_gpu": 2, "global_batch_size": 16 if is_global else None},
        "optimizer": {"type": "SGD", "options": {"cumulative_iters": 1 if is_global else 4}},
    }
    arguments: dict[str, Any] = {"work_dir": folder / "run", "callbacks": (peak := _Peak()), "device": "cpu"}
    cfg = {"loss": "MSELoss", "train": train}
    EpochBasedTrainer(Tower(layers, width), cfg=cfg, train_dataset=Samples(1024, x, x), **arguments).train()
    return peak.peak - peak.before


def measure_memory(setting: Setting) -> Iterator[Row]:
    if sys.platform != "linux":
        yield Row("Extra memory is measured on Linux alone", None)
        return
    layers, width = setting.sizes.layers, setting.sizes.width
    layer = 4 * width * (width + 1)
    # Any training holds one set of gradients. Under FSDP it also gathers layers, so the run without is the baseline.
    extra = on_ranks(setting, 2, _training_peak, "ddp", True, layers, width) - layers * layer
    yield Row("Extra on a DDP rank, in sets of gradients", Estimate.once(extra / layers / layer), megabytes(extra), 1.0)
    ours, plain = (on_ranks(setting, 2, _training_peak, "fsdp", each, layers, width) for each in (True, False))
    yield Row(
        "Extra on an FSDP rank, in layers' gradients",
        Estimate.once((ours - plain) / layer),
        megabytes(ours - plain),
        1.0,
    )


def _until_batch(folder: Path, samples: int, seeks: bool) -> tuple[float, int]:
    """The seconds and the extra bytes from a built trainer to its first batch, or to its last."""
    model: nn.Module = mlp()
    train = {"max_epochs": 1, "optimizer": "SGD", "dataloader": {"batch_size_per_gpu": 8, "global_batch_size": 80}}
    trainer = EpochBasedTrainer(model, cfg={"train": train}, train_dataset=Samples(samples), device="cpu")
    before, started = restart_peak(), perf_counter()
    feed = trainer._engine_core.state.feeds.train
    if seeks:  # No run could be trained that far.
        feed.load_state_dict({"epoch": 0, "position": samples - 80, "is_computed": True})
    _, left = next(feed.train(0, None, None))
    if left != (0 if seeks else samples // 80 - 1):
        raise RuntimeError(f"{left} batches follow, so that was not the batch to measure.")
    return perf_counter() - started, resident("VmHWM") - before


def measure_seeking(setting: Setting) -> Iterator[Row]:
    for what, seeks in (("The first batch", False), ("A seek to the last", True)):
        (few, small), (many, large) = (on_ranks(setting, 1, _until_batch, each, seeks) for each in _SAMPLES)
        label = f"{what}, of 10 billion samples against 10,000"
        yield Row(label, Estimate.once(many - few), f"{many * 1e3:.1f} ms", 0.1, "s")
        yield Row("its memory", Estimate.once((large - small) / 1e6), megabytes(large), 10, "MB")
