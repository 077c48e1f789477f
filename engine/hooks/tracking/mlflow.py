"""Logs to MLflow."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import rng
from ...builder import HOOKS
from ...checkpoint.history import catalog
from ...errors import ConfigError
from ...reporting.images import Pixels, as_png
from ...reporting.mlflow_channel import Channel, open_channel
from ...reporting.mlflow_sender import RUN_TAG
from ...reporting.mlflow_store import store_for
from ...reporting.scalars import scalars
from ...storage import disk
from ...storage.location import Location
from ...trees import dotted, leaves
from ..core import core_of
from ..logger import LoggerHook
from ..traits import Traits

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

# Holds the id of a run that has no checkpoint yet. If it dies, the next start is another run to the trainer.
_UNSAVED = ".mlflow-unsaved"
# The points that the store may lack, so that a checkpoint does not outlive those before it.
_UNSENT = ".mlflow-unsent"
_MAX_KEY, _MAX_VALUE = 250, 6000
# The longest that a run waits for a server: at its start, at its end, and when it is being stopped.
_START_SECONDS, _END_SECONDS, _STOP_SECONDS = 15.0, 30.0, 2.0


@HOOKS.register_module()
@dataclass
class MLflowHook(LoggerHook):
    """Logs curves, images, texts and the config to one MLflow run, however often the run is resumed.

    The store is `tracking_uri`, else MLflow's own setting, else `work_dir/mlflow.db`. MLflow can't delete
    a point, so a resume skips those that are there.
    """

    tracking_uri: str | None = field(default=None, repr=False)
    experiment: str = "Default"
    run_name: str | None = None
    tags: dict[str, str] | None = None

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), service="mlflow")

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        super()._engine_attach(trainer)
        self._channel: Channel | None = None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if not trainer.world.is_main:
            return
        if trainer.run_id is None:
            raise ConfigError("MLflowHook must run after LoadCheckpointHook. Give it a priority above 30.")
        self._folder = core_of(trainer).checkpointer.work_dir
        self._unsent = self._folder / f"{_UNSENT}-{re.sub(r'[^A-Za-z0-9]', '_', self.name)}"
        with rng.preserved():
            store = store_for(self.tracking_uri, self._folder)
        left = [point for point in _points_in(self._unsent, trainer.run_id) if point[3] <= trainer.iter]
        settings = {_as_key(dotted(path)): str(value)[:_MAX_VALUE] for path, value in leaves(trainer.stored_cfg)}
        channel = open_channel(store, trainer.logger)
        channel.put(
            {
                "kind": "open",
                "experiment": self.experiment,
                "name": self.run_name or self._folder.resolve().name,
                "tags": {**{key: str(value) for key, value in (self.tags or {}).items()}, RUN_TAG: trainer.run_id},
                "params": settings,
                "unsaved": self._take_marker(trainer, trainer.run_id),
                "step": min([trainer.iter, *(point[3] for point in left)]),
            }
        )
        try:
            fault = channel.drain(lambda waited: waited > _START_SECONDS or _is_stopping(trainer))
        except BaseException:
            channel.close()
            raise
        self._channel = channel
        if fault:
            trainer.logger.warning(f"{fault} Training goes on, and the points are sent later.")
        else:
            trainer.logger.info(f"Logging to the MLflow run {channel.run} in {store}.")
        self._unsent.unlink(missing_ok=True)
        self._put(trainer, left)

    def _take_marker(self, trainer: EpochBasedTrainer, run_id: str) -> str | None:
        """Returns the id of an earlier run in this folder that never had a checkpoint."""
        marker, unsaved = self._folder / _UNSAVED, None
        with disk.writing(marker):
            if marker.exists() and (noted := marker.read_text()) != run_id:
                if all(entry.summary.run_id != noted for entry in catalog.scan_run(Location(str(self._folder))).stored):
                    trainer.logger.info(
                        "The last MLflow run of this folder had no checkpoint, and is marked as deleted."
                    )
                    unsaved = noted
                marker.unlink()
            if not trainer.iter:
                disk.replace_file(marker, run_id.encode())
        return unsaved

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        if self._channel is not None:
            self._channel.put({"kind": "back", "step": trainer.iter})

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        self._put(trainer, [[_as_key(name), value, now, iteration] for name, value in scalars(mode, values).items()])

    def write_image(self, trainer: EpochBasedTrainer, name: str, iteration: int, image: Pixels) -> None:
        self._put_file(trainer, f"images/{_as_key(name)}/{iteration:08d}.png", iteration, as_png(image, "mlflow"))

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        self._put_file(trainer, f"texts/{_as_key(name)}/{iteration:08d}.txt", iteration, text.encode())

    def _put_file(self, trainer: EpochBasedTrainer, path: str, step: int, content: bytes) -> None:
        """An artifact, whose path has the step, so that a step which is repeated replaces it."""
        self._put(trainer, [[path, base64.b64encode(content).decode(), int(time.time() * 1000), step]])

    def _put(self, trainer: EpochBasedTrainer, points: list[Any]) -> None:
        if self._channel is None or not points:
            return
        mode = "w" if self._channel.is_empty else "a"
        self._channel.put({"kind": "points", "points": points})
        with contextlib.suppress(OSError):  # A full disk is for the next save to report.
            if self._channel.is_empty:
                self._unsent.unlink(missing_ok=True)
            else:
                with self._unsent.open(mode) as file:
                    file.write(json.dumps([trainer.run_id, points]) + "\n")

    def after_save(self, trainer: EpochBasedTrainer, path: str) -> None:
        if self._channel is not None:
            (self._folder / _UNSAVED).unlink(missing_ok=True)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        self.after_save(trainer, "")
        self._end(trainer, "FINISHED", _END_SECONDS)

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self._end(trainer, "FAILED" if isinstance(error, Exception) else "KILLED", _STOP_SECONDS)

    def _end(self, trainer: EpochBasedTrainer, status: str, seconds: float) -> None:
        if (channel := self._channel) is None:
            return
        self._channel = None
        with contextlib.closing(channel):
            if core_of(trainer).interrupts.is_forced:
                return
            channel.put({"kind": "end", "status": status})
            if fault := channel.drain(lambda waited: waited > (_STOP_SECONDS if _is_stopping(trainer) else seconds)):
                trainer.logger.warning(f"{fault} MLflow lacks the end of this run. A resume sends it.")
            else:
                self._unsent.unlink(missing_ok=True)


def _is_stopping(trainer: EpochBasedTrainer) -> bool:
    return core_of(trainer).interrupts.pending() is not None


def _points_in(file: Path, run_id: str) -> list[Any]:
    points: list[Any] = []
    with contextlib.suppress(FileNotFoundError, ValueError):  # A kill may have cut the last line short.
        for owner, some in map(json.loads, file.read_bytes().splitlines()):
            points += some if owner == run_id else []
    return points


def _as_key(name: str) -> str:
    """MLflow takes only names that are plain relative paths."""
    parts = re.sub(r"[^\w/.\- ]", "_", re.sub(r"\[(\d+)\]", r".\1", name))[:_MAX_KEY].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
