"""A progress bar for terminals and notebooks.

rich's `Live` is not used, since it renders all that is printed beneath it. That ends a partial line at each flush,
and makes a log line about thirty times as slow. It also misses the log handlers that hold the real stream, whose
lines then start in the bar, and it hides the cursor, which a killed run can't bring back.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ...builder import HOOKS
from ..core import core_of
from ..hook import Hook
from ..priority import Priority

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_SECONDS_BETWEEN_FRAMES = 0.2
_ERASE = "\r\x1b[K"


@HOOKS.register_module()
@dataclass
class ProgressHook(Hook):
    """Shows the epoch, the iterations and the tokens that are done, and the time left, at most five times a second.

    It draws on rank 0, and only on a terminal or in Jupyter, so that a log file stays clean. A step in which it draws
    nothing costs one look at the clock, and asks nothing of the trainer.
    """

    PRIORITY = Priority.LOWEST

    def __post_init__(self) -> None:
        self._display: _Terminal | _Notebook | None = None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if trainer.world.is_main and _in_notebook():
            self._display = _Notebook()
        elif trainer.world.is_main and _is_terminal(sys.stderr):
            self._display = _Terminal(trainer.logger)
        # With nothing to draw on, the step does not call the hook at all. A subclass may want the call.
        self._idle_stages = ("after_train_iter",) if self._display is None and type(self) is ProgressHook else ()
        self._engine_after_rollback(trainer)

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        """Draw after the next step."""
        self._next_frame_at = time.monotonic()
        self._iters_left = math.inf  # Counted down between frames, so that the last iteration gets one too.

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self._display is None:
            return
        now = time.monotonic()
        self._iters_left -= 1
        if now < self._next_frame_at and self._iters_left != 0:
            return
        frame = _Frame(trainer.epoch + 1, trainer.iter + 1, trainer.max_iters)
        throughput = trainer.log_buffer.throughput
        frame.tokens, frame.speed = throughput.shared_tokens, throughput.speeds.get("tokens_per_second", 0)
        stopwatch = core_of(trainer).state.records.stopwatch
        if frame.total:
            self._iters_left = left = frame.total - frame.done
            frame.seconds_left = stopwatch.seconds_for(left) if stopwatch.iterations else 0
        self._display.draw(frame)
        self._next_frame_at = now + _SECONDS_BETWEEN_FRAMES

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        if self._display is not None:
            epoch = trainer.epoch + 1 if trainer.inner_iter else trainer.epoch  # That of the last batch.
            self._display.close(_Frame(epoch, trainer.iter, trainer.max_iters))
            self._display = None

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self.after_run(trainer)


@dataclass
class _Frame:
    """What the bar shows at one moment. `total` is None for a run whose length is not known."""

    epoch: int
    done: int
    total: int | None
    seconds_left: float = 0
    tokens: int = 0  # This and their `speed` are those of the last log line, where the ranks have met.
    speed: float = 0

    def text(self, width: float = math.inf) -> str:
        """The fullest form that fits into `width` characters."""
        count = f"{self.done}/{self.total}" if self.total else str(self.done)
        left = f"  {timedelta(seconds=round(self.seconds_left))} left" if self.seconds_left > 0 else ""
        tokens = f"  {_short(self.tokens)} tokens" if self.tokens else ""
        tokens += f"  {_short(self.speed)} tokens/s" if self.speed else ""
        forms = (
            f"epoch {self.epoch}  {count}{tokens}{left}",
            f"epoch {self.epoch}  {count}{left}",
            f"{count}{left}",
            count,
        )
        return next((form for form in forms if len(form) <= width), "")


def _short(number: float) -> str:
    """Three digits, as in 950, 12.3k or 1.5B."""
    for unit in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}T"


class _Notebook:
    """Draws the bar as one output of the cell, which it updates."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, frame: _Frame) -> None:
        amount = f' value="{frame.done}" max="{frame.total}"' if frame.total else ""
        content = {"text/plain": frame.text(), "text/html": f"<progress{amount}></progress> {frame.text()}"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def close(self, last: _Frame) -> None:
        """Leave the last frame in the cell's output, if the run has drawn any."""
        if self._handle is not None:
            self.draw(last)


class _Terminal(logging.Filter):
    """Draws the bar as the terminal's last line, and takes it down before any other output.

    Until `close` it stands between the program and its standard streams. It is also a filter of the run's logger,
    since the user's log handlers may hold the real streams.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger
        self._terminal = sys.stderr
        self._process = os.getpid()
        self._lock = threading.RLock()  # A save in the background logs too.
        self._is_shown = False
        self._is_mid_line = False  # The program has printed a part of a line, which the bar must not erase.
        streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._proxies = {name: _Proxy(stream, self) for name, stream in streams.items() if _is_terminal(stream)}
        for name, proxy in self._proxies.items():
            setattr(sys, name, proxy)
        logger.addFilter(self)

    def draw(self, frame: _Frame) -> None:
        """Replace the last line with the frame, unless the program is in the middle of a line of its own."""
        with self._lock:
            if not self._is_mid_line:
                self._show(self._line_for(frame))

    def _line_for(self, frame: _Frame) -> str:
        """The frame's text, behind a bar if there is room. The last column stays free, or some terminals wrap."""
        try:
            width = (os.get_terminal_size(self._terminal.fileno()).columns or 80) - 1
        except (OSError, ValueError):
            width = 79
        text = frame.text(width)
        room = min(40, width - len(text) - 2)
        if not frame.total or room < 10:
            return text
        filled = room * min(frame.done, frame.total) // frame.total
        return f"{'#' * filled:-<{room}}  {text}"

    def write(self, stream: Any, text: str) -> Any:
        """Take the bar down, and then write `text` as it is to `stream`, if there is one."""
        if os.getpid() != self._process:  # A forked worker, whose copy of the lock may be held for ever.
            return stream and stream.write(text)
        with self._lock:
            if self._is_shown:
                self._show("")
            if text:
                self._is_mid_line = not text.endswith("\n")
            return stream and stream.write(text)

    def _show(self, line: str) -> None:
        """Replace the terminal's last line. An empty one takes the bar down."""
        self._is_shown = bool(line)
        with contextlib.suppress(OSError, ValueError):  # A terminal that is gone must not end a run.
            print(_ERASE + line, end="", file=self._terminal, flush=True)

    def filter(self, record: logging.LogRecord) -> bool:
        """Take the bar down before a handler writes the record. No record is dropped."""
        self.write(None, "")
        return True

    def close(self, last: _Frame) -> None:
        """Take the bar down for good, and give back the streams, unless the program has replaced them since."""
        self.write(None, "")
        self._logger.removeFilter(self)
        for name, proxy in self._proxies.items():
            if getattr(sys, name) is proxy:
                setattr(sys, name, proxy.stream)


@dataclass(eq=False)
class _Proxy:
    """Stands in for standard output or error, and has the bar taken down before each write."""

    stream: Any
    _bar: _Terminal

    def write(self, text: str) -> Any:
        return self._bar.write(self.stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _is_terminal(stream: Any) -> bool:
    """Whether `stream` is a terminal that can erase a line."""
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def _in_notebook() -> bool:
    """Whether this is a Jupyter kernel. IPython is only looked at if the program has imported it."""
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and "IPython.display" in sys.modules and hasattr(ipython.get_ipython(), "kernel")
