"""`train --overfit N`: the same few batches again and again, on which a sound model's loss goes to its floor."""

from __future__ import annotations

import contextlib
import copy
import itertools
import signal
import sys
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..builder import build_trainer
from ..config.tree import Config
from ..data.feed import Feed, Item
from ..hooks import EarlyStopHook, Hook, Priority
from ..hooks.checkpoint.saver import SaveHook
from ..trainer import EpochBasedTrainer
from .scratch import confine_config, confine_hooks, scratch_folder, section


class RepeatingFeed:
    """Stands in for a training feed, and gives copies of its first batches in turn.

    Epochs keep their length, so that schedules mean what they did. Of a stream that has none, they have `short_epoch`.
    """

    def __init__(self, feed: Feed, count: int, short_epoch: int | None) -> None:
        self._feed, self._count, self._short_epoch = feed, count, short_epoch
        self.batches: list[tuple[Any, int | None]] = []  # Each with its number of samples.
        self.latest_samples: int | None = None
        self._turns = itertools.count()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._feed, name)

    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        if not self.batches:
            with contextlib.closing(self._feed.train(epoch, self._count, self._count)) as first:
                self.batches = [(copy.deepcopy(batch), self._feed.latest_samples) for batch, _ in first]
        length = min(filter(None, [limit, self._feed.length]), default=self._short_epoch)
        for left in reversed(range(length)) if length else itertools.repeat(None):
            if not self.batches:
                return
            batch, self.latest_samples = self.batches[next(self._turns) % len(self.batches)]
            yield copy.deepcopy(batch), left


@dataclass
class LossWatch(Hook):
    """Keeps the trained loss of the first `count` batches, and of the last."""

    PRIORITY = Priority.LOWEST
    _should_save = False

    count: int
    first: list[torch.Tensor] = field(default_factory=list)
    last: list[torch.Tensor] = field(default_factory=list)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        outputs = trainer.train_outputs
        if losses := [outputs[key].detach() for key in trainer._engine_core.hooks.loss_keys if key in outputs]:
            self.last = [*self.last, sum(losses[1:], losses[0].clone())][-self.count :]
            self.first = self.first if len(self.first) == self.count else self.last


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """By an exception, so that the scratch folder is removed."""
    found = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, found)


def overfit(arguments: Mapping[str, Any], count: int, checkpoint: str | None) -> str | None:
    """Train on the first `count` batches alone, in a scratch folder, from the weights of `checkpoint` if there is one.

    Returns a sentence on how the loss went, on rank 0.
    """

    def change(cfg: Config) -> None:
        confine_config(cfg)
        cfg.train.checkpoint.on_signal = False
        evaluation = section(cfg, "evaluation")
        evaluation.val_iters_per_epoch = min(evaluation.get("val_iters_per_epoch") or count, count)

    with scratch_folder(arguments) as (folder, _), _ending_on_sigterm():
        trainer: EpochBasedTrainer = build_trainer(None, {**arguments, "work_dir": folder, "cfg_modify_fn": change})
        core = trainer._engine_core
        confine_hooks(trainer)
        for hook in trainer.hooks:
            if isinstance(hook, (SaveHook, EarlyStopHook)):  # The validation loss is meant to get worse.
                core.hooks.remove(hook)
        feed = vars(core.state.feeds)["train"] = RepeatingFeed(
            core.state.feeds.train, count, count if trainer.max_epochs else None
        )
        trainer.register_hook(watch := LossWatch(count))
        trainer.train(checkpoint, load_all_state=False)
    means = [sum(map(float, losses)) / len(losses) for losses in (watch.first, watch.last) if losses]
    course = f", and the loss went from {means[0]:.4g} to {means[1]:.4g}" if means else ""
    batches = f"{len(feed.batches)} batch{'es' * (len(feed.batches) != 1)}"
    text = f"Trained {trainer.iter} iterations on {batches}{course}. Nothing was saved."
    return text if trainer.world.is_main else None
