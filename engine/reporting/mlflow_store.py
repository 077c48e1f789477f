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


class MlflowStore:
    """Owns the client of one tracking store."""

    def __init__(self, uri: str | None, work_dir: Path) -> None:
        with _environment(_QUIET_IMPORT):
            mlflow = import_extra("mlflow", "mlflow")
        self.entities = mlflow.entities
        uri = uri or (mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None)
        file = work_dir.resolve() / "mlflow.db"
        if uri is None and re.search(r"\?|%[0-9a-fA-F]{2}", str(file)):
            raise ConfigError(f"MLflowHook: a database URI can't name {file}, with its ? or %. Set tracking_uri.")
        self._uri: str = uri or f"sqlite:///{file}"
        if self._uri.startswith("sqlite"):
            for package in ("sqlalchemy", "alembic"):
                import_extra(package, "mlflow")
        with self._hiding_credentials():
            if uri is None and not file.exists():
                _create(mlflow, file)
            self._client = mlflow.MlflowClient(self._uri)

    def __str__(self) -> str:
        return self._scrub(self._uri)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[Any]:
        """MLflow's client. Whatever goes wrong with it becomes an EngineError."""
        with self._hiding_credentials():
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
            raise EngineError(f"Can't log to MLflow at {self}: {cause.rstrip('.')}.") from None

    def _scrub(self, text: str) -> str:
        if match := re.match(r"[\w+]+://([^/].*)@", self._uri):
            secret = match[1].partition(":")[2] or match[1]
            for form in (match[1], secret, unquote(secret)):
                text = text.replace(form, "***")
        return redact(text)


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _create(mlflow: Any, file: Path) -> None:
    """MLflow builds its tables in many steps, and can't open a database that a kill left half built."""
    for leftover in file.parent.glob(f"{_DRAFT}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=file.parent, ignore_cleanup_errors=True) as folder:
        mlflow.MlflowClient(f"sqlite:///{folder}/{file.name}").search_experiments(max_results=1)
        shutil.copyfile(Path(folder, file.name), whole := Path(folder, "whole"))  # MLflow keeps the draft open.
        os.replace(whole, file)
