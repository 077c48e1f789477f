"""A five-layer convolutional net for Fashion-MNIST (H. Xiao, K. Rasul, R. Vollgraf; Zalando, MIT licence)."""

from __future__ import annotations

import gzip
import random
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from engine import DATASETS, MODELS, ConfigError

HOW_TO_GET = (
    "Run `apt-get install dataset-fashion-mnist`, or put the four files of "
    "https://github.com/zalandoresearch/fashion-mnist in a folder, and name it: "
    "--set dataset.train.folder=FOLDER --set dataset.val.folder=FOLDER --set dataset.test.folder=FOLDER"
)


def read_idx(folder: Path, name: str) -> np.ndarray:
    """An array of bytes in MNIST's format, from `name.gz` or the unpacked file."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        raise ConfigError(f"Fashion-MNIST is not in {folder}: there is no {name}.gz. {HOW_TO_GET}")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, zlib.error, ValueError, IndexError) as error:
        raise ConfigError(f"can't read {path} ({error}). {HOW_TO_GET}") from None


@DATASETS.register_module()
class FashionMNIST(Dataset[tuple[np.ndarray, int]]):
    """`val` is the last twelfth of the 60,000 training images, and `train` is the rest. `test` is the test set."""

    def __init__(
        self,
        split: Literal["train", "val", "test"],
        folder: str = "/usr/share/datasets/fashion-mnist",
        augment: bool = False,
    ) -> None:
        root, stem = Path(folder).expanduser(), "t10k" if split == "test" else "train"
        images, labels = read_idx(root, f"{stem}-images-idx3-ubyte"), read_idx(root, f"{stem}-labels-idx1-ubyte")
        border = len(labels) * 11 // 12
        part = {"train": slice(border), "val": slice(border, None), "test": slice(None)}[split]
        self.images = np.pad(images[part], ((0, 0), (1, 1), (1, 1)))
        self.labels = labels[part].tolist()
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        # The engine seeds `random` for each batch, so a resume repeats these draws with any number of workers.
        top, left = (random.randrange(3), random.randrange(3)) if self.augment else (1, 1)
        image = self.images[index, None, top : top + 28, left : left + 28]
        if self.augment and random.random() < 0.5:
            image = image[..., ::-1]
        return image.astype(np.float32) / 128 - 0.5, self.labels[index]


def block(inputs: int, outputs: int, pool: bool) -> nn.Module:
    # Pooling first leaves a quarter of the work to the norm and the activation.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


@MODELS.register_module()
class FashionNet(nn.Sequential):
    def __init__(self, width: int = 32, dropout: float = 0.2) -> None:
        super().__init__(
            block(1, width, pool=True),
            block(width, width, pool=False),
            block(width, 2 * width, pool=True),
            block(2 * width, 2 * width, pool=False),
            block(2 * width, 4 * width, pool=True),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(4 * width * 9, 10),
        )
        self.to(memory_format=torch.channels_last)  # Convolutions and pooling are faster in this layout.
