"""The state that hooks see as plain attributes of the trainer, in small records that each have one owner.

An object of the core is given the records that it needs, and never the trainer. See `expose` for how both see the same.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import ConfigError

Mode = Literal["train", "eval", "predict"]

NO_BATCH = (
    "With a global batch, an iteration has no data_batch: the ranks share its micro-batches. "
    "Use before_micro_batch or after_micro_batch."
)


@dataclass
class Progress:
    """How far the run has got, and where it ends. The loop advances it, but for `updates`, which the step counts."""

    max_epochs: int | None
    iter_limit: int | None
    epoch: int = 0
    iter: int = 0
    inner_iter: int = 0
    updates: int = 0
    batches_left: int | None = None  # After the current one in its epoch; None if unknown but not 0.


@dataclass
class UpdateLimit:
    """Only a run that counts updates exposes it, since a subclass of the trainer may have this name for its own use."""

    max_updates: int | None


@dataclass
class Batch:
    """The batch in hand and its outputs. The step owns it. An evaluation borrows `data_batch`, and puts it back."""

    data_batch: Any = None
    train_outputs: Mapping[str, Any] = field(default_factory=dict)


class SkippedError(KeyError):
    """Ends a hook's stage where it needs what a skipped iteration does not have."""


class NoOutputs(dict[str, Any]):
    """`train_outputs` in a skipped iteration."""

    def __missing__(self, key: str) -> Any:
        raise SkippedError(key)

    def get(self, key: str, default: Any = None) -> Any:
        raise SkippedError(key)

    def __getattr__(self, name: str) -> Any:
        """A model's outputs may have attributes."""
        raise AttributeError(name) if name.startswith("_") else SkippedError(name)


class HiddenBatch:
    """What a trainer's class has as `data_batch`. Python comes to it only while the instance has none."""

    def __get__(self, trainer: object, kind: type | None = None) -> Any:
        if trainer is None:
            return self
        if "train_outputs" not in vars(trainer):  # It is not built yet.
            raise AttributeError("data_batch")
        raise ConfigError(NO_BATCH)


@dataclass
class Scores:
    """Whether an evaluation is under way, and what the last one found. The evaluator owns it."""

    mode: Mode = "train"
    evaluation_counts: bool = False  # Whether the evaluation is the run's own, not a direct call.
    eval_outputs: Mapping[str, Any] = field(default_factory=dict)
    metric_values: dict[str, Any] = field(default_factory=dict)


@dataclass
class Replay:
    """Whether a restore is calling `before_train_epoch` again. The restorer owns it."""

    replaying: bool = False


@dataclass
class Voice:
    """The logger that hooks see. Users may replace it."""

    logger: logging.Logger


def expose(trainer: object, *records: object) -> None:
    """Make the fields of `records` attributes of `trainer`: from now on they keep their values in one dict.

    Properties would forward reads and writes too. But users' code relies on plain instance attributes: a subclass sets
    them before `__init__` or gives them class defaults, and `vars` and `mock.patch.object` look into the dict. Each
    field is therefore a public name for ever, so state that hooks need not see does not belong in such a record.
    And a record has no methods, since an attribute that the user sets on the trainer would hide one.
    """
    values = {name: value for holder in (trainer, *records) for name, value in vars(holder).items()}
    for holder in (trainer, *records):
        holder.__dict__ = values
