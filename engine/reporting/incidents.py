"""What has gone wrong in a run, and what was decided, as `incidents.jsonl` keeps it.

No rollback rewinds the file, so it is also the memory of healing: a resume reads from it which iterations to drop or
skip. A run writes it through its `IncidentLog`, and the commands use `read_incidents`.
"""

from __future__ import annotations

import contextlib
import logging
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_validator

from .. import ranges
from ..checkpoint.history.folders import CONFIG, INCIDENTS
from ..errors import DivergedError, DivergedStateError, EngineError
from ..plan import RunPlan
from ..ranges import Range
from ..redaction import safe_line
from ..storage.json_lines import append_durably, read_lines
from ..storage.location import Location

# The kinds of incident. `Incident.__str__` says what each means.
SPIKE = "spike"
RECOVERED = "recovered"
RETRY = "retry"
SKIP = "skip"
LANDED = "landed"
MACHINE_FAULT = "machine_fault"
GAVE_UP = "gave_up"
BAD_SAMPLE = "bad_sample"
DEAD_WORKER = "dead_worker"
STALL = "stall"
DIVERGED = "diverged"


class Incident(BaseModel):
    """One line of the file. `str()` gives its sentence for the log. Its fields and kinds are stored, so they stay."""

    kind: str
    iter: int  # From 1: the one that was being trained, or for `landed` the checkpoint's.
    iters: list[Range] = []  # Those that had the spikes.
    to: int | None = None  # The run is to go back to this iteration, or further.
    value: float | None = None  # A spike's, if it is finite.
    repeated: int = 0  # The iterations that a rollback trains again.
    sample: int | str | None = None  # The index or the label of a bad one.
    cause: str = ""
    time: str = Field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))

    @field_validator("cause", "sample", mode="before")
    @classmethod
    def _make_safe(cls, value: Any) -> Any:
        """These quote the user's errors and data, which may have secrets, control codes, or bytes that are no UTF-8."""
        return safe_line(value) if isinstance(value, str) else value

    @property
    def skips(self) -> list[Range]:
        """The iterations that a `skip` leaves out: from the checkpoint to the last spike. Other kinds have none."""
        return [(self.to + 1, self.iters[-1][1])] if self.kind == SKIP and self.to is not None and self.iters else []

    def __str__(self) -> str:
        where = ranges.in_words(ranges.merged(self.iters))
        return {
            SPIKE: f"Dropped {where}: {self.cause}.",
            RECOVERED: self.cause or f"The run is healthy again after {where}.",
            RETRY: f"{self.cause} at {where}. The run goes back to iteration {self.to} or before, and tries again.",
            SKIP: f"The fault at {where} has returned. The run goes back, and skips {ranges.in_words(self.skips)}.",
            LANDED: f"The run has gone back to iteration {self.iter}, and repeats {self.repeated}.",
            MACHINE_FAULT: f"The fault at {where} has not returned, so the machine was at fault.",
            GAVE_UP: f"{self.cause} at {where}, and no rollback is left.",
            DIVERGED: f"The run has stopped at iteration {self.iter}, since {self.cause}.",
            BAD_SAMPLE: f"Replaced the sample {self.sample} in iteration {self.iter}: {self.cause}",
            DEAD_WORKER: f"Started the loader's workers again at iteration {self.iter}: {self.cause}",
        }.get(self.kind, self.cause)


class IncidentLog:
    """The incidents of the run that is being trained. Each is logged, and rank 0 appends it to the file.

    `train()` calls `open` at its start and `close` at its end. In between, a decision of all ranks goes to `record`,
    and a fault that one rank has met to `note`.

    Args:
        plan: The run's.
        logger: The run's.
        passed: The names of what the trainer was given as objects. No config describes those for a replay.

    Attributes:
        entries: Those of earlier starts, then of this one. Other ranks than the first lack what was only noted.
        folder: The run's, during `train()`.
    """

    def __init__(self, plan: RunPlan, logger: logging.Logger, *, passed: Collection[str]) -> None:
        self.entries: list[Incident] = []
        self.folder: Path | None = None
        self._world = plan.world
        self._replay_ranks = 1 if plan.is_global else plan.world.size
        self._logger = logger
        self._passed = passed
        self._unsent: list[Incident] = []

    def open(self, folder: Path) -> None:
        """Read the incidents that the run in `folder` has had so far. All ranks must call it."""
        self.entries = self._world.on_main(lambda: read_incidents(Location(str(folder))))
        self.folder = folder

    def take_over(self, folder: Path) -> None:
        """On the deputy: add the decisions that the file lacks, as one from the mirror may."""
        written, known = (
            [each for each in entries if each.kind not in (BAD_SAMPLE, DEAD_WORKER, STALL)]
            for entries in (read_incidents(Location(str(folder))), self.entries)
        )
        for incident in known[len(written) :]:
            append_incident(folder, incident)

    def close(self) -> None:
        """Stop writing to the folder, and forget what was not shared."""
        self.folder = None
        self._unsent = []

    def record(self, incident: Incident) -> None:
        """Add a decision. All ranks must call it, and it is durable when any of them returns."""
        self._world.on_main(lambda: self._write(incident))
        self.entries.append(incident)

    def note(self, incident: Incident) -> None:
        """Add what this rank alone has met. Rank 0 writes it, a bad sample only once; others keep it for `share`."""
        if not self._world.is_main:
            self._unsent.append(incident)
        elif incident.kind != BAD_SAMPLE or all(each.sample != incident.sample for each in self.entries):
            self._write(incident)
            self.entries.append(incident)

    def note_divergence(self, error: DivergedError) -> None:
        """Write where the run has ended, for a replay. A full disk must not hide the error itself."""
        iteration = error.args[1]
        incident = Incident(kind=DIVERGED, iter=iteration, cause="the state is not finite")  # Since some earlier step.
        if not isinstance(error, DivergedStateError):
            incident = Incident(kind=DIVERGED, iter=iteration, iters=[(iteration,) * 2], cause="a loss is not finite")
        if self._world.is_main and self.folder is not None:
            with contextlib.suppress(EngineError):
                append_incident(self.folder, incident)

    def share(self) -> None:
        """Bring what the other ranks have noted to rank 0. All ranks must call it."""
        unsent, self._unsent = self._unsent, []
        if self._world.size > 1:
            heard = [incident for of_rank in self._world.gather_on_main(unsent) for incident in of_rank]
            for incident in heard if self._world.is_main else ():
                self.note(incident)

    def _write(self, incident: Incident) -> None:
        if self.folder is not None:
            append_incident(self.folder, incident)
        advice = f" {self.advice(incident.iters[0][0])}" if incident.kind in (SPIKE, RETRY, SKIP) else ""
        level = logging.INFO if incident.kind in (RECOVERED, LANDED) and not incident.cause else logging.WARNING
        self._logger.log(level, f"{incident}{advice}")

    def advice(self, iteration: int) -> str:
        """A sentence with the command that replays `iteration`. The stored config lacks what was passed as objects."""
        folder = self.folder or Path("DIR")
        job = "JOB" if self._passed else folder / CONFIG
        launch = ("engine", "launch", "--nproc", self._replay_ranks, "-m") if self._replay_ranks > 1 else ()
        command = shlex.join(map(str, (*launch, "engine", "replay", job, "--iter", iteration, "--work-dir", folder)))
        legend = ", where JOB is the script or the config that you ran. A script's arguments go at the end, after --"
        return f"To see that step: {command}{legend if self._passed else ''}"


def read_incidents(folder: Location) -> list[Incident]:
    """The incidents of the run in `folder`. A line that a crash cut short is left out: its decision had not acted."""
    return read_lines((folder / INCIDENTS).read, Incident.model_validate)


def append_incident(folder: Path, incident: Incident) -> None:
    """Add an incident to the file of the run in `folder`, durably. Raises `EngineError` if the disk refuses it.

    The line begins with `{"kind":"`, by which a run tells this file from a user's of the same name.
    """
    row = incident.model_dump(exclude_defaults=True) | {"time": incident.time}
    append_durably(folder / INCIDENTS, row)


def summary(incidents: Sequence[Incident], skipped: Sequence[Range]) -> str:
    """For the end of a run's log: what went wrong, and the iterations that it cost. Empty for a run without either."""
    kinds = Counter(each.kind for each in incidents)
    counts = {
        "spike": len({each.iter for each in incidents if each.kind == SPIKE}),  # A retry meets the same ones again.
        "rollback": kinds[RETRY] + kinds[SKIP],
        **{kind.replace("_", " "): kinds[kind] for kind in (MACHINE_FAULT, BAD_SAMPLE, DEAD_WORKER, STALL)},
    }
    listed = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    repeated = sum(each.repeated for each in incidents)
    sentences = [
        f"Incidents: {listed}." if listed else "",
        f"Skipped {ranges.count(skipped)} in all: {ranges.in_words(skipped)}." if skipped else "",
        f"Rollbacks repeated {repeated} iterations." if repeated else "",
    ]
    return " ".join(filter(None, sentences))
