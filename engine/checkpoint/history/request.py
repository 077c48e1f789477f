"""A request for a checkpoint, as a hook, the user or a `CheckpointManager` makes it, and the checks of its options."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ...errors import ConfigError
from ..format.manifest import ALL, Policy
from . import naming, retention


@dataclass(frozen=True)
class SaveRequest:
    """What to save at the next opportunity, and how long to keep it. The options of `trainer.request_checkpoint`.

    Attributes:
        name: A name of the user's choice. Such a checkpoint is replaced only by another of that name.
        series: The checkpoints of one series compete for its `keep` places.
        filename: A template for the name, such as `run-{epoch:02d}`.
        unit: The counter in a default name. If None, epochs at the end of one, and else iterations.
        save_dir: A folder other than the work folder. A relative one lies inside that.
        save_trainer_state: False saves the weights alone, which can't be resumed from.
        trainable_only: Leave out the frozen weights.
        keep: How many of the series to keep, or -1 for all.
        permanent: Never prune this one.
        score: Ranks the series. Without scores, the most recent are kept.
        rule: Whether the lowest or the highest score is the best.
        metric_key: The name of the metric that `score` is a value of.
        primary: This is the series that the name `best` refers to.
    """

    name: str | None = None
    series: str = "requested"
    filename: str | None = None
    unit: Literal["iter", "update", "checkpoint"] | None = None
    save_dir: str | None = None
    save_trainer_state: bool = True
    trainable_only: bool = False
    keep: int = ALL
    permanent: bool = False
    score: float | None = None
    rule: Literal["min", "max"] = "max"
    metric_key: str | None = None
    primary: bool = False

    def __post_init__(self) -> None:
        check_keep(self.keep, "keep")
        if self.name is not None:
            object.__setattr__(self, "name", naming.check_name(self.name))
        if self.save_dir is not None:
            local_folder(self.save_dir, "save_dir")
        if self.filename is not None:
            naming.check_template(self.filename)

    @property
    def policy(self) -> Policy:
        """What the manifest will say about retention. A chosen name is a series of its own, with one place."""
        if self.name is not None:
            return Policy(series=retention.NAMED + self.name, keep=1)
        return Policy(**{key: getattr(self, key) for key in Policy.model_fields})


def merge(requests: Iterable[SaveRequest]) -> list[SaveRequest]:
    """Reduce one point's requests to one for each series, preferring a permanent one.

    A recovery save is dropped if another of them can be resumed from.
    """
    by_series: dict[str, SaveRequest] = {}
    for request in requests:
        if request.policy.series not in by_series or request.permanent:
            by_series[request.policy.series] = request
    if sum(request.save_trainer_state for request in by_series.values()) > 1:
        by_series.pop(retention.RECOVERY, None)
    return list(by_series.values())


def local_folder(name: str | os.PathLike[str], key: str) -> str:
    """Return the value of the option `key` as a local path. A URL or a reserved name is a `ConfigError`."""
    path = os.fspath(name).removeprefix("file://")
    if "://" in path:
        raise ConfigError(f"{key} must be a local folder. To keep checkpoints at a URL, set train.checkpoint.mirror.")
    if not path or (key == "save_dir" and re.match(r"\.\w|superseded\b", path)):
        raise ConfigError(f"{key} can't be {path!r}: it is empty, or a name that the trainer uses itself.")
    return os.path.expanduser(path)


def check_keep(count: int, name: str) -> None:
    """Raise `ConfigError` unless the option `name` is a number of checkpoints to keep: 1 or more, or -1."""
    if count != ALL and count < 1:
        raise ConfigError(
            f"{name} is {count}. Write -1 to keep all checkpoints, or turn the hook off with false to keep none."
        )
