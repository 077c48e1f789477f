"""What a rank holds while a model is built, between its forward and backward pass, and for its activations."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from engine import EpochBasedTrainer, Hook

from .estimate import Estimate
from .memory import forget_what_is_freed, megabytes, resident, restart_peak
from .ranks import on_ranks
from .setting import Row, Setting
from .workloads import Samples, Tower

_RANKS, _LAYERS = 4, 12


class _Watch(Hook):
    """Notes the peak until the first batch, and what the last forward pass has left."""

    _should_save = False  # Or a resume would bring back the first run's figures.

    def __init__(self) -> None:
        forget_what_is_freed()
        self.start, self.building = restart_peak(), 0

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self.building = self.building or resident("VmHWM") - self.start
        self.before = resident("VmRSS")

    def after_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        self.held = resident("VmRSS") - self.before


def _watched(folder: Path, model: dict[str, Any], x: torch.Tensor, **train: Any) -> _Watch:
    usual = {"max_iters": 2, "resume": True, "checkpoint": False, "optimizer": "SGD"}
    cfg = {"model": model, "loss": "MSELoss", "train": usual | {"dataloader": {"batch_size_per_gpu": 2}} | train}
    data, watch = Samples(64, x, x), _Watch()
    EpochBasedTrainer(cfg=cfg, train_dataset=data, callbacks=watch, work_dir=folder, device="cpu").train()
    return watch


def _tower(folder: Path, layers: int, width: int, train: dict[str, Any]) -> list[tuple[int, int]]:
    """Each rank's bytes for building, and between the passes. Code that is loaded on first use does not count."""
    small = {key: value for key, value in train.items() if key in ("parallel", "precision")}
    _watched(folder / "small", {"type": Tower, "layers": 2, "width": 8}, torch.randn(64, 8), **small)
    model, train = {"type": Tower, "layers": layers, "width": width}, dict(train)
    watch = _watched(train.pop("work_dir", folder / "run"), model, torch.randn(64, width), **train)
    dist.all_gather_object(found := [(0, 0)] * dist.get_world_size(), (watch.building, watch.held))
    return found


def _activations(folder: Path, width: int, recomputed: bool) -> int:
    def model() -> nn.Module:
        return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0) for _ in range(_LAYERS)))

    x = torch.randn(64, 512, width)
    return _watched(folder, {"type": model}, x, activation_checkpointing=recomputed).held


def measure(setting: Setting) -> Iterator[Row]:
    if sys.platform != "linux":
        yield Row("Extra memory is measured on Linux alone", None)
        return
    from safetensors.torch import save_file

    layers, width = setting.sizes.layers, 2 * setting.sizes.width
    layer, files = width * (width + 1), setting.folder.absolute()
    save_file(Tower(layers, width).state_dict(), files / "model.safetensors")

    def on_fsdp(parallel: dict[str, str], **train: Any) -> list[tuple[int, int]]:
        return on_ranks(setting, _RANKS, _tower, layers, width, {"parallel": {"type": "fsdp", **parallel}, **train})

    def building(label: str, sizes: list[tuple[int, int]], target: float | None) -> Row:
        peak = max(size for size, _ in sizes)
        return Row(label, Estimate.once(peak / (4 * layers * layer)), megabytes(peak), target)

    saving = {"work_dir": files / "saved", "checkpoint": {"period": {"by_epoch": False, "interval": 2}}}
    first, deferred = on_fsdp({}, **saving), {"build": "deferred"}
    yield building(f"Building on {_RANKS} ranks, in whole models: rank 0", first[:1], None)
    yield building("the others", first[1:], 0.5)
    yield building("deferred, at a resume: any rank", on_fsdp(deferred, **saving, max_iters=3), 0.5)
    yield building("deferred, from safetensors: any rank", on_fsdp(deferred, load_from=str(files)), 0.5)
    for label, parallel, target in [("autocast alone", {}, None), ("param_dtype", {"param_dtype": "bf16"}, 2)]:
        held = max(size for _, size in on_fsdp(parallel, precision="bf16"))
        label = f"Held between the passes, in layers of {layers}: {label}"
        yield Row(label, Estimate.once(held / (2 * layer)), megabytes(held), target)
    plain, ours = (on_ranks(setting, 1, _activations, setting.sizes.model_width, each) for each in (False, True))
    yield Row(f"Activations of {_LAYERS} transformer layers", None, megabytes(plain))
    yield Row("with activation_checkpointing", Estimate.once(ours / plain), megabytes(ours), 0.25)
