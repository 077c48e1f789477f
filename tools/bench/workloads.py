"""The models and data that are measured. Every contender gets the same."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

import engine
from engine import EpochBasedTrainer, Hook

BATCH = 8


class Samples(Dataset[tuple[Tensor, Tensor]]):
    """A map-style dataset of any length, which repeats its rows."""

    def __init__(self, length: int, x: Tensor | None = None, y: Tensor | None = None) -> None:
        self.length = length
        self.x = torch.randn(1024, 16) if x is None else x
        self.y = self.x[:, :4].argmax(1) if y is None else y

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.x[index % 1024], self.y[index % 1024]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def trainer_for(
    model: nn.Module,
    data: Dataset[Any],
    folder: Path,
    device: torch.device,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    batch: int = BATCH,
    hooks: Sequence[Hook] = (),
    version: ModuleType = engine,
    **train: Any,
) -> EpochBasedTrainer:
    """Our trainer with its default hooks, and by default with SGD."""
    loader = {"batch_size_per_gpu": batch, "workers_per_gpu": 0, "shuffle": True}
    cfg = {"loss": {"type": "CrossEntropyLoss"}, "train": {"resume": True, "dataloader": loader, **train}}
    optimizers = optimizer or torch.optim.SGD(model.to(device).parameters(), lr=0.01), None
    return version.EpochBasedTrainer(
        model, cfg=cfg, train_dataset=data, optimizers=optimizers, callbacks=hooks, work_dir=folder, device=device
    )


def lightning_module(model: nn.Module) -> Any:
    """The job of `trainer_for` for Lightning, whose notes are turned off."""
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
    return Module()


def hugging_face_trainer(model: nn.Module, data: Dataset[Any], folder: Path, **options: Any) -> Any:
    """The job of `trainer_for` in the Hugging Face Trainer. `options` are further `TrainingArguments`."""
    from transformers import Trainer, TrainingArguments

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.criterion = model, nn.CrossEntropyLoss()

        def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            return {"loss": self.criterion(self.model(x), y)}

    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        lr_scheduler_type="constant",
        max_grad_norm=0,  # No other contender clips.
        remove_unused_columns=False,
        report_to="none",
        **options,
    )
    return Trainer(
        WithLoss(),
        arguments,
        data_collator=lambda samples: dict(zip("xy", default_collate(samples), strict=True)),
        train_dataset=data,
        optimizers=(torch.optim.SGD(model.parameters(), lr=0.01), None),
    )


class Tower(nn.Module):
    """Residual layers, so that a deep stack's gradients don't shrink into slow denormal numbers."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + 0.1 * torch.tanh(layer(x))
        return x


class LanguageModel(nn.Module):
    """A small GPT: four causal transformer layers."""

    LENGTH = 64

    def __init__(self, width: int, vocabulary: int | None = None) -> None:
        super().__init__()
        self.vocabulary = vocabulary or 16 * width
        self.tokens = nn.Embedding(self.vocabulary, width)
        self.places = nn.Parameter(torch.zeros(self.LENGTH, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, self.vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(self.LENGTH, x.device)
        logits: Tensor = self.head(self.layers(self.tokens(x) + self.places, mask, is_causal=True))
        return logits.transpose(1, 2)


@dataclass
class State:
    """A model and its optimizer."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> State:
        """With the moments that AdamW has after a step."""
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4)
        for parameter in model.parameters():
            moments = {"exp_avg": torch.randn_like(parameter), "exp_avg_sq": torch.rand_like(parameter).add_(0.1)}
            optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
        return cls(model, optimizer)

    def nested(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def tensors(self) -> dict[str, Tensor]:
        moments = self.optimizer.state_dict()["state"]
        flat = {f"optimizer.{index}.{key}": value for index, each in moments.items() for key, value in each.items()}
        return {**self.model.state_dict(), **flat}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())
