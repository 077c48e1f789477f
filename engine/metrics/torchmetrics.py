"""Gives a torchmetrics object the interface of our metrics."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .builtin import is_text, predictions_of, targets_of
from .task import TARGET_KEYS

States = list[dict[str, Any]]


class TorchMetric:
    """Wraps anything with `update` and `compute`, and moves it to `device`.

    Its value is reported under `name`, or else under its class's name in snake case. torchmetrics would merge the ranks
    by itself, but aborts the process if one of them has had no batch. So its `states` are gathered with the other
    metrics, and merged by `take_states`.
    """

    def __init__(self, metric: Any, name: str | None, device: torch.device) -> None:
        self.metric = metric.to(device)
        kind = re.sub("^(Binary|Multiclass|Multilabel)", "", type(metric).__name__)
        self.name = name or re.sub("(?<=[a-z0-9])(?=[A-Z][a-z])", "_", kind).lower()

    @property
    def merges_itself(self) -> bool:
        """Whether the object is not from torchmetrics, and so must merge the ranks in its own `compute`."""
        return not self._members()

    def add(self, outputs: Any, inputs: Any) -> None:
        """Text is scored against the text in the outputs if they have any, since the batch's labels may be tokens."""
        predictions = predictions_of(outputs)
        has_references = is_text(predictions) and isinstance(outputs, Mapping) and outputs.keys() & set(TARGET_KEYS)
        self.metric.update(predictions, targets_of(outputs if has_references else inputs))

    def states(self) -> States:
        """What this rank's batches have added, for each metric inside."""
        return [dict(member.metric_state) for member in self._members()]

    def take_states(self, ranks: list[States]) -> None:
        """Become the metric of all these ranks' batches, by the reductions that it declares."""
        for member, states in zip(self._members(), zip(*ranks, strict=True), strict=True):
            for name, reduce in member._reductions.items():  # noqa: SLF001, RUF100
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    setattr(member, name, [item for value in values for item in value])
                elif reduce is sys.modules["torchmetrics.utilities.data"].dim_zero_cat:
                    setattr(member, name, reduce(values))
                else:
                    setattr(member, name, torch.stack(values) if reduce is None else reduce(torch.stack(values)))
            member.distributed_available_fn = lambda: False

    def evaluate(self) -> dict[str, Any]:
        value = self.metric.compute()
        return dict(value) if isinstance(value, Mapping) else {self.name: value}

    def _members(self) -> list[Any]:
        """The metrics that have state: itself, or those in a collection or a wrapper."""
        library = sys.modules.get("torchmetrics")
        if library is None or not isinstance(self.metric, torch.nn.Module):
            return []
        return [module for module in self.metric.modules() if isinstance(module, library.Metric)]
