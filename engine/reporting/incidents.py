"""`incidents.jsonl`: what has gone wrong in a run, and what was decided. No rollback rewinds it."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from .. import ranges
from ..checkpoint.history.folders import INCIDENTS
from ..ranges import Range
from ..storage import disk
from ..storage.location import Location

SPIKE, RECOVERED, RETRY, SKIP, LANDED = "spike", "recovered", "retry", "skip", "landed"
MACHINE_FAULT, GAVE_UP, BAD_SAMPLE, DEAD_WORKER, STALL = (
    "machine_fault",
    "gave_up",
    "bad_sample",
    "dead_worker",
    "stall",
)


class Incident(BaseModel):
    """One line of the file. Its fields and kinds are stored, so they never change."""

    kind: str
    iter: int  # From 1: the one that was being trained, or for `landed` the checkpoint's.
    iters: list[Range] = []  # Those that had the spikes.
    to: int | None = None  # The run is to go back to this iteration, or further.
    value: float | None = None  # A spike's, if it is finite.
    repeated: int = 0
    sample: int | str | None = None
    cause: str = ""
    time: str = Field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))

    @property
    def skips(self) -> list[Range]:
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
            BAD_SAMPLE: f"Replaced the sample {self.sample} in iteration {self.iter}: {self.cause}",
            DEAD_WORKER: f"Started the loader's workers again at iteration {self.iter}: {self.cause}",
        }.get(self.kind, self.cause)


def read_incidents(folder: Location) -> list[Incident]:
    """Without a line that a crash has cut short, whose decision had not acted yet."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / INCIDENTS).read().splitlines():
            with contextlib.suppress(ValidationError):
                found.append(Incident.model_validate_json(line))
    return found


def append_incident(folder: Path, incident: Incident) -> None:
    """It is durable when this returns."""
    line = incident.model_copy(update={"cause": incident.cause.encode(errors="backslashreplace").decode()})
    fields = {"kind", "iter", "time", *line.model_dump(exclude_defaults=True)}
    with disk.writing(folder / INCIDENTS), (folder / INCIDENTS).open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + line.model_dump_json(include=fields).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
        disk.sync(folder)


def summary(incidents: Sequence[Incident], skipped: Sequence[Range]) -> str:
    """One sentence on what went wrong, and one on the iterations that it cost. Empty for a run without either."""
    kinds = Counter(each.kind for each in incidents)
    counts = {
        "spike": len({each.iter for each in incidents if each.kind == SPIKE}),
        "rollback": kinds[RETRY] + kinds[SKIP],
        "machine fault": kinds[MACHINE_FAULT],
        "bad sample": kinds[BAD_SAMPLE],
        "dead worker": kinds[DEAD_WORKER],
        "stall": kinds[STALL],
    }
    listed = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    sentences = [f"Incidents: {listed}."] if listed else []
    sentences += [f"Skipped {ranges.count(skipped)} in all: {ranges.in_words(skipped)}."] if skipped else []
    if repeated := sum(each.repeated for each in incidents):
        sentences.append(f"Rollbacks repeated {repeated} iterations.")
    return " ".join(sentences)
