"""The incidents of the run that is being trained."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Collection
from pathlib import Path

from ..checkpoint.history.folders import CONFIG
from ..distributed.world import World
from ..storage.location import Location
from .incidents import BAD_SAMPLE, LANDED, RECOVERED, RETRY, SKIP, SPIKE, Incident, append_incident, read_incidents


class IncidentLog:
    """Owns the list, which every rank has as far as decisions go. Rank 0 writes the file."""

    def __init__(self, world: World, logger: logging.Logger, *, passed: Collection[str]) -> None:
        """`passed` names what the trainer was given as objects, which no config describes."""
        self.entries: list[Incident] = []
        self.folder: Path | None = None  # During `train()`.
        self._world, self._logger, self._passed = world, logger, passed
        self._unsent: list[Incident] = []

    def open(self, folder: Path) -> None:
        """A collective."""
        self.folder, self.entries = folder, self._world.on_main(lambda: read_incidents(Location(str(folder))))

    def close(self) -> None:
        self.folder, self._unsent = None, []

    def record(self, incident: Incident) -> None:
        """A decision that all ranks have come to. It is durable on each when this returns."""
        self._world.on_main(lambda: self._write(incident))
        self.entries.append(incident)

    def note(self, incident: Incident) -> None:
        """What one rank has met. Another than the first keeps it until `share`."""
        if not self._world.is_main:
            self._unsent.append(incident)
        elif incident.kind != BAD_SAMPLE or all(each.sample != incident.sample for each in self.entries):
            self._write(incident)
            self.entries.append(incident)

    def share(self) -> None:
        """A collective."""
        unsent, self._unsent = self._unsent, []
        if self._world.size > 1:
            heard = [each for some in self._world.gather_on_main(unsent) for each in some]
            for incident in heard if self._world.is_main else ():
                self.note(incident)

    def _write(self, incident: Incident) -> None:
        if self.folder is not None:
            append_incident(self.folder, incident)
        advice = f" {self.advice(incident.iters[0][0])}" if incident.kind in (SPIKE, RETRY, SKIP) else ""
        level = logging.INFO if incident.kind in (RECOVERED, LANDED) and not incident.cause else logging.WARNING
        self._logger.log(level, f"{incident}{advice}")

    def advice(self, iteration: int) -> str:
        """Only a job that a config describes in full can be replayed."""
        folder = self.folder or Path("DIR")
        config = "CONFIG" if {"model", "train_dataset"} & set(self._passed) else folder / CONFIG
        words = ("engine", "replay", config, "--iter", iteration, "--work-dir", folder)
        condition = ", if the config describes the whole job" if self._passed else ""
        return f"To see that step{condition}: {shlex.join(map(str, words))}"
