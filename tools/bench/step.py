"""A step of a tiny model, in each trainer and in a hand-written loop."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .setting import Row, Setting
from .timing import HandOver, Rounds, Turns, now, paired, ratios
from .workloads import BATCH, Samples, hugging_face_trainer, lightning_module, mlp, trainer_for

_WARM_UP = 10  # Steps before each round's clock starts, which fill the caches again.
Loop = Callable[[nn.Module, Samples, Path, torch.device], None]


class _Clocked(nn.Module):
    """The model holds the clock, so each trainer's whole loop is timed in the same way, and its start-up is not."""

    def __init__(self, steps: int, hand_over: HandOver) -> None:
        super().__init__()
        self.net = mlp()
        self._tick = self._clock(steps, hand_over).__next__

    @staticmethod
    def _clock(steps: int, hand_over: HandOver) -> Iterator[None]:
        while True:
            yield from itertools.repeat(None, _WARM_UP)
            started = now()
            yield from itertools.repeat(None, steps)
            hand_over((now() - started) / steps)

    def forward(self, x: Tensor) -> Any:
        self._tick()
        return self.net.forward(x)  # Not by __call__, so that the wrapper adds no module call to the baseline.


def _by_hand(model: nn.Module, data: Samples, folder: Path, device: torch.device) -> None:
    optimizer, criterion = torch.optim.SGD(model.parameters(), lr=0.01), nn.CrossEntropyLoss()
    moves = device.type != "cpu"
    for x, y in DataLoader(data, BATCH, shuffle=True):
        if moves:
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


def ours(model: nn.Module, data: Samples, folder: Path, device: torch.device, **train: Any) -> None:
    trainer_for(model, data, folder, device, max_epochs=1, **train).train()


def _ignite(model: nn.Module, data: Samples, folder: Path, device: torch.device) -> None:
    from ignite.engine import create_supervised_trainer

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # By default it reads the loss at each step, which only a logger needs.
    options: dict[str, Any] = {"non_blocking": True, "output_transform": lambda *_: None}
    on = None if device.type == "cpu" else device
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), on, **options)
    trainer.run(DataLoader(data, BATCH, shuffle=True), max_epochs=1)


def _lightning(model: nn.Module, data: Samples, folder: Path, device: torch.device) -> None:
    import lightning

    module = lightning_module(model)
    # `barebones` is what its docs advise for measuring overhead.
    trainer = lightning.Trainer(max_epochs=1, accelerator=device.type, devices=1, barebones=True)
    trainer.fit(module, DataLoader(data, BATCH, shuffle=True))


def _hugging_face(model: nn.Module, data: Samples, folder: Path, device: torch.device) -> None:
    hugging_face_trainer(
        model,
        data,
        folder,
        num_train_epochs=1,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=device.type == "cpu",
    ).train()


def compare(setting: Setting, loops: Mapping[str, Loop], seldom: Collection[str] = ()) -> list[Rounds]:
    """The loops take turns of a few hundredths of a second, on one thread."""
    sizes, threads = setting.sizes, torch.get_num_threads()
    data = Samples(BATCH * (_WARM_UP + sizes.steps) * (sizes.step_rounds + 2))

    def run(loop: Loop, hand_over: HandOver) -> None:
        with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
            loop(_Clocked(sizes.steps, hand_over).to(setting.device), data, Path(folder), setting.device)

    def one_pass() -> Rounds:
        turns = {name: Turns(partial(run, loop)) for name, loop in loops.items()}
        return paired(turns, sizes.step_rounds, seldom=seldom, collects=False)

    torch.set_num_threads(1)
    passes = [one_pass() for _ in range(sizes.passes)]
    torch.set_num_threads(threads)
    if f"iter {_WARM_UP}/" not in (setting.folder / "console.log").read_text():
        raise RuntimeError("The trainer's console log was not written, so its step was not measured with it.")
    return passes


def measure(setting: Setting) -> Iterator[Row]:
    baseline, default, silent = "A step: hand-written loop", "engine, default hooks", "engine, logging off"
    loops: dict[str, Loop] = {
        baseline: _by_hand,
        default: ours,
        silent: partial(ours, logging=False, progress=False),
        "the hand-written loop again, as a control": _by_hand,
    }
    others: dict[str, Loop] = {
        "Ignite, logging off": _ignite,
        "Lightning, barebones": _lightning,
        "Hugging Face Trainer, logging off": _hugging_face,
    }
    passes = compare(setting, loops | others if setting.others else loops, seldom=others)
    return ratios(passes, baseline, {default: 1.10, silent: 1.05})
