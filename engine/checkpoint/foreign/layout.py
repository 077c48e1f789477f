"""How the content of another trainer's file becomes our trainer state, in two steps.

First a reader fills in a `ForeignCheckpoint`, whose `trainer_state` has some counters and objects and nothing of the
loop. That step needs no run, so `convert` can store its result. Then, when a run goes on from it, `complete` works out
the rest, with the help of `position.py`. A `CheckpointManager`'s state takes the second step too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .position import RunShape, position_of

# The name of a run's only optimizer.
OPTIMIZER = "optimizer"


class ForeignCheckpoint:
    """What another trainer's file holds, in our terms. A reader makes one, and sets what its file has.

    Args:
        format: The trainer's name and version, as messages give them.
        model: The model's state dict.
        optimizers: The state of one optimizer, or a list or a mapping of them.
    """

    def __init__(self, format: str, model: dict[str, Any], optimizers: Any = None) -> None:
        self.format = format
        self.model = model
        self.model_name: str | None = None  # Where the user named the objects.
        self.raw_weights: dict[str, Any] = {}  # The trained weights, where `model` is a moving average.
        self.averages: dict[str, Any] = {}  # A moving average beside `model`, under its name.

        # The position. What the file does not say stays None, and `complete` works it out.
        self.epoch: int | None = None  # Whole epochs.
        self.iter: int | None = None  # Batches.
        self.inner_iter: int | None = None  # The batches of the open epoch.
        self.updates: int | None = None
        self.epoch_end_pending = False  # If this is an epoch's last batch, a schedule by epoch has yet to step.
        self.epoch_length: int | None = None  # In the unit of `inner_iter`.
        self.batch_size: int | None = None  # The samples behind each count of `inner_iter`, on all ranks together.
        self.named_epoch: int | None = None  # In place of `epoch`: it may count from 0 or from 1, and may be open.
        self.iter_counts_updates = False
        self.inner_counts_updates = False
        self.counts_both = False  # `iter` and `updates` are the trainer's own counts, so they show its window.

        # State dicts by name. A scheduler or a scaler has its optimizer's name, and a hook that of its class.
        self.optimizers = optimizers_in(optimizers)
        self.schedulers: dict[str, Any] = {}
        self.scalers: dict[str, Any] = {}
        self.hooks: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.rng: dict[str, Any] = {}
        self.stale_rate = False  # The optimizer has the learning rate of the last update, not of the next.

        # What the user is told.
        self.metrics: dict[str, Any] = {}
        self.lacks: list[str] = []  # What an exact resume would need.
        self.ignored: list[str] = []  # What the file holds and we have no use for.
        self.notes: list[str] = []

    def pair_schedulers(self, schedulers: list[Any]) -> None:
        """Give each of these schedulers' states to its optimizer.

        No format says which optimizer a scheduler drives. The learning rates that both hold do, or else their order.
        """
        schedulers = [state for state in schedulers if isinstance(state, Mapping)]
        names = list(self.optimizers) or [OPTIMIZER]
        rates = {name: [group.get("lr") for group in state["param_groups"]] for name, state in self.optimizers.items()}
        owners = [[name for name in rates if rates[name] == state.get("_last_lr")] for state in schedulers]
        if all(len(each) == 1 for each in owners) and len({each[0] for each in owners}) == len(owners):
            self.schedulers = {each[0]: state for each, state in zip(owners, schedulers, strict=True)}
        elif len(schedulers) == len(names):
            self.schedulers = dict(zip(names, schedulers, strict=True))
        else:
            self.lacks.append("which optimizer each scheduler drives")

    def counters(self) -> dict[str, int]:
        """The counters that are known. The optimizers may tell the updates where the file does not."""
        updates = count_updates(self.optimizers) if self.updates is None else self.updates
        known = {"epoch": self.epoch, "iter": self.iter, "inner_iter": self.inner_iter, "updates": updates}
        return {name: int(value) for name, value in known.items() if value is not None}

    def trainer_state(self) -> dict[str, Any] | None:
        """The partial trainer state, or None for weights alone. `convert` stores it, so its keys never change."""
        counters = self.counters()
        if not counters and not self.optimizers and not self.objects:
            return None
        essentials = {"the optimizer's state": self.optimizers, "the count of iterations": "iter" in counters}
        parts = ("optimizers", "schedulers", "scalers", "hooks", "objects", "raw_weights", "averages", "ignored")
        flags = ("epoch_end_pending", "stale_rate", "iter_counts_updates", "inner_counts_updates", "counts_both")
        sizes = ("epoch_length", "batch_size", "named_epoch")
        return {
            **{part: getattr(self, part) for part in (*parts, *flags, *sizes)},
            "counters": counters,
            "steps": self.updates or most_steps(self.optimizers),
            "ranks": [{"rng": self.rng} if self.rng else {}],
            "lacks": [what for what, is_there in essentials.items() if not is_there] + self.lacks,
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
    others = {key: value for key, value in content.items() if key not in used and value is not None}
    return [str(key) for key, value in others.items() if not isinstance(value, (dict, list)) or value]


def is_optimizer(value: Any) -> bool:
    """Whether `value` is an optimizer's state dict, in torch's layout."""
    return isinstance(value, Mapping) and isinstance(value.get("state"), Mapping) and bool(value.get("param_groups"))


def optimizers_in(value: Any) -> dict[str, Any]:
    """Optimizers' states by name, from one such state, a list or a mapping of them, or None."""
    if is_optimizer(value):
        return {OPTIMIZER: value}
    if isinstance(value, (list, tuple)):
        value = {OPTIMIZER if len(value) == 1 else f"{OPTIMIZER}_{index}": each for index, each in enumerate(value)}
    return {name: each for name, each in value.items() if is_optimizer(each)} if isinstance(value, Mapping) else {}


def count_updates(optimizers: Mapping[str, Any]) -> int | None:
    """The sum of the optimizers' steps, which Adam and its kin count in their state. None if one of them does not."""
    total = 0
    for optimizer in optimizers.values():
        steps = [int(each["step"]) for each in optimizer["state"].values() if isinstance(each, dict) and "step" in each]
        if not steps:
            return None
        total += max(steps)
    return total or None


def most_steps(optimizers: Mapping[str, Any]) -> int:
    """The steps of the optimizer that has counted the most, or 0 if none counts them."""
    return max((count_updates({"": each}) or 0 for each in optimizers.values()), default=0)


def complete(state: Mapping[str, Any], shape: RunShape) -> dict[str, Any]:
    """Give the `state` that a manager or another trainer has saved the layout of a trainer's own.

    What follows from its counters and from `shape` is filled in. The rest stays absent, so that a restore leaves it as
    it is. The entries `ignored` and `inexact` tell the user what was of no use, and what was missing.
    """
    counters, samples, is_assumed = position_of(state, shape)
    ranks = state.get("ranks") or [{}]
    data = {"epoch": counters["epoch"], "position": samples}
    lacks = ["the order of the data", *state.get("lacks", []), *([] if "rng" in ranks[0] else ["the RNG state"])]
    if is_assumed:
        lacks.append("its batch size, which is taken to be this run's")
    # Other trainers know a hook by its class alone. One that is saved under the hook's own name goes before that.
    saved = state.get("hooks", {})
    hooks = {name: saved[key] for name, kind in shape.hooks.items() for key in (kind, name) if key in saved}
    optimizers = state.get("optimizers", {})
    if state.get("stale_rate"):
        optimizers = {name: _without_rate(optimizer) for name, optimizer in optimizers.items()}
    ignored = [*state.get("ignored", []), *(key for key in saved if key not in {*shape.hooks, *shape.hooks.values()})]
    ignored += [key for key in state.get("objects", {}) if key not in ("loss", *state.get("averages", {}))]
    if (state.get("raw_weights") or state.get("averages")) and not shape.has_averages:
        ignored.append("the moving average, for want of an EMAHook")
    return {
        **state,
        "ignored": list(dict.fromkeys(ignored)),
        "counters": counters,
        "run": {"in_epoch": samples > 0, "epoch_is_read": counters["inner_iter"] == shape.epoch_length},
        "ranks": [{**own, "data": data} for own in ranks],
        "optimizers": optimizers,
        "hooks": hooks,
        "guessed_hooks": list(hooks),
        "inexact": [f"the file lacks {', '.join(dict.fromkeys(lacks))}"],
    }


def _without_rate(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's state without its learning rates, so that it gets the schedule's."""
    groups = [{key: value for key, value in group.items() if key != "lr"} for group in optimizer["param_groups"]]
    return {**optimizer, "param_groups": groups}
