"""Logs to TensorBoard.

The hook writes the event files itself, with TensorBoard's record writer. TensorBoard's `EventFileWriter` writes from
a thread, so a checkpoint could outlive the points before it.
"""

from __future__ import annotations

import contextlib
import os
import re
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ... import rng
from ...builder import HOOKS
from ...errors import import_extra
from ...reporting.images import Pixels, as_png
from ...storage import disk
from ..core import core_of
from ..logger import LoggerHook
from .dashboard import scalars

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_OURS = ".engine"  # Ends the names of this hook's files. It leaves all others alone.
_PROSE = re.compile(r"[^\W\d_](?:[^\W_]|[ ,.;:!?'()-])*")  # What Markdown leaves as it is.


@HOOKS.register_module()
@dataclass
class TensorboardHook(LoggerHook):
    """Writes curves, images and texts to `work_dir/tensorboard`. Across resumes and rollbacks they show each step once.

    Each start and each rollback begins a new file, and cuts the later steps off this hook's earlier files.
    TensorBoard's own restart mark would also drop what others have written to the folder.

    A checkpoint may lie between two writes of one step, so its last step is cut too. The hook's state has that
    step's numbers and the tags of its images and texts, and the new file begins with those.

    A write that the disk refuses raises `EngineError`.
    """

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        super()._engine_attach(trainer)
        # The current step, and what has been written of it: numbers by tag, and the tags of images and texts.
        self._step = 0
        self._points: dict[str, float] = {}
        self._media: list[str] = []
        self._file: BinaryIO | None = None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if trainer.world.is_main:
            with rng.preserved():
                self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
                self._damage = import_extra("google.protobuf.message", "tensorboard").DecodeError
                self._records = import_extra("tensorboard.summary.writer.record_writer", "tensorboard")

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        with self._writing(trainer, iteration):
            points = {tag: value for tag, value in scalars(mode, values).items() if tag not in self._points}
            self._add_points(iteration, points)
            self._points |= points

    def write_image(self, trainer: EpochBasedTrainer, name: str, iteration: int, image: Pixels) -> None:
        sizes = dict(zip(("height", "width", "colorspace"), image.shape, strict=True))
        self._add_media(trainer, iteration, name, image={**sizes, "encoded_image_string": as_png(image)})

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        """TensorBoard takes a text for Markdown, so any that would change by that goes in a block of code."""
        shown = text if _PROSE.fullmatch(text) else textwrap.indent(text, "    ")
        tensor = {"dtype": "DT_STRING", "string_val": [shown.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._add_media(trainer, iteration, f"{name}/text_summary", tensor=tensor, metadata=metadata)

    def _add_media(self, trainer: EpochBasedTrainer, step: int, tag: str, **content: Any) -> None:
        with self._writing(trainer, step):
            if tag not in self._media:
                self._add(step, summary={"value": [{"tag": tag, **content}]})
                self._media.append(tag)

    @contextlib.contextmanager
    def _writing(self, trainer: EpochBasedTrainer, step: int) -> Iterator[None]:
        """Around a write: begin a file if none is open, and make `step` the current one."""
        folder = core_of(trainer).checkpointer.work_dir / "tensorboard"
        with disk.writing(folder, verb="write to"):
            if self._file is None:
                self._begin_file(folder, self._step if self._step or self._media else step)
            if step != self._step:
                self._step = step
                self._points = {}
                self._media = []
            yield

    def _begin_file(self, folder: Path, cut_at: int) -> None:
        """Open a new file with the current step as the state has it, and cut the old files before the step `cut_at`.

        They are cut last, since they alone have the images and texts that the new one takes over.
        """
        found = {path: self._read(path, cut_at) for path in folder.glob(f"events.out.tfevents.*{_OURS}")}
        self._file = _new_file(folder)
        self._add(0, file_version="brain.Event:2")
        self._add_points(self._step, self._points)
        for value in {value.tag: value for _, media in found.values() for value in media}.values():
            self._add(self._step, summary={"value": [value]})
        for path, (end, _) in found.items():
            if end < path.stat().st_size:
                os.truncate(path, end)

    def _read(self, path: Path, step: int) -> tuple[int, list[Any]]:
        """The offset at which `step` begins in a file, and those of its images and texts that the state names.

        A record is 8 bytes of length, 4 of checksum, an event, and 4 more of checksum. Reading ends at one that a kill
        has cut short.
        """
        size = path.stat().st_size
        end = 0
        media = []
        with path.open("rb") as file, contextlib.suppress(self._damage):
            while file.tell() + 16 + (length := int.from_bytes(file.read(8), "little")) <= size:
                event = self._events.Event.FromString(file.read(length + 8)[4:-4])
                if event.step > step:
                    break
                if event.step < step:
                    end = file.tell()
                else:
                    media += [value for value in event.summary.value if value.tag in self._media]
        return end, media

    def _add_points(self, step: int, points: dict[str, float]) -> None:
        if points:
            self._add(step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in points.items()]})

    def _add(self, step: int, **content: Any) -> None:
        """Append one event. The file has no buffer, so the event outlives a kill."""
        event = self._events.Event(wall_time=time.time(), step=step, **content)
        self._records.RecordWriter(self._file).write(event.SerializeToString())

    def _close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        self._close()  # The next write cuts the files, and begins a new one.

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        self._close()

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self.after_run(trainer)

    def state_dict(self) -> dict[str, Any]:
        """The current step, its numbers, and the tags of its images and texts if it has any."""
        state = {"step": self._step, "points": dict(self._points)}
        return state | {"media": list(self._media)} if self._media else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step = state_dict["step"]
        self._points = dict(state_dict["points"])
        self._media = list(state_dict.get("media", ()))


def _new_file(folder: Path) -> BinaryIO:
    """Create an event file. TensorBoard reads them in the order of names, so it sorts last whatever the clock says."""
    folder.mkdir(exist_ok=True)
    stamps = (re.match(r"events\.out\.tfevents\.(\d+)", path.name) for path in folder.iterdir())
    stamp = max([int(time.time()), *(int(match[1]) + 1 for match in stamps if match)])
    return (folder / f"events.out.tfevents.{stamp:010d}{_OURS}").open("xb", buffering=0)
