"""Goes back to a checkpoint in the middle of a run: the restore of a new process, without the process."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.checkpointer import Checkpointer, Name
from ..checkpoint.loading import LoadedCheckpoint
from ..checkpoint.snapshot import Snapshot
from ..data.feed import Feeds
from ..errors import CheckpointError, EngineError
from ..reporting.records import RunRecords
from ..storage.location import Location
from .attributes import Replay
from .hook_runner import HookRunner
from .memory import Memory
from .reader import CheckpointReader
from .requests import Requests, RollbackRequest
from .restorer import Restore, Restorer
from .saves import Saves
from .state import TrainState

MAX_RETURNS = 10


@dataclass
class Returns:
    """Counts how often a run has gone back to each iteration since it last got further from there."""

    _counts: dict[int, tuple[int, int]] = field(default_factory=dict)  # The count, and the furthest that it got.

    def add(self, target: int, reached: int) -> None:
        count, furthest = self._counts.get(target, (0, -1))
        count, furthest = (1, reached) if reached > furthest else (count + 1, furthest)
        if count > MAX_RETURNS:
            raise EngineError(
                f"The run has gone back to iteration {target} {MAX_RETURNS} times without getting past iteration "
                f"{furthest}. A rollback restores the hooks' state too, so a hook must remember outside its "
                "state_dict that it has asked for one, and change something before it asks again."
            )
        self._counts[target] = count, furthest


@dataclass
class Rollbacks:
    """Takes requests to go back, and serves them between two runs of the loop. It owns their count.

    The checks come before the first change, so a refusal leaves a run that can go on.
    """

    restorer: Restorer
    state: TrainState
    requests: Requests
    memory: Memory
    replay: Replay
    reader: CheckpointReader
    checkpointer: Checkpointer
    saves: Saves
    feeds: Feeds
    records: RunRecords
    hooks: HookRunner
    logger: logging.Logger
    _returns: Returns = field(default_factory=Returns, init=False)

    def begin_run(self) -> None:
        self._returns = Returns()

    def request(self, request: RollbackRequest, all_ranks: bool) -> None:
        if not self.memory.is_running:
            raise EngineError(
                "A rollback can be requested only while the run trains. Else call train(checkpoint, resume=False)."
            )
        if not self.replay.replaying:  # That stage has had its say, and asks again only because it is replayed.
            self.requests.add_rollback(request, all_ranks)

    def request_by_load(self, filename: Name, strict: bool | None) -> dict[str, Any]:
        """For `load_checkpoint`, which all ranks call. It refuses at once, and returns the checkpoint's metadata."""
        name = self.checkpointer.find(filename, bare_is_own=False)
        loaded, _ = self._read(self.checkpointer.location(name), strict)
        self.request(RollbackRequest(name, strict, has_passed_hook=True), all_ranks=True)
        return loaded.snapshot.meta

    def serve(self, request: RollbackRequest) -> None:
        needs_save = False

        def admit(name: Location, load_all_state: bool, strict: bool | None) -> LoadedCheckpoint:
            nonlocal needs_save
            if not load_all_state:  # A load hook of the user's may fetch other weights too.
                self.reader.check(loaded := self.checkpointer.read(name, False), False, strict)
                self.memory.tear()
                return loaded
            loaded, base = self._read(name, strict)
            needs_save = self._leave(restore, loaded, base)
            return loaded

        def first_stage() -> None:
            name = self.checkpointer.find(request.checkpoint, bare_is_own=not request.has_passed_hook)
            hook = self.hooks.load_hook
            if request.has_passed_hook:
                self.restorer.load(name, True, request.strict)
            else:
                self.hooks.load_through(hook, name, True, hook.strict)
            if restore.snapshot is None:
                raise CheckpointError(f"Can't go back to {name}: {hook.name} did not load it with all its state.")

        restore = Restore(admit)
        with self.requests.going_back():
            self.restorer.run(restore, first_stage)
        self.hooks.tell_of_rollback()
        # A kill must find this point in the folder, and nothing beyond it.
        recovery = [self.saves.recovery()]
        self.saves.save(recovery if needs_save else [], unless_saved=recovery)
        self.checkpointer.settle()

    def _read(self, name: Location, strict: bool | None) -> tuple[LoadedCheckpoint, Snapshot | None]:
        """The checkpoint, if the run can go back to it, and the frozen base that it needs restored."""
        loaded, reached = self.checkpointer.read(name, True), self.state.progress.iter
        refusal = f"Can't go back to {loaded.location}:"
        if loaded.snapshot.trainer_state is None:
            raise CheckpointError(f"{refusal} it has weights alone, and no trainer state.")
        if (target := self._state_of(loaded)["counters"]["iter"]) > reached:
            raise CheckpointError(f"{refusal} it is ahead of the run, at iteration {target} and not {reached}.")
        if self.checkpointer.is_left_over(loaded.stored):
            raise CheckpointError(f"{refusal} it is left over from another run, or from a part that was abandoned.")
        if not self.feeds.train.can_rewind:
            raise CheckpointError(
                f"{refusal} the training data is an iterator, which can't be read again. "
                "Pass an IterableDataset whose __iter__ makes a new one."
            )
        base = self.reader.check_in_run(loaded, strict)
        self.state.check(self._state_of(loaded))
        return loaded, base

    def _state_of(self, loaded: LoadedCheckpoint) -> dict[str, Any]:
        return self.reader.snapshot_of(loaded).trainer_state or {}

    def _leave(self, restore: Restore, loaded: LoadedCheckpoint, base: Snapshot | None) -> bool:
        """Abandon what came after `loaded`. Returns whether a requeued job needs a new save to find its way."""
        reached = self.state.progress.iter
        self._returns.add(self._state_of(loaded)["counters"]["iter"], reached)
        self._save_named()
        self.saves.announce()
        self.logger.warning(f"Going back to {loaded.location} after iteration {reached}.")
        self.memory.tear()
        with self.records.let_go():
            landing = self.checkpointer.go_back(loaded.stored)
        restore.in_place, restore.rows = landing.in_place, landing.rows
        assert self.memory.blank is not None
        self.state.rewind(self.memory.blank, self._state_of(loaded))
        if base is not None:
            self.state.weights.restore(base)
        return landing.needs_save

    def _save_named(self) -> None:
        """The other saves that are due are dropped: they might prune the checkpoint, and would be abandoned at once."""
        if named := [request for request in self.requests.take_saves() if request.name is not None]:
            try:
                self.saves.save(named, is_abandoned=True)
                self.checkpointer.wait()
            except CheckpointError as error:  # Such as NaN in the very state that the run is leaving.
                self.logger.warning(str(error))
