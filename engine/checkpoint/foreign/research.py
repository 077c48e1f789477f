"""The fixed layouts of two research code bases. Both have a config, and neither names itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from .layout import OPTIMIZER, ForeignCheckpoint, count_updates, optimizers_in, others_in, pair_schedulers


def read_pytorchocr(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    if not {"epoch", "global_step", "state_dict", "config", "metrics"} <= content.keys():
        return None
    found = _common("PytorchOCR", content)
    found.iter = content["global_step"]
    # `epoch` counts from 1. `latest.pth` is saved when it is over, and `best.pth` after any evaluation.
    if found.optimizers and not name.startswith("best"):
        found.epoch, found.inner_iter = content["epoch"], 0
    metrics = content["metrics"] or {}
    found.metrics = {key: float(value) for key, value in metrics.items() if isinstance(value, (int, float, np.number))}
    return found


def read_packnet(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    if content.keys() != {"config", "epoch", "state_dict", OPTIMIZER, "scheduler"}:
        return None
    found = _common("PackNet", content)
    # `epoch` counts from 0, and is over. But PackNet saves before it steps its schedule by epoch.
    epoch, updates = content["epoch"], count_updates(found.optimizers)
    if updates and (content["scheduler"] or {}).get("last_epoch") == epoch:
        found.epoch, found.iter, found.epoch_end_pending = epoch, updates, True
    else:
        found.epoch, found.inner_iter = epoch + 1, 0
    return found


def _common(format: str, content: dict[str, Any]) -> ForeignCheckpoint:
    found = ForeignCheckpoint(format, content["state_dict"], optimizers=optimizers_in(content.get(OPTIMIZER)))
    pair_schedulers(found, [content.get("scheduler")])
    found.ignored = others_in(content, "state_dict", OPTIMIZER, "scheduler", "epoch", "global_step", "metrics")
    return found
