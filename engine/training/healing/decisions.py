"""What a run's incidents mean for the iterations to come. A pure function of the list."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...ranges import Range
from ...reporting.incidents import LANDED, MACHINE_FAULT, RECOVERED, RETRY, SKIP, SPIKE, Incident


@dataclass
class Decisions:
    """The ranges and the rollbacks that the incidents add up to.

    A dropped window stands once a healthy one has followed. Until then the weights may be to blame, so a resume
    from before it tries it again, as a rollback would.
    """

    skips: list[Range] = field(default_factory=list)  # Where a fault has returned.
    drops: list[Range] = field(default_factory=list)  # Those that stand.
    doubtful: list[Range] = field(default_factory=list)  # Those that don't yet.
    # Of these, the ones that only a rollback could take back. It may have cured them, so each is tried once more.
    tried: list[Range] = field(default_factory=list)
    known: list[Range] = field(default_factory=list)  # Those that have had their spike again.
    retries: list[Incident] = field(default_factory=list)  # But for those that were the machine's fault.
    pending: Incident | None = None  # The run has yet to go back for it.
    rollbacks: int = 0

    @classmethod
    def of(cls, incidents: Iterable[Incident]) -> Decisions:
        found = cls()
        for incident in incidents:
            found._add(incident)
        return found

    def _add(self, incident: Incident) -> None:
        """Follow one more incident. A resume reads all of them again, and so comes to the same decisions."""
        kind, to = incident.kind, incident.to
        if to is not None:
            self.pending = incident
        if kind == LANDED:
            self.pending = None
        elif kind == SPIKE:
            self.doubtful = [each for each in self.doubtful if each[1] < incident.iter] + incident.iters
            if to is not None:
                (self.known if incident.iters[0] in self.tried else self.tried).extend(incident.iters)
        elif kind == RECOVERED:
            self.drops += incident.iters
            self.doubtful, self.tried, self.known = [], [], [each for each in self.known if each not in incident.iters]
        elif kind == MACHINE_FAULT:
            self.retries = [each for each in self.retries if each.iters != incident.iters]
            if incident.iters[0] in self.tried:
                self.tried.remove(incident.iters[0])
                self.doubtful = [each for each in self.doubtful if each not in incident.iters]
        elif kind in (RETRY, SKIP) and to is not None and incident.iters:
            self.drops = [each for each in self.drops if each[1] <= to]
            self.doubtful, self.tried, self.known = [], [], []
            self.skips += incident.skips
            self.retries += [incident] if kind == RETRY else []
            self.rollbacks += 1

    def has_retried(self, first: int, last: int) -> bool:
        """Whether the run has gone back for any of these iterations before."""
        return any(each.iters[0][0] <= last and first <= each.iters[-1][1] for each in self.retries)
