"""From spikes to decisions: go on, go back and try again, go back and skip, or stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ... import ranges
from ...checkpoint.checkpointer import Checkpointer
from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...distributed.world import World
from ...errors import CheckpointError, EngineError
from ...optim.optimization import Optimization
from ...optim.spikes import SpikeRules
from ...ranges import Range
from ...reporting.incidents import GAVE_UP, LANDED, MACHINE_FAULT, RECOVERED, RETRY, SKIP, SPIKE, Incident, IncidentLog
from ...reporting.log_buffer import LogBuffer
from ..attributes import Progress
from ..requests import Requests, RollbackRequest
from .anchors import Anchors
from .decisions import Decisions
from .skips import Skips
from .watch import Spike, SpikeWatch

_LISTED = 30
_UNPROVEN = "The run ends in a spike, so nothing shows that its weights are healthy."


@dataclass
class Healer:
    """Owns the spikes in a row. Every rank calls it at the same points, and a decision is durable before it acts."""

    watch: SpikeWatch
    skips: Skips
    anchors: Anchors
    incidents: IncidentLog
    progress: Progress
    optimization: Optimization
    requests: Requests
    log_buffer: LogBuffer
    checkpointer: Checkpointer
    world: World
    streak: list[Range] = field(default_factory=list, init=False)  # The windows since the last healthy one.
    _decisions: Decisions = field(default_factory=Decisions, init=False)
    _going_to: int | None = field(default=None, init=False)  # The iteration of the checkpoint that it has asked for.

    @property
    def is_on(self) -> bool:
        return self.watch.rules is not None

    @property
    def _rules(self) -> SpikeRules:
        assert self.watch.rules is not None
        return self.watch.rules

    def begin_run(self, rules: SpikeRules | None) -> None:
        """Once the run has started. Without `rules`, it only follows what has been decided."""
        self.watch.rules, self.watch.has_judged, self._going_to = rules, False, None
        if rules is None:
            self.streak, self.watch.healthy, self.anchors.last, self.anchors.largest = [], {}, None, None
            return
        for updater in self.optimization.all_updaters:
            updater.tracks_loss, updater.before_clip = True, self.watch.measure
        self.checkpointer.bear_divergence()
        if (otherwise := self.log_buffer.on_non_finite) is not None:
            self.log_buffer.on_non_finite = partial(self._unless_watched, otherwise)

    def _unless_watched(self, otherwise: Callable[[str, float, int], None], key: str, value: float, at: int) -> None:
        """A step that never calls `update` can't be healed."""
        is_open = self.optimization.filled and at > self.optimization.opened_at[0]
        if not (self.watch.has_judged or is_open):
            otherwise(key, value, at)

    def begin_loop(self) -> None:
        """At the start, and after each rollback. A kill may have come between a decision and its rollback."""
        self._follow()
        done, going_to, self._going_to = self.progress.iter, self._going_to, None
        if (pending := self._decisions.pending) is not None and pending.to is not None:
            if done > max(pending.to, going_to or 0):
                self._go_back(pending)
                return
            self._record(Incident(kind=LANDED, iter=done, repeated=pending.iter - done))
        if self.is_on and self.anchors.last is None:
            self.anchors.ask(done)

    def _record(self, incident: Incident) -> None:
        self.incidents.record(incident)
        self._follow()

    def _follow(self) -> None:
        self._decisions = Decisions.of(self.incidents.entries)
        self.skips.follow(self._decisions)

    # A window

    def note_spike(self, window: Range, spike: Spike, *, has_other_weights: bool) -> None:
        """Before it is dropped. If an optimizer has stepped in it, as a GAN's critic has, that takes a rollback."""
        is_too_late = self.world.any(has_other_weights or self.watch.passed > 0)
        to = window[0] - 1 if is_too_late and len(self.streak) + 1 < self._rules.patience else None
        self._record(Incident(kind=SPIKE, iter=window[1], iters=[window], to=to, cause=spike.cause, value=spike.value))

    def after_window(self, window: Range, *, is_skipped: bool, is_spike: bool) -> None:
        if not self.is_on:
            return
        if is_spike or window in self._decisions.known:
            self.streak.append(window)
            if len(self.streak) >= self._rules.patience:
                self._harmed(self.streak, f"{len(self.streak)} spike(s) in a row")
            elif self._decisions.pending is not None:
                self._go_back(self._decisions.pending)
        elif not is_skipped:
            if self.watch.passed:
                if window in self._decisions.tried:
                    self._record(Incident(kind=MACHINE_FAULT, iter=window[1], iters=[window]))
                self._recover(window[1])
            is_due = self.anchors.last is None or window[1] >= self.anchors.last + self._rules.back
            if is_due and not self.streak:
                self.anchors.ask(window[1])

    def _recover(self, done: int, *, is_final: bool = False) -> None:
        if self.streak:
            self._record(Incident(kind=RECOVERED, iter=done, iters=self.streak, cause=_UNPROVEN if is_final else ""))
            self.streak = []
        for retry in self._decisions.retries:
            first, last = retry.iters[0][0], retry.iters[-1][1]
            if done >= last and not ranges.meets(self.skips.done, first, last) and (done > last or is_final):
                self._record(Incident(kind=MACHINE_FAULT, iter=done, iters=retry.iters))

    def finds_harm(self) -> bool:
        """Before an evaluation, an anchor and the run's end, where no later spike would tell of it in time."""
        if self.is_on and (fault := self.anchors.fault()) and self.watch.has_judged:
            self._harmed(self.streak or [(self.progress.iter, self.progress.iter)], fault)
        return self._going_to is not None

    def goes_back(self, *, is_finished: bool, is_final: bool) -> bool:
        """Before the saves. A run that `is_finished` is not `is_final` if a resume would go on."""
        if not (self.is_on and (is_final or self.anchors.is_due)):
            return False
        if not self.finds_harm() and is_final:
            if self.streak and self._may_retry():
                self._harmed(self.streak, "The run ends in a spike")
            else:
                self._recover(self.progress.iter, is_final=True)
        if is_finished:  # The run's last save is at this very point.
            self.anchors.withdraw()
        return self._going_to is not None

    # Going back

    def _may_retry(self) -> bool:
        is_new = not self._decisions.has_retried(self.streak[0][0], self.streak[-1][1])
        return is_new and self._decisions.rollbacks < self._rules.max_rollbacks

    def _harmed(self, windows: list[Range], cause: str) -> None:
        first, last = windows[0][0], windows[-1][1]
        to = max(first - 1 - self._rules.back, 0)
        if self._decisions.rollbacks >= self._rules.max_rollbacks:
            self._record(Incident(kind=GAVE_UP, iter=last, iters=windows, cause=cause))
            listed = [f"  {each}" for each in self.incidents.entries if each.kind not in (RECOVERED, LANDED)]
            advice = f"Raise max_rollbacks and resume{self._way_out(to, last)}. {self.incidents.advice(first)}"
            heading = f"Training has diverged, and the run has used its {self._rules.max_rollbacks} rollback(s):"
            raise EngineError("\n".join([heading, *listed[-_LISTED:], advice]))
        kind = SKIP if self._decisions.has_retried(first, last) else RETRY
        incident = Incident(kind=kind, iter=last, iters=windows, to=to, cause=cause)
        self._record(incident)
        self._go_back(incident)

    def _way_out(self, to: int, now: int) -> str:
        """The last checkpoint may have the harm in it, and this folder has no rollback left."""
        with contextlib.suppress(CheckpointError):
            name, _ = self.anchors.find(to, now, takes_any=False)
            return f", or change the job and go on from {name} in another work_dir (--checkpoint)"
        return ""

    def _go_back(self, incident: Incident) -> None:
        assert incident.to is not None
        name, self._going_to = self.anchors.find(incident.to, incident.iter, takes_any=incident.kind == SPIKE)
        self.requests.add_rollback(RollbackRequest(name), all_ranks=True)


@dataclass
class HealerPart(Part):
    """What the next verdict and the next anchor go by. The healer is built after the state, and set here."""

    healer: Healer = field(init=False)

    def capture(self, state: CapturedState) -> None:
        healer = self.healer
        if healer.is_on:
            found = {"healthy": healer.watch.healthy, "streak": healer.streak, "anchor": healer.anchors.last}
            state.shared["run"]["healer"] = found | {"largest": healer.anchors.largest}

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        healer, state = self.healer, saved.take(saved.shared["run"].get("healer", {}))
        healer.watch.healthy, healer.anchors.last = state.get("healthy", {}), state.get("anchor")
        healer.anchors.largest = state.get("largest")
        healer.streak = [(first, last) for first, last in state.get("streak", ())]
