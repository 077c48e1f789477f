"""The way from the training thread to an MLflow store, on which no step and no stop waits for a server."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from .. import rng
from ..errors import EngineError
from . import mlflow_sender
from .mlflow_sender import Message, Sender
from .mlflow_store import MlflowStore

_SECONDS_BETWEEN_RETRIES = 300
_LATER = "Training goes on, and the points are sent later."


class Channel(Protocol):
    """Takes messages in order."""

    @property
    def run(self) -> str | None:
        """MLflow's id, once the store has answered."""

    @property
    def is_empty(self) -> bool:
        """Whether the store has all that was put."""

    def put(self, message: Message) -> None: ...

    def drain(self, gives_up: Callable[[float], bool]) -> str | None:
        """Wait for one attempt at all that was put. Returns why it failed, and raises if the store refuses the run.

        `gives_up` is asked with the seconds that have passed.
        """

    def close(self) -> None: ...


def open_channel(store: MlflowStore, logger: logging.Logger) -> Channel:
    return _Direct(store, logger) if store.is_local else _ThroughChild(store, logger)


class _Direct:
    """For a database in a file, which answers at once."""

    def __init__(self, store: MlflowStore, logger: logging.Logger) -> None:
        self._sender, self._logger, self._retry_at = Sender(store), logger, 0.0

    @property
    def run(self) -> str | None:
        return self._sender.run

    @property
    def is_empty(self) -> bool:
        return not self._sender.waiting

    def put(self, message: Message) -> None:
        self._sender.waiting.append(message)
        is_due = message["kind"] == "points" and self.run is not None and time.monotonic() >= self._retry_at
        if is_due and (fault := self.drain(lambda _: False)):
            self._retry_at = time.monotonic() + _SECONDS_BETWEEN_RETRIES
            self._logger.warning(f"{fault} {_LATER}")

    def drain(self, gives_up: Callable[[float], bool]) -> str | None:
        had_remark = self._sender.remark is not None
        try:
            with rng.preserved():
                self._sender.flush()
        except EngineError as error:
            if self.run is None:
                raise
            return str(error)
        finally:
            if self._sender.remark and not had_remark:
                self._logger.warning(self._sender.remark)
        return None

    def close(self) -> None:
        pass


class _ThroughChild:
    """For a server. A thread would not do: MLflow's client draws from the random stream that the run depends on."""

    def __init__(self, store: MlflowStore, logger: logging.Logger) -> None:
        self._name, self._logger, self._count = str(store), logger, 0
        self._answer: Message = {"run": None, "done": 0, "seen": 0}  # The last one.
        self._is_awaited = True
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-m", mlflow_sender.__name__]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
        self._listener = threading.Thread(target=self._listen, name="engine-mlflow", daemon=True)
        self._listener.start()
        self._write(store.uri)

    @property
    def run(self) -> str | None:
        return self._answer["run"]  # type: ignore[no-any-return]

    @property
    def is_empty(self) -> bool:
        return bool(self._answer["done"] == self._count)

    def put(self, message: Message) -> None:
        self._count += 1
        self._write(message)

    def _write(self, value: object) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):  # The child has died, which `drain` reports.
            self._child.stdin.write(json.dumps(value).encode() + b"\n")
            self._child.stdin.flush()

    def _listen(self) -> None:
        for line in self._child.stdout or ():
            if (answer := json.loads(line)).get("remark") and not self._answer.get("remark"):
                self._logger.warning(answer["remark"])
            had_failed, self._answer = "error" in self._answer, answer
            if "error" in self._answer and not had_failed and not self._is_awaited:
                self._logger.warning(f"{self._answer['error']} {_LATER}")

    def drain(self, gives_up: Callable[[float], bool]) -> str | None:
        started, self._is_awaited = time.monotonic(), True
        try:
            while (answer := self._answer)["seen"] < self._count:
                if not self._listener.is_alive():
                    return f"Can't log to MLflow at {self._name}: the process that sends to it has ended."
                if self._count == 1 and "is_up" not in answer:  # Its imports are no fault of the server's.
                    started = time.monotonic()
                if gives_up(waited := time.monotonic() - started):
                    return f"MLflow at {self._name} has not answered within {waited:.0f} s."
                time.sleep(0.01)
        finally:
            self._is_awaited = False
        if answer.get("is_refusal") and self._count == 1:
            raise EngineError(answer["error"])
        return answer.get("error")

    def close(self) -> None:
        self._child.kill()
        self._listener.join()
        with contextlib.suppress(OSError), self._child:  # It closes the pipes.
            pass
