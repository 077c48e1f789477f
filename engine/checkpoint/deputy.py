"""What one rank keeps in order to save in place of rank 0, should that die."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import CheckpointError
from .format.manifest import Policy, Summary
from .history.run_history import PlannedCheckpoint, RunHistory, RunIdentity
from .history.run_storage import RunStorage
from .saving.saver import SaveJob


class Briefing(NamedTuple):
    """What rank 0 tells the deputy at the start, and with each save.

    Attributes:
        run: The run's identity, with that save counted.
        best: The policy and the score of the run's best checkpoint before it, if there is one.
        planned: The checkpoints of that save, which rank 0 may not live to commit.
    """

    run: RunIdentity
    best: Policy | None
    planned: list[PlannedCheckpoint]

    @classmethod
    def of(cls, history: RunHistory, planned: list[PlannedCheckpoint]) -> Briefing:
        return cls(history.run, history.best.policy if history.best else None, planned)


def catch_up(storage: RunStorage, briefing: Briefing, spare: SaveJob | None, *, is_due_again: bool) -> list[Path]:
    """Write the checkpoints that rank 0 has not lived to commit or to upload, from the deputy's `spare` copy.

    Args:
        storage: The deputy's, which has taken the run over.
        briefing: The last one.
        spare: The job that holds the copy, or None if there is none.
        is_due_again: Whether the run still stands at the point of that save, so that a resume makes what it lacks.

    Returns:
        Their prefixes.

    Raises:
        CheckpointError: A checkpoint that the run would have kept can't be had.
    """
    found = storage.known()
    identities = {(each.run_id, each.serial, each.policy.series) for each in found}
    missing = [
        dataclasses.replace(each, folder=storage.history.folders.resolve(each.manifest.save_dir))
        for each in briefing.planned
        if (each.manifest.run_id, each.manifest.serial, each.manifest.policy.series) not in identities
    ]
    if missing and spare is None and not is_due_again:
        raise CheckpointError(f"rank 0 has not finished {missing[0].manifest.name}, and this rank has no copy of it.")
    if briefing.best is not None and not _has_as_good([*found, *(each.manifest for each in missing)], briefing.best):
        raise CheckpointError("the best checkpoint is on the node of rank 0 alone.")
    if not missing or spare is None:
        return []
    storage.take_over()
    job = dataclasses.replace(spare, targets=missing, record=storage.record, copy=None)
    job.run()
    if job.error is not None:
        raise job.error
    return [each.prefix for each in missing]


def _has_as_good(summaries: Iterable[Summary], best: Policy) -> bool:
    assert best.score is not None
    scores = [each.policy.score for each in summaries if each.policy.series == best.series]
    return any(
        score is not None and (score <= best.score if best.rule == "min" else score >= best.score) for score in scores
    )
