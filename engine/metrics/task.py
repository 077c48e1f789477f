"""What the config's loss, or the model itself, says about how outputs are scored against labels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..libraries import scoring_of

# The label that does not count, by torch's convention.
IGNORED = -100
# Where a batch that is a mapping has its labels, in order of preference.
TARGET_KEYS = ("labels", "label", "targets", "target", "y")

_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)


class Task:
    """Answers questions about the labels for one model and loss. Where it can't know, the answer is None or False.

    The step and the evaluation ask it how much a batch weighs, and `Accuracy` how to read the outputs.

    Args:
        model: The model. It matters only if it holds a library's model that computes its own loss.
        loss: The config's loss, if there is one. torch's own classification losses are recognized.

    Attributes:
        class_dim: The axis of the outputs on which the loss expects the classes, if it takes classes.
        ignored: The label that the loss leaves out.
        threshold: The output above which a yes-or-no prediction is yes.
        counts_tokens: Whether the loss is a library's own, so that `scored_tokens` may have an answer.
    """

    def __init__(self, model: nn.Module | None = None, loss: Any = None) -> None:
        self._scoring = None if model is None else scoring_of(model)
        # With a loss in the config, the way in which the model would score the labels says nothing.
        self._own_loss = self._scoring if loss is None else None
        self.counts_tokens = self._own_loss is not None
        # A subclass with a `forward` of its own may reshape what it is given.
        forward = getattr(type(loss), "forward", None)
        takes_classes = forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
        self.class_dim = 1 if takes_classes else None
        self.ignored = loss.ignore_index if takes_classes else IGNORED
        self.threshold = 0.5 if forward is nn.BCELoss.forward else 0.0
        self._is_binary = isinstance(loss, _BINARY)
        self._ignores_labels = takes_classes or self.counts_tokens

    @property
    def is_multilabel(self) -> bool:
        """Whether each output is a yes or no of its own."""
        return self._is_binary or (self._scoring is not None and self._scoring.is_multilabel)

    def is_shifted(self, outputs: Any, batch: Any) -> bool:
        """Whether the model has scored each position against the next label, as a causal one does."""
        return self._own_loss is not None and self._own_loss.is_shifted(outputs, batch)

    def scored_tokens(self, outputs: Any, batch: Any) -> torch.Tensor | None:
        """How many labels the model's own loss in `outputs` is the mean of, if they are one per token."""
        return None if self._own_loss is None else self._own_loss.scored_tokens(outputs, batch)

    def may_score_tokens(self, outputs: Any, batch: Any) -> bool:
        """Whether the labels are tokens, but a module of the user's has made the outputs and so hides their count."""
        return self._own_loss is not None and self._own_loss.may_score_tokens(outputs, batch)

    def zero_if_void(self, loss: Any, batch: Any) -> Any:
        """The factor on a batch that gives no weight of its own: 0 if no label counts, which makes `loss` 0/0, else 1.

        On the CPU the labels are looked at only if the loss is NaN. Elsewhere reading the loss would wait for the
        device, so the factor is computed for every batch, as a tensor.
        """
        is_loss = isinstance(loss, torch.Tensor) and not loss.ndim
        if not self._ignores_labels or not is_loss or (loss.is_cpu and not math.isnan(loss.item())):
            return 1
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in TARGET_KEYS if key in batch), None)
        else:
            labels = batch[-1] if isinstance(batch, (list, tuple)) else None
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return 1
        return (labels != self.ignored).any()
