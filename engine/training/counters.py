"""The trainer's counters, and how to fill in those that another trainer's file or a manager's lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

COUNTERS = ("epoch", "iter", "inner_iter", "updates")


def complete_counters(state: Mapping[str, Any], length: int | None, factor: int) -> dict[str, int]:
    """`length` is this run's batches in an epoch, and `factor` its batches in a window."""
    epoch, done, inner, updates = (state["counters"].get(name) for name in COUNTERS)
    if done is None and epoch is None and updates is not None:
        done = updates * factor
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
