"""Direct preference optimization (Rafailov et al., 2023) of a `CausalLM`, on a `Chat` of pairs."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn import functional

from engine import TRAINERS, EpochBasedTrainer


@TRAINERS.register_module()
class DPOTrainer(EpochBasedTrainer):
    """`beta` is how firmly the model is held to the frozen model `reference`."""

    def __init__(self, *arguments: Any, beta: float = 0.1, **options: Any) -> None:
        self.beta = beta
        super().__init__(*arguments, **options)

    def train_step(self, model: nn.Module, inputs: Any) -> Any:
        reference = self.frozen_models["reference"]
        chosen, rejected = (
            model(**inputs[side], returns="log_probs") - reference(**inputs[side], returns="log_probs")
            for side in ("chosen", "rejected")
        )
        margin = self.beta * (chosen - rejected)
        return {"loss": -functional.logsigmoid(margin).mean(), "log_vars": {"preferred": (margin > 0).float()}}

    def evaluation_step(self, data: Any) -> Any:
        return self.train_step(self.model, data)
