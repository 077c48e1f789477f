"""Builds the metrics that the config lists."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import METRICS
from ..builder.arguments import parameters
from ..builder.build import construct, split_spec
from ..config.loading import LoadedConfig
from ..metrics.builtin import Accuracy
from ..metrics.task import Task
from ..metrics.torchmetrics import TorchMetric


def build_metrics(config: LoadedConfig, device: torch.device, ranks: int, task: Task) -> list[Any]:
    metrics = []
    for index, spec in enumerate(config.settings.evaluation.metrics):
        place = config.place / "evaluation" / "metrics" / index
        factory, given = split_spec(spec, METRICS, place)
        name = None if "name" in parameters(factory)[0] else given.pop("name", None)
        metric = construct(factory, given, place)
        if not hasattr(metric, "add") and hasattr(metric, "update") and hasattr(metric, "compute"):
            metric = TorchMetric(metric, name, device)
        elif name is not None:
            raise (place / "name").error("only a torchmetrics class takes a name; ours name their own results.")
        needed = [
            "add",
            "evaluate",
            *(["merge"] if ranks > 1 and not isinstance(metric, TorchMetric) else []),
        ]
        if lacking := [method for method in needed if not hasattr(metric, method)]:
            raise place.error(
                f"{type(metric).__name__} has no method {lacking[0]}. A metric needs {', '.join(needed)}."
            )
        if isinstance(metric, Accuracy):
            metric.use_task(task)
        metrics.append(metric)
    return metrics
