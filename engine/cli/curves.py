"""Reads the curves of a run from its folder."""

from __future__ import annotations

import json
import math
import warnings
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.history import catalog, retention
from ..checkpoint.history.folders import METRICS
from ..errors import EngineError
from ..reporting.incidents import Incident, read_incidents
from ..storage.location import Location

_NOT_CURVES = {"mode", "epoch", "iter", "updates", "time"}


@dataclass
class Curves:
    """What `plot` draws of one run, and `compare` sums up."""

    name: str
    points: dict[tuple[str, str], dict[int, float]] = field(default_factory=dict)  # By (mode, key), then iteration.
    resumes: list[int] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    best: catalog.CheckpointRef | None = None


def read_curves(name: str) -> Curves:
    folder = Location.parse(name)
    if not (folder / METRICS).is_file():
        is_there = folder.is_dir()
        raise EngineError(
            f"{folder} has no {METRICS}, so there is nothing to plot. Name the work_dir of a run."
            if is_there
            else f"There is no folder {folder}."
        )
    curves = curves_in(folder)
    if not curves.points:
        raise EngineError(f"{folder / METRICS} has no metrics yet, so there is nothing to plot.")
    return curves


def curves_in(folder: Location) -> Curves:
    """There may be none."""
    curves = Curves(str(folder) if folder.scheme or folder.path != "." else folder.absolute().name)
    lines = (folder / METRICS).read().splitlines() if (folder / METRICS).is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            _add(curves, str(row["mode"]), int(row["iter"]), {key: row[key] for key in row if key not in _NOT_CURVES})
        except (ValueError, TypeError, KeyError, OverflowError):
            if line.strip() and number < len(lines):  # The last line may be one that a crash cut short.
                warnings.warn(f"{folder / METRICS}: line {number} is not a row of metrics. Skipped it.", stacklevel=1)
    curves.resumes = catalog.read_run_file(folder)["resumes"]
    curves.incidents = read_incidents(folder)
    curves.best = retention.best(catalog.scan_run(folder).stored)
    return curves


def _add(curves: Curves, mode: str, iteration: int, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _add(curves, mode, iteration, {f"{key}/{inner}": item for inner, item in value.items()})
        elif isinstance(value, (int, float)) or value in ("nan", "inf", "-inf"):
            number = float(value)
            curves.points.setdefault((mode, key), {})[iteration] = number if math.isfinite(number) else math.nan
