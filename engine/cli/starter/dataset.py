"""The data: points on interleaved spirals, each labelled with its spiral."""

import math

import torch
from torch.utils.data import Dataset

from engine import DATASETS


@DATASETS.register_module()
class Spirals(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Points on interleaved spirals, one spiral for each class. `jitter` is random augmentation."""

    def __init__(self, size: int, seed: int, classes: int = 3, jitter: float = 0.0) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(size) % classes
        radius = 0.1 + torch.rand(size, generator=generator)
        angle = 5 * radius + 2 * math.pi * self.labels / classes + 0.35 * torch.randn(size, generator=generator)
        self.points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
        self.jitter = jitter

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        # Augment with the global generators. The trainer seeds them for each batch, so a resume draws the same.
        return self.points[index] + self.jitter * torch.randn(2), self.labels[index]
