"""What a save hook decides about one checkpoint."""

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
    """The arguments of `trainer.request_checkpoint`, which explains them."""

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
        if self.name is not None:
            return Policy(series=retention.NAMED + self.name, keep=1)
        fields = {key: getattr(self, key) for key in Policy.model_fields}
        return Policy(**fields)


def merge(requests: Iterable[SaveRequest]) -> list[SaveRequest]:
    """One request for each series. A recovery save is needless beside another that can be resumed."""
    by_series: dict[str, SaveRequest] = {}
    for request in requests:
        if request.policy.series not in by_series or request.permanent:
            by_series[request.policy.series] = request
    if sum(request.save_trainer_state for request in by_series.values()) > 1:
        by_series.pop(retention.RECOVERY, None)
    return list(by_series.values())


def local_folder(name: str | os.PathLike[str], key: str) -> str:
    if "://" in (path := os.fspath(name).removeprefix("file://")):
        raise ConfigError(f"{key} must be a local folder. To keep checkpoints at a URL, set train.checkpoint.mirror.")
    if not path or (key == "save_dir" and re.match(r"\.\w|superseded\b", path)):
        raise ConfigError(f"{key} can't be {path!r}: it is empty, or a name that the trainer uses itself.")
    return os.path.expanduser(path)


def check_keep(count: int, name: str) -> None:
    if count != ALL and count < 1:
        raise ConfigError(
            f"{name} is {count}. Write -1 to keep all checkpoints, or turn the hook off with false to keep none."
        )
