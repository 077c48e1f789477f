"""An update of CLIP with `batch_loss`, against accumulating a loss of each micro-batch. It reads Linux's /proc."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from engine import EpochBasedTrainer, Hook

from .estimate import Estimate
from .healing import Clock
from .memory import forget_what_is_freed, megabytes, resident, restart_peak
from .setting import Row, Setting
from .timing import HandOver, Turns, paired, ratios

_MICRO_BATCHES, _ROWS, _TOKENS = 8, 8, 64


def _clip_loss(images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    logits = 10 * images @ texts.T
    own = torch.arange(len(logits), device=logits.device)
    return (cross_entropy(logits, own) + cross_entropy(logits.T, own)) / 2


class _Towers(nn.Module):
    def __init__(self, width: int, has_loss: bool) -> None:
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, dropout=0, batch_first=True)
        self.image, self.text = nn.Sequential(layer(), layer()), nn.Sequential(layer(), layer())
        self.has_loss = has_loss

    def forward(self, image: torch.Tensor, text: torch.Tensor) -> dict[str, torch.Tensor]:
        rows = {"images": normalize(self.image(image).mean(1)), "texts": normalize(self.text(text).mean(1))}
        return {"loss": _clip_loss(**rows)} if self.has_loss else rows


def _trainer(setting: Setting, name: str, is_whole: bool, *hooks: Hook) -> EpochBasedTrainer:
    width, size = setting.sizes.model_width, _MICRO_BATCHES * _ROWS
    loader = {"batch_size_per_gpu": _ROWS, "global_batch_size": size}
    cfg: dict[str, Any] = {"batch_loss": {"type": _clip_loss}} if is_whole else {}
    cfg["train"] = {"max_updates": 10_000, "optimizer": "AdamW", "dataloader": loader, "checkpoint": False}
    data = list(map(tuple, torch.randn(size, 2, _TOKENS, width)))
    arguments: dict[str, Any] = {"work_dir": setting.folder / name, "callbacks": hooks, "device": setting.device}
    return EpochBasedTrainer(_Towers(width, not is_whole), cfg=cfg, train_dataset=data, **arguments)


def _train(setting: Setting, is_whole: bool, hand_over: HandOver) -> None:
    _trainer(setting, f"timed-{is_whole}", is_whole, Clock(hand_over)).train()


def _rise_in_update(setting: Setting, is_whole: bool) -> int:
    """In a new process, how far the third update raises the memory."""
    sizes = []

    class Watch(Hook):
        _should_save = False

        def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
            sizes.append(restart_peak())

        def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
            sizes[-1] = resident("VmHWM") - sizes[-1]

    forget_what_is_freed()
    with (setting.folder / "console.log").open("a") as sys.stderr:
        trainer = _trainer(setting, f"watched-{is_whole}", is_whole, Watch())
        trainer.max_updates = 3
        trainer.train()
    sys.stderr = sys.__stderr__
    return sizes[-1]


def measure(setting: Setting) -> Iterator[Row]:
    plain, ours = "An update of two towers, with a loss for each micro-batch", "with batch_loss"
    turns = {name: Turns(partial(_train, setting, name == ours)) for name in (plain, ours)}
    yield from ratios([paired(turns, setting.sizes.rounds, collects=False)], plain, {ours: 1.6})
    rises = []
    for is_whole in (True, False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            rises.append(child.submit(_rise_in_update, setting, is_whole).result())
    yield Row("Its memory", Estimate.once(rises[0] / max(rises[1], 1)), " of ".join(map(megabytes, rises)), 1.1)
