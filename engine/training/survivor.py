"""Saves the last whole update when another rank has died, without any collective.

With a global batch under DDP every rank holds the whole run. Rank 0 saves it if it is alive. Else the deputy does, once
the launcher has said that rank 0 is gone. Either is at most one update behind the furthest rank.

A rank finds out in a collective, which is in the middle of a stage or between two. So each stage has a way back to its
start. An iteration has one until its update, and after that it makes no collective that could fail.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from ..checkpoint.format.encoding import decode, encode
from ..distributed.launch import close_connections
from ..distributed.world import is_lost_contact, unless_contact_is_lost
from ..errors import EngineError, PeerError, first_few
from ..hooks import LoggerHook, OptimizerHook
from ..model.casts import write_marks
from ..plan import RunPlan
from ..process import link
from ..state.marks import mark_of
from .hook_runner import HookRunner, is_built_in
from .saves import Saves
from .state import StageSavepoint, TrainState

RunStep = Callable[[Any], bool]


class UnknownStateError(Exception):
    """Its text says why a survivor can't save."""


class NoSurvivor:
    """For a run that goes on from its last checkpoint. `Survivor` explains the methods."""

    def guarding_loop(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def guarding_stage(self, savepoint: StageSavepoint) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def guarding_epoch_start(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def guarded(self, run_step: RunStep) -> RunStep:
        return run_step


def can_survive(plan: RunPlan, state: TrainState) -> bool:
    """Whether each rank holds the whole run, and a launcher will start it again."""
    is_replicated = plan.is_global and plan.world.size > 1 and not state.modules.placement.is_sharded
    return is_replicated and plan.train.checkpoint.on_signal and link.current() is not None


class Survivor(NoSurvivor):
    """Every rank has one, since they compare their state. Only rank 0 and the deputy keep savepoints."""

    def __init__(
        self, plan: RunPlan, state: TrainState, saves: Saves, hooks: HookRunner, logger: logging.Logger
    ) -> None:
        own = link.current()
        assert own is not None
        self._link = own
        self._world = plan.world
        self._device = plan.device
        self._state = state
        self._saves = saves
        self._hooks = hooks
        self._logger = logger
        self._is_deputy = plan.world.rank == own.attempt.deputy
        self._may_save = own.attempt.may_save_alone(plan.world.rank)
        self._go_back: Callable[[], None] | None = None  # To the start of the stage that is under way.
        self._is_exposed = False  # Whether a hook of the user's may write to the weights before an iteration's update.
        self._updates_begun = 0  # In the current iteration.
        self._differing: list[str] = []  # What another rank has, and this one has otherwise.
        self._comparison: tuple[dict[str, int], Callable[[], bool]] | None = None  # The one that is under way.
        self._writes_heard = 0  # The loggers' writes as of which this rank has their state.

    # Around the loop's parts

    @contextlib.contextmanager
    def guarding_loop(self) -> Iterator[None]:
        """If the loop loses a rank, save before that error goes on. Entering is a collective."""
        records = self._state.records
        self._go_back = self._comparison = None
        early = takewhile(lambda hook: not isinstance(hook, OptimizerHook), self._hooks.hooks)
        self._is_exposed = bool(self._hooks.of_user(["before_train_iter", "before_optimizer_step"])) or any(
            hook in self._hooks.of_user(["after_train_iter"]) for hook in early
        )
        self._saves.checkpointer.brief_deputy()
        records.keep_copy(self._is_deputy)
        self._hear_of_loggers()
        try:
            yield
        except Exception as error:
            if self._may_save and (isinstance(error, PeerError) or is_lost_contact(error)):
                self._save()
            raise

    @contextlib.contextmanager
    def guarding_stage(self, savepoint: StageSavepoint) -> Iterator[None]:
        """Around an evaluation or an epoch's end."""
        self._go_back = partial(_restore, savepoint)
        yield
        self._begin_comparing()
        self._end_comparing()
        self._hear_of_news()
        self._go_back = None

    @contextlib.contextmanager
    def guarding_epoch_start(self) -> Iterator[None]:
        """Around all that opens an epoch."""
        if not self._hooks.has_users_stage("before_train_epoch"):
            yield
            return
        progress, savepoint = self._state.progress, self._state.before_epoch_start()
        groups = progress.groups_at_epoch_start

        def go_back() -> None:
            _restore(savepoint)
            progress.in_epoch, progress.groups_at_epoch_start = False, groups

        self._go_back = go_back
        yield
        self._hear_of_news()
        self._go_back = None

    def guarded(self, run_step: RunStep) -> RunStep:
        """What runs an iteration in place of `run_step`."""
        progress = self._state.progress
        left = progress.batches_left

        def run(data: Any) -> bool:
            nonlocal left
            self._updates_begun = 0
            self._go_back = self._way_back(left) if self._may_save else None
            self._begin_comparing()
            has_closed_window = run_step(data)
            self._go_back, left = None, progress.batches_left
            with unless_contact_is_lost():
                self._end_comparing()  # An iteration that is skipped has no update.
                self._hear_of_news()
            return has_closed_window

        return run

    def before_update(self) -> None:
        """Once an optimizer's gradients are whole."""
        self._end_comparing()
        if self._may_save and self._device.type == "cuda":
            # The exchange is only queued so far. If it is aborted, the update must not be made of what it has left.
            torch.cuda.current_stream(self._device).synchronize()
            if self._link.has_lost_peer.is_set():
                raise PeerError(f"Rank {self._world.rank} lost contact with another rank.")
        self._updates_begun += 1

    def _way_back(self, batches_left: int | None) -> Callable[[], None]:
        """Before an iteration. The weights are too large to copy, so a write to them is only noticed."""
        state, progress, optimization = self._state, self._state.progress, self._state.optimization
        savepoint, updates = state.before_window(), progress.updates
        weights = [each for each in savepoint.parameters() if not torch.nn.parameter.is_lazy(each)]
        look = partial(write_marks, weights, by_content=self._is_exposed)
        marks = look()

        def go_back() -> None:
            is_open = self._updates_begun == 1 and optimization.stepping.losses and not optimization.has_closures
            if progress.updates != updates or (self._updates_begun and not is_open) or look() != marks:
                raise UnknownStateError("the weights have changed in the iteration that it has cut short.")
            optimization.discard()
            savepoint.restore()
            progress.batches_left = batches_left
            if not state.feeds.train.unread():
                raise UnknownStateError("the data can't go back by one batch.")

        return go_back

    # What the other ranks have

    def _begin_comparing(self) -> None:
        """A hook may keep something on one rank alone, which would be lost with it. A collective that does not wait."""
        if not self._state.feeds.tracker.has_users_code:
            return
        declared = {name: hook for name, hook in self._hooks.stateful().items() if not is_built_in(hook)}
        own = self._state.plain.marks_of_hooks()
        own |= {f"hooks.{name}": mark_of(encode(hook.state_dict(), ("hooks", name))) for name, hook in declared.items()}
        self._comparison = own, self._world.differs_later(mark_of(sorted(own.items())))

    def _end_comparing(self) -> None:
        if self._comparison is None:
            return
        (own, differs), self._comparison = self._comparison, None
        if not differs():
            self._differing = []
            return
        self._differing = self._differing or ["a hook's state"]  # In case the names can no longer be had.
        ranks = self._world.gather(own)
        names = dict.fromkeys(name for marks in ranks for name in marks)
        self._differing = [name for name in names if len({marks.get(name) for marks in ranks}) > 1]

    def _hear_of_news(self) -> None:
        if self._state.records.logger_writes != self._writes_heard:
            self._hear_of_loggers()

    def _hear_of_loggers(self) -> None:
        """Rank 0 alone writes to dashboards, and the deputy needs their state. A collective."""
        stateful = self._hooks.stateful().items()
        loggers = {name: hook for name, hook in stateful if isinstance(hook, LoggerHook) and is_built_in(hook)}
        own = {name: encode(hook.state_dict()) for name, hook in loggers.items()} if self._world.is_main else {}
        for name, state in self._world.broadcast(own).items():
            if self._is_deputy:
                loggers[name].load_state_dict(decode(state))
        self._writes_heard = self._state.records.logger_writes

    # The save

    def _save(self) -> None:
        """No error leaves this, since the run can still go on from its last checkpoint."""
        close_connections()  # The others would wait for this rank until it has saved.
        if self._is_deputy:
            self._link.may_take_over.wait()
            self._logger.setLevel(logging.INFO)
        try:
            if self._state.records.stopwatch.iterations:
                self._come_to_boundary()
                with self._world.alone():
                    self._saves.save_alone(as_deputy=self._is_deputy)
            link.tell(has_saved=True)
        except (UnknownStateError, EngineError, OSError, RuntimeError) as error:
            self._logger.warning(f"Another rank is gone, and rank {self._world.rank} can't save the run: {error}")

    def _come_to_boundary(self) -> None:
        state = self._state
        with unless_contact_is_lost():
            self._end_comparing()
        if self._differing:
            raise UnknownStateError(
                f"{first_few(self._differing)} differs between the ranks. If it has no effect on training, name it in "
                "its class's `_not_saved`."
            )
        if self._is_deputy and self._go_back is None and state.records.logger_writes != self._writes_heard:
            raise UnknownStateError("rank 0 may not have logged its last values.")
        if state.requests.is_rolling_back:
            raise UnknownStateError("it was about to roll back.")
        if self._go_back is not None:
            self._go_back()
        state.requests.take_back_post()


def _restore(savepoint: StageSavepoint) -> None:
    if not savepoint.can_restore():
        raise UnknownStateError("a hook has changed the weights in the stage that it has cut short.")
    savepoint.restore()
