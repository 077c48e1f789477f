"""How long a save holds up training, and how long it takes until it is on the disk."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from engine import EpochBasedTrainer, Hook, Priority

from . import formats
from .setting import Row, Setting
from .timing import Rounds, duration, interleaved, now, ratios, timed
from .workloads import BATCH, Samples, State, Tower, trainer_for

_COPY = "one copy in memory"


class _Pauses(Hook):
    """Times a trainer that saves after every step, and lets the other contenders take their turn in between.

    The training thread can be held in two places: between the iterations, and between the next backward pass
    and its update. Both whole gaps count, with whatever else the loop does in them.
    """

    PRIORITY = Priority.LOWEST

    def __init__(self, label: str, rounds: Rounds) -> None:
        self._samples, self._rounds = rounds.samples[label], rounds
        self._since = self._between = 0.0

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self._between = now() - self._since

    def after_backward(self, parameter: torch.Tensor) -> None:
        self._since = now()

    def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        if trainer.iter:
            self._samples.append(self._between + now() - self._since)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        trainer.checkpoints.wait()
        if not self.is_last_iter(trainer):
            self._rounds.run_one()
        self._since = now()


def _train(setting: Setting, state: State, label: str, rounds: Rounds, batch: int, async_save: bool | str) -> None:
    steps, hook = setting.sizes.rounds + 2, _Pauses(label, rounds)
    next(state.model.parameters()).register_post_accumulate_grad_hook(hook.after_backward)  # The last to get one.
    data = Samples(batch * (steps + 1), torch.randn(1024, setting.sizes.width))
    checkpoint = {"period": {"by_epoch": False, "max_checkpoint_num": 1}, "async_save": async_save}
    trainer_for(
        state.model,
        data,
        setting.folder / "trainer",
        setting.device,
        optimizer=state.optimizer,
        batch=batch,
        hooks=[hook],
        max_iters=steps,
        checkpoint=checkpoint,
    ).train()


def _state(setting: Setting) -> State:
    return State.of(Tower(setting.sizes.layers, setting.sizes.width), setting.device)


def measure_pause(setting: Setting) -> Iterator[Row]:
    state, trainer, manager = _state(setting), "engine, in the trainer", "engine, in CheckpointManager.step"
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
    rounds = Rounds({name: saver.pause for name, saver in savers.items()})
    _train(setting, state, trainer, rounds, BATCH, True)
    savers[manager].close()
    medians, first = rounds.medians(), rounds.samples[trainer][0]
    yield from ratios(medians, baseline, {trainer: 1.2, manager: 1.2})
    yield Row("engine, a run's first save (one sample)", first / medians[baseline], duration(first))


def measure_overlap(setting: Setting) -> Iterator[Row]:
    state, baseline = _state(setting), f"Pause with overlap: {_COPY}"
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
    label, rounds = f"engine, beside a forward and backward of {duration(seconds)}", Rounds({baseline: copy.pause})
    _train(setting, state, label, rounds, batch, "overlap")
    return ratios(rounds.medians(), baseline, {label: 0.3})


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
    savers = formats.build(kinds, _state(setting), setting.folder)
    medians = interleaved({name: saver.until_durable for name, saver in savers.items()}, setting.sizes.rounds)
    for saver in savers.values():
        saver.close()
    return ratios(medians, baseline, dict.fromkeys(ours, 1.2))
