"""What the config's loss, or a transformers model, says about how outputs are scored against labels."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

IGNORED = -100
TARGET_KEYS = ("labels", "label", "targets", "target", "y")

_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)
# The outputs of the transformers models that score each position against the next label.
_SHIFTING = re.compile("CausalLM|DoubleHeads|WithLMHead")


class Task:
    """Answers for one model and loss. Where it can't know, the answer is None or False."""

    def __init__(self, model: nn.Module | None = None, loss: Any = None) -> None:
        self._models = [] if model is None else _transformers_in(model)
        # A subclass with a `forward` of its own may reshape what it is given.
        forward = getattr(type(loss), "forward", None)
        takes_classes = forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
        self.class_dim = 1 if takes_classes else None
        self.ignored = loss.ignore_index if takes_classes else IGNORED
        self.threshold = 0.5 if forward is nn.BCELoss.forward else 0.0
        self._is_binary = isinstance(loss, _BINARY)
        self.counts_tokens = bool(self._models) and loss is None
        self._ignores_labels = takes_classes or self.counts_tokens

    @property
    def is_multilabel(self) -> bool:
        # A transformers model sets this at its first batch.
        kinds = [getattr(model.config, "problem_type", None) for model in self._models]
        return self._is_binary or "multi_label_classification" in kinds

    def is_shifted(self, outputs: Any, batch: Any) -> bool:
        """Whether the model has scored each position against the next label, as a causal one does."""
        # BART's decoder and its kin leave the shift to the user.
        if not self.counts_tokens or not _has_text(batch) or hasattr(self._models[0].config, "decoder_layers"):
            return False
        if _is_model_output(outputs):
            return bool(_SHIFTING.search(type(outputs).__name__))
        # A module of the user's has made the outputs. To a model that generates, its own input is no task unshifted.
        labels, inputs = batch["labels"], batch.get("input_ids")
        is_input = inputs is not None and bool(((labels == inputs) | (labels == IGNORED)).all())
        return is_input and self._models[0].can_generate() and not self._models[0].config.is_encoder_decoder

    def scored_tokens(self, outputs: Any, batch: Any) -> torch.Tensor | None:
        """How many labels the loss in a transformers model's `outputs` is the mean of, if they are one per token."""
        if not self.counts_tokens or not _is_model_output(outputs) or not isinstance(batch, Mapping):
            return None
        labels = batch.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or "num_items_in_batch" in batch:
            return None
        logits = outputs.get("logits")
        if self.is_shifted(outputs, batch):
            if batch.get("shift_labels") is not None:
                labels = batch["shift_labels"]
            elif logits is None or logits.shape[-2] <= labels.shape[-1]:  # Else a learned prompt predicts the first.
                labels = labels[..., 1:]
        elif logits is None or logits.shape[:-1] != labels.shape:
            return None
        is_text = _has_text(batch) or "Seq2SeqLM" in type(outputs).__name__
        return (labels != IGNORED).sum() if is_text else None

    def may_score_tokens(self, outputs: Any, batch: Any) -> bool:
        """Whether the labels are tokens, but a module of the user's has made the outputs and so hides their count."""
        return not _is_model_output(outputs) and _has_text(batch)

    def zero_if_void(self, loss: Any, batch: Any) -> Any:
        """The factor on a batch that has no weight. It is 0 if no label counts, which makes the loss 0/0."""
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


def _transformers_in(model: nn.Module) -> list[Any]:
    """Its transformers models, which may be inside an adapter or a module of the user's. Frozen ones come last."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return []
    found, waiting = [], [model]
    while waiting:
        if isinstance(module := waiting.pop(0), library.PreTrainedModel):
            found.append(module)
        else:
            waiting += module.children()
    return sorted(found, key=lambda each: not any(parameter.requires_grad for parameter in each.parameters()))


def _is_model_output(outputs: Any) -> bool:
    return isinstance(outputs, sys.modules["transformers.utils.generic"].ModelOutput)


def _has_text(batch: Any) -> bool:
    """Whether there is a label for each token of the input. A speech model's labels have a length of their own."""
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), torch.Tensor):
        return False
    inputs = next((batch[key] for key in ("input_ids", "inputs_embeds") if batch.get(key) is not None), None)
    return labels.ndim >= 2 and isinstance(inputs, torch.Tensor) and inputs.shape[: labels.ndim] == labels.shape
