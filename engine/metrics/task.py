"""What the config's loss, or a transformers model, says about how outputs are scored against labels."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

IGNORED = -100


class Task:
    """Answers for one model and loss. Where it can't know, the answer is None or False."""

    def __init__(self, model: nn.Module | None = None, loss: Any = None) -> None:
        self._config = None if model is None else _config_of(model)
        # A subclass with a `forward` of its own may reshape what it is given.
        forward = getattr(type(loss), "forward", None)
        takes_classes = forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
        self.class_dim = 1 if takes_classes else None
        self.ignored = loss.ignore_index if takes_classes else IGNORED
        self.threshold = 0.5 if forward is nn.BCELoss.forward else 0.0
        self._is_binary = isinstance(loss, (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss))
        self.counts_tokens = self._config is not None and loss is None

    @property
    def is_multilabel(self) -> bool:
        # A transformers model sets this at its first batch.
        return self._is_binary or getattr(self._config, "problem_type", None) == "multi_label_classification"

    def is_shifted(self, outputs: Any, batch: Any) -> bool:
        """Whether the model has scored each position against the next label, as a causal one does."""
        if not self.counts_tokens or "CausalLM" not in type(outputs).__name__ or not _has_text(batch):
            return False
        # BART's decoder and its kin leave the shift to the user.
        return not hasattr(self._config, "decoder_layers")

    def scored_tokens(self, outputs: Any, batch: Any) -> torch.Tensor | None:
        """How many labels the loss in a transformers model's `outputs` is the mean of, if they are one per token."""
        if not self.counts_tokens or not _is_model_output(outputs) or not isinstance(batch, Mapping):
            return None
        labels = batch.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or "num_items_in_batch" in batch:
            return None
        logits = outputs.get("logits")
        if self.is_shifted(outputs, batch):
            labels = batch["shift_labels"] if batch.get("shift_labels") is not None else labels[..., 1:]
        elif logits is None or logits.shape[:-1] != labels.shape:
            return None
        is_text = _has_text(batch) or "Seq2SeqLM" in type(outputs).__name__
        return (labels != IGNORED).sum() if is_text else None


def _config_of(model: nn.Module) -> Any:
    """That of the one transformers model in `model`, which may be inside an adapter or a module of the user's."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return None
    found, waiting = [], [model]
    while waiting:
        if isinstance(module := waiting.pop(), library.PreTrainedModel):
            found.append(module.config)
        else:
            waiting += module.children()
    return found[0] if len(found) == 1 else None


def _is_model_output(outputs: Any) -> bool:
    return isinstance(outputs, sys.modules["transformers.utils.generic"].ModelOutput)


def _has_text(batch: Any) -> bool:
    """Whether there is a label for each token of the input. A speech model's labels have a length of their own."""
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), torch.Tensor):
        return False
    inputs = next((batch[key] for key in ("input_ids", "inputs_embeds") if batch.get(key) is not None), None)
    return labels.ndim == 2 and isinstance(inputs, torch.Tensor) and inputs.shape[:2] == labels.shape
