"""A run's logger, and the files that tell its story: `train.log`, `metrics.jsonl` and `config.yaml`."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..checkpoint.history.folders import LOG, METRICS
from ..checkpoint.history.run_history import Origin
from ..errors import CheckpointError, EngineError
from ..logs import make_logger
from ..plan import RunPlan
from ..redaction import guard_tracebacks, safe_message, safe_traceback
from ..storage import disk
from ..storage.json_lines import json_line, parse_lines
from .goodput import TimeUse
from .incidents import IncidentLog
from .stopwatch import Stopwatch
from .stored_config import store_config


class _LogFile(logging.Handler):
    """Holds lines back until the run knows that the folder is its own."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] | None = None
        self.file: BinaryIO | None = None
        self._second, self._stamp = 0, ""

    def emit(self, record: logging.LogRecord) -> None:
        if int(record.created) != self._second:
            self._second = int(record.created)
            self._stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self._second))
        line = f"{self._stamp} {record.levelname} {record.getMessage()}\n"
        if self.file is not None:
            with contextlib.suppress(OSError):  # A full disk is for the next save to report.
                self.file.write(line.encode(errors="replace"))
        elif self.lines is not None:
            self.lines.append(line)


class RunRecords:
    """What a run reports: its log, its metric records, its incidents and its times. Rank 0 writes the files.

    A checkpoint stores the position in `metrics.jsonl`, and a resume drops the records that came after it.

    Args:
        passed: The names of what the trainer was given as objects, which no config describes.

    Attributes:
        logger_writes: How often a logger has written to a place that rank 0 alone has, such as a dashboard.
    """

    def __init__(self, plan: RunPlan, passed: Collection[str]) -> None:
        self._world = plan.world
        self._config = plan.config.stored
        self._origin: Origin | None = None
        self.logger = make_logger(plan.world.is_main)
        self.incidents = IncidentLog(plan, self.logger, passed=passed)
        self.stopwatch = Stopwatch()
        self._log = _LogFile()
        self.logger.addHandler(self._log)
        self._rows: BinaryIO | None = None
        self._path = Path(METRICS)
        self.last_rows = (0, 0)  # The iteration of the last row, and how many rows have it.
        self.logger_writes = 0
        self.time_use = TimeUse(self.stopwatch)
        self._copy: list[bytes] | None = None  # On the deputy, the rows after `_before_copy`.
        self._before_copy = (0, 0)

    def hold(self) -> None:
        """Keep the log's lines from now on, until `open` has a file for them."""
        self._log.lines = []

    def open(self, work_dir: Path, rows: bytes | None, origin: Origin | None) -> None:
        """Go on from where the run is, with the logs in `work_dir` or with inherited `rows`. A collective.

        `origin` is the checkpoint that this start has named, if any.
        """
        self._origin = origin
        self._world.on_main(lambda: self._open(work_dir, rows))

    def _open(self, work_dir: Path, rows: bytes | None) -> None:
        """Write the config, cut `metrics.jsonl` back to the checkpoint, and open the log.

        If there are `rows`, they replace that file first.
        """
        self._path = work_dir / METRICS
        self._close_files()
        with disk.writing(work_dir, verb="write to"):
            store_config(work_dir, self._config, self._origin)
            if rows is not None:
                self._path.write_bytes(rows)
            if self._path.exists():
                _drop_later_rows(self._path, *self.last_rows)
            self._open_log()

    def _open_log(self) -> None:
        self._log.file = self._path.with_name(LOG).open("ab", buffering=0)
        lines, self._log.lines = self._log.lines, []
        self._log.file.write("".join(lines or []).encode(errors="replace"))

    @contextlib.contextmanager
    def let_go(self) -> Iterator[None]:
        """Around a move of the files. The log goes on in whichever file then has its name."""
        self._close_files()
        try:
            yield
        finally:
            if self._world.is_main:
                with contextlib.suppress(OSError):  # For `open` to report.
                    self._open_log()

    def add_row(self, row: dict[str, Any]) -> None:
        """Append a record to `metrics.jsonl`. On rank 0, and on a rank that `keeps_copy`."""
        iteration, count = self.last_rows
        self.last_rows = (row["iter"], count + 1 if row["iter"] == iteration else 1)
        if self._copy is not None:
            self._copy.append(json_line(row).encode())
            return
        with disk.writing(self._path):
            if self._rows is None:
                self._rows = self._path.open("ab")
            self._rows.write(json_line(row).encode())
            self._rows.flush()

    def remember(self) -> Callable[[], None]:
        """Returns what drops the rows that are added from now on, for a savepoint."""
        return partial(self._take_back, self.last_rows, len(self._copy or ()))

    def _take_back(self, last_rows: tuple[int, int], copied: int) -> None:
        if self._copy is not None:
            del self._copy[copied:]
        if self._rows is not None and last_rows != self.last_rows:
            with disk.writing(self._path):
                _drop_later_rows(self._path, *last_rows)
        self.last_rows = last_rows

    # On the deputy

    def keep_copy(self, is_wanted: bool) -> None:
        """From now on, keep in memory the rows that rank 0 writes."""
        self._copy = [] if is_wanted else None
        self._before_copy = self.last_rows

    @property
    def keeps_copy(self) -> bool:
        return self._copy is not None

    def take_over(self, work_dir: Path) -> None:
        """Go on with the files that rank 0 has left in `work_dir`, and add what they lack.

        Raises:
            CheckpointError: They end before the copy begins.
        """
        path, copy, (iteration, count) = work_dir / METRICS, self._copy or [], self._before_copy
        with disk.writing(path), disk.replacing(path, is_locked=True) as draft:
            draft.write_bytes(path.read_bytes() if count and path.exists() else b"")
            _drop_later_rows(draft, iteration, count)
            if list(map(_iteration_of, draft.read_bytes().splitlines()[-count:])) != [iteration] * count:
                raise CheckpointError(f"the rows up to iteration {iteration} are on the node of rank 0 alone.")
            with draft.open("ab") as file:
                file.writelines(copy)
        self._copy = None
        self._log.lines = []
        self._open(work_dir, None)
        self.incidents.take_over(work_dir)

    # In a checkpoint

    def state_dict(self) -> tuple[int, int]:
        return self.last_rows

    def load_state_dict(self, state: tuple[int, int]) -> None:
        self.last_rows = state

    def note_failure(self, error: Exception | str) -> None:
        """For `train.log` alone. The console gets it from whoever catches the exception, or from Python."""
        text = safe_message(str(error))
        if not isinstance(error, (str, EngineError)):
            text += f"\n{safe_traceback(error).rstrip()}"
            guard_tracebacks()
        self._log.handle(logging.LogRecord("engine", logging.ERROR, "", 0, text, (), None))

    def sync(self) -> None:
        """A checkpoint must not outlive the rows before it."""
        if self._rows is not None:
            disk.flush(self._rows.fileno())

    def close(self) -> None:
        """At the end of a call. The log goes to the console alone again."""
        self._close_files()
        self._log.lines = None
        self.incidents.close()

    def _close_files(self) -> None:
        files, self._rows, self._log.file = [self._rows, self._log.file], None, None
        for file in filter(None, files):
            with contextlib.suppress(OSError):
                file.close()


def _drop_later_rows(path: Path, iteration: int, count: int) -> None:
    """Keep the rows before `iteration` and `count` of its own. It reads from the end, as the file may be long."""
    with path.open("r+b") as file:
        size, window = file.seek(0, os.SEEK_END), 2**16
        while True:
            start = file.seek(max(0, size - window))
            if start:
                start += len(file.readline())
            lines = file.readlines()
            numbers = [_iteration_of(line) for line in lines]
            if not start or (numbers and numbers[0] < iteration):
                break
            window *= 4
        keep = start
        for line, number in zip(lines, numbers, strict=True):
            start += len(line)
            count -= number == iteration
            if number < iteration or (number == iteration and count >= 0):
                keep = start
        file.truncate(keep)
        file.seek(max(keep - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # As some editors leave a file.
            file.write(b"\n")


def _iteration_of(line: bytes) -> float:
    """A line that is no record counts as later than any."""
    iteration = next(parse_lines(line, lambda row: float(row["iter"])), None)
    return math.inf if iteration is None else iteration
