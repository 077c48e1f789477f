"""Sums up several runs from their folders."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ..checkpoint.history import catalog
from ..checkpoint.history.folders import CONFIG, CONFIG_HEADER, METRICS
from ..errors import ConfigError, EngineError
from ..metrics.ranking import direction
from ..storage.location import Location
from ..trees import KeyPath, dotted
from .curves import Curves, curves_in

# They say where a run lives and how it starts, not what it computes.
_NOT_SETTINGS = ("train.work_dir", "train.resume", "train.checkpoint.mirror.url")
_TIMES = ("iter_time", "data_time")
_ABSENT = object()


def compare_runs(names: Sequence[str]) -> dict[str, Any]:
    """The keys of the `settings` that differ, and the `runs`."""
    runs = [_summary(Location.parse(name)) for name in names]
    keys = dict.fromkeys(key for run in runs for key in run["settings"] if key not in _NOT_SETTINGS)
    values = {key: [run["settings"].get(key, _ABSENT) for run in runs] for key in keys}
    differing = [key for key in keys if any(value != values[key][0] for value in values[key][1:])]
    for run in runs:
        run["settings"] = {key: run["settings"][key] for key in differing if key in run["settings"]}
    return {"settings": differing, "runs": runs}


def _summary(folder: Location) -> dict[str, Any]:
    if not folder.is_dir():
        raise EngineError(f"There is no folder {folder}.")
    stored = catalog.scan_run(folder).stored
    config, curves = _config_of(folder, stored), curves_in(folder)
    if config is None and not curves.points:
        raise EngineError(f"{folder} has no {METRICS} and no checkpoint. Name the work_dir of a run.")
    rules = {each.summary.policy.metric_key: each.summary.policy.rule for each in stored}
    metrics, best = _metrics_of(curves) or _saved_metrics(stored), {}
    for key, points in metrics.items():
        with contextlib.suppress(ConfigError):  # Nothing says which way this one should go.
            choose = min if direction(key, rules.get(key, "auto")) == "min" else max
            if known := [iteration for iteration in points if not math.isnan(points[iteration])]:
                best[key] = choose(known, key=points.__getitem__)
    iterations = [*(max(points) for points in curves.points.values()), *(each.summary.iter for each in stored)]
    return {
        "run": curves.name,
        "settings": _flat(config or {}),
        "iter": max(iterations, default=0),
        "last": {key: points[max(points)] for key, points in metrics.items()},
        "best": {key: metrics[key][iteration] for key, iteration in best.items()},
        "best_iter": best,
        "best_checkpoint": curves.best and str(curves.best),
    }


def _metrics_of(curves: Curves) -> dict[str, dict[int, float]]:
    """The evaluations' values, or the training losses of a run that has had none."""
    scored = {key: points for (mode, key), points in curves.points.items() if mode == "val" and key not in _TIMES}
    return scored or {key: points for (_, key), points in curves.points.items() if "loss" in key}


def _saved_metrics(stored: list[catalog.CheckpointRef]) -> dict[str, dict[int, float]]:
    """For a run that logs no rows."""
    found: dict[str, dict[int, float]] = {}
    for manifest in (each.manifest() for each in sorted(stored, key=lambda each: each.summary.serial)):
        for key, value in manifest.metrics.items():
            if isinstance(value, (int, float)):
                found.setdefault(key, {})[manifest.iter] = value
    return found


def _config_of(folder: Location, stored: list[catalog.CheckpointRef]) -> Any:
    """That of the last start. A `config.yaml` of the user's own lacks what the command line has set."""
    if (folder / CONFIG).is_file() and (text := (folder / CONFIG).read()).startswith(CONFIG_HEADER):
        try:
            return dict(yaml.safe_load(text))
        except (yaml.YAMLError, TypeError, ValueError):
            raise EngineError(f"{folder / CONFIG} is damaged: it is not a config.") from None
    return max(stored, key=lambda each: each.summary.serial).manifest().config if stored else None


def _flat(value: Any, path: KeyPath = ()) -> dict[str, Any]:
    """By dotted keys. A list of plain values, such as `betas`, is one setting."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        items = list(enumerate(value))
    else:
        return {dotted(path): value}
    return {name: leaf for key, item in items for name, leaf in _flat(item, (*path, key)).items()}
