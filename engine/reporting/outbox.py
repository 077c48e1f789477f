"""The durable queue of points that MLflow or W&B does not have yet.

A checkpoint must not outlive the points before it: a resume does not repeat those steps, so the curves would keep a
gap. A dashboard's hook therefore puts each point here before it sends it, and a resume sends what it finds.

An outbox is a folder in the run's folder. It holds each image as a PNG file, and `journal.jsonl`: a `Head` on the
first line, then a `Point` on each.
"""

from __future__ import annotations

import shutil
import threading
import uuid
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..storage import disk
from ..storage.json_lines import json_line, read_lines


class Point(NamedTuple):
    """One value at one step. That of an image is the bytes of a PNG file, and in an outbox the name of that file."""

    step: int
    key: str
    kind: Literal["number", "image", "text"]
    value: Any
    time: int = 0  # Milliseconds since 1970. Journals of earlier versions lack it.


class Head(NamedTuple):
    """What one start of a run tells the next about the points."""

    sent: int = -1  # The dashboard is known to have all steps up to this one.
    recipient: str | None = None  # Whom the points were for, in the hook's own terms.


class Outbox:
    """The points that wait in `folder`, which need not exist yet.

    A start calls `reopen`, and then `add` for what it logs. Points leave in one of two ways. Where the dashboard
    confirms each batch, read `waiting()` and then `confirm` it, which another thread may do. Where a client only
    buffers them, `take` them: they stay in the files until the next `rewrite`.

    Lines are handed to the operating system at once but not synced, so they outlive a kill and not a power cut.
    A write that fails raises `EngineError`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "journal.jsonl"
        self._lock = threading.Lock()
        # A head is too short for a point, and a point too long for a head, so each reader skips the other's lines.
        self.head = next(iter(read_lines(self._file.read_bytes, lambda line: Head(*line))), Head())
        self._points = read_lines(self._file.read_bytes, _as_point)

    def reopen(self, head: Head, step: int) -> None:
        """Go on from `step`. Drops the points that `head` says were sent, and those that the run will log again."""
        self._points = [point for point in self._points if head.sent < point.step <= step]
        self.rewrite(head)

    def rewrite(self, head: Head) -> None:
        """Make the files hold `head` and the points that still wait, and nothing else."""
        self.head = head
        with disk.writing(self._file):
            self.folder.mkdir(parents=True, exist_ok=True)
            disk.replace_file(self._file, "".join(map(json_line, [head, *self._points])).encode())
            images = {self.folder / point.value for point in self._points if point.kind == "image"}
            for image in set(self.folder.glob("*.png")) - images:
                image.unlink()

    def add(self, points: list[Point]) -> None:
        """Put points at the end of the queue. Numbers and texts wait in memory even if the disk refuses them."""
        with self._lock, disk.writing(self._file):
            points = [self._store_image(point) if point.kind == "image" else point for point in points]
            self._points += points
            self.folder.mkdir(exist_ok=True)  # `confirm` may have deleted it.
            with self._file.open("a") as file:
                file.writelines(map(json_line, points if file.tell() else [self.head, *points]))

    def _store_image(self, point: Point) -> Point:
        name = f"{uuid.uuid4().hex}.png"
        self.folder.mkdir(exist_ok=True)
        disk.replace_file(self.folder / name, point.value)
        return point._replace(value=name)

    def waiting(self) -> list[Point]:
        """A copy of the queue, in the order of `add`."""
        return list(self._points)

    def confirm(self, count: int) -> None:
        """The dashboard has the first `count` points. Once none waits, the folder is deleted."""
        with self._lock:
            del self._points[:count]
            if not self._points:
                shutil.rmtree(self.folder, ignore_errors=True)

    def take(self, before: float) -> list[Point]:
        """Remove the points of the steps before `before` from the queue, and return them in the order of steps."""
        taken = [point for point in self._points if point.step < before]
        self._points = [point for point in self._points if point.step >= before]
        return sorted(taken, key=lambda point: point.step)

    def drop_after(self, step: int) -> None:
        """Remove the points of the steps that a rollback to `step` has abandoned."""
        self._points = [point for point in self._points if point.step <= step]


def _as_point(line: list[Any]) -> Point:
    """The point of a line, in which NaN and infinity are text."""
    point = Point(*line)
    return point._replace(value=float(point.value)) if point.kind == "number" else point
