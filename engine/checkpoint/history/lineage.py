"""Which checkpoints lead to which. Pure functions of their summaries."""

from __future__ import annotations

from . import catalog, retention
from .catalog import CheckpointRef


def resumable_first(local: list[CheckpointRef], mirrored: list[CheckpointRef]) -> list[CheckpointRef]:
    """The checkpoints to resume from, furthest first. Of a local one and its mirrored copy, the local one."""
    local, mirrored = catalog.to_resume_from(local), catalog.on_newest_way(catalog.to_resume_from(mirrored))
    here, there = catalog.latest(local), catalog.latest(mirrored)
    if here and there and here.summary.time > there.summary.time:
        mirrored = _leading_to(here, mirrored)
    elif here and there:
        local = _leading_to(there, local)
    return sorted(local + mirrored, key=lambda entry: entry.progress, reverse=True)


def _leading_to(newest: CheckpointRef, others: list[CheckpointRef]) -> list[CheckpointRef]:
    """Without what the place with the newest save has left behind: another run, or the part after a step back."""
    return [
        entry
        for entry in others
        if entry.position.leads_to(newest.position)
        and (entry.serial < newest.serial or entry.summary.time == newest.summary.time)
    ]


def best_as_of(start: CheckpointRef, others: list[CheckpointRef]) -> list[CheckpointRef]:
    """The ranked checkpoints that the run had when it saved `start`."""
    earlier = [entry for entry in others if entry.position.leads_to(start.position)]
    scored = [entry for entry in earlier if entry.policy.score is not None]
    dropped = retention.surplus(scored)
    return [entry for entry in scored if entry not in dropped]
