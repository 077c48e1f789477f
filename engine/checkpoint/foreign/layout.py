"""What a reader finds in another trainer's file, and how that becomes our trainer state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

OPTIMIZER = "optimizer"


@dataclass
class ForeignCheckpoint:
    """What another trainer's file holds, in our terms.

    `epoch` counts whole epochs, `iter` batches, and `inner_iter` the batches of the open epoch.
    """

    format: str
    model: dict[str, Any]
    epoch: int | None = None
    iter: int | None = None
    inner_iter: int | None = None
    updates: int | None = None
    optimizers: dict[str, Any] = field(default_factory=dict)
    schedulers: dict[str, Any] = field(default_factory=dict)  # Each under its optimizer's name.
    scalers: dict[str, Any] = field(default_factory=dict)
    hooks: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    raw_weights: dict[str, Any] = field(default_factory=dict)  # Where `model` is a moving average.
    averages: dict[str, Any] = field(default_factory=dict)  # A moving average beside `model`, under its name.
    rng: dict[str, Any] = field(default_factory=dict)
    model_name: str | None = None  # Where the user named the objects.
    epoch_end_pending: bool = False  # If this is an epoch's last batch, a schedule by epoch has yet to step.
    iter_counts_updates: bool = False  # Then it must be multiplied by the batches of a window.
    windows_end_with_epochs: bool = False  # An epoch's last update may have had fewer batches.
    stale_rate: bool = False  # The optimizer has the rate of the last update, not of the next.
    metrics: dict[str, Any] = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # What the file holds and we have no use for.
    warnings: list[str] = field(default_factory=list)

    def counters(self) -> dict[str, int]:
        updates = count_updates(self.optimizers) if self.updates is None else self.updates
        known = {"epoch": self.epoch, "iter": self.iter, "inner_iter": self.inner_iter, "updates": updates}
        return {name: int(value) for name, value in known.items() if value is not None}

    def trainer_state(self) -> dict[str, Any] | None:
        if not (counters := self.counters()) and not self.optimizers and not self.objects:
            return None
        lacks = [
            *([] if self.optimizers else ["the optimizer's state"]),
            *([] if "iter" in counters else ["the count of iterations"]),
            *self.lacks,
        ]
        parts = ("optimizers", "schedulers", "scalers", "hooks", "objects", "raw_weights", "averages", "ignored")
        flags = ("epoch_end_pending", "stale_rate", "iter_counts_updates", "windows_end_with_epochs")
        return {
            **{part: getattr(self, part) for part in (*parts, *flags)},
            "counters": counters,
            "ranks": [{"rng": self.rng} if self.rng else {}],
            "lacks": lacks,
        }


def is_weights(value: Any) -> bool:
    """Whether `value` is a module's state dict. Extra state and quantized layers add entries of other types."""
    return (
        isinstance(value, Mapping)
        and any(isinstance(item, torch.Tensor) for item in value.values())
        and all(
            isinstance(key, str) and (isinstance(item, torch.Tensor) or "_extra_state" in key or "_packed_" in key)
            for key, item in value.items()
        )
    )


def others_in(content: Mapping[Any, Any], *used: str) -> list[str]:
    """The keys of a file that have a value, but for those that a reader has `used`."""
    is_empty = (value is None or (isinstance(value, (dict, list)) and not value) for value in content.values())
    return [str(key) for key, empty in zip(content, is_empty, strict=True) if key not in used and not empty]


def is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("state"), Mapping) and bool(value.get("param_groups"))


def optimizers_in(value: Any) -> dict[str, Any]:
    """By name, from one optimizer's state, a list or a mapping of them, or None."""
    if is_optimizer(value):
        return {OPTIMIZER: value}
    if isinstance(value, (list, tuple)):
        value = {OPTIMIZER if len(value) == 1 else f"{OPTIMIZER}_{index}": each for index, each in enumerate(value)}
    return {name: each for name, each in value.items() if is_optimizer(each)} if isinstance(value, Mapping) else {}


def pair_schedulers(found: ForeignCheckpoint, schedulers: list[Any]) -> None:
    """No format says which optimizer a scheduler drives. Their order does, or else the rate that both hold."""
    schedulers = [state for state in schedulers if isinstance(state, Mapping)]
    names = list(found.optimizers) or [OPTIMIZER]
    rates = {name: [group.get("lr") for group in state["param_groups"]] for name, state in found.optimizers.items()}
    owners = [[name for name in rates if rates[name] == state.get("_last_lr")] for state in schedulers]
    if all(len(each) == 1 for each in owners) and len({each[0] for each in owners}) == len(owners):
        found.schedulers = {each[0]: state for each, state in zip(owners, schedulers, strict=True)}
    elif len(schedulers) == len(names):
        found.schedulers = dict(zip(names, schedulers, strict=True))
    else:
        found.lacks.append("which optimizer each scheduler drives")


def count_updates(optimizers: Mapping[str, Any]) -> int | None:
    """Adam and its kin count their steps."""
    total = 0
    for optimizer in optimizers.values():
        steps = [int(each["step"]) for each in optimizer["state"].values() if isinstance(each, dict) and "step" in each]
        if not steps:
            return None
        total += max(steps)
    return total or None
