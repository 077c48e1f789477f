"""Distillation (Hinton et al., 2015): a `CausalLM` learns a teacher's distribution over each scored token."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn import functional

from engine import TRAINERS, EpochBasedTrainer


@TRAINERS.register_module()
class DistillTrainer(EpochBasedTrainer):
    """The frozen model `teacher` must have the student's vocabulary."""

    def train_step(self, model: nn.Module, inputs: Any) -> Any:
        student = model(**inputs, returns="logits").log_softmax(1)
        teacher = self.frozen_models["teacher"](**inputs, returns="logits").log_softmax(1)
        loss = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return {"loss": loss, "loss_weight": len(student)}  # It is a mean over the scored tokens.
