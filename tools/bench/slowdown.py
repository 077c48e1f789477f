"""Training a small language model that saves every 10 steps, where a writer's thread competes for the cores."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from engine import EpochBasedTrainer, Hook, Priority

from . import formats
from .setting import Row, Setting
from .timing import HandOver, Turns, now, paired, ratios, wait_for_saves
from .workloads import LanguageModel, Samples, State, trainer_for

_INTERVAL = 10


class _Blocks(Hook):
    """A turn is a save, ours or `other`'s or none, and ten steps. It lasts until that save is durable."""

    PRIORITY = Priority.LOWEST

    def __init__(self, hand_over: HandOver, saves: bool, other: formats.Format | None) -> None:
        self._hand_over, self._saves, self._other = hand_over, saves, other
        self._since = 0.0

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if trainer.iter % _INTERVAL:
            return
        if trainer.iter:
            wait_for_saves()
            if self._other:
                self._other.wait()
                self._other.clear()  # On the clock, as our pruning is.
            self._hand_over((now() - self._since) / _INTERVAL)
        self._since = now()
        if self._saves:
            trainer.request_checkpoint(keep=1)
        elif self._other:
            self._other.save()


def measure(setting: Setting) -> Iterator[Row]:
    on_gpu = setting.device.type == "cuda"
    width, batch = setting.sizes.model_width * (4 if on_gpu else 1), 64 if on_gpu else 4
    model = LanguageModel(width)
    state, text = State.of(model, setting.device), torch.randint(model.vocabulary, (1024, LanguageModel.LENGTH + 1))

    def train(async_save: bool | str, other: formats.Format | None, hand_over: HandOver) -> None:
        with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
            trainer_for(
                state.model,
                Samples(batch * 100_000, text[:, :-1], text[:, 1:]),
                Path(folder),
                setting.device,
                optimizer=state.optimizer,
                batch=batch,
                hooks=[_Blocks(hand_over, bool(async_save), other)],
                max_epochs=1,
                checkpoint={"period": False, "async_save": async_save},
            ).train()

    baseline = f"A step of a GPT with {state.nbytes / 1e6:.0f} MB of state: no saves"
    ours = {f"engine, every {_INTERVAL} steps, async_save: {str(mode).lower()}": mode for mode in (True, "overlap")}
    kinds = {"torch.save and fsync": formats.TorchSave, "DCP, async_save with a cached stager": formats.DcpCached}
    others = formats.build(kinds if setting.others else {}, state, setting.folder)
    control = formats.build({"the write alone, as a control": formats.WriteOnly}, state, setting.folder)
    contenders = {name: Turns(partial(train, mode, None)) for name, mode in {baseline: False, **ours}.items()}
    contenders |= {name: Turns(partial(train, False, other)) for name, other in (control | others).items()}
    return ratios([paired(contenders, setting.sizes.step_rounds, seldom=others)], baseline, dict.fromkeys(ours, 1.03))
