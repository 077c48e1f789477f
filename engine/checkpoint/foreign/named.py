"""State dicts under names that the user chose: Ignite's files, VirTex's, and those of hand-written loops."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch

from .layout import ForeignCheckpoint, count_updates, is_optimizer, is_weights, optimizers_in, pair_schedulers

_MODEL_NAMES = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module", "weights")
_BATCH_NAMES = ("iteration", "iter")
_UPDATE_NAMES = ("global_step", "step", "iter_num", "steps", "global_steps", "train_steps", "num_updates")
_COUNT_NAMES = (*_BATCH_NAMES, *_UPDATE_NAMES, "iterations", "iters", "n_iter", "niter", "num_iter")
_AVERAGE = re.compile(r"(?:^|_)ema(?:_|$)", re.IGNORECASE)


def read(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """The names say little, so each object is known by its shape."""
    modules = {key: value for key, value in content.items() if is_weights(value)}
    if not modules:
        return None
    averages = [key for key in modules if _AVERAGE.search(str(key))]
    largest = max(
        [key for key in modules if key not in averages] or modules,
        key=lambda key: sum(getattr(value, "nbytes", 0) for value in modules[key].values()),
    )
    model_name = next((key for key in _MODEL_NAMES if key in modules), largest)
    found = ForeignCheckpoint("named objects", modules[model_name], model_name=model_name)
    schedulers, scalers, engines = {}, [], []
    for key, value in content.items():
        if is_optimizer(value):
            found.optimizers[key] = value
        elif isinstance(value, list) and value and all(map(is_optimizer, value)):
            found.optimizers |= optimizers_in(value)
        elif not isinstance(value, dict) or key == model_name:
            found.ignored += [] if key in (model_name, "epoch", *_COUNT_NAMES) or value is None else [str(key)]
        elif "event_index" in value:
            # Ignite's own schedulers set the rate when an iteration starts.
            schedulers[key] = value.get("lr_scheduler") or {"last_epoch": value["event_index"]}
            found.stale_rate = True
        elif "last_epoch" in value:
            schedulers[key] = value
        elif {"scale", "growth_factor"} <= value.keys():
            scalers.append(value)
        elif {"epoch_length", "iteration"} <= value.keys():
            engines.append(value)
        else:
            found.objects[key] = value
    if len(averages := [key for key in averages if key != model_name]) == 1:
        found.averages = {averages[0]: modules[averages[0]]}
    pair_schedulers(found, list(schedulers.values()))
    if len(schedulers) > 1:
        found.schedulers |= schedulers  # A manager looks for them by the user's names.
    if scalers:
        paired = scalers if len(scalers) == len(found.optimizers) else scalers[:1] * len(found.optimizers)
        found.scalers = dict(zip(found.optimizers, paired, strict=True))
    if engines:
        _read_ignite_position(found, max(engines, key=lambda engine: engine["iteration"]))
    else:
        _read_position(found, content)
    return found


def _read_ignite_position(found: ForeignCheckpoint, engine: dict[str, Any]) -> None:
    found.format, found.iter = "Ignite", engine["iteration"]
    if engine["epoch_length"]:
        found.epoch, found.inner_iter = divmod(engine["iteration"], engine["epoch_length"])


def _read_position(found: ForeignCheckpoint, content: dict[str, Any]) -> None:
    counts = {key: int(value) for key, value in content.items() if _is_count(value)}
    if name := next((key for key in _COUNT_NAMES if key in counts), None):
        found.iter = counts[name]
        # An optimizer that counts its steps settles it. Under fp16 it skips a few.
        steps = max((count_updates({"": each}) or 0 for each in found.optimizers.values()), default=0)
        found.iter_counts_updates = (
            counts[name] < (1.1 if name in _BATCH_NAMES else 1.5) * steps if steps else name in _UPDATE_NAMES
        )
    # Whether `epoch` counts from 0 or from 1 is anyone's guess, so it is the last resort.
    if found.iter is None and "epoch" in counts and found.optimizers and count_updates(found.optimizers) is None:
        found.epoch, found.inner_iter = counts["epoch"] + 1, 0
        found.lacks.append(f"whether its epoch {counts['epoch']} counts from 0, as is assumed")


def _is_count(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.generic)) and not value.ndim:
        value = value.item()
    return type(value) is int and value >= 0
