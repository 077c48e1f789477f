"""A progress bar for terminals and notebooks."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..builder import HOOKS
from .hook import Hook
from .priority import Priority

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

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
        if trainer.world.is_main and _in_notebook():
            self._display = _Notebook()
        elif trainer.world.is_main and sys.stderr is not None and sys.stderr.isatty():
            self._display = _Terminal()

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self._display is None:
            return
        now = time.monotonic()
        if now - self._drawn < _SECONDS_BETWEEN_FRAMES and not self.is_last_iter(trainer):
            return
        self._drawn, done, total = now, trainer.iter + 1, trainer.max_iters
        text = f"epoch {trainer.epoch + 1}  {done}" + (f"/{total}" if total else "")
        if total and done > self._first:
            left = (now - self._started) / (done - self._first) * max(total - done, 0)
            text += f"  {timedelta(seconds=round(left))} left"
        self._display.draw(text, done, total)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        if self._display is not None:
            self._display.close()
        self._display = None

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self.after_run(trainer)


class _Terminal:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # No refresh thread: loader workers are forked while the bar is up. Log lines appear above it.
        console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
        self._live.start()
        console.show_cursor(True)  # A run that is killed could not bring it back.

    def draw(self, text: str, done: int, total: int | None) -> None:
        from rich.text import Text

        width = self._live.console.width - 1
        room = min(40, width - len(text) - 2)
        if total and room >= 5:
            filled = room * min(done, total) // total
            text = f"{'#' * filled}{'-' * (room - filled)}  {text}"
        self._live.update(Text(text[:width], no_wrap=True), refresh=True)

    def close(self) -> None:
        self._live.stop()


class _Notebook:
    def __init__(self) -> None:
        self._handle: Any = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, text: str, done: int, total: int | None) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress>' if total else "<progress></progress>"
        self._handle.update({"text/plain": text, "text/html": f"{bar} {text}"}, raw=True)

    def close(self) -> None:
        """The last frame stays in the cell's output."""


def _in_notebook() -> bool:
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and "IPython.display" in sys.modules and hasattr(ipython.get_ipython(), "kernel")
