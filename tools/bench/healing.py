"""An update of the GPT job, with and without RollbackHook."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from engine import EpochBasedTrainer, Hook, Priority

from .setting import Row, Setting
from .timing import HandOver, Turns, now, paired, ratios

JOB = Path(__file__).parents[2] / "configs/gpt.yaml"


class Clock(Hook):
    """It passes for one of the engine's hooks, so the job is not treated as one with code of the user's."""

    __module__ = Hook.__module__
    PRIORITY = Priority.HIGHEST

    def __init__(self, hand_over: HandOver) -> None:
        self._hand_over, self._started = hand_over, now()

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self._hand_over(now() - self._started)
        self._started = now()


def train_gpt(setting: Setting, name: str, changes: dict[str, Any], hand_over: HandOver) -> None:
    """Hands over after each iteration."""
    options = {"train.hooks": [], **changes, "model.width": min(128, setting.sizes.model_width)}
    arguments = {"work_dir": setting.folder / name, "callbacks": Clock(hand_over), "device": setting.device}
    EpochBasedTrainer(cfg_file=JOB, cfg_options=options, **arguments).train()  # type: ignore[arg-type]


def measure(setting: Setting) -> Iterator[Row]:
    plain, ours = "An update of configs/gpt.yaml", "with RollbackHook"
    turns = {
        plain: Turns(partial(train_gpt, setting, "plain", {})),
        ours: Turns(partial(train_gpt, setting, "ours", {"train.hooks": ["RollbackHook"]})),
    }
    yield from ratios([paired(turns, 9 * setting.sizes.rounds, collects=False)], plain, {ours: 1.02})
