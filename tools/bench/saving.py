"""How long a save holds up training, and how long it takes until it is on the disk."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

import engine
from engine import EpochBasedTrainer

from . import formats
from .setting import Row, Setting
from .timing import HandOver, Turns, duration, now, paired, ratios, timed, wait_for_saves
from .workloads import BATCH, Samples, State, Tower, trainer_for

_COPY = "one copy in memory"


def pauses(
    setting: Setting, state: State, *, batch: int = BATCH, async_save: bool | str = True, version: ModuleType = engine
) -> Turns:
    """A trainer that saves after every step. A turn is one save, and lasts until it is durable.

    The training thread can be held in two places: between the iterations, and between the next backward pass
    and its update. Both whole gaps count, with whatever else the loop does in them.
    """

    def train(hand_over: HandOver) -> None:
        class Clock(version.Hook):
            PRIORITY = version.Priority.LOWEST
            since = held = 0.0

            def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
                self.held = now() - self.since

            def after_backward(self, parameter: torch.Tensor) -> None:
                self.since = now()

            def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
                self.held += now() - self.since

            def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
                if trainer.iter:
                    wait_for_saves()
                    hand_over(self.held)
                self.since = now()

        clock, first = Clock(), next(state.model.parameters())  # The last to get its gradient.
        with (
            first.register_post_accumulate_grad_hook(clock.after_backward),
            tempfile.TemporaryDirectory(dir=setting.folder) as folder,
        ):
            trainer_for(
                state.model,
                Samples(batch * 10_000, torch.randn(1024, first.shape[1])),
                Path(folder),
                setting.device,
                optimizer=state.optimizer,
                batch=batch,
                hooks=[clock],
                version=version,
                max_epochs=1,
                checkpoint={"period": {"by_epoch": False, "max_checkpoint_num": 1}, "async_save": async_save},
            ).train()

    return Turns(train)


def large_state(setting: Setting) -> State:
    return State.of(Tower(setting.sizes.layers, setting.sizes.width), setting.device)


def measure_pause(setting: Setting) -> Iterator[Row]:
    state, trainer, manager = large_state(setting), "engine, in the trainer", "engine, in CheckpointManager.step"
    baseline = f"Pause of a save, {state.nbytes / 1e9:.2f} GB: {_COPY}"
    kinds: dict[str, type[formats.Format]] = {baseline: formats.MemoryCopy, manager: formats.Ours}
    if setting.others:
        kinds |= {
            "torch.save": formats.TorchSave,
            "safetensors": formats.Safetensors,
            "Lightning, AsyncCheckpointIO": formats.LightningAsync,
            "DCP, async_save": formats.DcpAsync,
            "DCP, async_save with a cached stager": formats.DcpCached,
        }
    savers = formats.build(kinds, state, setting.folder)
    contenders = {name: saver.pause for name, saver in savers.items()} | {trainer: pauses(setting, state)}
    rounds = paired(contenders, setting.sizes.rounds, seldom=savers.keys() - {baseline, manager})
    savers[manager].close()
    return ratios([rounds], baseline, {trainer: 1.2, manager: 1.2})


def measure_overlap(setting: Setting) -> Iterator[Row]:
    state, baseline = large_state(setting), f"Pause with overlap: {_COPY}"
    copy = formats.MemoryCopy(state, setting.folder / "copy")
    needed = 2 * min(copy.pause() for _ in range(3))

    def passes(batch: int) -> float:
        x = torch.randn(batch, setting.sizes.width, device=setting.device)
        return min(timed(lambda: state.model(x).sum().backward()) for _ in range(2))

    # The target is for a step that is longer than the copy, and which batch gives one depends on the machine.
    batch = BATCH
    while (seconds := passes(batch)) < needed:
        batch *= 2
    state.optimizer.zero_grad()
    label = f"engine, beside a forward and backward of {duration(seconds)}"
    contenders = {baseline: copy.pause, label: pauses(setting, state, batch=batch, async_save="overlap")}
    return ratios([paired(contenders, setting.sizes.few_rounds)], baseline, {label: 0.3})


def measure_durable(setting: Setting) -> Iterator[Row]:
    baseline = "Time until durable: a raw write and fsync"
    ours = {"engine, with checksums": formats.Ours, "engine, with async_save off": formats.OursInForeground}
    kinds: dict[str, type[formats.Format]] = {baseline: formats.RawWrite, **ours}
    if setting.others:
        kinds |= {
            "torch.save and fsync": formats.TorchSave,
            "safetensors and fsync": formats.Safetensors,
            "DCP, save": formats.Dcp,
        }
    savers = formats.build(kinds, large_state(setting), setting.folder)
    contenders = {name: saver.until_durable for name, saver in savers.items()}
    rounds = paired(contenders, setting.sizes.rounds, seldom=savers.keys() - {baseline, *ours})
    for saver in savers.values():
        saver.close()
    return ratios([rounds], baseline, dict.fromkeys(ours, 1.2))
