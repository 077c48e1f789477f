"""The built-in metrics, `accuracy` and `perplexity`.

An evaluation calls a metric's `add(outputs, inputs)` for each batch, and `evaluate()` at the end, which returns values
by name. With several ranks, each fills a metric of its own, and `merge(other)` joins them before that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..builder import METRICS
from ..errors import ConfigError
from .counting import CrossEntropy, exact_sum
from .task import IGNORED, TARGET_KEYS, Task

_PREDICTIONS = ("logits", "predictions", "preds", "output")


def predictions_of(outputs: Any) -> Any:
    """The predictions in a model's outputs: under a usual key, the first of a tuple, or the outputs themselves."""
    return _pick(outputs, _PREDICTIONS, 0, "the model's outputs")


def targets_of(inputs: Any) -> Any:
    """The labels in a batch: under a usual key, the last of a tuple, or the batch itself."""
    return _pick(inputs, TARGET_KEYS, -1, "the batch")


def _pick(value: Any, names: tuple[str, ...], index: int, what: str) -> Any:
    """Text stays as it is, and all else becomes a tensor."""
    if isinstance(value, Mapping):
        name = next((name for name in names if name in value), None)
        if name is None:
            raise ConfigError(f"A metric needs one of {', '.join(names)} in {what}. There are: {', '.join(value)}.")
        value = value[name]
    elif isinstance(value, (list, tuple)):
        value = value[index]
    return list(value) if is_text(value) else torch.as_tensor(value)


def is_text(value: Any) -> bool:
    """Whether it has a text for each sample, or several."""
    return isinstance(value, (list, tuple)) and bool(value) and (isinstance(value[0], str) or is_text(value[0]))


@METRICS.register_module("accuracy")
@dataclass
class Accuracy:
    """The share of right classes. Labels of -100, or the loss's `ignore_index`, don't count.

    A single logit is right above 0.

    Args:
        shifted: Score each position against the next label. By default on for a causal transformers model that computes
            its own loss, and where the labels are the `input_ids`.
        class_dim: The axis of the classes. By default 1 under `CrossEntropyLoss` or `NLLLoss`. Otherwise it is the last
            if the shapes allow that, and else 1.
        multilabel: Each logit is a yes or no of its own. By default on under a binary cross entropy or a soft margin
            loss, and for a transformers model with several labels.
    """

    shifted: bool | None = None
    class_dim: int | None = None
    multilabel: bool | None = None

    def __post_init__(self) -> None:
        if self.multilabel and self.class_dim is not None:
            raise ConfigError("accuracy: with multilabel no class is chosen, so class_dim has no meaning.")
        self.right: Any = 0
        self.total: Any = 0
        self._task = Task()

    def use_task(self, task: Task) -> None:
        """Called at set-up with the run's task, which settles what the arguments leave open."""
        self._task = task

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_task": Task()}  # It goes to the other ranks, which need the counts alone.

    def add(self, outputs: Any, inputs: Any) -> None:
        """Count the right predictions of one batch. Raises ConfigError if its outputs don't fit its labels."""
        scores, labels = predictions_of(outputs), targets_of(inputs)
        if is_text(scores) or is_text(labels):
            raise ConfigError("accuracy compares classes, and not text. Name a metric of torchmetrics.text.")
        is_shifted = self._task.is_shifted(outputs, inputs) if self.shifted is None else self.shifted
        if is_shifted and self.shifted is None and scores.ndim > labels.ndim:
            scores = scores[..., -labels.shape[-1] :, :]  # Prompt tuning puts positions of its own in front.
        chosen, wanted = self._choose(scores, labels)
        if chosen.numel() != wanted.numel():
            raise ConfigError(
                f"accuracy: outputs of shape {list(scores.shape)} don't fit labels of {list(labels.shape)}."
            )
        chosen = chosen.reshape(wanted.shape)
        if is_shifted:
            if wanted.ndim < 2:
                raise ConfigError(f"accuracy: shifted needs rows of labels, found the shape {list(labels.shape)}.")
            chosen, wanted = chosen[..., :-1], wanted[..., 1:]
        counts = (wanted != IGNORED) & (wanted != self._task.ignored)
        self.right += ((chosen == wanted) & counts).sum()
        self.total += counts.sum()

    def _choose(self, scores: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The predicted classes, and the right ones.

        Whole numbers are classes already, and a single score for each label is a yes or no. Otherwise the highest score
        wins, and labels of the scores' own shape are taken for probabilities.
        """
        task = self._task
        axis = self.class_dim
        if not scores.is_floating_point():
            return scores, labels
        is_implied = self.multilabel is None and axis is None and scores.numel() == labels.numel()
        if self.multilabel or (is_implied and task.is_multilabel):
            return scores > task.threshold, torch.where(labels == IGNORED, IGNORED, (labels > 0.5).long())
        if axis is not None and not -scores.ndim <= axis < scores.ndim:
            raise ConfigError(f"accuracy: outputs of shape {list(scores.shape)} have no class_dim {axis}.")
        if axis is None and scores.numel() == labels.numel() and (scores.ndim == 1 or scores.shape[-1] == 1):
            return scores > task.threshold, labels
        if axis is None and task.class_dim and labels.shape in (scores.shape, scores.shape[:1] + scores.shape[2:]):
            axis = task.class_dim
        if scores.shape == labels.shape:
            axis = -1 if axis is None else axis
            return scores.argmax(axis), labels.argmax(axis)
        if axis is None:
            axis = -1 if scores.shape[:-1] == labels.shape else 1
        return scores.argmax(axis), labels

    def merge(self, other: Accuracy) -> None:
        self.right = int(self.right) + int(other.right)
        self.total = int(self.total) + int(other.total)

    def evaluate(self) -> dict[str, float]:
        return {"accuracy": int(self.right) / int(self.total) if self.total else math.nan}


@METRICS.register_module("perplexity")
@dataclass
class Perplexity:
    """e to the mean negative log-likelihood of a token.

    It takes the mean cross entropy in the batch's loss, without label smoothing, class weights or any added term. If
    your step computes that by hand or in a fused kernel, it takes `loss` as the mean over `loss_weight` tokens. Without
    that output, it counts the labels other than -100.

    Args:
        shifted: In that last case, leave out each row's first label if the batch has `input_ids` of the labels' shape,
            as a causal language model does.
    """

    shifted: bool = True

    def __post_init__(self) -> None:
        # An entry for each batch. They are summed exactly at the end, so their order does not matter.
        self.losses: list[float] = []
        self.tokens: list[float] = []
        self._task = Task()

    def use_task(self, task: Task) -> None:
        """Called at set-up with the run's task, which observes each batch's cross entropies."""
        self._task = task

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_task": Task()}  # It goes to the other ranks, which need the sums alone.

    def add(self, outputs: Any, inputs: Any) -> None:
        """Count one batch's tokens. Raises ConfigError if the outputs have no loss."""
        if "loss" not in outputs:
            raise ConfigError("perplexity needs a loss in the model's outputs.")
        noted = self._task.counter.calls or []
        calls = [call for call in noted if not call.is_mean or call.is_part_of(outputs["loss"])]
        call = self._main_call(calls, outputs.get("loss_weight"))
        loss: Any = outputs["loss"] if call is None else call.plain
        counts = {float(each.labels()) for each in calls}
        if call is not None:
            tokens = call.labels()
        elif "loss_weight" in outputs:
            tokens = outputs["loss_weight"]
        elif len(calls) == 1 or (len(counts) == 1 and all(each.is_mean for each in calls)):
            tokens = counts.pop()
        else:
            tokens = self._labels_in(inputs)
        if float(tokens):
            self.losses.append(float(loss) * float(tokens))
            self.tokens.append(float(tokens))

    @staticmethod
    def _main_call(calls: list[CrossEntropy], weight: Any) -> CrossEntropy | None:
        """The cross entropy that scores the tokens, if one is known to. One that is no mean may be masked later."""
        means = [call for call in calls if call.is_mean]
        if len(calls) == 1 and (means or (weight is None and calls[0].is_sum)):
            return calls[0]
        if weight is None:  # A head that classifies whole rows has fewer labels than there are tokens.
            widest = [call for call in means if call.target.numel() == max(each.target.numel() for each in means)]
            return widest[0] if len(widest) == 1 else None
        fitting = [call for call in calls if float(weight) in (float(call.labels()), float(call.count()))]
        if means and not fitting:
            raise ConfigError(
                "perplexity can't take an auxiliary cross entropy out of this loss, since no other scores loss_weight "
                "labels. Set the labels that your mask leaves out to -100."
            )
        return fitting[0] if len(fitting) == 1 else None

    def _labels_in(self, inputs: Any) -> Any:
        labels = targets_of(inputs)
        ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        is_causal = self.shifted and labels.ndim > 1 and getattr(ids, "shape", None) == labels.shape
        return ((labels[..., 1:] if is_causal else labels) != IGNORED).sum()

    def merge(self, other: Perplexity) -> None:
        self.losses += other.losses
        self.tokens += other.tokens

    def evaluate(self) -> dict[str, float]:
        total, tokens = exact_sum(self.losses), exact_sum(self.tokens)
        mean = total / tokens if tokens else math.nan
        return {"perplexity": math.inf if mean > 700 else math.exp(mean)}
