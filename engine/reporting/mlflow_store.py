"""Opens an MLflow store without changing the process's logging, and keeps its credentials out of messages."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..config.secrets import redact
from ..errors import ConfigError, EngineError, import_extra

# MLflow reads these when it is imported. It would replace the handlers of other libraries, and report its use.
_QUIET_IMPORT = {"MLFLOW_CONFIGURE_LOGGING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_DRAFT = ".mlflow-draft-"


class UnreachableError(EngineError):
    """The store has not answered, or is out of order. That may pass."""


def store_for(uri: str | None, work_dir: Path) -> MlflowStore:
    """The one at `uri`, else at MLflow's own setting, else in the run's folder."""
    mlflow = _import_mlflow()
    if uri := uri or (mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None):
        return MlflowStore(uri)
    file = work_dir.resolve() / "mlflow.db"
    if re.search(r"\?|%[0-9a-fA-F]{2}", str(file)):
        raise ConfigError(f"MLflowHook: a database URI can't name {file}, with its ? or %. Set tracking_uri.")
    return MlflowStore(f"sqlite:///{file}", file)


class MlflowStore:
    """Owns the client of one tracking store, which it makes at the first use. `file` is a database of our own."""

    def __init__(self, uri: str, file: Path | None = None) -> None:
        self._mlflow = _import_mlflow()
        self.entities, self.uri, self._file = self._mlflow.entities, uri, file
        self.is_local = uri.startswith(("sqlite", "file:")) or ("://" not in uri and uri != "databricks")
        # MLflow's own choice is the folder where the process happens to be.
        self.artifacts = None if file is None else file.with_name("mlruns").as_uri()
        self._client: Any = None
        if uri.startswith("sqlite"):
            for package in ("sqlalchemy", "alembic"):
                import_extra(package, "mlflow")

    def __str__(self) -> str:
        return self._scrub(self.uri)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[Any]:
        """MLflow's client. Whatever goes wrong with it becomes an EngineError."""
        with self._hiding_credentials():
            if self._client is None:
                if self._file is not None and not self._file.exists():
                    _create(self._file, self.artifacts)
                self._client = self._mlflow.MlflowClient(self.uri)
            yield self._client

    def end_run(self, run: str | None, status: str) -> None:
        with _environment({"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}):  # The URL has the credentials.
            self._client.set_terminated(run, status)

    @contextlib.contextmanager
    def _hiding_credentials(self) -> Iterator[None]:
        try:
            yield
        except EngineError:
            raise
        except Exception as error:
            cause = self._scrub(str(error).strip().partition("\n")[0] or type(error).__name__)
            kind = UnreachableError if _may_pass(error) else EngineError
            raise kind(f"Can't log to MLflow at {self}: {cause.rstrip('.')}.") from None

    def _scrub(self, text: str) -> str:
        if match := re.match(r"[\w+]+://([^/].*)@", self.uri):
            secret = match[1].partition(":")[2] or match[1]
            for form in (match[1], secret, unquote(secret)):
                text = text.replace(form, "***")
        return redact(text)


def _import_mlflow() -> Any:
    with _environment(_QUIET_IMPORT):
        return import_extra("mlflow", "mlflow")


def _may_pass(error: BaseException | None) -> bool:
    """MLflow has one class for all its errors. Those of the connection are OSErrors underneath."""
    if error is None:
        return False
    is_servers = re.search(r"error code (429|5\d\d)|TEMPORARILY_UNAVAILABLE", str(error)) is not None
    return isinstance(error, OSError) or is_servers or _may_pass(error.__cause__ or error.__context__)


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _create(file: Path, artifacts: str | None) -> None:
    """MLflow builds its tables in many steps, and can't open a database that a kill left half built."""
    for leftover in file.parent.glob(f"{_DRAFT}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=file.parent, ignore_cleanup_errors=True) as folder:
        stores = import_extra("mlflow.store.tracking.sqlalchemy_store", "mlflow")
        stores.SqlAlchemyStore(f"sqlite:///{folder}/{file.name}", artifacts)
        shutil.copyfile(Path(folder, file.name), whole := Path(folder, "whole"))  # MLflow keeps the draft open.
        os.replace(whole, file)
