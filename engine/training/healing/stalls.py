"""Ends a run after `train.stall_minutes` without progress, and says where each rank is."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from pathlib import Path

from ...checkpoint.history.folders import LOG
from ...distributed.rank_store import RankStore
from ...errors import EngineError
from ...plan import RunPlan
from ...process import link
from ...process.monitor import OUT_OF_TIME, end_process
from ...redaction import safe_lines
from ...reporting.incidents import STALL, Incident, append_incident
from ..state import TrainState
from .stacks import Whereabouts, is_busy, whereabouts, who_is_late

MAX_STALLS = 3  # Without getting further. After that the status no longer says "run me again".
# This file has the count, and the furthest iteration. A run without a checkpoint sets its records aside at each start.
_COUNT = ".stalls"
_LONGEST_TASK = 3600.0  # The seconds for which compiling, a save or a replay counts as progress.
_LONGEST_TICK = 5.0
_ANSWER_SECONDS = 2.0


class StallWatch:
    """Looks at the counters and the stacks from the monitor's thread. The training thread does nothing for it.

    Build it on the training thread. Time is counted in ticks, so a job that was suspended as a whole has not stalled.
    Each rank posts a pulse with its idle time, and the run has stalled only if no rank moves.
    """

    def __init__(self, plan: RunPlan, state: TrainState, folder: Path, logger: logging.Logger) -> None:
        assert plan.train.stall_minutes is not None
        self._limit = 60 * plan.train.stall_minutes
        self.period = min(self._limit / 10, _LONGEST_TICK)
        self._world = plan.world
        self._state = state
        self._folder = folder.absolute()
        self._logger = logger
        self._trainer = threading.current_thread()
        self._store = RankStore(plan.world, "stall")
        self._batches: tuple[int, int] | None = None  # Of training and of evaluation, at the last tick.
        self._idle = self._busy = 0.0  # The seconds since then that don't count as progress, and those that do.
        self._stamps: dict[int, int | None] = {}  # Of each rank's pulse, as last read.
        self._moved_at = -math.inf
        if plan.world.size > 1 and self._limit >= plan.world.timeout:
            logger.info(
                f"train.stall_minutes is no shorter than train.parallel.timeout ({plan.world.timeout:g} s), which "
                "will end a hung run first, and without the stacks."
            )

    def forget(self) -> None:
        """Start counting the run's stalls anew."""
        with contextlib.suppress(OSError):
            (self._folder / _COUNT).unlink()

    def tick(self) -> None:
        """Does not return if this rank or another has found a stall."""
        stopwatch, feeds = self._state.records.stopwatch, self._state.feeds
        batches = stopwatch.iterations, stopwatch.evaluation_batches
        is_catching_up = feeds.has_built_train and feeds.train.is_catching_up
        if batches != self._batches:
            self._batches = batches
            self._idle = self._busy = 0.0
        elif self._busy < _LONGEST_TASK and (is_catching_up or is_busy(self._trainer)):
            self._idle = 0.0
            self._busy += self.period
        else:
            self._idle += self.period
        self._store.post(f"pulse/{self._world.rank}", [time.monotonic_ns(), self._idle])
        if self._store.read(["found"])[0] or (self._idle >= self._limit and not self._others_move()):
            self._end()

    def _others_move(self) -> bool:
        """A pulse counts if it is new since the last look, as a rank that is stopped leaves its last one."""
        keys = [f"pulse/{rank}" for rank in range(self._world.size)]
        pulses = [pulse or [None, self._limit] for pulse in self._store.read(keys)]
        news = [idle for rank, (stamp, idle) in enumerate(pulses) if stamp != self._stamps.get(rank)]
        self._stamps = {rank: stamp for rank, (stamp, _) in enumerate(pulses)}
        if any(idle < self._limit for idle in news):
            self._moved_at = time.monotonic()
        return time.monotonic() - self._moved_at < self._limit / 3  # Their ticks are not in step with ours.

    def _end(self) -> None:
        """All ranks post their stacks, the first that answers reports them, and all exit with its status."""
        store, world = self._store, self._world
        patience = _ANSWER_SECONDS + 2 * self.period
        status = OUT_OF_TIME
        try:
            store.post("found", True)
            store.post(f"stack/{world.rank}", whereabouts(self._trainer, self._state.progress.iter + 1))
            answers = store.await_all([f"stack/{rank}" for rank in range(world.size)], patience)
            ranks = [None if each is None else Whereabouts(*each) for each in answers]
            if not any(ranks[: world.rank]):
                store.post("status", self._report(ranks))
            status = store.await_all(["status"], 2 * patience)[0] or status
            if os.environ.get("ENGINE_STALL_FILE"):  # By this a script of the user's tells it from max_minutes.
                Path(os.environ["ENGINE_STALL_FILE"]).write_text(str(status))
        finally:
            link.tell(has_stalled=True)
            end_process(status)

    def _report(self, ranks: list[Whereabouts | None]) -> int:
        """Log the stall, and return the exit status."""
        folder, iteration = self._folder, self._state.progress.iter + 1
        cause = f"The run has made no progress for {self._limit / 60:g} min. {who_is_late(ranks)}"
        is_hopeless = self._count_stall(iteration) > MAX_STALLS
        end = f"It has stalled {MAX_STALLS + 1} times without getting further, and fails." if is_hopeless else ""
        stacks = (
            f"Rank {rank}, in iteration {each.iteration}:\n{each.stacks}" for rank, each in enumerate(ranks) if each
        )
        text = "\n".join([f"{cause} {end or 'It ends without a save, to be started again.'}", *stacks])
        self._logger.error(text)
        with contextlib.suppress(OSError, EngineError):
            append_incident(folder, Incident(kind=STALL, iter=iteration, cause=cause))
            if not self._world.is_main:
                with (folder / LOG).open("a", errors="replace") as log:
                    log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ERROR {safe_lines(text)}\n")
        return 1 if is_hopeless else OUT_OF_TIME

    def _count_stall(self, iteration: int) -> int:
        """How often the run has stalled since it last got further, with this time."""
        count = furthest = 0
        with contextlib.suppress(OSError, ValueError):
            count, furthest = map(int, (self._folder / _COUNT).read_text().split())
        count = count + 1 if iteration <= furthest else 1
        with contextlib.suppress(OSError):  # This node may not see the folder.
            (self._folder / _COUNT).write_text(f"{count % (MAX_STALLS + 1)} {max(furthest, iteration)}")
        return count
