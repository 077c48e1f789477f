"""Faults for a run to heal, and what must be the same of it afterwards."""

import json
import os
import signal
from pathlib import Path

import torch
from global_jobs import bits_of
from jobs import Points, make, manifest, rows, saved

from engine import Hook, Priority
from engine.wrappers import local

HEAL = {"type": "RollbackHook", "back": 5}


class Spoil(Hook):
    """A fault of the data, which returns: the iterations `at` have NaN in their batch, or their loss times `factor`."""

    def __init__(self, at, factor=None, rank=None):
        self.at, self.factor, self.rank = at, factor, rank

    def _is_due(self, trainer):
        return trainer.iter + 1 in self.at and self.rank in (None, trainer.world.rank)

    def before_micro_batch(self, trainer):
        if self._is_due(trainer) and self.factor is None:
            trainer.data_batch = [trainer.data_batch[0] * torch.nan, trainer.data_batch[1]]

    def after_micro_batch(self, trainer):
        if self._is_due(trainer) and self.factor is not None:
            trainer.train_outputs["loss"] = trainer.train_outputs["loss"] * self.factor


def is_first_time(marker):
    """Also across processes."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Flip(Hook):
    """A fault of the machine, which comes once: after iteration `at`, a tensor is `factor` times what it was."""

    PRIORITY = Priority.LOWEST

    def __init__(self, at, factor=1e6, name="head.weight"):
        self.at, self.factor, self.tensor = at, factor, name

    def after_train_iter(self, trainer):
        if trainer.iter + 1 == self.at and is_first_time(f"{trainer.work_dir}.flipped{self.at}.{trainer.world.rank}"):
            model = trainer.unwrap_module(trainer.model)
            local(model.state_dict()[self.tensor]).mul_(float(self.factor))


class Flawed(Points):
    """`bad` samples always raise, `flaky` ones the first time, and `deadly` ones kill their process `lives` times."""

    def __init__(self, size=40, augment=True, bad=(), flaky=(), deadly=(), lives=1):
        super().__init__(size, augment)
        self.bad, self.flaky, self.deadly, self.lives, self.folder = bad, flaky, deadly, lives, os.getcwd()

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index in self.bad or (index in self.flaky and is_first_time(f"{self.folder}/flaky{index}")):
            raise OSError("broken data stream")
        if index in self.deadly and any(is_first_time(f"{self.folder}/died{index}.{n}") for n in range(self.lives)):
            os.kill(os.getpid(), signal.SIGKILL)
        return sample


def incidents(folder, *kinds):
    path = Path(folder, "incidents.jsonl")
    found = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return [each for each in found if not kinds or each["kind"] in kinds]


def kinds_of(folder):
    return [each["kind"] for each in incidents(folder)]


def assert_same_end(actual, expected):
    """The rows, and all of the last checkpoint: weights, optimizers, hooks, data position, logged means and RNG."""
    assert repr(rows(actual)) == repr(rows(expected))
    last = max(saved(expected), key=lambda name: (manifest(Path(expected, name))["iter"], "rollback" not in name))
    ours, theirs = (bits_of(Path(folder, last)) for folder in (actual, expected))
    assert not [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key) and key != "format"]


def heal(folder, faults, options=None, **hook):
    """Returns the skipped iterations."""
    hooks = [*(options or {}).get("train.hooks", ()), *faults, HEAL | hook]
    return make(folder, options={**(options or {}), "train.hooks": hooks}).train(resume=True).skipped_iters


def calm(folder, skips, options=None):
    return make(folder, options={**(options or {}), "train.skip_iters": skips}).train(resume=True).skipped_iters


def spoil(*at, **options):
    return {"type": "faults.Spoil", "at": list(at), **options}


def flip(at, **options):
    return {"type": "faults.Flip", "at": at, **options}
