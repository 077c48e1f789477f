"""Reads what `engine plot` and `engine compare` show of a run from its folder: curves, events and settings."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..checkpoint.history import catalog, retention
from ..checkpoint.history.folders import METRICS
from ..config.secrets import storable
from ..errors import ConfigError, EngineError
from ..metrics.ranking import direction
from ..reporting.incidents import read_incidents
from ..reporting.stored_config import read_stored_config
from ..storage.json_lines import parse_lines
from ..storage.location import Location
from ..trees import KeyPath, dotted

TIMES = ("iter_time", "data_time")
_NOT_CURVES = {"mode", "epoch", "iter", "updates", "time"}
# These say where a run lives and how it starts, not what it computes.
_NOT_SETTINGS = ("train.work_dir", "train.resume", "train.checkpoint.mirror.url")
_ABSENT = object()

Series = tuple[str, str]  # A mode, such as train or val, and a key.
Points = dict[int, float]  # By iteration.


class Curves:
    """The logged values and the events of one run, read from its folder or mirror.

    Attributes:
        points: Each series that `metrics.jsonl` has, which may be none. Infinity is given as NaN.
        resumes: The iterations from which the run was resumed.
        stored: The run's checkpoints, among which `best` is the one with the best score, if any has one.

    Raises:
        EngineError: There is no such folder.
    """

    def __init__(self, name: str) -> None:
        self.folder = folder = Location.parse(name)
        if not folder.is_dir():
            raise EngineError(f"There is no folder {folder}.")
        self.name = str(folder) if folder.scheme or folder.path != "." else folder.absolute().name
        self.points = _read_points(folder / METRICS) if (folder / METRICS).is_file() else {}
        self.resumes: list[int] = catalog.read_run_file(folder)["resumes"]
        self.incidents = read_incidents(folder)
        self.stored = catalog.scan_run(folder).stored
        self.best = retention.best(self.stored)


def read_curves(name: str) -> Curves:
    """Read a run for `plot`, and raise an `EngineError` if it has nothing to draw."""
    run = Curves(name)
    if not (run.folder / METRICS).is_file():
        raise EngineError(f"{run.folder} has no {METRICS}, so there is nothing to plot. Name the work_dir of a run.")
    if not run.points:
        raise EngineError(f"{run.folder / METRICS} has no metrics yet, so there is nothing to plot.")
    return run


def _read_points(file: Location) -> dict[Series, Points]:
    """Read a `metrics.jsonl`, and warn of each line that is no record. A later record wins for its iteration."""
    content = file.read()
    lines = content.splitlines()
    records = parse_lines(content, lambda row: (str(row["mode"]), int(row["iter"]), dict(_numbers_in(row))))
    points: dict[Series, Points] = {}
    for number, record in enumerate(records, 1):
        if record is not None:
            mode, iteration, values = record
            for key, value in values.items():
                points.setdefault((mode, key), {})[iteration] = value if math.isfinite(value) else math.nan
        elif lines[number - 1].strip() and number < len(lines):  # A crash may have cut the last line short.
            warnings.warn(f"{file}: line {number} is not a row of metrics. Skipped it.", stacklevel=1)
    return points


def _numbers_in(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """The values of a record that can be drawn. Those of a nested mapping are named `outer/inner`."""
    for key, value in record.items():
        if not prefix and key in _NOT_CURVES:
            continue
        if isinstance(value, dict):
            yield from _numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, (int, float)) or value in ("nan", "inf", "-inf"):
            yield prefix + key, float(value)


def compare_runs(names: Sequence[str]) -> dict[str, Any]:
    """Compare the runs in some folders.

    Returns:
        What `engine compare --json` prints: under `settings` the dotted keys in which the runs' configs differ, and
        under `runs` a summary of each run, with its values for those keys.
    """
    runs = [_summary(Curves(name)) for name in names]
    keys = dict.fromkeys(key for run in runs for key in run["settings"] if key not in _NOT_SETTINGS)
    values = {key: [run["settings"].get(key, _ABSENT) for run in runs] for key in keys}
    differing = [key for key in keys if any(value != values[key][0] for value in values[key][1:])]
    for run in runs:
        run["settings"] = {key: run["settings"][key] for key in differing if key in run["settings"]}
    return {"settings": differing, "runs": runs}


def _summary(run: Curves) -> dict[str, Any]:
    """One run's entry in a comparison: all its settings, its length, and each metric's last and best value."""
    config = _config_of(run)
    if config is None and not run.points:
        raise EngineError(f"{run.folder} has no {METRICS} and no checkpoint. Name the work_dir of a run.")
    rules = {each.summary.policy.metric_key: each.summary.policy.rule for each in run.stored}
    metrics = _logged_metrics(run) or _saved_metrics(run)
    best_iter = {}
    for key, points in metrics.items():
        known = [iteration for iteration in points if not math.isnan(points[iteration])]
        with contextlib.suppress(ConfigError):  # Nothing says whether more or less is better for this one.
            choose = min if direction(key, rules.get(key, "auto")) == "min" else max
            if known:
                best_iter[key] = choose(known, key=points.__getitem__)
    iterations = [*map(max, run.points.values()), *(each.summary.iter for each in run.stored)]
    return {
        "run": run.name,
        "settings": _flat(storable(config or {}, {})),
        "iter": max(iterations, default=0),
        "last": {key: points[max(points)] for key, points in metrics.items()},
        "best": {key: metrics[key][iteration] for key, iteration in best_iter.items()},
        "best_iter": best_iter,
        "best_checkpoint": run.best and str(run.best),
    }


def _logged_metrics(run: Curves) -> dict[str, Points]:
    """The evaluations' values, or the training losses if the run has had no evaluation."""
    scored = {key: points for (mode, key), points in run.points.items() if mode == "val" and key not in TIMES}
    return scored or {key: points for (_, key), points in run.points.items() if "loss" in key}


def _saved_metrics(run: Curves) -> dict[str, Points]:
    """The metrics in the checkpoints' manifests, which are all that a run without a log has."""
    found: dict[str, Points] = {}
    for manifest in (each.manifest() for each in sorted(run.stored, key=lambda each: each.summary.serial)):
        for key, value in manifest.metrics.items():
            if isinstance(value, (int, float)):
                found.setdefault(key, {})[manifest.iter] = value
    return found


def _config_of(run: Curves) -> Any:
    """The config of the run's last start, from the folder or else the newest checkpoint. None if neither has it."""
    config, _ = read_stored_config(run.folder)
    if config:
        return config
    return max(run.stored, key=lambda each: each.summary.serial).manifest().config if run.stored else None


def _flat(value: Any, path: KeyPath = ()) -> dict[str, Any]:
    """A config's settings by their dotted keys. A list of plain values, such as `betas`, is one setting."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        items = list(enumerate(value))
    else:
        return {dotted(path): value}
    return {name: leaf for key, item in items for name, leaf in _flat(item, (*path, key)).items()}
