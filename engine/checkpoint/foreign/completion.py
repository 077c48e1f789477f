"""Gives the state that a manager or another trainer has saved the layout of a trainer's own.

Such a state has some counters and objects, and nothing of the loop. What follows from those is filled in. The rest
stays absent, so that a restore leaves it as it is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..format.manifest import COUNTERS


class RunShape(NamedTuple):
    """What must be known of the run that goes on from such a state."""

    epoch_length: int | None  # In batches.
    window: int  # The batches of one update.
    samples_per_step: int
    hooks: Mapping[str, str]  # Each hook's class, by the hook's name.
    has_averages: bool


def complete(state: Mapping[str, Any], shape: RunShape) -> dict[str, Any]:
    counters = _counters(state, shape.epoch_length, shape.window)
    inner, ranks = counters["inner_iter"], state.get("ranks") or [{}]
    data = {"epoch": counters["epoch"], "position": inner * shape.samples_per_step}
    lacks = ["the order of the data", *state.get("lacks", []), *([] if "rng" in ranks[0] else ["the RNG state"])]
    # Other trainers know a hook by its class alone.
    saved = state.get("hooks", {})
    hooks = {name: saved[key] for name, kind in shape.hooks.items() for key in (kind, name) if key in saved}
    optimizers = state.get("optimizers", {})
    if state.get("stale_rate"):
        optimizers = {name: _without_rate(optimizer) for name, optimizer in optimizers.items()}
    averages = (
        {"the moving average, for want of an EMAHook"} if state.get("raw_weights") or state.get("averages") else ()
    )
    ignored = [*state.get("ignored", []), *(key for key in saved if key not in {*shape.hooks, *shape.hooks.values()})]
    ignored += [key for key in state.get("objects", {}) if key not in ("loss", *state.get("averages", {}))]
    return {
        **state,
        "ignored": [*dict.fromkeys(ignored), *(() if shape.has_averages else averages)],
        "counters": counters,
        "run": {"in_epoch": inner > 0, "epoch_is_read": inner == shape.epoch_length},
        "ranks": [{**own, "data": data} for own in ranks],
        "optimizers": optimizers,
        "hooks": hooks,
        "guessed_hooks": list(hooks),
        "inexact": [f"the file lacks {', '.join(dict.fromkeys(lacks))}"],
    }


def _without_rate(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's state that has no rate gets the schedule's."""
    groups = [{key: value for key, value in group.items() if key != "lr"} for group in optimizer["param_groups"]]
    return {**optimizer, "param_groups": groups}


def _counters(state: Mapping[str, Any], length: int | None, factor: int) -> dict[str, int]:
    """`length` is this run's batches in an epoch, and `factor` its batches in a window."""
    epoch, done, inner, updates = (state["counters"].get(name) for name in COUNTERS)
    if state.get("iter_counts_updates"):
        done, updates = done * factor, done if updates is None else updates
    if done is None and epoch is None and updates is not None:
        done = updates * factor
        if length and state.get("windows_end_with_epochs"):
            epochs, rest = divmod(updates, math.ceil(length / factor))
            done = epochs * length + rest * factor
    elif done is None:
        done = (epoch or 0) * (length or 0) + (inner or 0)
    if epoch is None:
        epoch, inner = divmod(done, length) if length else (0, done)
    elif inner is None:
        inner = done - epoch * length if length and 0 <= done - epoch * length <= length else 0
    # Some trainers save on an epoch's last batch before they end the epoch.
    if length and inner >= length + bool(state.get("epoch_end_pending")):
        epoch, inner = epoch + 1, 0
    return dict(zip(COUNTERS, (epoch, done, inner, done // factor if updates is None else updates), strict=True))
