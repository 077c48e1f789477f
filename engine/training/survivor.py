"""Saves the last whole update when another rank has died, without any collective.

With a global batch under DDP every rank holds the whole run. Rank 0 saves it if it is alive. Else the deputy does, once
the launcher has said that rank 0 is gone. Either is at most one update behind the furthest rank.

A rank finds out in a collective, which is in the middle of a stage or between two. So each stage has a way back to its
start. A stage with the user's code counts only once all ranks have confirmed its end, since that code may do on one
rank what it does on no other. An iteration without such code after its update needs no way back from there on.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from ..checkpoint.format.encoding import decode, encode
from ..distributed.launch import close_connections
from ..distributed.world import is_lost_contact, unless_contact_is_lost
from ..errors import PeerError, first_few
from ..hooks import LoggerHook, OptimizerHook
from ..hooks.hook import UPDATE_STAGES
from ..model.casts import write_marks
from ..optim.kinds import own_share
from ..plan import RunPlan
from ..process import link
from ..state.marks import mark_of
from ..state.savepoint import Savepoint, Undo
from .hook_runner import HookRunner, is_built_in
from .saves import Saves
from .state import StageSavepoint, TrainState

RunStep = Callable[[Any], bool]

# To take back an update needs a copy of the state for each iteration. It is made if it has no more than so many bytes,
# and as long as all copies together have taken no more than so many seconds and such a share of the iterations' time.
_COPY_BYTES = 2**28
_COPY_SECONDS = 10.0
_COPY_SHARE = 0.01


class UnknownStateError(Exception):
    """Its text says why a survivor can't save."""


class _UsersCode(NamedTuple):
    """Where in an iteration the user's code may change state. Only there does a survivor need a way back."""

    anywhere: bool
    at_epoch_start: bool
    before_update: bool
    after_update: bool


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
    has_shares = any(own_share(each) is not None for each in state.optimization.optimizers.values())
    return is_replicated and not has_shares and plan.train.checkpoint.on_signal and link.current() is not None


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
        self._users_code = _UsersCode(False, False, False, False)
        self._updates_begun = 0  # In the current iteration.
        self._copy_seconds = 0.0
        self._differing: list[str] = []  # What another rank has, and this one has otherwise.
        self._writes_heard = 0  # The loggers' writes as of which this rank has their state.

    # Around the loop's parts

    @contextlib.contextmanager
    def guarding_loop(self) -> Iterator[None]:
        """If the loop loses a rank, save before that error goes on. Entering is a collective."""
        records = self._state.records
        self._go_back = None
        self._note_users_code()
        self._saves.checkpointer.brief_deputy()
        records.keep_copy(self._is_deputy)
        self._hear_of_loggers()
        try:
            yield
        except Exception as error:
            if self._may_save and (isinstance(error, PeerError) or is_lost_contact(error)):
                self._save()
            raise

    def _note_users_code(self) -> None:
        """Where any rank has some. A script may give rank 0 a hook that the others lack. A collective."""
        of_user = self._hooks.of_user
        early = takewhile(lambda hook: not isinstance(hook, OptimizerHook), self._hooks.hooks)
        is_early = any(hook in of_user(["after_train_iter"]) for hook in early)
        self._users_code = _UsersCode(
            *self._world.any_each(
                [
                    self._state.feeds.tracker.has_users_code,
                    bool(of_user(["before_train_epoch"])),
                    is_early or bool(of_user(["before_train_iter", "before_optimizer_step"])),
                    bool(of_user(["after_train_iter", *UPDATE_STAGES])),
                ]
            )
        )

    @contextlib.contextmanager
    def guarding_stage(self, savepoint: StageSavepoint) -> Iterator[None]:
        """Around an evaluation or an epoch's end."""
        self._go_back = partial(_restore, savepoint)
        yield
        self._end_stage()

    @contextlib.contextmanager
    def guarding_epoch_start(self) -> Iterator[None]:
        """Around all that opens an epoch."""
        if not self._users_code.at_epoch_start:
            yield
            return
        progress, savepoint = self._state.progress, self._state.before_epoch_start()
        groups = progress.groups_at_epoch_start

        def go_back() -> None:
            _restore(savepoint)
            progress.in_epoch, progress.groups_at_epoch_start = False, groups

        self._go_back = go_back
        yield
        self._end_stage()

    def _end_stage(self) -> None:
        self._hear_of_news()
        self._confirm()
        self._go_back = None

    def guarded(self, run_step: RunStep) -> RunStep:
        """What runs an iteration in place of `run_step`."""
        progress = self._state.progress
        left = progress.batches_left

        def run(data: Any) -> bool:
            nonlocal left
            self._updates_begun = 0
            self._go_back = self._way_back(left) if self._may_save else None
            has_closed_window = run_step(data)
            if self._users_code.after_update or not self._updates_begun:
                self._confirm()
            self._go_back, left = None, progress.batches_left
            with unless_contact_is_lost():
                self._hear_of_news()
            return has_closed_window

        return run

    def before_update(self) -> None:
        """Once an optimizer's gradients are whole."""
        if not self._users_code.after_update and not self._updates_begun:
            self._confirm()
        if self._may_save and self._device.type == "cuda":
            # The exchange is only queued so far. If it is aborted, the update must not be made of what it has left.
            torch.cuda.current_stream(self._device).synchronize()
            if self._link.has_lost_peer.is_set():
                raise PeerError(f"Rank {self._world.rank} lost contact with another rank.")
        self._updates_begun += 1

    def _way_back(self, batches_left: int | None) -> Callable[[], None]:
        """Before an iteration."""
        state, differing = self._state, self._differing
        savepoint = state.before_window()
        undo_update = (self._copy() if self._users_code.after_update else None) or self._watch_weights(savepoint)

        def go_back() -> None:
            self._saves.wait_for_copy()
            undo_update()
            state.optimization.discard()
            savepoint.restore()
            state.progress.batches_left, self._differing = batches_left, differing
            if not state.feeds.train.unread():
                raise UnknownStateError("the data can't go back by one batch.")

        return go_back

    def _copy(self) -> Undo | None:
        """What takes back the update, if that is affordable."""
        if self._copy_seconds > _COPY_SECONDS + _COPY_SHARE * self._state.records.stopwatch.step:
            return None
        started = time.perf_counter()
        undo = self._state.before_update(_COPY_BYTES)
        self._copy_seconds += time.perf_counter() - started
        return undo

    def _watch_weights(self, savepoint: Savepoint) -> Undo:
        """In place of a copy: what raises if there is something to take back."""
        progress, optimization = self._state.progress, self._state.optimization
        weights = [each for each in savepoint.parameters() if not torch.nn.parameter.is_lazy(each)]
        look = partial(write_marks, weights, by_content=self._users_code.before_update)
        marks, updates = look(), progress.updates

        def check() -> None:
            is_open = self._updates_begun == 1 and optimization.stepping.losses and not optimization.has_closures
            if progress.updates != updates or (self._updates_begun and not is_open) or look() != marks:
                raise UnknownStateError("the weights have changed in an iteration whose hooks that rank has not ended.")

        return check

    # What the other ranks have

    def _confirm(self) -> None:
        """Learn what the user's code has done on other ranks alone, which would be lost with them. A collective."""
        state = self._state
        if not self._users_code.anywhere:
            return
        declared = {name: hook for name, hook in self._hooks.stateful().items() if not is_built_in(hook)}
        own = state.plain.marks_of_hooks() | {"a request to roll back": state.requests.is_rolling_back}
        own |= {f"hooks.{name}": mark_of(encode(hook.state_dict(), ("hooks", name))) for name, hook in declared.items()}
        logged = state.log_buffer.unread_names()
        if not self._world.differs(mark_of([sorted(own.items()), state.requests.outbox, logged])):
            self._differing = []
            return
        marks, outboxes, all_logged = zip(*self._world.gather((own, state.requests.outbox, logged)), strict=True)
        state.requests.join_outboxes(outboxes)
        if any(each != logged for each in all_logged):  # Those of rank 0 are the ones that count.
            state.log_buffer.load_state_dict(self._world.broadcast(state.log_buffer.state_dict()))
        names = dict.fromkeys(name for each in marks for name in each)
        self._differing = [name for name in names if len({each.get(name) for each in marks}) > 1]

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
            link.tell(is_waiting=True)
            self._link.may_take_over.wait()
            link.tell(is_waiting=False)
            self._logger.setLevel(logging.INFO)
        try:
            if self._state.records.stopwatch.iterations:
                self._come_to_boundary()
                with self._world.alone():
                    self._saves.save_alone(as_deputy=self._is_deputy)
        except Exception as error:
            self._logger.warning(f"Another rank is gone, and rank {self._world.rank} can't save the run: {error}")
            return
        link.tell(has_saved=True)
        try:
            with self._world.alone():
                self._saves.announce()
        except Exception as error:  # The hook may have set itself up on rank 0 alone.
            self._logger.warning(f"Rank {self._world.rank} has saved the run, but after_save has failed: {error!r}")

    def _come_to_boundary(self) -> None:
        """After a rank is lost: go back to a state that may be saved, or raise UnknownStateError with the reason."""
        state, progress = self._state, self._state.progress
        if self._is_deputy and self._go_back is None and state.records.logger_writes != self._writes_heard:
            raise UnknownStateError("rank 0 may not have logged its last values.")
        if state.requests.is_rolling_back:
            raise UnknownStateError("it was about to roll back.")
        if self._go_back is not None:
            self._go_back()
        state.requests.take_back_post()
        if self._differing:
            advice = " If an attribute has no effect on training, name it in its class's `_not_saved`."
            raise UnknownStateError(f"{first_few(self._differing)} differs between the ranks.{advice}")
        if progress.in_epoch and not progress.inner_iter and state.requests.has_any:
            raise UnknownStateError("a request from before_train_epoch waits for the epoch's first update.")


def _restore(savepoint: StageSavepoint) -> None:
    if not savepoint.can_restore():
        raise UnknownStateError("a hook has changed the weights in the stage that it has cut short.")
    savepoint.restore()
