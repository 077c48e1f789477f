"""From a run's folder to the way that leads to one of its iterations."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ... import ranges
from ...checkpoint.format.manifest import LimitHistory
from ...checkpoint.history import catalog
from ...checkpoint.history.catalog import CheckpointRef
from ...checkpoint.history.folders import LOG, METRICS
from ...checkpoint.history.limits import followed_by, limits_in, limits_of
from ...checkpoint.history.run_history import Origin
from ...config.schema import TrainSettings
from ...errors import ConfigError, DamagedCheckpointError
from ...ranges import Range
from ...reporting.incidents import DIVERGED, SKIP, SPIKE, Incident, read_incidents
from ...reporting.stored_config import read_stored_config
from ...storage.json_lines import read_lines
from ...storage.location import Location
from ...training.healing.decisions import Decisions

Row = dict[str, Any]


@dataclass
class Route:
    """How to get to an iteration again.

    The run itself may have gone another way since: a spike's iteration is replayed as it was when the spike came.
    """

    target: int
    checkpoints: list[CheckpointRef]  # The run's own, oldest first.
    origin: Origin | None  # The checkpoint that it began from.
    skips: list[Range]
    fork: int | None  # The first iteration in which the run has gone that other way.
    rows: list[Row]
    furthest: int | None  # What the run can have reached, if its rows tell.
    spike: Incident | None  # The last that the run had in this iteration's window.
    limits: LimitHistory  # Empty if the folder does not tell.
    work_dir: str | None  # As the run's stored config has it. The folder may have been moved since.

    def starts(self) -> list[CheckpointRef | None]:
        """Where the replay can begin, nearest first. None is the run's own start."""
        before = self.fork or self.target
        return [*(each for each in reversed(self.checkpoints) if each.summary.iter < before), None]

    def limits_after(self, done: int) -> dict[str, int | None]:
        """Those under which the run has trained the iteration that follows `done`."""
        known = [limits for since, limits in self.limits if since <= done] or [limits for _, limits in self.limits[:1]]
        return known[-1] if known else {}


def holds_run(folder: Location) -> bool:
    """Whether a run has begun there."""
    return folder.is_dir() and bool((folder / LOG).is_file() or catalog.scan_run(folder).stored)


def find_route(folder: Location, target: int, settings: TrainSettings) -> Route:
    """Read a run's folder, and work out how to train to the iteration `target` as the run has."""
    if not holds_run(folder):
        raise ConfigError(f"{folder} holds no run. Name its folder with --work-dir.")
    stored = catalog.scan_run(folder).stored
    config, origin = read_stored_config(folder)
    incidents, rows = read_incidents(folder), read_rows(folder)
    taken = _skipped(settings.skip_iters, incidents)
    skips = ranges.up_to(_skipped(settings.skip_iters, _before_spike(incidents, target, taken)), target - 1)
    fork = _first_difference(skips, ranges.up_to(taken, target))
    latest = max(stored, key=lambda entry: entry.summary.time, default=None)
    own = [each for each in stored if latest and each.summary.run_id == latest.summary.run_id]
    own = sorted(
        (each for each in own if each.resumable and not each.summary.inherited), key=lambda each: each.progress
    )
    origin = latest.manifest().origin if latest else origin
    marks = sorted({row["iter"] for row in rows})
    gap = max((after - before for before, after in pairwise([0, *marks][-100:])), default=None)
    seen = [*marks, *(each.summary.iter for each in stored), *(each.iter for each in incidents)]
    faults = (each for each in reversed(incidents) if each.kind in (SPIKE, DIVERGED))
    spike = next((each for each in faults if ranges.meets(each.iters, target, target)), None)
    furthest = None if gap is None else max(seen) + gap
    skips = skips if fork else taken
    work_dir = config.get("train", {}).get("work_dir")
    return Route(target, own, origin, skips, fork, rows, furthest, spike, _limits(config, own), work_dir)


def _limits(config: dict[str, Any], own: list[CheckpointRef]) -> LimitHistory:
    """The limits over time: from the run's checkpoints in their order, and after the last from its stored config."""
    limits: LimitHistory = ()
    saved_with: LimitHistory = ()
    done = 0
    for entry in own:
        with contextlib.suppress(DamagedCheckpointError):
            manifest = entry.manifest()
            # For the time up to the checkpoint before this one, that one knows better.
            listed = limits_of(manifest, done)
            limits = followed_by(limits, tuple((max(since, done), each) for since, each in listed))
            saved_with, done = limits_in(manifest.config, manifest.iter), manifest.iter
    present = limits_in(config, done) if config else ()
    return followed_by(limits, present if present != saved_with else ())


def _skipped(given: Sequence[Sequence[int]], incidents: Sequence[Incident]) -> list[Range]:
    """The ranges that train nothing after these incidents."""
    decided = Decisions.of(incidents)
    return ranges.merged([*given, *decided.skips, *decided.drops, *decided.doubtful])


def _before_spike(incidents: list[Incident], target: int, taken: list[Range]) -> list[Incident]:
    """Those that there were when `target` was last trained."""
    for index in reversed(range(len(incidents)) if ranges.meets(taken, target, target) else ()):
        each = incidents[index]
        if ranges.meets(each.iters if each.kind == SPIKE else [], target, target):
            return incidents[:index]
    skipping = (
        index for index, each in enumerate(incidents) if each.kind == SKIP and ranges.meets(each.skips, target, target)
    )
    return incidents[: next(skipping, None)]


def _first_difference(one: list[Range], other: list[Range]) -> int | None:
    """The first iteration that is in one list of ranges and not in the other."""
    borders = sorted({border for first, last in (*one, *other) for border in (first, last + 1)})
    return next((at for at in borders if ranges.meets(one, at, at) != ranges.meets(other, at, at)), None)


def read_rows(folder: Location) -> list[Row]:
    """The run's metric records. A line that a crash has cut short is left out."""
    rows: list[Any] = read_lines((folder / METRICS).read, lambda row: row)
    return [row for row in rows if isinstance(row, dict) and type(row.get("iter")) is int]
