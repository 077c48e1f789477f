"""Reads what `configure_optimizers` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import ConfigError


@dataclass
class SchedulerConfig:
    """A scheduler with the keys of Lightning's `lr_scheduler` dict."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def parse_optimizers(result: Any, *, is_automatic: bool) -> tuple[list[Any], list[SchedulerConfig]]:
    """The optimizers and schedulers in any of the forms that Lightning takes."""
    items = list(result) if isinstance(result, (list, tuple)) else [result]
    if len(items) == 2 and isinstance(items[0], list):
        optimizers, given = items[0], items[1] if isinstance(items[1], list) else [items[1]]
        schedules = [_schedule(each, None, is_automatic) for each in given]
    else:
        sections = [each if isinstance(each, Mapping) else {"optimizer": each} for each in items]
        for key in {key for each in sections for key in each} - {"optimizer", "lr_scheduler", "monitor"}:
            raise ConfigError(f"configure_optimizers gives a dict with {key!r}, which belongs in that of lr_scheduler.")
        optimizers = [each.get("optimizer") for each in sections]
        with_scheduler = [each for each in sections if each.get("lr_scheduler") is not None]
        schedules = [_schedule(each["lr_scheduler"], each.get("monitor"), is_automatic) for each in with_scheduler]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise ConfigError(
            "configure_optimizers must return an optimizer, a list of them, a dict with `optimizer`, a list of such "
            "dicts, or two lists: of optimizers and of schedulers."
        )
    for each in schedules:
        if not any(getattr(each.scheduler, "optimizer", None) is optimizer for optimizer in optimizers):
            raise ConfigError(
                f"configure_optimizers gives a {type(each.scheduler).__name__} of none of its optimizers."
            )
    return optimizers, schedules


def _schedule(given: Any, monitor: str | None, is_automatic: bool) -> SchedulerConfig:
    """A scheduler or a scheduler's dict from `configure_optimizers`, with Lightning's defaults filled in."""
    keys = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    known = [each.name for each in fields(SchedulerConfig)]
    if "scheduler" not in keys or keys.keys() - set(known) or keys.get("interval", "epoch") not in ("epoch", "step"):
        raise ConfigError(
            f"configure_optimizers gives a scheduler's dict with {', '.join(map(str, keys))}. It needs `scheduler`, "
            f"and may have {', '.join(known[1:])}. The interval is epoch or step."
        )
    keys.setdefault("monitor", monitor)
    keys.setdefault("reduce_on_plateau", isinstance(keys["scheduler"], ReduceLROnPlateau))
    schedule = SchedulerConfig(**keys)
    if is_automatic and schedule.reduce_on_plateau and schedule.monitor is None:
        raise ConfigError("configure_optimizers gives a plateau scheduler without a `monitor`.")
    return schedule


class LaterSchedulers:
    """The schedulers that are not their optimizer's first. The trainer has one for each optimizer, and saves that."""

    def __init__(self, schedules: list[SchedulerConfig]) -> None:
        self._all = [each.scheduler for each in schedules]
        optimizers = [each.optimizer for each in self._all]
        self.indices = [index for index, each in enumerate(optimizers) if each in optimizers[:index]]

    def state_dict(self) -> dict[str, Any]:
        return {str(index): self._all[index].state_dict() for index in self.indices}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the states that are there. A checkpoint of Lightning's has those of the first schedulers too."""
        for index, scheduler in enumerate(self._all):
            if str(index) in state:
                scheduler.load_state_dict(dict(state[str(index)]))
