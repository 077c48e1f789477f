"""A small convolutional net for the UCI handwritten digits (E. Alpaydin, C. Kaynak), which scikit-learn ships."""

from __future__ import annotations

import random
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from engine import DATASETS, MODELS
from engine.errors import import_extra


@DATASETS.register_module()
class Digits(Dataset[tuple[torch.Tensor, int]]):
    """1,797 images of 8 by 8 pixels. A fixed fifth of them is the `val` split, and is never trained on."""

    def __init__(self, split: Literal["train", "val"], augment: bool = False) -> None:
        digits = import_extra("sklearn.datasets", "examples").load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        chosen = {"val": order[:360], "train": order[360:]}[split]
        self.images = torch.tensor(digits.images[chosen] / 16, dtype=torch.float32).unsqueeze(1)
        self.labels = digits.target[chosen].tolist()
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index]
        if self.augment:
            if random.random() < 0.5:
                top, left = random.randrange(3), random.randrange(3)
                image = nn.functional.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
            image = image + 0.05 * torch.randn_like(image)
        return image, self.labels[index]


@MODELS.register_module()
class DigitsNet(nn.Sequential):
    def __init__(self, width: int = 32, dropout: float = 0.2) -> None:
        super().__init__(
            nn.Conv2d(1, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, padding=1),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(2 * width * 16, 10),
        )
