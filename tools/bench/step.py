"""A step of a tiny model, in each trainer and in a hand-written loop."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from .setting import Row, Setting
from .timing import interleaved, now, ratios
from .workloads import BATCH, Samples, mlp, trainer_for

_WARM_UP = 30
Loop = Callable[[nn.Module, Samples, Path, torch.device], None]


class _Clocked(nn.Module):
    """The model holds the clock, so each trainer's whole loop is timed in the same way, and its start-up is not."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.net = mlp()
        self.marks: list[float] = []
        self._is_marked = iter([index in (_WARM_UP, _WARM_UP + steps) for index in range(_WARM_UP + steps + 1)])

    def forward(self, x: Tensor) -> Any:
        if next(self._is_marked):
            self.marks.append(now())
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


def _ours(model: nn.Module, data: Samples, folder: Path, device: torch.device, **train: Any) -> None:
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

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.criterion = model, nn.CrossEntropyLoss()

        def training_step(self, batch: list[Tensor], batch_idx: int) -> Any:
            return self.criterion(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # `barebones` is what its docs advise for measuring overhead.
    trainer = lightning.Trainer(max_epochs=1, accelerator=device.type, devices=1, barebones=True)
    trainer.fit(Module(), DataLoader(data, BATCH, shuffle=True))


def _hugging_face(model: nn.Module, data: Samples, folder: Path, device: torch.device) -> None:
    from transformers import Trainer, TrainingArguments

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.criterion = model, nn.CrossEntropyLoss()

        def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            return {"loss": self.criterion(self.model(x), y)}

    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        lr_scheduler_type="constant",
        max_grad_norm=0,  # No other contender clips.
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        use_cpu=device.type == "cpu",
    )
    Trainer(
        WithLoss(),
        arguments,
        data_collator=lambda samples: dict(zip("xy", default_collate(samples), strict=True)),
        train_dataset=data,
        optimizers=(torch.optim.SGD(model.parameters(), lr=0.01), None),
    ).train()


def measure(setting: Setting) -> Iterator[Row]:
    steps = setting.sizes.steps
    data = Samples(BATCH * (_WARM_UP + steps + 1))
    baseline, default, silent = "A step: hand-written loop", "engine, default hooks", "engine, logging off"
    loops: dict[str, Loop] = {baseline: _by_hand, default: _ours, silent: partial(_ours, logging=False, progress=False)}
    if setting.others:
        loops |= {
            "Ignite, logging off": _ignite,
            "Lightning, barebones": _lightning,
            "Hugging Face Trainer, logging off": _hugging_face,
        }

    def per_step(loop: Loop) -> float:
        model = _Clocked(steps).to(setting.device)
        with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
            loop(model, data, Path(folder), setting.device)
        first, last = model.marks
        return (last - first) / steps

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    medians = interleaved({name: partial(per_step, loop) for name, loop in loops.items()}, setting.sizes.step_rounds)
    torch.set_num_threads(threads)
    if f"iter {_WARM_UP}/" not in (setting.folder / "console.log").read_text():
        raise RuntimeError("The trainer's console log was not written, so its step was not measured with it.")
    return ratios(medians, baseline, {default: 1.15, silent: 1.05})
