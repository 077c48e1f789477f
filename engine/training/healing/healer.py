"""From spikes to decisions: go on, go back and try again, go back and skip, or stop."""

from __future__ import annotations

import contextlib
import logging

from ... import ranges
from ...distributed.world import World
from ...errors import CheckpointError, EngineError
from ...optim.spikes import SpikeRules
from ...ranges import Range
from ...reporting.incidents import GAVE_UP, LANDED, MACHINE_FAULT, RECOVERED, RETRY, SKIP, SPIKE, Incident
from ..hook_runner import HookRunner
from ..requests import RollbackRequest
from ..saves import Saves
from ..state import TrainState
from .anchors import Anchors
from .decisions import Decisions
from .spike_watch import Spike, SpikeWatch

_LISTED = 30
_UNPROVEN = "The run ends in a spike, so nothing shows that its weights are healthy."


class Healer:
    """Decides what to do about spikes. Every rank calls it at the same points.

    A decision is an incident, which is durable before it acts. So a run that is killed and resumed decides as an
    unbroken one has. Without a RollbackHook it only follows what has been decided before.

    Attributes:
        watch: None unless the run has a RollbackHook.
    """

    def __init__(
        self, state: TrainState, saves: Saves, hooks: HookRunner, world: World, logger: logging.Logger
    ) -> None:
        self.watch: SpikeWatch | None = None
        self._state = state
        self._health = state.health
        self._incidents = state.records.incidents
        self._saves = saves
        self._hooks = hooks
        self._world = world
        self._anchors = Anchors(state, saves, world, logger)
        self._decisions = Decisions()
        self._going_to: int | None = None  # The iteration of the checkpoint that it has asked for.

    @property
    def _rules(self) -> SpikeRules:
        assert self.watch is not None
        return self.watch.rules

    @property
    def spared(self) -> int:
        """The iteration that a replay looks at, whose window is trained in any case. Else 0."""
        return 0 if self._hooks.replay is None else self._hooks.replay.iteration

    def may_skip(self) -> bool:
        """Whether any window to come may train nothing, which the steps of other runs should not pay for."""
        return self.watch is not None or self._state.skips.has_any_ahead

    def sees_to(self, iteration: int) -> bool:
        """Whether a loss of `iteration` that is not finite is dealt with here. A step that never updates can't be."""
        window = self._state.optimization.window
        is_open = window.filled > 0 and iteration > window.iters_before
        return self.watch is not None and (self.watch.has_judged or is_open)

    def begin_run(self) -> None:
        """Start to watch for spikes, if the hooks, which have been started, ask for that."""
        rules = self._hooks.spike_rules
        self._going_to = None
        self.watch = None if rules is None else SpikeWatch(rules, self._state, self._world)
        if rules is None:
            self._health.clear()
        else:
            self._saves.checkpointer.bear_divergence()

    def begin_loop(self) -> None:
        """At the start, and after each rollback. A kill may have come between a decision and its rollback."""
        self._follow()
        done, going_to, pending = self._state.progress.iter, self._going_to, self._decisions.pending
        self._going_to = None
        if pending is not None and pending.to is not None:
            if done > max(pending.to, going_to or 0):
                self._go_back(pending)
                return
            self._record(Incident(kind=LANDED, iter=done, repeated=pending.iter - done))
        if self.watch is None:
            return
        if self._health.anchor is None:
            self._anchors.ask(done)
        elif not self._anchors.has_any():  # They are in the folder that the run came from.
            self._anchors.ask(self._health.anchor)

    def _record(self, incident: Incident) -> None:
        self._incidents.record(incident)
        self._follow()

    def _follow(self) -> None:
        self._decisions = Decisions.of(self._incidents.entries)
        self._state.skips.follow(self._decisions)

    # A window

    def _patience(self, window: Range) -> int:
        """The spikes in a row that cause a rollback, if `window` is the latest.

        Those that follow straight on skipped iterations find the weights of the checkpoint, which a rollback can't
        improve. They are more of the same bad data, and are dropped for as long as the run went back.
        """
        first = (self._health.streak or [window])[0][0]
        follows_skip = ranges.meets(self._decisions.skips, first - 1, first - 1)
        return max(self._rules.patience, self._rules.back) if follows_skip else self._rules.patience

    def note_spike(self, window: Range, spike: Spike, *, has_other_weights: bool) -> None:
        """Before it is dropped. If an optimizer has stepped in it, as a GAN's critic has, that takes a rollback."""
        assert self.watch is not None
        is_too_late = self._world.any(has_other_weights or self.watch.passed > 0)
        to = window[0] - 1 if is_too_late and len(self._health.streak) + 1 < self._patience(window) else None
        self._record(Incident(kind=SPIKE, iter=window[1], iters=[window], to=to, cause=spike.cause, value=spike.value))

    def after_window(self, window: Range, *, is_skipped: bool, is_spike: bool) -> None:
        """Count a spike, or note that the run has recovered, and ask for an anchor if one is due."""
        if self.watch is None:
            return
        if is_spike or window in self._decisions.known:
            self._health.streak.append(window)
            if len(self._health.streak) >= self._patience(window):
                self._harmed(self._health.streak, f"{len(self._health.streak)} spike(s) in a row")
            elif self._decisions.pending is not None:
                self._go_back(self._decisions.pending)
        elif not is_skipped:
            if self.watch.passed:
                if window in self._decisions.tried:
                    self._record(Incident(kind=MACHINE_FAULT, iter=window[1], iters=[window]))
                self._recover(window[1])
            is_due = self._health.anchor is None or window[1] >= self._health.anchor + self._rules.back
            if is_due and not self._health.streak:
                self._anchors.ask(window[1])

    def _recover(self, done: int, *, is_final: bool = False) -> None:
        """A healthy window has come, so the dropped ones stand, and a retry that has passed was the machine's fault."""
        if self._health.streak:
            self._record(
                Incident(kind=RECOVERED, iter=done, iters=self._health.streak, cause=_UNPROVEN if is_final else "")
            )
            self._health.streak = []
        for retry in self._decisions.retries:
            first, last = retry.iters[0][0], retry.iters[-1][1]
            if done >= last and not ranges.meets(self._state.skips.done, first, last) and (done > last or is_final):
                self._record(Incident(kind=MACHINE_FAULT, iter=done, iters=retry.iters))

    def finds_harm(self) -> bool:
        """Look at the state where no later spike would tell of harm in time. Returns whether the run must roll back.

        That is before an evaluation, an anchor and the run's end.
        """
        fault = None if self.watch is None else self._anchors.fault()
        if fault and self.watch is not None and self.watch.has_judged:
            self._harmed(self._health.streak or [(self._state.progress.iter, self._state.progress.iter)], fault)
        return self._going_to is not None

    def rolls_back(self, *, is_finished: bool, is_final: bool) -> bool:
        """Before the saves: whether to roll back in their place. A run that `is_final` would not go on in a resume."""
        if self.watch is None or not (is_final or self._anchors.is_due):
            return False
        if not self.finds_harm() and is_final:
            if self._health.streak and self._may_retry():
                self._harmed(self._health.streak, "The run ends in a spike")
            else:
                self._recover(self._state.progress.iter, is_final=True)
        if is_finished:  # The run's last save is at this very point.
            self._anchors.withdraw()
        return self._going_to is not None

    # Going back

    def _may_retry(self) -> bool:
        is_new = not self._decisions.has_retried(self._health.streak[0][0], self._health.streak[-1][1])
        return is_new and self._decisions.rollbacks < self._rules.max_rollbacks

    def _harmed(self, windows: list[Range], cause: str) -> None:
        """Go back `back` iterations: the first time to try `windows` again, and the second time to skip them."""
        first, last = windows[0][0], windows[-1][1]
        to = max(first - 1 - self._rules.back, 0)
        if self._decisions.rollbacks >= self._rules.max_rollbacks:
            self._record(Incident(kind=GAVE_UP, iter=last, iters=windows, cause=cause))
            listed = [f"  {each}" for each in self._incidents.entries if each.kind not in (RECOVERED, LANDED)]
            advice = f"Raise max_rollbacks and resume{self._way_out(to, last)}. {self._incidents.advice(first)}"
            heading = f"Training has diverged, and the run has used its {self._rules.max_rollbacks} rollback(s):"
            raise EngineError("\n".join([heading, *listed[-_LISTED:], advice]))
        kind = SKIP if self._decisions.has_retried(first, last) else RETRY
        incident = Incident(kind=kind, iter=last, iters=windows, to=to, cause=cause)
        self._record(incident)
        self._go_back(incident)

    def _way_out(self, to: int, now: int) -> str:
        """The last checkpoint may have the harm in it, and this folder has no rollback left."""
        with contextlib.suppress(CheckpointError):
            name, _ = self._anchors.find(to, now, takes_any=False)
            return f", or change the job and go on from {name} in another work_dir (--checkpoint)"
        return ""

    def _go_back(self, incident: Incident) -> None:
        assert incident.to is not None
        name, self._going_to = self._anchors.find(incident.to, incident.iter, takes_any=incident.kind == SPIKE)
        self._state.requests.add_rollback(RollbackRequest(name), all_ranks=True)
