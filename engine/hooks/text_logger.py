"""Logs to the console, `train.log` and `metrics.jsonl`."""

from __future__ import annotations

import urllib.parse
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..builder import HOOKS
from ..checkpoint.history.folders import IMAGES
from ..redaction import are_safe_names, escape, hide, safe_name
from ..reporting.images import Pixels, as_png
from ..storage import disk
from .core import core_of
from .logger import LoggerHook

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class TextLoggerHook(LoggerHook):
    """A line in the log and a row in `metrics.jsonl`, after every `interval` and each evaluation.

    Images go to `logged_images/<name>/<iteration>.png`.
    """

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        self._limits: object = None  # `max_iters` asks the data for its length, so it is read once an epoch.
        self._total: int | None = None

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        state, epoch = core_of(trainer).state, trainer.epoch + 1
        limits = trainer.epoch, trainer.max_epochs, state.progress.max_iters
        if self._limits != limits:
            self._limits, self._total = limits, trainer.max_iters
        stopwatch = state.records.stopwatch
        times = stopwatch.report() if stopwatch.is_reported else {}
        speeds = {}
        if mode == "train" and times:
            times["time"] |= state.log_buffer.throughput.report(stopwatch)
            if self._total and stopwatch.iterations:
                times["time"]["seconds_left"] = stopwatch.seconds_for(max(self._total - iteration, 0))
            speeds = _speeds(times)
        values = _safe(values)
        own = {"mode": mode, "epoch": epoch, "iter": iteration}
        if not (own.keys().isdisjoint(values) and times.keys().isdisjoint(values)):  # A resume goes by the row's own.
            values = {f"{mode}/{key}" if key in own or key in times else key: value for key, value in values.items()}
        state.records.add_row({**own, **values, **times})
        shown = values | speeds
        position = f"epoch {_of(epoch, trainer.max_epochs)}  iter {_of(iteration, self._total)}"
        if trainer.max_updates and "updates" in shown:
            shown = {**shown, "updates": _of(shown["updates"], trainer.max_updates)}
        trainer.logger.info(f"{mode:<5} {position}  {_as_text(shown)}")

    def _writes_here(self, trainer: EpochBasedTrainer) -> bool:
        """The deputy keeps a copy of the rows. A subclass's `write` may do more, which is for rank 0 alone."""
        if type(self).write is not TextLoggerHook.write:
            return super()._writes_here(trainer)
        return trainer.world.is_main or core_of(trainer).state.records.keeps_copy

    def write_image(self, trainer: EpochBasedTrainer, name: str, iteration: int, image: Pixels) -> None:
        """A name is one folder, whatever it holds. A long one is cut, and told from others by a checksum."""
        folder = urllib.parse.quote(name, safe=" ").replace(".", "%2E")
        folder = folder if len(folder) <= 200 else f"{folder[:180]}-{zlib.crc32(folder.encode()):08x}"
        path = core_of(trainer).checkpointer.work_dir / IMAGES / folder / f"{iteration}.png"
        with disk.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.replace_file(path, as_png(image))

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        trainer.logger.info(f"{escape(name)} at iter {iteration}: {text}")


def _speeds(times: dict[str, Any]) -> dict[str, Any]:
    """What a line shows of a row's times."""
    shown = {"iter_time": times["iter_time"]} if "iter_time" in times else {}
    if "tokens_per_second" in times["time"]:
        shown["tokens/s"] = round(times["time"]["tokens_per_second"])
    if "seconds_left" in times["time"]:
        shown["left"] = timedelta(seconds=round(times["time"]["seconds_left"]))
    return shown


def _safe(value: Any) -> Any:
    """A copy of a row's values without secrets, and with names of a bounded length."""
    if type(value) is float:
        return value
    if type(value) is dict and {float, int}.issuperset(map(type, value.values())) and are_safe_names(value):
        return dict(value)
    if isinstance(value, Mapping):
        return {safe_name(key) if isinstance(key, str) else key: _safe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_safe(item) for item in value]
    return hide(value) if isinstance(value, str) else value


def _as_text(values: dict[str, Any]) -> str:
    """The values on one line, whatever their names and texts hold."""
    pairs = (f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in values.items())
    return escape("  ".join(pairs))


def _of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)
