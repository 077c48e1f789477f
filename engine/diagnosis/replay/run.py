"""Trains up to an iteration in a scratch folder, and holds the rows on the way against the run's."""

from __future__ import annotations

import contextlib
import json
from bdb import BdbQuit
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...checkpoint.history.limits import LIMITS
from ...checkpoint.history.run_history import Origin
from ...errors import CheckpointError, ConfigError, DamagedCheckpointError
from ...hooks.traits import Replay
from ...storage.location import Location
from ...trainer import EpochBasedTrainer
from ...training.start import StartOptions
from ..scratch import confine_hooks
from .findings import OfRank, Replayed, labels_of, summed_up
from .inspector import After, Arrived, Before, Limits, Sight
from .route import Route, Row, read_rows

_TIMES = ("time", "iter_time", "data_time")
_OWN_CHANGES = ("train.skip_iters", "train.checkpoint.mirror", "train.max_minutes", "train.stall_minutes")


@dataclass(frozen=True)
class Wanted:
    """What the command was asked for.

    Attributes:
        target: The iteration, from 1.
        folder: The run's. By default the config's own folder, or its `work_dir`.
        options: Changes to the job's config.
        device: In place of the job's.
        keep: Gets the batch and the weights from before the step, also if that fails.
        show: Gets the findings, on rank 0.
        stops: Whether to enter the debugger before `train_step`.
    """

    target: int
    folder: Location | None
    options: Mapping[str, Any]
    device: str | None
    keep: Callable[[Any], None] | None
    show: Callable[[Replayed], None]
    stops: bool


def look(
    trainer: EpochBasedTrainer, options: StartOptions, route: Route, wanted: Wanted, stack: contextlib.ExitStack
) -> Replayed | None:
    """Train from the nearest checkpoint up to the iteration, and tell what that step has done."""
    target, keep, plan = wanted.target, wanted.keep, trainer._engine_core.plan
    removed = _prepare(trainer, target, route)
    sight = Sight()
    limit_keys = (*LIMITS, *(f"train.{key}" for key in LIMITS))
    own_changes = (*_OWN_CHANGES, *limit_keys, Before.__name__, After.__name__, Limits.__name__, *removed)
    before = Before(Replay(target, own_changes), sight, stack, keeps=keep is not None, stops=wanted.stops)
    after = After(target, route, sight, stack)
    limits = Limits(route)
    trainer.register_hook(limits)
    trainer.register_hook(before)
    trainer.register_hook(after)
    try:
        _train(trainer, options, route, limits)
    finally:
        if keep is not None and sight.batches and trainer.world.is_main:
            batch = sight.batches if plan.is_global else sight.batches[0]
            keep({"iter": target, "batch": batch, "samples": labels_of(sight), "model": sight.weights})
    last = after.shared if plan.train.compile is False else min(after.shared, target - 1)
    start = sight.start
    ranks = trainer.world.gather(OfRank.of(sight, trainer._engine_core.state.feeds.train.source.dataset))
    if not trainer.world.is_main:
        return None
    # An evaluation comes after its iteration's window, and so after the replay's end.
    expected = [row for row in route.rows if start < row["iter"] <= last - _is_too_late(row, trainer.iter + 1)]
    difference = _first_difference(expected, read_rows(Location(trainer.work_dir)))
    on_the_way = sum(row["iter"] <= after.seen - _is_too_late(row, after.seen) for row in expected)
    return Replayed(
        iter=target,
        start=start,
        verified=False if difference else True if on_the_way else None,
        **summed_up(target, ranks, route.spike),
        rows=on_the_way,
        next_row=next((row["iter"] for row in expected if not on_the_way), None),
        difference=difference,
    )


def _is_too_late(row: Row, end: int) -> bool:
    return row.get("mode") != "train" and row["iter"] == end


def _prepare(trainer: EpochBasedTrainer, target: int, route: Route) -> list[str]:
    """Keep the trainer from writing outside or healing, and return the names of the hooks that were taken out."""
    core = trainer._engine_core
    removed = confine_hooks(trainer, checks_extras=False)
    for hook in trainer.hooks:
        if hook._engine_traits().heals:  # The route has what it has decided.
            core.hooks.remove(hook)
            removed.append(hook.name)
    # Updates that were skipped make a run longer than it was planned.
    is_extended = any(since >= target for since, _ in route.limits)
    planned = None if trainer.max_updates or is_extended else trainer.max_iters
    last = min(filter(None, [planned, route.furthest]), default=target)
    if target > last:
        raise ConfigError(f"Iteration {target} is beyond the run. Choose --iter from 1 to {last}.")
    return removed


def _train(trainer: EpochBasedTrainer, options: StartOptions, route: Route, limits: Limits) -> None:
    """Train from the first of the route's starts that is whole.

    `options` are those of the program's own call. Where the run has ended and was extended, so is the replay.
    """
    train = partial(EpochBasedTrainer.train, trainer, resume=False)  # A subclass's is under way already.
    for start in route.starts():
        try:
            limits.set(trainer, 0 if start is None else start.summary.iter)
            if start is None:
                train(*_first_start(trainer, options, route.origin), strict=options.strict)
            else:
                train(str(start.prefix))
            while limits.change(trainer):
                train()
        except Arrived:
            return
        except BdbQuit:
            raise SystemExit(1) from None
        except CheckpointError as error:
            if start is None and route.origin is not None:
                oldest = route.checkpoints and route.checkpoints[0].summary.iter + 1
                advice = f" Its own oldest allows --iter {oldest} or later." if oldest else ""
                raise ConfigError(
                    f"The replay needs the checkpoint that the run began from. {error}{advice}"
                ) from error
            if start is None or not isinstance(error, DamagedCheckpointError):
                raise
            trainer.logger.warning(f"{error} Starting from further back.")
        else:
            break
    raise ConfigError(f"Iteration {route.target} is beyond the run. Choose --iter from 1 to {trainer.iter}.")


def _first_start(trainer: EpochBasedTrainer, options: StartOptions, origin: Origin | None) -> tuple[Any, bool]:
    """What the run has begun from, and whether with all its state. The job's own name for it survives a move."""
    if origin is not None and origin["load_all_state"]:
        return origin["names"][-1], True
    weights = (None if options.load_all_state else options.checkpoint) or trainer._engine_core.plan.train.load_from
    if origin is not None and not (weights and str(Location.parse(weights)) in origin["names"]):
        weights = origin["names"][-1]
    return weights, weights is None


def _first_difference(expected: list[Row], found: list[Row]) -> str | None:
    """Where the replay's records first differ from the run's. A hook that was added may log more."""
    waiting: dict[Any, list[Row]] = defaultdict(list)
    for row in found:
        waiting[row.get("mode"), row["iter"]].append(row)
    for row in expected:
        if not (others := waiting[row.get("mode"), row["iter"]]):
            return f"The run has a {row.get('mode')} row at iteration {row['iter']}, and the replay has none."
        other = others.pop(0)
        for key in (key for key in row if key not in _TIMES and json.dumps(row[key]) != json.dumps(other.get(key))):
            return f"At iteration {row['iter']}, {key} was {row[key]} in the run and is {other.get(key)} in the replay."
    return None
