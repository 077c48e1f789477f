"""The model. It returns logits, and the config names the loss."""

import torch
from torch import nn

from engine import MODELS


@MODELS.register_module()
class SpiralNet(nn.Module):
    """Gives the logits of a point's class. The config's `loss` compares them with the labels."""

    def __init__(self, width: int = 64, classes: int = 3, dropout: float = 0.1) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, classes))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.body(points))
        return logits
