"""A hook by which the benchmark follows a job in other processes. They import this module alone."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

from engine import EpochBasedTrainer, Hook


class Update(NamedTuple):
    time: float  # By `time.monotonic`, which the processes of a machine share.
    pid: int


class Ledger(Hook):
    """Each rank appends a line to `file` after each update."""

    def __init__(self, file: str) -> None:
        self.file = file

    def after_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        with open(self.file, "a") as file:
            file.write(f"{time.monotonic()} {os.getpid()}\n")


def updates_in(file: Path) -> list[Update]:
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [Update(float(moment), int(pid)) for moment, pid in map(str.split, lines)]
