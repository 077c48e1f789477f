"""Training a small language model that saves every 10 steps, where a writer's thread competes for the cores."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from engine import EpochBasedTrainer, Hook, Priority

from . import formats
from .setting import Row, Setting
from .timing import Rounds, now, ratios
from .workloads import LanguageModel, Samples, State, trainer_for

_INTERVAL = 10


class _Blocks(Hook):
    """Contenders take turns in one run. A block is a save and ten steps, and lasts until that save is durable."""

    PRIORITY = Priority.LOWEST

    def __init__(self, baseline: str, ours: str, savers: dict[str, formats.Format]) -> None:
        self.turns = [baseline, ours, *savers]
        self.rounds = Rounds({})
        self._ours, self._savers = ours, savers
        self._turn: str | None = None
        self._since = 0.0

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if trainer.iter % _INTERVAL:
            return
        if self._turn is not None:
            trainer.checkpoints.wait()
            if saver := self._savers.get(self._turn):
                saver.wait()
                saver.clear()  # On the clock, as our pruning is.
            self.rounds.samples[self._turn].append((now() - self._since) / _INTERVAL)
        if self.is_last_iter(trainer):
            return
        self._turn, self._since = self.turns[trainer.iter // _INTERVAL % len(self.turns)], now()
        if self._turn == self._ours:
            trainer.request_checkpoint(keep=1)
        elif self._turn in self._savers:
            self._savers[self._turn].save()


def _run(setting: Setting, async_save: bool | str, others: dict[str, type[formats.Format]]) -> Iterator[Row]:
    on_gpu = setting.device.type == "cuda"
    width, batch = setting.sizes.model_width * (4 if on_gpu else 1), 64 if on_gpu else 4
    model = LanguageModel(width)
    state, folder = State.of(model, setting.device), setting.folder / str(async_save)
    baseline = f"A step of a GPT with {state.nbytes / 1e6:.0f} MB of state: no saves"
    ours = f"engine, every {_INTERVAL} steps, async_save: {str(async_save).lower()}"
    hook = _Blocks(baseline, ours, formats.build(others, state, folder))
    steps = 1 + _INTERVAL * len(hook.turns) * (setting.sizes.few_rounds + 3)
    text = torch.randint(model.vocabulary, (1024, LanguageModel.LENGTH + 1))
    trainer_for(
        state.model,
        Samples(batch * (steps + 1), text[:, :-1], text[:, 1:]),
        folder / "trainer",
        setting.device,
        optimizer=state.optimizer,
        batch=batch,
        hooks=[hook],
        max_iters=steps,
        checkpoint={"period": False, "async_save": async_save},
    ).train()
    return ratios(hook.rounds.medians(), baseline, {})


def measure(setting: Setting) -> Iterator[Row]:
    others = {"torch.save and fsync": formats.TorchSave, "DCP, async_save with a cached stager": formats.DcpCached}
    yield from _run(setting, True, others if setting.others else {})
    yield from _run(setting, "overlap", {})
