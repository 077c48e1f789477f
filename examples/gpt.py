"""A small GPT that reads bytes, and two texts to pretrain it on."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import torch
from torch import nn
from torch.nn import functional

from engine import DATASETS, MODELS

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.think = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(dropout))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        found = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.join(found.transpose(1, 2).flatten(2))
        return x + self.think(x)


@MODELS.register_module()
class ByteGPT(nn.Module):
    """Its input and output embeddings are one tensor."""

    def __init__(self, layers: int, width: int, heads: int, length: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(BYTES, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.blocks(self.tokens(input_ids) + self.places.weight[: input_ids.shape[1]])
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


@DATASETS.register_module()
class ByteText:
    """Windows of `length` bytes, with the byte after each as its label. The text's last twentieth is `val`."""

    def __init__(self, text: Literal["opticks", "python"], split: Literal["train", "val"], length: int) -> None:
        if text == "opticks":
            content = Path(__file__).with_name("opticks.txt").read_text("utf-8")
        else:  # The language reference, as `help()` shows it. Some topics have the same text.
            content = "\n".join(dict.fromkeys(topics.values()))
        data = torch.frombuffer(bytearray(content.encode()), dtype=torch.uint8).long()
        border = len(data) * 19 // 20
        self.windows = (data[:border] if split == "train" else data[border:]).unfold(0, length + 1, length)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self.windows[index, :-1], "labels": self.windows[index, 1:]}
