"""A progress bar for terminals and notebooks."""

from __future__ import annotations

import logging
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ...builder import HOOKS
from ...reporting.status_line import StatusLine, is_terminal
from ..hook import Hook
from ..priority import Priority

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_SECONDS_BETWEEN_FRAMES = 0.2


@HOOKS.register_module()
@dataclass
class ProgressHook(Hook):
    """Draws on rank 0, and only on a terminal or in Jupyter, so that a log file stays clean."""

    PRIORITY = Priority.LOWEST

    def __post_init__(self) -> None:
        self._display: _Terminal | _Notebook | None = None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        self._started, self._first, self._drawn = time.monotonic(), trainer.iter, 0.0
        self._position: tuple[int, int] | None = None
        if trainer.world.is_main and _in_notebook():
            self._display = _Notebook()
        elif trainer.world.is_main and is_terminal(sys.stderr):
            self._display = _Terminal(trainer.logger)
        self._idle_stages = ("after_train_iter",) if self._display is None and type(self) is ProgressHook else ()

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        self._started, self._first = time.monotonic(), trainer.iter

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self._display is None:
            return
        now, done = time.monotonic(), trainer.iter + 1
        self._position = trainer.epoch + 1, done
        if now - self._drawn < _SECONDS_BETWEEN_FRAMES and not self.is_last_iter(trainer):
            return
        self._drawn, total = now, trainer.max_iters
        left = (now - self._started) / (done - self._first) * (total - done) if total and done > self._first else 0
        self._display.draw(_Frame(*self._position, total, left))

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        display, self._display = self._display, None
        if display is not None:
            display.close(self._position and _Frame(*self._position, trainer.max_iters, 0))

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self.after_run(trainer)


@dataclass
class _Frame:
    """What the bar shows at one moment."""

    epoch: int
    done: int
    total: int | None
    seconds_left: float

    def texts(self) -> list[str]:
        """From the fullest to the shortest."""
        count = f"{self.done}/{self.total}" if self.total else str(self.done)
        left = f"  {timedelta(seconds=round(self.seconds_left))} left" if self.seconds_left > 0 else ""
        return [f"epoch {self.epoch}  {count}{left}", f"{count}{left}", count]


class _Terminal:
    """Draws the bar as the terminal's last line."""

    def __init__(self, logger: logging.Logger) -> None:
        self._line = StatusLine(logger)

    def draw(self, frame: _Frame) -> None:
        width = self._line.width
        text = next((text for text in frame.texts() if len(text) <= width), "")
        room = min(40, width - len(text) - 2)
        if frame.total and room >= 10:
            filled = room * min(frame.done, frame.total) // frame.total
            text = f"{'#' * filled}{'-' * (room - filled)}  {text}"
        self._line.show(text)

    def close(self, last: _Frame | None) -> None:
        self._line.close()


class _Notebook:
    """Draws the bar as one output of the cell, which it updates."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, frame: _Frame) -> None:
        text, amount = frame.texts()[0], f' value="{frame.done}" max="{frame.total}"' if frame.total else ""
        content = {"text/plain": text, "text/html": f"<progress{amount}></progress> {text}"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def close(self, last: _Frame | None) -> None:
        """The last frame stays in the cell's output."""
        if last is not None:
            self.draw(last)


def _in_notebook() -> bool:
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and "IPython.display" in sys.modules and hasattr(ipython.get_ipython(), "kernel")
