"""This node's ranks: forks of a server that has imported torch and the engine, and has done nothing else.

A new interpreter takes seconds to import those, and a fork takes milliseconds. The server imports none of the user's
modules, which may read `RANK` or start CUDA as they load.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from ..process.link import Attempt
from .policy import Order, RankReport

_ENGINE = __name__.partition(".")[0]
# torch's are those that the first optimizer, loss or sharded model would import. One that is missing is passed over.
_PRELOADED = [
    *(f"{_ENGINE}.{name}" for name in ("launch.rank", "trainer", "cli", "training.gradients.sharded")),
    *("torch._dynamo", "torch.nn.modules.linear_cross_entropy", "torch.distributed.fsdp", "torch.distributed.tensor"),
]
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# What a rank gets once another is gone: to answer; if it has begun no run, to report an error of its own; and after
# that error, to exit.
_ANSWER_SECONDS = 10.0
_REPORT_SECONDS = 0.5
_EXIT_SECONDS = 30.0
_LONGEST_FOLDER = 70
_CONTEXT = multiprocessing.get_context("forkserver")


def start_server() -> None:
    """Start the server with this process's variables, and don't wait for it.

    A scheduler signals every process of a job. The server must outlive that, since it alone learns the ranks' statuses.
    """
    _CONTEXT.set_forkserver_preload(_PRELOADED)
    _make_socket_folder()
    found = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # That has unblocked two of them.
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, found)


def _make_socket_folder() -> None:
    """multiprocessing makes one, once, under `TMPDIR`. A cluster's may be too long for the path of a socket."""
    found = tempfile.gettempdir()
    tempfile.tempdir = found if len(os.fsencode(found)) <= _LONGEST_FOLDER else "/tmp"
    try:
        util.get_temp_dir()
    finally:
        tempfile.tempdir = found


def await_server() -> None:
    """Return once the server has done its imports."""
    process = _CONTEXT.Process(target=int)
    process.start()
    process.join()


@dataclass
class _Rank:
    """One rank's process, the launcher's connection to it, and what is known of it so far."""

    process: BaseProcess
    connection: Connection
    report: RankReport

    def send_signal(self, number: int, *, to_children: bool = False) -> None:
        """Until a rank has made its own process group, there is none of that number."""
        assert self.process.pid is not None
        for send in [os.kill] * (self.report.status is None) + [os.killpg] * to_children:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies.
                send(self.process.pid, number)

    def read_news(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self.connection.poll():
                vars(self.report).update(self.connection.recv())


class LocalRanks:
    """The processes of one attempt on this node, from their start until all have ended.

    Args:
        program: What each runs. It must be possible to pickle.
        variables: For each rank, those that it gets besides the launcher's.
        attempt: What they are told of the launch.
        grace: The seconds that they get to end, once they are asked to.
    """

    def __init__(
        self, program: Callable[[], object], variables: Iterable[Mapping[str, str]], attempt: Attempt, grace: float
    ) -> None:
        from .rank import run_rank  # It imports torch, which `start_server` must not wait for.

        self._grace = grace
        self._ranks: list[_Rank] = []
        self._signalled_at: float | None = None  # When they first got a signal.
        self._told_at: float | None = None  # When they were last given an order.
        start_server()  # In case it has been killed.
        for own in variables:
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=run_rank, args=(program, own, attempt, theirs, grace))
            with theirs:
                process.start()
            self._ranks.append(_Rank(process, ours, RankReport(int(own["RANK"]))))

    @property
    def reports(self) -> list[RankReport]:
        return [rank.report for rank in self._ranks]

    @property
    def are_running(self) -> bool:
        return bool(self._running())

    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.report.status is None]

    def watch(self, seconds: float) -> None:
        """Bring the reports up to date, after waiting up to `seconds` for a rank to end. Overdue ones are killed."""
        wait([rank.process.sentinel for rank in self._running()], seconds)
        for rank in self._running():
            status = rank.process.exitcode
            rank.read_news()
            if status is not None:
                rank.send_signal(signal.SIGKILL, to_children=True)  # They may hold its sockets and its folder's lock.
                rank.report.status = status
            elif self._is_overdue(rank.report):
                self._end(rank)

    def _is_overdue(self, report: RankReport) -> bool:
        """Whether to kill a rank that was told to end. One that has answered may be saving, and gets longest."""
        now = time.monotonic()
        if self._signalled_at is not None and now - self._signalled_at > self._grace:
            return True
        if self._told_at is None or report.is_waiting:
            return False
        if report.error is not None:
            limit = _EXIT_SECONDS
        elif not report.begun:  # It has nothing to save, and may be waiting for the other to connect.
            limit = _REPORT_SECONDS
        else:
            limit = self._grace if report.has_answered else _ANSWER_SECONDS
        return now - self._told_at > min(limit, self._grace)

    def signal_all(self, number: int) -> None:
        """To the ranks and their children."""
        for rank in self._running():
            rank.send_signal(number, to_children=True)

    def stop(self, number: int) -> None:
        """Pass a signal on, for the run to save and stop."""
        self._signalled_at = self._signalled_at or time.monotonic()
        for rank in self._running():
            rank.send_signal(number)

    def tell(self, order: Order) -> None:
        """Send an order to the ranks that run. One that does not answer soon counts as frozen, and is killed."""
        self._told_at = time.monotonic()
        for rank in self._running():
            with contextlib.suppress(OSError):
                rank.connection.send(order)

    def end(self) -> None:
        """Kill those that still run."""
        for rank in self._running():
            self._end(rank)

    def _end(self, rank: _Rank) -> None:
        rank.report.was_ended = True
        rank.send_signal(signal.SIGKILL, to_children=True)

    def close(self) -> None:
        """A rank that still runs takes this for the launcher's death, and so saves and stops."""
        for rank in self._ranks:
            rank.connection.close()
            if rank.report.status is not None:
                rank.process.close()
