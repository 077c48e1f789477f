"""Brings a run's messages to an MLflow store, in their order. Run as a module, it does so for its parent process."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import EngineError
from .mlflow_store import MlflowStore, UnreachableError

# Its `kind` is "open", "points", "back" or "end". A point is a key, a value, a time and a step. If the value is
# text, the point is an artifact: its path, and its content in base64.
Message = dict[str, Any]

RUN_TAG = "engine.run_id"
_MAX_METRICS, _MAX_PARAMS = 1000, 100
_PAUSES = (1.0, 60.0)
# MLflow's own retries take four minutes. Ours go on for as long as the run does.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


class Sender:
    """Owns the messages that are not yet in the store. MLflow can't delete a point, so it skips those that are."""

    def __init__(self, store: MlflowStore) -> None:
        self.waiting: list[Message] = []
        self.run: str | None = None
        self.remark: str | None = None  # Why the first artifact that was left out could not be stored.
        self._store = store
        self._present: dict[int, set[str]] = {}  # The store's keys by step, from the one that was sent last.

    def flush(self) -> None:
        """After an EngineError, the message that failed is still the first to wait."""
        while self.waiting:
            message, count = self.waiting[0], 1
            with self._store.reaching() as client:
                if message["kind"] == "open":
                    self._open(client, message)
                elif message["kind"] == "back":
                    self._present = self._points_from(client, message["step"])
                elif message["kind"] == "end":
                    self._store.end_run(self.run, message["status"])
                else:
                    count = next((at for at, each in enumerate(self.waiting) if each["kind"] != "points"), 0)
                    count = count or len(self.waiting)
                    self._send(client, [point for each in self.waiting[:count] for point in each["points"]])
            del self.waiting[:count]

    def _open(self, client: Any, message: Message) -> None:
        experiment = _experiment_id(client, message["experiment"], self._store.artifacts)
        if message["unsaved"] and (stub := _find(client, experiment, message["unsaved"])):
            client.delete_run(stub.info.run_id)
        if run := _find(client, experiment, message["tags"][RUN_TAG]):
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = client.create_run(experiment, run_name=message["name"], tags=message["tags"])
        self.run = run.info.run_id
        self._present = self._points_from(client, message["step"])
        # MLflow refuses to change a parameter, so each keeps its first value.
        new = [
            self._store.entities.Param(*item) for item in message["params"].items() if item[0] not in run.data.params
        ]
        for start in range(0, len(new), _MAX_PARAMS):
            client.log_batch(self.run, params=new[start : start + _MAX_PARAMS], synchronous=True)

    def _points_from(self, client: Any, step: int) -> dict[int, set[str]]:
        present: dict[int, set[str]] = {}
        for key in client.get_run(self.run).data.metrics:
            for point in client.get_metric_history(self.run, key):
                if point.step >= step:
                    present.setdefault(point.step, set()).add(point.key)
        return present

    def _send(self, client: Any, points: list[Any]) -> None:
        for path, content, _, _ in (point for point in points if isinstance(point[1], str)):
            self._send_file(PurePosixPath(path), base64.b64decode(content))
        points = [point for point in points if not isinstance(point[1], str)]
        firsts = {(point[3], point[0]): point for point in reversed(points)}
        new = [point for (step, key), point in reversed(firsts.items()) if key not in self._present.get(step, ())]
        for start in range(0, len(new), _MAX_METRICS):
            batch = new[start : start + _MAX_METRICS]
            client.log_batch(self.run, metrics=[self._store.entities.Metric(*each) for each in batch], synchronous=True)
            for key, _, _, step in batch:
                self._present.setdefault(step, set()).add(key)
        if points:
            self._present = {step: keys for step, keys in self._present.items() if step >= points[-1][3]}

    def _send_file(self, path: PurePosixPath, content: bytes) -> None:
        """Artifacts have a store of their own. If that refuses them, the curves must still get through."""
        try:
            with self._store.reaching() as client, tempfile.TemporaryDirectory() as folder:
                (file := Path(folder, path.name)).write_bytes(content)
                client.log_artifact(self.run, str(file), str(path.parent))
        except EngineError as error:
            if isinstance(error, UnreachableError):
                with self._store.reaching() as client:
                    client.get_run(self.run)  # It fails too if the whole server is away, and then all is tried again.
            self.remark = self.remark or f"{error} Images and texts that it does not take are left out."


def _experiment_id(client: Any, name: str, artifacts: str | None) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name, artifacts))
        except Exception:
            if (found := client.get_experiment_by_name(name)) is None:  # Else another run was faster.
                raise
    return str(found.experiment_id)


def _find(client: Any, experiment: str, run_id: str) -> Any:
    if not run_id.isalnum():
        return None
    return next(iter(client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{run_id}'", max_results=1)), None)


def _serve() -> None:
    """Standard input has the store's URI and then the messages, a line each. Each attempt gets a line in answer."""
    for name in ("SIGTERM", "SIGINT", "SIGUSR1"):  # The whole job gets them, and the parent has yet to stop.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            for line in sys.stdin.buffer:
                inbox.put(json.loads(line))
        finally:
            os._exit(0)  # The parent is gone.

    threading.Thread(target=listen, daemon=True).start()
    os.environ.update(_PATIENCE | os.environ)
    sender, received, pause = Sender(MlflowStore(inbox.get())), 0, _PAUSES[0]
    print(json.dumps({"run": None, "done": 0, "seen": 0, "is_up": True}), file=answers)
    while True:
        arrived = _next_messages(inbox, pause if sender.waiting else None)
        sender.waiting += arrived
        received += len(arrived)
        answer: dict[str, Any] = {}
        try:
            sender.flush()
            pause = _PAUSES[0]
        except EngineError as error:
            answer = {"error": str(error), "is_refusal": not isinstance(error, UnreachableError)}
            pause = min(2 * pause, _PAUSES[1])
        answer |= {"run": sender.run, "done": received - len(sender.waiting), "seen": received, "remark": sender.remark}
        print(json.dumps(answer), file=answers)


def _next_messages(inbox: queue.SimpleQueue[Any], pause: float | None) -> list[Message]:
    """All that have come: as soon as there is one, or else after `pause` seconds or at the run's end."""
    arrived, deadline = ([inbox.get()], 0.0) if pause is None else ([], time.monotonic() + pause)
    with contextlib.suppress(queue.Empty):
        while not arrived or arrived[-1]["kind"] != "end":
            arrived.append(inbox.get(timeout=max(deadline - time.monotonic(), 0)))
    return arrived


if __name__ == "__main__":
    _serve()
