"""Built-in metrics. A metric has `add(outputs, inputs)`, `evaluate()` and, for several ranks, `merge(other)`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..builder import METRICS
from ..errors import ConfigError

IGNORED = -100
_PREDICTIONS = ("logits", "predictions", "preds", "output")
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def predictions_of(outputs: Any) -> torch.Tensor:
    return _pick(outputs, _PREDICTIONS, 0, "the model's outputs")


def targets_of(inputs: Any) -> torch.Tensor:
    return _pick(inputs, TARGET_KEYS, -1, "the batch")


def _pick(value: Any, names: tuple[str, ...], index: int, what: str) -> torch.Tensor:
    if isinstance(value, Mapping):
        for name in names:
            if name in value:
                return torch.as_tensor(value[name])
        raise ConfigError(f"A metric needs one of {', '.join(names)} in {what}. There are: {', '.join(value)}.")
    return torch.as_tensor(value[index] if isinstance(value, (list, tuple)) else value)


@METRICS.register_module("accuracy")
@dataclass
class Accuracy:
    """The share of right classes. Labels of -100 don't count, and a single logit is right above 0."""

    def __post_init__(self) -> None:
        self.right: Any = 0
        self.total: Any = 0

    def add(self, outputs: Any, inputs: Any) -> None:
        scores, labels = predictions_of(outputs), targets_of(inputs)
        if not scores.is_floating_point():
            chosen = scores
        elif scores.numel() == labels.numel() and (scores.ndim == 1 or scores.shape[-1] == 1):
            chosen = scores > 0
        elif scores.shape == labels.shape:
            chosen, labels = scores.argmax(-1), labels.argmax(-1)
        else:
            chosen = scores.argmax(-1 if scores.shape[:-1] == labels.shape else 1)
        if chosen.numel() != labels.numel():
            raise ConfigError(
                f"accuracy: outputs of shape {list(scores.shape)} don't fit labels of {list(labels.shape)}."
            )
        chosen, labels = chosen.reshape(-1), labels.reshape(-1)
        self.right += ((chosen == labels) & (labels != IGNORED)).sum()
        self.total += (labels != IGNORED).sum()

    def merge(self, other: Accuracy) -> None:
        self.right, self.total = int(self.right) + int(other.right), int(self.total) + int(other.total)

    def evaluate(self) -> dict[str, float]:
        return {"accuracy": int(self.right) / int(self.total) if self.total else math.nan}


@METRICS.register_module("perplexity")
@dataclass
class Perplexity:
    """e to the mean loss per token.

    A batch has `loss_weight` tokens, or else as many as its labels other than -100. With `input_ids` of
    the same shape in the batch, the first label of each row does not count if `shifted`, as in a causal
    Hugging Face model.
    """

    shifted: bool = True

    def __post_init__(self) -> None:
        self.loss = 0.0
        self.tokens = 0.0

    def add(self, outputs: Any, inputs: Any) -> None:
        if "loss" not in outputs:
            raise ConfigError("perplexity needs a loss in the model's outputs.")
        if "loss_weight" in outputs:
            tokens = float(outputs["loss_weight"])
        else:
            labels = targets_of(inputs)
            is_causal = self.shifted and isinstance(inputs, Mapping) and "input_ids" in inputs and labels.ndim > 1
            tokens = float(((labels[..., 1:] if is_causal else labels) != IGNORED).sum())
        if tokens:
            self.loss += float(outputs["loss"]) * tokens
            self.tokens += tokens

    def merge(self, other: Perplexity) -> None:
        self.loss, self.tokens = self.loss + other.loss, self.tokens + other.tokens

    def evaluate(self) -> dict[str, float]:
        mean = self.loss / self.tokens if self.tokens else math.nan
        return {"perplexity": math.inf if mean > 700 else math.exp(mean)}


class TorchMetric:
    """Gives a torchmetrics object our interface. It merges the ranks by itself, in `compute`."""

    merges_itself = True

    def __init__(self, metric: Any, name: str | None, device: torch.device) -> None:
        self.metric = metric.to(device)
        kind = re.sub("^(Binary|Multiclass|Multilabel)", "", type(metric).__name__)
        self.name = name or re.sub("(?<=[a-z0-9])(?=[A-Z][a-z])", "_", kind).lower()

    def add(self, outputs: Any, inputs: Any) -> None:
        self.metric.update(predictions_of(outputs), targets_of(inputs))

    def evaluate(self) -> dict[str, Any]:
        value = self.metric.compute()
        return dict(value) if isinstance(value, Mapping) else {self.name: value}
