"""The one rule for the unit in which a scheduler steps, where the user has named none.

A scheduler does not know its unit, and a wrong one changes a run in silence. So the rule goes by what the scheduler or
the run leaves no doubt about, and the rest is refused.
"""

from __future__ import annotations

from typing import Any

from torch.optim import lr_scheduler

from .stable_decay import WarmupStableDecay

_BY_UPDATE = (WarmupStableDecay, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
# The schedulers that recipes write in epochs, each with its argument that says how far it reaches.
_BY_EPOCH: dict[type, str | None] = {
    lr_scheduler.StepLR: "step_size",
    lr_scheduler.MultiStepLR: "milestones",
    lr_scheduler.ExponentialLR: None,
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.CosineAnnealingWarmRestarts: "T_0",
}


def own_unit(scheduler: Any) -> str | None:
    """`epoch` or `updates` for a scheduler that has a unit of its own. timm's state theirs in `t_in_epochs`."""
    if isinstance(scheduler, _BY_UPDATE):
        return "updates"
    in_epochs = getattr(scheduler, "t_in_epochs", None)
    return None if in_epochs is None else "epoch" if in_epochs else "updates"


def default_unit(scheduler: Any, *, has_max_epochs: bool, has_max_updates: bool) -> str:
    """The scheduler's own unit, or else the run's. Where that is `epoch`, `doubt` may yet refuse it."""
    return own_unit(scheduler) or ("epoch" if has_max_epochs and not has_max_updates else "updates")


def doubt(scheduler: Any, epochs: int, epoch_updates: int | None) -> str | None:
    """Why a scheduler may not be meant for epochs, which are its default unit. None if it is.

    Args:
        scheduler: May be None, for a warm-up alone.
        epochs: Those of the run.
        epoch_updates: The updates of one epoch, if they are known.
    """
    if scheduler is None or own_unit(scheduler) or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return None
    name = type(scheduler).__name__
    kind = next((kind for kind in _BY_EPOCH if isinstance(scheduler, kind)), None)
    if kind is None:
        return f"{name} may count epochs or updates."
    argument = _BY_EPOCH[kind]
    reach = getattr(scheduler, argument) if argument else 0
    horizon = max(reach, default=0) if argument == "milestones" else reach  # type: ignore[arg-type]
    is_runs_updates = epochs < horizon == epochs * (epoch_updates or 0)  # As in a fine-tune of one epoch.
    if horizon <= max(epochs, epoch_updates or 0) and not is_runs_updates:
        return None
    setting = f"milestones up to {horizon}" if argument == "milestones" else f"{argument}={horizon}"
    return f"{name} has {setting}, and the run has {epochs} epochs, so it may count updates."
