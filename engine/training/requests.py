"""What hooks have asked for and the loop has not yet done, agreed among the ranks."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from ..checkpoint.history.request import SaveRequest
from ..checkpoint.history.retention import RECOVERY
from ..checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ..plan import RunPlan

Kind = Literal["evaluation", "save", "at_end", "stop", "interrupt"]
Message = tuple[Kind, Any]


class RollbackRequest(NamedTuple):
    """A checkpoint to go back to. With `has_passed_hook` it came through `load_checkpoint`, which must run once.

    `asked_by` is the name of the hook or the trainer whose plain state stays, so that it can remember having asked.
    """

    checkpoint: str
    strict: bool | None = None
    has_passed_hook: bool = False
    asked_by: str | None = None


class Requests(Part):
    """The pending requests. Hooks add them, and the loop takes them at a boundary.

    A request from one rank is posted when its window ends, and acts on all when the next one does. In between it
    travels by an asynchronous all-reduce, so no step waits for it. When it acts would then depend on the number of
    ranks, so with a global batch it `acts_at_once`: it is posted and collected at one boundary.
    """

    def __init__(
        self, plan: RunPlan, can_evaluate: Callable[[], bool], stop_holds: Callable[[Mapping[str, Any]], bool]
    ) -> None:
        self.acts_at_once = plan.is_global
        self._are_posted = plan.is_global or plan.world.size > 1
        self._world = plan.world
        self._can_evaluate = can_evaluate
        self._stop_holds = stop_holds
        self.evaluation = False
        self.saves: list[SaveRequest] = []
        # Asked for at the checkpoint that the run resumed from. A crash may have come between their commits.
        self.unconfirmed: list[SaveRequest] = []
        self.at_end: dict[str, SaveRequest] = {}
        self._at_end_from_start: dict[str, SaveRequest] = {}
        self.best_at_end: str | None = None  # The series whose best weights the run ends with.
        self.stop: dict[str, Any] | None = None
        self.interrupt: int | None = None  # The exit status that a signal or the clock asks for.
        self.rollback: RollbackRequest | None = None
        # Not in the outbox, since a checkpoint that held it would send every resume back again.
        self._own_rollback: RollbackRequest | None = None
        self._serving: list[SaveRequest] = []
        self.outbox: list[Message] = []  # What this rank alone has asked for, until it is posted.
        self._posted: list[Message] = []
        self._answer: Callable[[], bool] | None = None

    def begin_run(self) -> None:
        """At the start of `train()`. The rest of the requests belongs to the state that it starts from."""
        self.at_end = {}
        self.best_at_end = self.interrupt = self.rollback = self._own_rollback = self._answer = None
        self._posted = []

    def note_started(self) -> None:
        """No checkpoint holds `at_end`, so what `before_run` has asked for is all that a resume would have."""
        self._at_end_from_start = dict(self.at_end)

    def end_run(self) -> None:
        """A stop that names no hook has been served."""
        self.stop = self.lasting_stop()

    def add(self, kind: Kind, content: Any, all_ranks: bool) -> None:
        """Take a request. Unless `all_ranks` make it, it waits in the outbox until it is posted."""
        if not all_ranks and self._are_posted:
            self.outbox.append((kind, content))
        elif kind == "evaluation":
            self.evaluation = True
        elif kind == "save":
            self.saves.append(SaveRequest(**content))
        elif kind == "at_end":
            self.at_end[SaveRequest(**content).policy.series] = SaveRequest(**content)
        elif kind == "stop":
            self.stop = self.lasting_stop() or content
        else:
            self.interrupt = self.interrupt or content

    def add_rollback(self, request: RollbackRequest, all_ranks: bool) -> None:
        """Take a request to roll back. The first to ask wins."""
        if all_ranks or self._world.size == 1:
            self.rollback = self.rollback or request
        else:
            self._own_rollback = self._own_rollback or request

    @property
    def has_any(self) -> bool:
        """Whether the next boundary would find something to do."""
        return bool(self.outbox or self.evaluation or self.saves or self.stop)

    @property
    def is_rolling_back(self) -> bool:
        """Whether a rollback has been asked for, as far as this rank knows."""
        return self.rollback is not None or self._own_rollback is not None

    @contextmanager
    def rolling_back(self) -> Iterator[None]:
        """Around a rollback. A stop that names no hook is no part of the state, so it outlives the restore."""
        stop = None if self.lasting_stop() else self.stop
        unsent = [(kind, content) for kind, content in self.outbox if kind == "stop" and not content["by"]]
        try:
            yield
        finally:
            self.rollback = self._own_rollback = None
        self.stop = self.stop or stop
        self.at_end = dict(self._at_end_from_start)
        self.outbox += unsent

    def restore_best_at_end(self, series: str) -> None:
        """Load the best weights of `series` once the last save is durable. The first to ask wins."""
        self.best_at_end = self.best_at_end or series

    def remember(self) -> Callable[[], None]:
        """Returns what forgets all that is asked for from now on, for a savepoint."""
        found = {name: copy.copy(getattr(self, name)) for name in ("evaluation", "saves", "at_end", "stop", "outbox")}
        return lambda: vars(self).update({name: copy.copy(value) for name, value in found.items()})

    def take_saves(self) -> list[SaveRequest]:
        saves, self.saves = self.saves, []
        return saves

    def take_unconfirmed(self) -> list[SaveRequest]:
        saves, self.unconfirmed = self.unconfirmed, []
        return saves

    @contextmanager
    def serving(self, saves: list[SaveRequest]) -> Iterator[None]:
        """Around a save, whose checkpoints record all that was asked for at their point."""
        self._serving = saves
        try:
            yield
        finally:
            self._serving = []

    # Among the ranks

    def post(self, interrupt: int | None) -> None:
        """Start telling the other ranks of the outbox and of a signal. It does not wait for them."""
        self._posted, self.outbox = self.outbox, []
        if interrupt:
            self._posted.append(("interrupt", interrupt))
        self._answer = self._world.any_later(bool(self._posted) or self._own_rollback is not None)

    def join_outboxes(self, outboxes: Iterable[list[Message]]) -> None:
        """Where requests act at once: have all ranks' in this one's outbox, which changes nothing that follows."""
        self.outbox = self._joined(outboxes)

    def unpost(self) -> None:
        """Before a save between two boundaries: what is on its way counts as not yet sent, as it did at the last."""
        if self._answer is not None:
            self._answer()
        self.take_back_post()

    def take_back_post(self) -> None:
        """Put what this rank has posted back in its outbox, without waiting for the others, of which one is gone."""
        self.outbox = [message for message in self._posted if message[0] != "interrupt"] + self.outbox
        self._posted, self._answer = [], None

    def collect(self) -> None:
        """Take what any rank has posted at the last boundary. Only if there is something do the ranks exchange it."""
        answer, self._answer = self._answer, None
        if answer is not None and answer():
            for kind, content in self._joined(self._world.gather(self._posted)):
                self.add(kind, content, all_ranks=True)
            self._posted = []
            self.share_rollback()

    def _joined(self, ranks: Iterable[list[Message]]) -> list[Message]:
        heard: list[Message] = []
        for messages in ranks:
            heard += [each for each in messages if not (self.acts_at_once and each in heard)]
        return heard

    def share_rollback(self) -> None:
        """Learn at once of a rollback that one rank has asked for. The lowest rank's wins."""
        if self._world.any(self._own_rollback is not None):
            self.rollback = self.rollback or next(filter(None, self._world.gather(self._own_rollback)))
            self._own_rollback = None

    # In a checkpoint

    def capture(self, state: CapturedState) -> None:
        def lasting(requests: list[SaveRequest]) -> list[dict[str, Any]]:
            return [dataclasses.asdict(request) for request in requests if request.series != RECOVERY]

        state.shared["run"]["requests"] = {
            "evaluation": self.evaluation,
            "saves": lasting(self.saves),
            "served": lasting([*self._serving, *self.unconfirmed]),
            "stop": self.lasting_stop(),  # Any other is served by this very save.
        }
        state.own["outbox"] = [each for each in self.outbox if each[0] != "save" or each[1]["series"] != RECOVERY]

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if "requests" not in saved.shared["run"]:
            return
        state = saved.take(saved.shared["run"]["requests"])
        self.evaluation = state["evaluation"] and self._can_evaluate()
        self.saves = [SaveRequest(**fields) for fields in state["saves"]]
        self.unconfirmed = [SaveRequest(**fields) for fields in state["served"]]
        self.stop = state["stop"] if state["stop"] and self._stop_holds(state["stop"]) else None
        self.outbox = [] if saved.is_new_rank else list(saved.own["outbox"])

    def lasting_stop(self) -> dict[str, Any] | None:
        """The stop, if it names its hook. Only such a one holds after a resume."""
        return self.stop if self.stop and self.stop["by"] else None
