"""The thread that ends a run after `train.stall_minutes` without progress."""

from __future__ import annotations

import contextlib
import logging
import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...checkpoint.history.folders import LOG
from ...distributed.board import Board
from ...distributed.world import World
from ...errors import EngineError
from ...reporting.incidents import STALL, Incident, append_incident
from ..attributes import Progress
from ..interrupts import OUT_OF_TIME
from .stacks import Whereabouts, is_busy, whereabouts, who_is_late

MAX_STALLS = 3  # Without getting further. After that the status no longer says "run me again".
# The count, and the furthest iteration. A run without a checkpoint sets its records aside at each start.
_COUNT = ".stalls"
_LONGEST_TASK = 3600.0  # The seconds for which compiling, a save or a replay counts as progress.
_LONGEST_TICK, _ANSWER_SECONDS = 5.0, 2.0


@dataclass
class Watchdog:
    """Owns its thread. The training thread does nothing for it: it looks at counters and stacks."""

    minutes: float | None
    count: Callable[[], object]  # It changes with each batch of training or evaluation.
    is_replaying: Callable[[], bool]
    progress: Progress
    world: World
    logger: logging.Logger
    _folder: Path = field(init=False)
    _stamps: dict[int, int | None] = field(default_factory=dict, init=False)  # Of each rank's pulse, as last read.
    _moved_at: float = field(default=-math.inf, init=False)

    @contextlib.contextmanager
    def watching(self, folder: Path, *, is_fresh: bool) -> Iterator[None]:
        if self.minutes is None:
            yield
            return
        self._folder = folder.absolute()
        if is_fresh:
            self._forget_stalls()
        if self.world.size > 1 and 60 * self.minutes >= self.world.timeout:
            self.logger.warning(
                f"train.stall_minutes is no shorter than train.parallel.timeout ({self.world.timeout:g} s), which "
                "will end a hung run first, and without the stacks."
            )
        arguments = 60 * self.minutes, threading.current_thread(), (is_over := threading.Event())
        (thread := threading.Thread(target=self._watch, args=arguments, name="engine-watchdog", daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()  # If it has found a stall, its status is the one to exit with.
        self._forget_stalls()

    def _forget_stalls(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / _COUNT).unlink()

    def _count_stall(self, iteration: int) -> int:
        count = furthest = 0
        with contextlib.suppress(OSError, ValueError):
            count, furthest = map(int, (self._folder / _COUNT).read_text().split())
        count = count + 1 if iteration <= furthest else 1
        with contextlib.suppress(OSError):  # This machine may not see the folder.
            (self._folder / _COUNT).write_text(f"{count % (MAX_STALLS + 1)} {max(furthest, iteration)}")
        return count

    def _watch(self, limit: float, trainer: threading.Thread, is_over: threading.Event) -> None:
        """Time is counted in ticks, so that a job which was suspended as a whole has not stalled."""
        board, tick = Board(self.world, "stall"), min(limit / 10, _LONGEST_TICK)
        last, idle, busy = None, 0.0, 0.0
        while not is_over.wait(tick):
            if (now := self.count()) != last:
                last, idle, busy = now, 0.0, 0.0
            elif busy < _LONGEST_TASK and (self.is_replaying() or is_busy(trainer)):
                idle, busy = 0.0, busy + tick
            else:
                idle += tick
            board.post(f"pulse/{self.world.rank}", [time.monotonic_ns(), idle])
            if board.read(["found"])[0] or (idle >= limit and not self._others_move(board, limit)):
                self._end(board, trainer, _ANSWER_SECONDS + 2 * tick)

    def _others_move(self, board: Board, limit: float) -> bool:
        """A pulse counts if it is new since the last look, as a rank that is stopped leaves its last one."""
        pulses = [pulse or [None, limit] for pulse in board.read([f"pulse/{rank}" for rank in range(self.world.size)])]
        news = [idle for rank, (stamp, idle) in enumerate(pulses) if stamp != self._stamps.get(rank)]
        self._stamps = {rank: stamp for rank, (stamp, _) in enumerate(pulses)}
        if any(idle < limit for idle in news):
            self._moved_at = time.monotonic()
        return time.monotonic() - self._moved_at < limit / 3  # Their ticks are not in step with ours.

    def _end(self, board: Board, trainer: threading.Thread, patience: float) -> None:
        status, world = OUT_OF_TIME, self.world
        try:
            board.post("found", True)
            board.post(f"stack/{world.rank}", whereabouts(trainer, self.progress.iter + 1))
            answers = board.await_all([f"stack/{rank}" for rank in range(world.size)], patience)
            ranks = [None if each is None else Whereabouts(*each) for each in answers]
            if not any(ranks[: world.rank]):
                board.post("status", self._report(ranks))
            status = board.await_all(["status"], 2 * patience)[0] or status
            if marker := os.environ.get("ENGINE_STALL_FILE"):  # By this the launch scripts tell it from max_minutes.
                Path(marker).write_text(str(status))
        finally:
            for child in multiprocessing.active_children():  # A hung worker would outlive us.
                child.kill()
            os._exit(status)

    def _report(self, ranks: list[Whereabouts | None]) -> int:
        """On the first rank that answers. Returns the exit status."""
        folder, iteration = self._folder, self.progress.iter + 1
        cause = f"The run has made no progress for {self.minutes:g} min. {who_is_late(ranks)}"
        is_hopeless = self._count_stall(iteration) > MAX_STALLS
        end = f"It has stalled {MAX_STALLS + 1} times without getting further, and fails." if is_hopeless else ""
        stacks = (
            f"Rank {rank}, in iteration {each.iteration}:\n{each.stacks}" for rank, each in enumerate(ranks) if each
        )
        text = "\n".join([f"{cause} {end or 'It ends without a save, to be started again.'}", *stacks])
        self.logger.error(text)
        with contextlib.suppress(OSError, EngineError):
            append_incident(folder, Incident(kind=STALL, iter=iteration, cause=cause))
            if not self.world.is_main:
                with (folder / LOG).open("a", errors="replace") as log:
                    log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ERROR {text}\n")
        return 1 if is_hopeless else OUT_OF_TIME
