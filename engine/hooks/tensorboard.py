"""Logs to TensorBoard."""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from .. import rng
from ..builder import HOOKS
from ..errors import import_extra
from ..reporting.scalars import scalars
from ..storage import disk
from .core import core_of
from .logger import LoggerHook

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

_OURS = ".engine"


@HOOKS.register_module()
@dataclass
class TensorboardHook(LoggerHook):
    """Writes curves to `work_dir/tensorboard`. Across resumes they show each step once.

    Each start and rollback cuts the later steps off this hook's earlier files. TensorBoard's own restart mark would
    also drop what others have written to the folder. A checkpoint may lie between two writes of one step, so the
    last step before it is cut too. Its points are the hook's state, and are written again.
    """

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        super().after_init(trainer)
        self._step = 0
        self._points: dict[str, float] = {}
        self._file: BinaryIO | None = None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if trainer.world.is_main:
            with rng.preserved():
                self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
                self._damage = import_extra("google.protobuf.message", "tensorboard").DecodeError
                # Its EventFileWriter writes from a thread, so a checkpoint could outlive the points before it.
                self._records = import_extra("tensorboard.summary.writer.record_writer", "tensorboard")

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        folder = core_of(trainer).checkpointer.work_dir / "tensorboard"
        written = self._points if iteration == self._step else {}
        points = {tag: value for tag, value in scalars(mode, values).items() if tag not in written}
        with disk.writing(folder, verb="write to"):
            if self._file is None:
                for path in folder.glob(f"events.out.tfevents.*{_OURS}"):
                    self._cut(path, self._step or iteration)
                self._file = _new_file(folder)
                self._add(0, file_version="brain.Event:2")
                self._add_points(self._step, self._points)
            self._add_points(iteration, points)
        self._step, self._points = iteration, written | points

    def _cut(self, path: Path, step: int) -> None:
        """End a file before `step`. A record is a length, a checksum, an event and another checksum."""
        content, end = path.read_bytes(), 0
        with contextlib.suppress(self._damage):
            while (following := end + 16 + int.from_bytes(content[end : end + 8], "little")) <= len(content):
                if self._events.Event.FromString(content[end + 12 : following - 4]).step >= step:
                    break
                end = following
        if end < len(content):
            os.truncate(path, end)

    def _add_points(self, step: int, points: dict[str, float]) -> None:
        if points:
            self._add(step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in points.items()]})

    def _add(self, step: int, **content: Any) -> None:
        event = self._events.Event(wall_time=time.time(), step=step, **content)
        self._records.RecordWriter(self._file).write(event.SerializeToString())

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        self._close()  # The next write cuts the files, and begins a new one.

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self.after_run(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "points": dict(self._points)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step, self._points = state_dict["step"], dict(state_dict["points"])


def _new_file(folder: Path) -> BinaryIO:
    """TensorBoard reads files in the order of their names, so this one sorts last whatever the clock says."""
    folder.mkdir(exist_ok=True)
    stamps = (re.match(r"events\.out\.tfevents\.(\d+)", path.name) for path in folder.iterdir())
    stamp = max([int(time.time()), *(int(match[1]) + 1 for match in stamps if match)])
    return (folder / f"events.out.tfevents.{stamp:010d}{_OURS}").open("xb", buffering=0)
