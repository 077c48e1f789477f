"""Empties an outbox into an MLflow store, so that no step and no stop waits for a server.

A database in a file answers at once, and `Sender` writes to it from the training thread. For a server,
`BackgroundSender` makes the same attempts from a thread, with MLflow's client in a helper process. The thread alone
would not do: the client draws from the random stream that the run depends on.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import rng
from ..errors import EngineError
from ..process.helper import HelperLostError, HelperProcess
from ..process.threads import start_thread
from .mlflow_store import MlflowRun, UnreachableError
from .outbox import Outbox, Point

# An attempt has a goal: to open the run, to send the points too, or to send them and set a final status of MLflow's.
_OPEN = "open"
_SEND = "send"
_LATER = "Training goes on, and the points are sent later."
_LOCAL_PAUSE = 300.0  # Seconds after a failure. An attempt at a locked database holds up training.
_FIRST_PAUSE = 2.0  # For a server, whose pauses double.
_LONGEST_PAUSE = 60.0

GivesUp = Callable[[float], bool]  # Asked during a wait, with the seconds that have passed.


class Sender:
    """Sends on the caller's thread. Points stay in the outbox until the store has them, and failures are warnings.

    Call `start`, then `notify` after each addition to the outbox, then `finish`, and in any case `close`.
    """

    def __init__(self, run: MlflowRun, outbox: Outbox, logger: logging.Logger) -> None:
        self._run = run
        self._outbox = outbox
        self._logger = logger
        self._mlflow_id: str | None = None  # Known once the run is open.
        self._has_lost_artifact = False
        self._retry_at = 0.0

    def start(self, gives_up: GivesUp) -> None:
        """Open the MLflow run, and begin on what earlier starts left. Raises `EngineError` if the store refuses."""
        error = self._wait_for(_OPEN, gives_up)
        if error is None:
            self._logger.info(f"Logging to the MLflow run {self._mlflow_id} in {self._run.store}.")
        elif isinstance(error, UnreachableError):
            self._logger.warning(f"{error} {_LATER}")
        else:
            raise error
        self.notify()

    def notify(self) -> None:
        """Send what has been added to the outbox, unless the last attempt has failed a short while ago."""
        if time.monotonic() >= self._retry_at:
            error = self._attempt(_SEND)
            if error is not None:
                self._retry_at = time.monotonic() + _LOCAL_PAUSE
                self._logger.warning(f"{error} {_LATER}")

    def finish(self, status: str, gives_up: GivesUp) -> None:
        """Make a last attempt at the outbox, and give the MLflow run its final status."""
        error = self._wait_for(status, gives_up)
        if error is not None:
            self._logger.warning(f"{error} MLflow lacks the end of this run. A resume sends it.")

    def close(self) -> None:
        """Stop sending at once."""

    def _wait_for(self, goal: str, gives_up: GivesUp) -> EngineError | None:
        """Have one attempt made now, and return why it failed."""
        return self._attempt(goal)

    def _attempt(self, goal: str) -> EngineError | None:
        """Do what is still missing for `goal`, and return why that failed. An attempt can always be repeated."""
        points = [] if goal == _OPEN else self._outbox.waiting()
        try:
            self._mlflow_id, lost = self._update(points, None if goal in (_OPEN, _SEND) else goal)
        except EngineError as error:
            return error
        self._outbox.confirm(len(points))
        if lost and not self._has_lost_artifact:
            self._has_lost_artifact = True
            self._logger.warning(f"{lost} Images and texts that it does not take are left out.")
        return None

    def _update(self, points: list[Point], status: str | None) -> Any:
        """Call `MlflowRun.update`, without letting MLflow's client draw from the run's random streams."""
        with rng.preserved():
            return self._run.update(points, status)


class BackgroundSender(Sender):
    """Sends to a server from a thread, whenever that is woken, and after a failure at growing intervals.

    The training thread only sets the goal, wakes the thread, and reads the outcome.
    """

    def __init__(self, run: MlflowRun, outbox: Outbox, logger: logging.Logger) -> None:
        super().__init__(run, outbox, logger)
        self._helper = HelperProcess("mlflow", run.in_helper, errors=(UnreachableError, EngineError))
        self._goal: str | None = _OPEN  # None once it is closed.
        self._outcomes: dict[str, EngineError | None] = {}  # That of the last attempt at each goal.
        self._pause: float | None = None  # Until the next attempt, while they fail.
        self._wake = threading.Event()
        self._thread = start_thread("mlflow", self._work)

    def notify(self) -> None:
        """Wake the thread, and return at once."""
        self._goal = _SEND
        if self._pause is None:  # Else the thread keeps to its pause, and the points go with its next attempt.
            self._wake.set()

    def close(self) -> None:
        """Kill the helper process, which ends any attempt that is under way, and wait for the thread."""
        self._goal = None
        self._wake.set()
        self._helper.close()
        self._thread.join()

    def _wait_for(self, goal: str, gives_up: GivesUp) -> EngineError | None:
        """Wake the thread for `goal`, and wait for the outcome. If `gives_up`, the attempt still goes on."""
        self._goal = goal
        self._wake.set()
        started = time.monotonic()
        while goal not in self._outcomes:
            if goal == _OPEN and not self._helper.is_ready:  # Its imports are no fault of the server's.
                started = time.monotonic()
            waited = time.monotonic() - started
            if gives_up(waited):
                return UnreachableError(f"MLflow at {self._run.store} has not answered within {waited:.0f} s.")
            time.sleep(0.01)
        return self._outcomes[goal]

    def _work(self) -> None:
        """The thread's loop. It warns at the start of an outage, unless the training thread waits and will do so."""
        while True:
            self._wake.wait(self._pause)
            self._wake.clear()
            goal = self._goal
            if goal is None:
                return
            error = self._attempt(goal)
            if error is None:
                self._pause = None
            elif self._pause is not None:
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            else:
                self._pause = _FIRST_PAUSE
                if self._goal == _SEND:
                    self._logger.warning(f"{error} {_LATER}")
            self._outcomes[goal] = error

    def _update(self, points: list[Point], status: str | None) -> Any:
        try:
            return self._helper.call("update", points, status)
        except HelperLostError as error:
            raise UnreachableError(f"Can't log to MLflow at {self._run.store}: {error.args[0]}.") from None
