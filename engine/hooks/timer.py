"""Reports where the time went."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..builder import HOOKS
from .core import core_of
from .hook import Hook
from .priority import Priority

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class IterTimerHook(Hook):
    """Adds the times to each row of `metrics.jsonl`, and logs their totals at the end of a run."""

    PRIORITY = Priority.LOW

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        core_of(trainer).state.records.stopwatch.is_reported = True

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        totals = core_of(trainer).state.records.stopwatch.totals()
        whole, hooks = totals.pop("total"), totals.pop("hooks")

        def shares(parts: dict[str, float]) -> str:
            return ", ".join(f"{name} {seconds:.1f} s ({seconds / whole:.0%})" for name, seconds in parts.items())

        slow = f" Slow hooks, included above: {shares(hooks)}." if hooks else ""
        trainer.logger.info(f"Where {whole:.1f} s went: {shares(totals)}.{slow}")
