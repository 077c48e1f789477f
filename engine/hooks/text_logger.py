"""Logs to the console, `train.log` and `metrics.jsonl`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..builder import HOOKS
from .core import core_of
from .logger import LoggerHook

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class TextLoggerHook(LoggerHook):
    """A line in the log and a row in `metrics.jsonl`, after every `interval` and each evaluation."""

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        self._limits: object = None  # `max_iters` asks the data for its length, so it is read once an epoch.
        self._total: int | None = None

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        state, epoch = core_of(trainer).state, trainer.epoch + 1
        stopwatch = state.records.stopwatch
        times = stopwatch.report() if stopwatch.is_reported else {}
        if mode == "train" and times:
            times["time"] |= state.log_buffer.throughput.report(stopwatch)
        own = {"mode": mode, "epoch": epoch, "iter": iteration}
        if not (own.keys().isdisjoint(values) and times.keys().isdisjoint(values)):  # A resume goes by the row's own.
            values = {f"{mode}/{key}" if key in own or key in times else key: value for key, value in values.items()}
        state.records.add_row({**own, **values, **times})
        shown = {**values, "iter_time": times["iter_time"]} if mode == "train" and "iter_time" in times else values
        limits = trainer.epoch, trainer.max_epochs, state.progress.max_iters
        if self._limits != limits:
            self._limits, self._total = limits, trainer.max_iters
        position = f"epoch {_of(epoch, trainer.max_epochs)}  iter {_of(iteration, self._total)}"
        if trainer.max_updates and "updates" in shown:
            shown = {**shown, "updates": _of(shown["updates"], trainer.max_updates)}
        trainer.logger.info(f"{mode:<5} {position}  {_as_text(shown)}")

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        """A model's output may have a terminal's control codes, which are shown and not obeyed."""
        line = f"{name} at iter {iteration}: {text}"
        trainer.logger.info(
            "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in line)
        )


def _as_text(values: dict[str, Any]) -> str:
    return "  ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in values.items()
    )


def _of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)
