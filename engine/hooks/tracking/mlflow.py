"""Logs to MLflow.

The hook puts points in an `Outbox`. A sender (`reporting/mlflow_sender.py`) decides when they go, and gives them to
an `MlflowRun` (`reporting/mlflow_store.py`), which makes all calls of MLflow's client.
"""

from __future__ import annotations

import base64
import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import rng
from ...builder import HOOKS
from ...checkpoint.history import catalog
from ...config.secrets import storable
from ...errors import ConfigError, EngineError
from ...redaction import has_hidden_login, hide
from ...reporting.mlflow_sender import BackgroundSender, Sender
from ...reporting.mlflow_store import MlflowRun, store_for
from ...reporting.outbox import Head, Outbox, Point
from ...storage import disk
from ...storage.json_lines import read_lines
from ...storage.location import Location
from ...trees import dotted, leaves
from ..core import core_of
from .dashboard import OutboxHook, run_id_for

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

# Holds the id of a run that has no checkpoint yet. If it dies, the next start is another run to the trainer.
_UNSAVED = ".mlflow-unsaved"
# The longest that a run waits for a server: at its start, at its end, and when it is being stopped.
_START_SECONDS = 15.0
_END_SECONDS = 30.0
_STOP_SECONDS = 2.0


@HOOKS.register_module()
@dataclass
class MLflowHook(OutboxHook):
    """Logs curves, images, texts and the config to one MLflow run, however often the run is resumed.

    MLflow can't delete a point, so a resume or a rollback skips those that are there. A store that refuses the run
    at its start is an `EngineError`. Any later failure is a warning, and the points wait in the run's folder.

    Args:
        tracking_uri: The store. By default MLflow's own setting, else `work_dir/mlflow.db`.
        experiment: The experiment's name. It is created if it is missing.
        run_name: By default the name of `work_dir`.
        tags: Set when the MLflow run is created.
    """

    _SERVICE = "mlflow"

    tracking_uri: str | None = field(default=None, repr=False)
    experiment: str = "Default"
    run_name: str | None = None
    tags: dict[str, str] | None = None

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        super()._engine_attach(trainer)
        self._sender: Sender | None = None  # Only on rank 0, from `before_run` to the run's end.

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Open the MLflow run, and begin to send what earlier starts have left in the outbox."""
        if not trainer.world.is_main:
            return
        run_id = run_id_for("MLflowHook", trainer)
        if has_hidden_login(self.tracking_uri or ""):
            raise ConfigError(
                f"{self.name}: the login of tracking_uri was hidden when the config was stored. Use the config that "
                "you wrote, or add --set 'train.hooks[N].tracking_uri=VALUE', where N is the hook's place in the list."
            )
        self._folder = core_of(trainer).checkpointer.work_dir.resolve()
        with rng.preserved():
            store = store_for(self.tracking_uri, self._folder)
        self._outbox = self._open_outbox(run_id, trainer.iter)
        run = MlflowRun(
            store=store,
            run_id=run_id,
            experiment=self.experiment,
            name=hide(self.run_name or self._folder.name),
            tags={key: str(value) for key, value in storable(self.tags or {}, {}).items()},
            params={dotted(path): str(value) for path, value in leaves(trainer.stored_cfg)},
            abandoned_id=self._swap_marker(trainer, run_id),
            images=self._outbox.folder,
        )
        sender = (Sender if store.is_local else BackgroundSender)(run, self._outbox, trainer.logger)
        try:
            sender.start(gives_up=lambda waited: waited > _START_SECONDS or _is_stopping(trainer))
        except BaseException:
            sender.close()
            raise
        self._sender = sender

    def _open_outbox(self, run_id: str, step: int) -> Outbox:
        """The outbox, with the points up to `step` that earlier starts of this run could not send."""
        outbox = Outbox(self._folder / f".mlflow-outbox-{self._file_name}")
        if outbox.head.recipient != run_id:  # Another run has had this folder.
            outbox.drop_after(-1)
        outbox.reopen(Head(recipient=run_id), step)
        old_file = self._folder / f".mlflow-unsent-{self._file_name}"
        outbox.add([point for point in _read_old_queue(old_file, run_id) if point.step <= step])
        old_file.unlink(missing_ok=True)
        return outbox

    def _swap_marker(self, trainer: EpochBasedTrainer, run_id: str) -> str | None:
        """Mark a new run as unsaved. Returns the id of an earlier run in this folder that never had a checkpoint."""
        marker = self._folder / _UNSAVED
        abandoned_id = None
        with disk.writing(marker):
            noted_id = marker.read_text() if marker.exists() else run_id
            if noted_id != run_id:
                stored = catalog.scan_run(Location(str(self._folder))).stored
                if all(entry.summary.run_id != noted_id for entry in stored):
                    trainer.logger.info(
                        "The last MLflow run of this folder had no checkpoint, and is marked as deleted."
                    )
                    abandoned_id = noted_id
                marker.unlink()
            if not trainer.iter:
                disk.replace_file(marker, run_id.encode())
        return abandoned_id

    def _add(self, trainer: EpochBasedTrainer, points: list[Point]) -> None:
        if self._sender is not None:
            with contextlib.suppress(EngineError):  # A full disk is for the next save to report.
                self._outbox.add(points)
            self._sender.notify()

    def after_save(self, trainer: EpochBasedTrainer, path: str) -> None:
        """The run has a checkpoint, so the next start in this folder must not mark it as deleted."""
        if self._sender is not None:
            (self._folder / _UNSAVED).unlink(missing_ok=True)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        self.after_save(trainer, "")  # A run that has finished is kept, also without a checkpoint.
        self._end(trainer, "FINISHED", _END_SECONDS)

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self._end(trainer, "FAILED" if isinstance(error, Exception) else "KILLED", _STOP_SECONDS)

    def _end(self, trainer: EpochBasedTrainer, status: str, seconds: float) -> None:
        """Send the rest and the run's status within `seconds`. After a second Ctrl-C, nothing is waited for."""
        if self._sender is None:
            return
        with contextlib.closing(self._sender) as sender:
            self._sender = None
            if not core_of(trainer).interrupts.is_forced:
                sender.finish(status, lambda waited: waited > (_STOP_SECONDS if _is_stopping(trainer) else seconds))


def _is_stopping(trainer: EpochBasedTrainer) -> bool:
    """Whether a signal has come that the run has yet to act on."""
    return core_of(trainer).interrupts.pending() is not None


def _read_old_queue(file: Path, run_id: str) -> list[Point]:
    """This run's points in the file that earlier versions kept in place of an outbox.

    Each line has a run's id and a list of `[key, value, time, step]`. For an image or a text the key is the
    artifact's path, such as `images/<name>/<step>.png`, and the value is its content in base64.
    """

    def as_point(key: str, value: Any, time: int, step: int) -> Point:
        if not isinstance(value, str):
            return Point(step, key, "number", value, time)
        name = key.partition("/")[2].rpartition("/")[0]
        if key.startswith("images/"):
            return Point(step, name, "image", base64.b64decode(value), time)
        return Point(step, name, "text", base64.b64decode(value).decode(), time)

    lines = read_lines(file.read_bytes, lambda line: [as_point(*each) for each in line[1] if line[0] == run_id])
    return [point for points in lines for point in points]
