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
    """What happens to rank 1, by iteration. Each happens once, in whichever process gets there first.

    `damage` spoils the last checkpoint and kills both ranks, since a survivor would save a newer one.
    """

    plan: dict[int, str]

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self.plan.get(trainer.iter + 1) == "damage" and trainer.world.on_main(lambda: self._damage(trainer)):
            trainer.world.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        what = self.plan.get(trainer.iter + 1)
        if what in (None, "damage") or trainer.world.rank != 1 or not _is_first_time(trainer):
            return
        if what == "flip":
            trainer.model.get_parameter("blocks.1.think.3.weight").detach().view(torch.int32)[0, 0] ^= _TOP_OF_EXPONENT
        else:
            os.kill(os.getpid(), signal.SIGSTOP if what == "stop" else signal.SIGKILL)

    def _damage(self, trainer: EpochBasedTrainer) -> bool:
        if not _is_first_time(trainer):
            return False
        file = Path(trainer.work_dir, "latest.pth")
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
        return True


def _is_first_time(trainer: EpochBasedTrainer) -> bool:
    marker = Path(f"{trainer.work_dir}.{trainer.iter + 1}")
    is_first = not marker.exists()
    marker.touch()
    return is_first
