"""Logs to MLflow."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import rng
from ..builder import HOOKS
from ..checkpoint.history import catalog
from ..errors import ConfigError, EngineError
from ..reporting.mlflow_store import MlflowStore
from ..reporting.scalars import scalars
from ..storage import disk
from ..storage.location import Location
from ..trees import dotted, leaves
from .core import core_of
from .logger import LoggerHook

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

_RUN_TAG = "engine.run_id"
# Holds the id of a run that has no checkpoint yet. If it dies, the next start is another run to the trainer.
_UNSAVED = ".mlflow-unsaved"
_SECONDS_BETWEEN_RETRIES = 300
_MAX_METRICS, _MAX_PARAMS, _MAX_KEY, _MAX_VALUE = 1000, 100, 250, 6000


@HOOKS.register_module()
@dataclass
class MLflowHook(LoggerHook):
    """Logs curves and the config to one MLflow run, however often the run is resumed.

    The store is `tracking_uri`, else MLflow's own setting, else `work_dir/mlflow.db`. MLflow can't delete
    a point, so a resume skips those that are there.
    """

    tracking_uri: str | None = field(default=None, repr=False)
    experiment: str = "Default"
    run_name: str | None = None
    tags: dict[str, str] | None = None

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        super().after_init(trainer)
        self._run: str | None = None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if not trainer.world.is_main:
            return
        if trainer.run_id is None:
            raise ConfigError("MLflowHook must run after LoadCheckpointHook. Give it a priority above 30.")
        self._waiting: list[Any] = []
        self._retry_at = 0.0
        with rng.preserved():
            self._store = MlflowStore(self.tracking_uri, Path(trainer.work_dir))
            with self._store.reaching() as client:
                self._open_run(client, trainer, trainer.run_id)
        trainer.logger.info(f"Logging to the MLflow run {self._run} in {self._store}.")

    def _open_run(self, client: Any, trainer: EpochBasedTrainer, run_id: str) -> None:
        experiment, marker = _experiment_id(client, self.experiment), Path(trainer.work_dir, _UNSAVED)
        if marker.exists() and (unsaved := marker.read_text()) != run_id:
            saved = {entry.summary.run_id for entry in catalog.scan_run(Location(trainer.work_dir)).stored}
            if unsaved not in saved and (stub := _find(client, experiment, unsaved)):
                client.delete_run(stub.info.run_id)
                trainer.logger.info(f"Marked the MLflow run {stub.info.run_id} as deleted: it had no checkpoint.")
            marker.unlink()
        if run := _find(client, experiment, run_id):
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            if not trainer.iter:
                disk.replace_file(marker, run_id.encode())
            name = self.run_name or Path(trainer.work_dir).resolve().name
            run = client.create_run(experiment, run_name=name, tags={**(self.tags or {}), _RUN_TAG: run_id})
        self._run = run.info.run_id
        self._step = trainer.iter
        self._present = self._points_from(client, self._step)  # By step, from the one that was written last.
        self._back_at: int | None = None  # Where a rollback went to, until the store has been asked what it has.
        # MLflow refuses to change a parameter, so each keeps its first value.
        settings = {_as_key(dotted(path)): str(value)[:_MAX_VALUE] for path, value in leaves(trainer.stored_cfg)}
        params = [self._store.entities.Param(*item) for item in settings.items() if item[0] not in run.data.params]
        for start in range(0, len(params), _MAX_PARAMS):
            client.log_batch(self._run, params=params[start : start + _MAX_PARAMS], synchronous=True)

    def _points_from(self, client: Any, step: int) -> dict[int, set[str]]:
        """The keys that the store has, at each step from `step` on."""
        present: dict[int, set[str]] = {}
        for key in client.get_run(self._run).data.metrics:
            for point in client.get_metric_history(self._run, key):
                if point.step >= step:
                    present.setdefault(point.step, set()).add(point.key)
        return present

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        if self._run is not None:
            self._waiting = [point for point in self._waiting if point.step <= trainer.iter]
            self._present = {trainer.iter: {point.key for point in self._waiting if point.step == trainer.iter}}
            self._step = trainer.iter
            self._back_at = trainer.iter if self._back_at is None else min(self._back_at, trainer.iter)

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        if iteration != self._step:
            self._present.pop(self._step, None)
        self._step, present = iteration, self._present.setdefault(iteration, set())
        for name, value in scalars(mode, values).items():
            if (key := _as_key(name)) not in present:
                present.add(key)
                self._waiting.append(self._store.entities.Metric(key, value, now, iteration))
        if time.monotonic() >= self._retry_at:
            with self._trying(trainer, "Training goes on, and the points are sent later.") as client:
                self._send(client)

    def _send(self, client: Any) -> None:
        if self._back_at is not None:
            stored, self._back_at = self._points_from(client, self._back_at), None
            self._waiting = [point for point in self._waiting if point.key not in stored.get(point.step, ())]
            for step, keys in stored.items():
                self._present.setdefault(step, set()).update(keys)
        # At once, so that a checkpoint does not outlive the points before it.
        while self._waiting:
            client.log_batch(self._run, metrics=self._waiting[:_MAX_METRICS], synchronous=True)
            del self._waiting[:_MAX_METRICS]

    @contextlib.contextmanager
    def _trying(self, trainer: EpochBasedTrainer, consequence: str) -> Iterator[Any]:
        """A store that goes away must not end a run."""
        try:
            with rng.preserved(), self._store.reaching() as client:
                yield client
        except EngineError as error:
            self._retry_at = time.monotonic() + _SECONDS_BETWEEN_RETRIES
            trainer.logger.warning(f"{error} {consequence}")

    def after_save(self, trainer: EpochBasedTrainer, path: str) -> None:
        Path(trainer.work_dir, _UNSAVED).unlink(missing_ok=True)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        if self._run is not None:
            Path(trainer.work_dir, _UNSAVED).unlink(missing_ok=True)
            self._end(trainer, "FINISHED")

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        if self._run is not None and not core_of(trainer).interrupts.is_forced:
            self._end(trainer, "FAILED" if isinstance(error, Exception) else "KILLED")

    def _end(self, trainer: EpochBasedTrainer, status: str) -> None:
        with self._trying(trainer, "MLflow lacks the end of this run; metrics.jsonl has it.") as client:
            self._send(client)
            self._store.end_run(self._run, status)
        self._run = None


def _experiment_id(client: Any, name: str) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name))
        except Exception:
            if (found := client.get_experiment_by_name(name)) is None:  # Else another run was faster.
                raise
    return str(found.experiment_id)


def _find(client: Any, experiment: str, run_id: str) -> Any:
    if not run_id.isalnum():
        return None
    return next(iter(client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'", max_results=1)), None)


def _as_key(name: str) -> str:
    """MLflow takes only names that are plain relative paths."""
    parts = re.sub(r"[^\w/.\- ]", "_", re.sub(r"\[(\d+)\]", r".\1", name))[:_MAX_KEY].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
