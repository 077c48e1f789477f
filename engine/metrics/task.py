"""What the config's loss, or the model itself, says about how outputs are scored against labels."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.nn import functional

from ..libraries import scoring_of
from ..torch_private import has_compiled_parts
from .counting import LossCounter

# The label that does not count, by torch's convention.
IGNORED = -100
# Where a batch that is a mapping has its labels, in order of preference.
TARGET_KEYS = ("labels", "label", "targets", "target", "y")

_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)
_BINARY_FUNCTIONS = (
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.multilabel_soft_margin_loss,
    functional.soft_margin_loss,
)


class Task:
    """Answers questions about the labels for one model and loss. Where it can't know, the answer is None or False.

    `Accuracy` asks it how to read the outputs, and `Perplexity` what the batch's cross entropies were.

    Args:
        model: The model. It matters only if it holds a library's model that computes its own loss.
        loss: The config's loss, if there is one. torch's own classification losses are recognized.
        is_compiled: Whether the run compiles the model.
        counter: That of the training loss, for a loss that takes its place in evaluations.

    Attributes:
        class_dim: The axis of the outputs on which the loss expects the classes, if it takes classes.
        ignored: The label that the loss leaves out.
        threshold: The output above which a yes-or-no prediction is yes.
        counter: Notes the cross entropies of each batch, and so gives its weight.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        loss: Any = None,
        *,
        is_compiled: bool = False,
        counter: LossCounter | None = None,
    ) -> None:
        self.counter = counter or LossCounter(is_compiled or has_compiled_parts(model) or has_compiled_parts(loss))
        self._scoring = None if model is None else scoring_of(model)
        # With a loss in the config, the way in which the model would score the labels says nothing.
        self._own_loss = self._scoring if loss is None else None
        # A subclass with a `forward` of its own may reshape what it is given.
        forward = getattr(type(loss), "forward", None)
        function = loss.func if isinstance(loss, functools.partial) else None
        takes_classes = forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
        takes_classes |= function in (functional.cross_entropy, functional.nll_loss)
        self.class_dim = 1 if takes_classes else None
        settings = (loss.keywords if function else vars(loss)) if takes_classes else {}
        self.ignored = settings.get("ignore_index", IGNORED)
        self.threshold = 0.5 if forward is nn.BCELoss.forward or function is functional.binary_cross_entropy else 0.0
        self._is_binary = isinstance(loss, _BINARY) or function in _BINARY_FUNCTIONS

    @property
    def is_known(self) -> bool:
        """Whether the loss is one that says how the outputs are to be read."""
        return self.class_dim is not None or self._is_binary

    @property
    def is_multilabel(self) -> bool:
        """Whether each output is a yes or no of its own."""
        return self._is_binary or (self._scoring is not None and self._scoring.is_multilabel)

    def is_shifted(self, outputs: Any, batch: Any) -> bool:
        """Whether the model has scored each position against the next label, as a causal one does."""
        return self._own_loss is not None and self._own_loss.is_shifted(outputs, batch)
