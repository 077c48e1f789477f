"""Folders of runs that have got far, made in seconds: real training at both ends, and copies in between."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch

from engine import EpochBasedTrainer, Hook
from engine.checkpoint.format.manifest import SUFFIX, parse_manifest
from engine.storage.location import Location

from .workloads import BATCH, Samples, mlp, trainer_for

AHEAD = 100  # The batches of the epoch that are still to come.


class _Leaping(Samples):
    """Counts a huge batch as read, and returns a small one."""

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices[:BATCH]]


class _Leap(Hook):
    def __init__(self, iterations: int) -> None:
        self.iterations = iterations

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        trainer.iter = trainer.inner_iter = self.iterations - 1
        trainer.updates = self.iterations


def trainer_in(folder: Path, device: torch.device, iteration: int, limit: int, *hooks: Hook) -> EpochBasedTrainer:
    """The job of a run that `make` has brought to `iteration`."""
    data, period = Samples(BATCH * (iteration + AHEAD)), {"by_epoch": False, "interval": 10}
    return trainer_for(mlp(), data, folder, device, hooks=hooks, max_iters=limit, checkpoint={"period": period})


def make(folder: Path, device: torch.device, iteration: int, checkpoints: int = 1) -> None:
    """A run inside its first epoch, with the data position and the logs of `iteration` steps."""
    if leap := iteration - 10:
        data = _Leaping(BATCH * (iteration + AHEAD))
        trainer_for(mlp(), data, folder, device, batch=BATCH * leap, hooks=[_Leap(leap)], max_iters=leap).train()
    trainer_in(folder, device, iteration, iteration).train()
    for file in folder.glob(f"iter_{leap}[._]*"):
        file.unlink()

    row = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    with (folder / "metrics.jsonl").open("w") as rows:
        rows.writelines(json.dumps({**row, "iter": done}) + "\n" for done in range(10, iteration + 1, 10))
    line = next(line for line in (folder / "train.log").read_text().splitlines(keepends=True) if " loss " in line)
    (folder / "train.log").write_text(line * (iteration // 10))

    file = folder / f"iter_{iteration}{SUFFIX}"
    last = parse_manifest(file.read_bytes(), Location(str(file)))
    file.write_bytes(last.renamed(last.name, serial=checkpoints).to_bytes())
    for serial in range(1, checkpoints):
        done = iteration * serial // checkpoints
        earlier = last.renamed(f"iter_{done}", serial=serial, iter=done, inner_iter=done, updates=done)
        (folder / (earlier.name + SUFFIX)).write_bytes(earlier.to_bytes())
        for suffix in last.suffixes():
            os.link(folder / (last.name + suffix), folder / (earlier.name + suffix))
