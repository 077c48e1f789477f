"""Puts together what the ranks have seen of a replayed step."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from ...data.bad_samples import label_of
from ...distributed.world import in_turn
from ...reporting.incidents import Incident
from .inspector import Sight
from .non_finite import Culprit, Tracer, is_bad_sample


@dataclass
class Replayed:
    """The fields of `--json`. Those that begin with `non_finite` are empty for a step that is finite."""

    iter: int
    start: int
    verified: bool | None
    loss: float
    samples: list[int | str] | None
    grad_norms: dict[str, float]
    non_finite_iter: int | None  # Another iteration of the same update, in which it begins.
    non_finite_inputs: dict[str, str]  # By their keys in the batch: `nan`, `inf` or `-inf`.
    non_finite_samples: list[int | str]
    first_non_finite: str | None
    non_finite_class: str | None  # Of that module.
    non_finite_in: str | None  # "output" or "gradient"
    non_finite_operation: str | None  # For a gradient, its node of the autograd graph.
    non_finite_micro_batch: int | None  # From 1. None outside the modules, where a `batch_loss` has them all.
    non_finite_rows: list[int]  # Along the first axis of that value, if only some have it.
    non_finite_after: dict[str, str]  # The other modules that have made a `-inf` before it, with their classes.
    spoiled_at: int | None  # An earlier iteration, which has left weights that are not finite.
    micro_batches: list[dict[str, Any]]  # Each one's `loss` and `samples`.
    window: list[dict[str, Any]]  # The `iter` and `loss` of each iteration of its update.
    logged: dict[str, float]
    spike: str | None  # What the run has recorded here.
    spike_returned: bool | None
    rows: int  # How many were compared on the way.
    next_row: int | None  # Without any, the iteration of the later one that was.
    difference: str | None


class OfRank(NamedTuple):
    """What a rank sends to the first."""

    sight: Sight  # Without its tensors and modules.
    samples: list[list[int | str]] | None
    bad_samples: list[int | str]
    culprit: Culprit | None
    minus_infinities: dict[str, str]

    @staticmethod
    def of(sight: Sight, dataset: Any) -> OfRank:
        indices = [index for some in sight.indices or () for index in some] if any(sight.bad_inputs) else []
        bad = [label_of(index) for index in indices if is_bad_sample(dataset, index)]
        light = replace(sight, tracer=Tracer({}), indices=None, batches=[], weights={})
        return OfRank(light, labels_of(sight), bad, sight.tracer.culprit, sight.tracer.minus_infinities)


def labels_of(sight: Sight) -> list[list[int | str]] | None:
    """The samples of each micro-batch, as logs show them."""
    return None if sight.indices is None else [list(map(label_of, some)) for some in sight.indices]


def summed_up(target: int, ranks: list[OfRank], spike: Incident | None) -> dict[str, Any]:
    """The fields that tell of the step, over all ranks."""
    sights, norms = [rank.sight for rank in ranks], ranks[0].sight.grad_norms
    micro_batches: list[dict[str, Any]] = in_turn(
        [
            [{"loss": loss, "samples": some} for loss, some in zip_longest(rank.sight.losses, rank.samples or ())]
            for rank in ranks
        ]
    )
    samples = None if ranks[0].samples is None else [index for each in micro_batches for index in each["samples"]]
    window = {at: _mean([each.window[at] for each in sights]) for at in sights[0].window}
    bad_values = {key: value for each in sights for key, value in each.logged.items() if not math.isfinite(value)}
    values = [*window.values(), math.hypot(*norms.values())]
    is_sound = all(map(math.isfinite, values)) and not any("loss" in key for key in bad_values)
    spoiled_at = min(filter(None, (each.spoiled_at for each in sights)), default=None)
    return {
        "loss": window[target],
        "samples": samples,
        "grad_norms": norms,
        **_cause(target, [] if is_sound or spoiled_at else ranks, window),
        "spoiled_at": spoiled_at,
        "micro_batches": micro_batches,
        "window": [{"iter": at, "loss": loss} for at, loss in window.items()],
        "logged": sights[0].logged | bad_values,
        "spike": spike.cause if spike else None,
        "spike_returned": (not is_sound or max(values) >= (spike.value or math.inf) / 2) if spike else None,
    }


def _cause(target: int, ranks: list[OfRank], window: dict[int, float]) -> dict[str, Any]:
    """The fields that tell where a NaN comes from. The earliest counts, since an exchange spreads it to all ranks."""
    found = [(rank.culprit, number) for number, rank in enumerate(ranks) if rank.culprit]
    culprit, number = min(found, key=lambda each: _when(each[0]), default=(None, 0))
    bad_iterations = [at for at, loss in window.items() if ranks and not math.isfinite(loss)]
    first = min([*bad_iterations, *([culprit.place.iteration] if culprit else [])], default=target)
    if first != target:
        ranks, culprit = [], None
    turn = max(culprit.place.call, 0) % max(len(ranks[number].sight.losses), 1) if culprit else 0
    inputs = [item for rank in ranks for each in rank.sight.bad_inputs for item in each.items()]
    before = ranks[number].minus_infinities if culprit else {}
    return {
        "non_finite_iter": None if first == target else first,
        "non_finite_inputs": {f"batch{key}": value for key, value in sorted(inputs)},  # `nan` sorts last, and wins.
        "non_finite_samples": [label for rank in ranks for label in rank.bad_samples],
        "first_non_finite": culprit and culprit.module,
        "non_finite_class": culprit and culprit.module_class,
        "non_finite_in": culprit and culprit.what,
        "non_finite_operation": culprit and culprit.operation,
        "non_finite_micro_batch": turn * len(ranks) + number + 1 if culprit and culprit.module_class else None,
        "non_finite_rows": list(culprit.rows) if culprit else [],
        "non_finite_after": {name: kind for name, kind in before.items() if culprit and name != culprit.module},
    }


def _when(culprit: Culprit) -> tuple[Any, ...]:
    """Within one call the forward pass comes first, and the code outside the modules only passes on what they give."""
    return culprit.place, culprit.what != "output", culprit.module_class is None


def _mean(losses: list[float]) -> float:
    """With a global batch the ranks have the same, whose bits a division would change."""
    return losses[0] if len(set(losses)) == 1 else sum(losses) / len(losses)
