"""The faults of `job.yaml`."""

from __future__ import annotations

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engine import DATASETS, HOOKS, EpochBasedTrainer, Hook

_TOP_OF_EXPONENT = 1 << 30


@DATASETS.register_module()
class TornText:
    """A `ByteText` whose sample `torn` can't be read."""

    def __init__(self, torn: int, **arguments: Any) -> None:
        self._text, self._torn = DATASETS.get("ByteText")(**arguments), torn

    def __len__(self) -> int:
        return len(self._text)

    def __getitem__(self, index: int) -> Any:
        if index == self._torn:
            raise OSError("the record is torn")
        return self._text[index]


@HOOKS.register_module()
@dataclass
class Garbage(Hook):
    """The data of some iterations is random bytes, whenever they are trained."""

    first: int
    last: int

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        if self.first <= trainer.iter + 1 <= self.last:
            trainer.data_batch = {key: torch.randint_like(each, 256) for key, each in trainer.data_batch.items()}


@HOOKS.register_module()
@dataclass
class Mishaps(Hook):
    """What happens to rank 1, by iteration. Each happens once, in whichever process gets there first."""

    plan: dict[int, str]

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        marker = Path(f"{trainer.work_dir}.{trainer.iter + 1}")
        if (what := self.plan.get(trainer.iter + 1)) is None or trainer.world.rank != 1 or marker.exists():
            return
        marker.touch()
        if what == "flip":
            trainer.model.get_parameter("blocks.1.think.3.weight").detach().view(torch.int32)[0, 0] ^= _TOP_OF_EXPONENT
            return
        if what == "damage":
            file = Path(trainer.work_dir, "latest.pth")
            (content := bytearray(file.read_bytes()))[len(content) // 2] ^= 1
            file.write_bytes(content)
        os.kill(os.getpid(), signal.SIGSTOP if what == "stop" else signal.SIGKILL)
