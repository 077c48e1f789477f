"""All calls of MLflow's client: finding a tracking store, and writing one run to it.

MLflow is imported without changing the process's logging, and no error shows a credential. For a server the
`MlflowRun` lives in a helper process, so this module imports no torch.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import ConfigError, EngineError, import_extra
from ..redaction import checksum_of, hide, hide_in_urls, note_secrets, secrets_in_urls
from ..version import __version__
from .outbox import Point

# MLflow reads these when it is imported. It would replace the handlers of other libraries, and report its use.
_QUIET_IMPORT = {"MLFLOW_CONFIGURE_LOGGING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# MLflow's own retries take four minutes. Ours go on for as long as the run does.
_NO_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_DRAFT = ".mlflow-draft-"
_RUN_TAG = "engine.run_id"
_VERSION_TAG = "engine.version"
_NAME_TAG = "engine.name."  # With a checksum of a key. Its value is the name that has the key, if that is another.
# MLflow's limits: the items of one request, and the characters of a name and of a parameter.
_MAX_METRICS = 1000
_MAX_PARAMS = 100
_MAX_KEY = 250
_MAX_VALUE = 6000


class UnreachableError(EngineError):
    """A server has not answered, or is out of order. Unlike a refusal, that may pass."""


def store_for(uri: str | None, work_dir: Path) -> MlflowStore:
    """The store at `uri`, else the one of MLflow's own setting, else a database in `work_dir`, which is absolute."""
    mlflow = _import_mlflow()
    file = work_dir / "mlflow.db"
    if uri or mlflow.is_tracking_uri_set():
        store = MlflowStore(uri or mlflow.get_tracking_uri())
    elif re.search(r"\?|%[0-9a-fA-F]{2}", str(file)):
        raise ConfigError(f"MLflowHook: a database URI can't name {file}, with its ? or %. Set tracking_uri.")
    else:
        store = MlflowStore(f"sqlite:///{file}", file)
    note_secrets(secrets_in_urls(store.uri))
    if store.uri.startswith("sqlite"):
        import_extra("sqlalchemy", "mlflow")
        import_extra("alembic", "mlflow")
    return store


@dataclass
class MlflowStore:
    """One tracking store, and its client, which is made at the first use. `str()` gives its URI without credentials.

    `file` is given for a database of our own, which is created if it is missing.
    """

    uri: str = field(repr=False)
    file: Path | None = None

    def __str__(self) -> str:
        return hide_in_urls(self.uri)

    @property
    def is_local(self) -> bool:
        """Whether it is a database in a file or a folder, and not a server."""
        return self.uri.startswith(("sqlite", "file:")) or ("://" not in self.uri and self.uri != "databricks")

    @property
    def artifacts(self) -> str | None:
        """Where our own database keeps artifacts. MLflow's choice is the folder where the process happens to be."""
        return None if self.file is None else self.file.with_name("mlruns").as_uri()

    @cached_property
    def _client(self) -> Any:
        if self.file is not None and not self.file.exists():
            _create_database(self.file, self.artifacts)
        return _import_mlflow().MlflowClient(self.uri)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[Any]:
        """Gives MLflow's client. Any error in the block becomes an `EngineError` that shows no credential."""
        try:
            yield self._client
        except EngineError:
            raise
        except Exception as error:
            cause = hide(str(error), secrets_in_urls(self.uri)).strip().partition("\n")[0] or type(error).__name__
            kind = UnreachableError if _may_pass(error) and not self.is_local else EngineError
            raise kind(f"Can't log to MLflow at {self}: {cause.rstrip('.')}.") from None


@dataclass
class MlflowRun:
    """Writes one run to a store, through calls of `update`. Until the first of them it can be pickled.

    MLflow can't delete a point or change a parameter, so each keeps the first value that it was given.
    """

    store: MlflowStore
    run_id: str  # The trainer's. It is a tag of the MLflow run, by which a resume finds that.
    experiment: str
    name: str
    tags: dict[str, str]
    params: dict[str, str]
    abandoned_id: str | None  # That of an earlier run, which is to be marked as deleted.
    images: Path  # The folder of the outbox.

    def __post_init__(self) -> None:
        self._mlflow_id: str | None = None
        self._keys = _Keys()
        # The steps and keys of all points that the store has from the step `_known_from` on.
        self._present: set[tuple[int, str]] = set()
        self._known_from: float = math.inf

    def in_helper(self, show_life: Callable[[], None]) -> MlflowRun:
        """The `build` of a `HelperProcess`, whose environment is ours to change."""
        os.environ.update(_NO_RETRIES | os.environ)
        _import_mlflow()
        return self

    def update(self, points: list[Point], status: str | None) -> tuple[str, str | None]:
        """Open the run if that is still to do, write the points, and set `status` if it is given.

        Returns:
            MLflow's id for the run, and why an image or a text was left out, if one was.

        Raises:
            EngineError: The store has failed. The call can be repeated, and writes no point twice.
        """
        with self.store.reaching() as client:
            self._mlflow_id = self._mlflow_id or self._open(client)
            self._claim_keys(client, points)
            lost = [self._log_artifact(client, point) for point in points if point.kind != "number"]
            self._log_numbers(client, [point for point in points if point.kind == "number"])
            if status is not None:
                with _environment({"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}):  # It has the credentials.
                    client.set_terminated(self._mlflow_id, status)
        return self._mlflow_id, next(filter(None, lost), None)

    def _open(self, client: Any) -> str:
        """Find or create the run, give it the parameters that it lacks, and return MLflow's id for it."""
        experiment = _experiment_id(client, self.experiment, self.store.artifacts)
        abandoned = _find_run(client, experiment, self.abandoned_id)
        if abandoned:
            client.delete_run(abandoned.info.run_id)
        run = _find_run(client, experiment, self.run_id)
        if run:
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {**self.tags, _RUN_TAG: self.run_id, _VERSION_TAG: __version__}
            run = client.create_run(experiment, run_name=self.name, tags=tags)
        self._keys = _Keys.of(run)
        keys = _Keys()
        keys.claim(self.params)
        params = {keys[name]: value[:_MAX_VALUE] for name, value in self.params.items()}
        new = [_import_mlflow().entities.Param(key, params[key]) for key in params if key not in run.data.params]
        for start in range(0, len(new), _MAX_PARAMS):
            client.log_batch(run.info.run_id, params=new[start : start + _MAX_PARAMS], synchronous=True)
        return str(run.info.run_id)

    def _claim_keys(self, client: Any, points: list[Point]) -> None:
        """Give each new name its key, and tag the run with those that differ, so that a resume keeps to them."""
        self._keys.claim(map(_name_of, points))
        while self._keys.unsaved:
            tags = [_import_mlflow().entities.RunTag(*tag) for tag in self._keys.unsaved[:_MAX_PARAMS]]
            client.log_batch(self._mlflow_id, tags=tags, synchronous=True)
            del self._keys.unsaved[: len(tags)]

    def _log_numbers(self, client: Any, points: list[Point]) -> None:
        """Write those that the store lacks. It is asked what it has at first, and when steps go back in a rollback."""
        if not points:
            return
        first_step = min(point.step for point in points)
        if first_step < self._known_from:
            keys = client.get_run(self._mlflow_id).data.metrics
            histories = (client.get_metric_history(self._mlflow_id, key) for key in keys)
            self._present = {(old.step, old.key) for history in histories for old in history if old.step >= first_step}
            self._known_from = first_step
        metric_class = _import_mlflow().entities.Metric
        firsts: dict[tuple[int, str], Any] = {}
        for step, name, _, value, time in points:
            firsts.setdefault((step, self._keys[name]), metric_class(self._keys[name], value, time, step))
        new = [metric for place, metric in firsts.items() if place not in self._present]
        for start in range(0, len(new), _MAX_METRICS):
            batch = new[start : start + _MAX_METRICS]
            client.log_batch(self._mlflow_id, metrics=batch, synchronous=True)
            self._present.update((metric.step, metric.key) for metric in batch)
        self._known_from = points[-1].step
        self._present = {(step, key) for step, key in self._present if step >= self._known_from}

    def _log_artifact(self, client: Any, point: Point) -> str | None:
        """Store an image or a text under its step, so that a step which is repeated replaces it.

        Artifacts have a store of their own. If only that one fails, the curves must still get through, so the
        error is returned and not raised.
        """
        is_image = point.kind == "image"
        try:
            with self.store.reaching(), tempfile.TemporaryDirectory() as folder:
                file = Path(folder, f"{point.step:08d}.{'png' if is_image else 'txt'}")
                file.write_bytes((self.images / point.value).read_bytes() if is_image else point.value.encode())
                client.log_artifact(self._mlflow_id, str(file), self._keys[_name_of(point)])
        except EngineError as error:
            if isinstance(error, UnreachableError):
                client.get_run(self._mlflow_id)  # It fails too if the whole server is away. Then all is tried again.
            return str(error)
        return None


class _Keys:
    """Gives each name a key that MLflow takes, and never the same key to two.

    A name gets its `_as_key` spelling. If another name has that already, a checksum is added.

    Attributes:
        unsaved: The tags that the run needs to tell the next start who has which key.
    """

    def __init__(self) -> None:
        self.unsaved: list[tuple[str, str]] = []
        self._keys: dict[str, str] = {}
        self._owners: dict[str, str] = {}  # The name that has a key, by the key's tag.

    @classmethod
    def of(cls, run: Any) -> _Keys:
        """The keys as an MLflow run has them. In one from before the tags, any name may go on with its spelling."""
        keys = cls()
        if _VERSION_TAG in run.data.tags:
            keys._owners = {_NAME_TAG + checksum_of(key): key for key in run.data.metrics}
        keys._owners |= {tag: name for tag, name in run.data.tags.items() if tag.startswith(_NAME_TAG)}
        return keys

    def __getitem__(self, name: str) -> str:
        return self._keys[name]

    def claim(self, names: Iterable[str]) -> None:
        """Choose a key for each name that has none. Those that MLflow takes as they are go first."""
        for name in sorted(set(names) - self._keys.keys(), key=lambda name: (_as_key(name) != name, name)):
            key = _as_key(name)
            if self._owners.get(_NAME_TAG + checksum_of(key), name) != name:
                key = f"{key[: _MAX_KEY - 9]}-{checksum_of(name)}"
            tag = _NAME_TAG + checksum_of(key)
            if key != name and tag not in self._owners:
                self.unsaved.append((tag, name))
            self._owners[tag] = name
            self._keys[name] = key


def _name_of(point: Point) -> str:
    """A number's name, or the folder of an image's or a text's files."""
    return point.key if point.kind == "number" else f"{point.kind}s/{point.key}"


def _experiment_id(client: Any, name: str, artifacts: str | None) -> str:
    """The id of the experiment `name`, which is created if it is missing."""
    found = client.get_experiment_by_name(name)
    if found is None:
        try:
            return str(client.create_experiment(name, artifacts))
        except Exception:
            found = client.get_experiment_by_name(name)  # Another run may have been faster.
            if found is None:
                raise
    return str(found.experiment_id)


def _find_run(client: Any, experiment: str, run_id: str | None) -> Any:
    """The MLflow run that has the trainer's `run_id` as its tag, or None. An id that needs quoting is none of ours."""
    if not run_id or not run_id.isalnum():
        return None
    return next(iter(client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'", max_results=1)), None)


def _as_key(name: str) -> str:
    """A name that MLflow takes, which must be a plain relative path: `a[0]` becomes `a.0`, and `a@5/..` `a_5/_`."""
    name = re.sub(r"\[(\d+)\]", r".\1", name)
    parts = re.sub(r"[^\w/.\- ]", "_", name)[:_MAX_KEY].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _import_mlflow() -> Any:
    """The `mlflow` module. Raises `EngineError`, with the command to install it, if it is missing."""
    with _environment(_QUIET_IMPORT):
        return import_extra("mlflow", "mlflow")


def _may_pass(error: BaseException | None) -> bool:
    """Whether an error is an outage. MLflow has one class for all; those of the connection are OSErrors underneath."""
    if error is None:
        return False
    is_servers = re.search(r"error code (429|5\d\d)|TEMPORARILY_UNAVAILABLE", str(error)) is not None
    return isinstance(error, OSError) or is_servers or _may_pass(error.__cause__ or error.__context__)


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    """For the block, set those variables that the user has not."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _create_database(file: Path, artifacts: str | None) -> None:
    """Build a database aside and rename it. MLflow takes many steps, and can't open one that a kill left half built."""
    for leftover in file.parent.glob(f"{_DRAFT}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=file.parent, ignore_cleanup_errors=True) as folder:
        stores = import_extra("mlflow.store.tracking.sqlalchemy_store", "mlflow")
        stores.SqlAlchemyStore(f"sqlite:///{folder}/{file.name}", artifacts)
        copy = shutil.copyfile(Path(folder, file.name), Path(folder, "whole"))  # MLflow keeps the draft open.
        os.replace(copy, file)
