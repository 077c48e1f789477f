"""The small records that hooks see as attributes of the trainer. Each has one writer in the core."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from ..checkpoint.format.manifest import COUNTERS
from ..metrics.counting import Weight
from ..redaction import hide
from ..reporting.log_buffer import is_scalar
from ..reporting.throughput import size_of
from ..torch_private import write_count
from ..trees import map_leaves

Mode = Literal["train", "eval", "predict"]

# What `Batch.data_batch` is in the stages of an iteration that has several micro-batches.
HIDDEN = object()
NO_BATCH = (
    "With a global batch, an iteration has no data_batch: the ranks share its micro-batches. "
    "Use before_micro_batch or after_micro_batch."
)


@dataclass
class Progress:
    """How far the run has got, and where it ends. The loop advances it, but for `updates`, which the step counts."""

    max_epochs: int | None
    max_iters: int | None
    max_updates: int | None
    epoch: int = 0
    iter: int = 0
    inner_iter: int = 0
    updates: int = 0
    batches_left: int | None = None  # After the current one in its epoch. None if it is only known not to be 0.
    # By the next three, a resume knows what is still to do in its epoch.
    in_epoch: bool = False  # `before_train_epoch` has been called, and `after_train_epoch` has not.
    epoch_is_read: bool = False  # The epoch's last batch is trained, and its end is still to come.
    groups_at_epoch_start: dict[str, int] = field(default_factory=dict)  # By optimizer. That stage may add one.
    replaying: bool = False  # A restore is calling `before_train_epoch` again.

    def counters(self) -> dict[str, int]:
        """The four counters, as a checkpoint stores them."""
        return {name: getattr(self, name) for name in COUNTERS}

    def limits(self) -> dict[str, int | None]:
        return {"max_epochs": self.max_epochs, "max_iters": self.max_iters, "max_updates": self.max_updates}

    def limit_reached(self) -> str | None:
        """The name of the limit that ends the run now."""
        if self.max_epochs is not None and self.epoch >= self.max_epochs:
            return "max_epochs"
        if self.max_iters is not None and self.iter >= self.max_iters:
            return "max_iters"
        return "max_updates" if self.max_updates is not None and self.updates >= self.max_updates else None

    def is_at_end(self) -> bool:
        """Whether a limit allows no further batch. The last epoch's end may be still to come."""
        return self.limit_reached() is not None or (self.epoch_is_read and self.epoch + 1 == self.max_epochs)

    def is_past_end(self) -> bool:
        """Whether it is beyond `max_epochs`, as when a script trains in two phases and is resumed in the second."""
        return self.max_epochs is not None and (self.epoch, self.inner_iter) > (self.max_epochs, 0)


@dataclass
class Batch:
    """The batch in hand and its outputs. The step owns it. An evaluation borrows `data_batch`, and puts it back."""

    data_batch: Any = None
    train_outputs: Mapping[str, Any] = field(default_factory=dict)
    is_loss_added: bool = False  # Whether its loss has been dealt with, so that the one in its outputs is not trained.
    samples: int | None = None  # As the loader has counted them. None if the data came in batches.
    weights: list[Weight] = field(default_factory=list)  # Of the losses that `trainer.update` has had for it.

    def count_samples(self) -> int:
        return self.samples or size_of(self.data_batch)

    def scalar_outputs(self) -> dict[str, Any]:
        """What is kept of the outputs once their iteration is over."""
        return {key: value for key, value in self.train_outputs.items() if is_scalar(value)}

    def watch_outputs(self, keys: Sequence[str]) -> Callable[[], str | None]:
        """Returns a function that names the first of these outputs that has been replaced or written to since."""
        found: dict[str, Any] = {key: self.train_outputs.get(key) for key in keys}
        writes = {key: write_count(value) for key, value in found.items() if isinstance(value, torch.Tensor)}

        def has_changed(key: str) -> bool:
            now: Any = self.train_outputs.get(key)
            return now is not found[key] or (key in writes and write_count(now) != writes[key])

        return lambda: next(filter(has_changed, keys), None)


@dataclass
class Scores:
    """Whether an evaluation is under way, and what the last one has found. The evaluator owns it."""

    mode: Mode = "train"
    evaluation_counts: bool = False  # Whether the evaluation is the run's own, and not a direct call.
    eval_sets: tuple[str, ...] = ()  # The names of the sets that it goes through.
    eval_outputs: Mapping[str, Any] = field(default_factory=dict)
    metric_values: dict[str, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        """A metric may be a text, such as a generated sample."""
        return dict(map_leaves(lambda leaf: hide(leaf) if isinstance(leaf, str) else leaf, self.metric_values))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metric_values = state

    def remember(self) -> Callable[[], None]:
        """An evaluation replaces the values, and does not change them in place."""
        return partial(self.load_state_dict, self.metric_values)


@dataclass
class ScoredAt:
    """Which weights `metric_values` are of. Those of a checkpoint that does not say count as its own.

    Attributes:
        closing: The iteration of an evaluation that is made only because the run ends there.
    """

    progress: Progress
    model: torch.nn.Module
    iteration: int | None = None
    closing: int | None = None
    _writes: list[int] | None = None  # The weights' counts of writes by then. None once they are known to differ.

    def note(self) -> None:
        """The weights have just been scored."""
        self.iteration, self._writes = self.progress.iter, self._count_writes()

    @property
    def is_this_iteration(self) -> bool:
        return self.iteration in (None, self.progress.iter)

    @property
    def is_now(self) -> bool:
        """Also a hook may have changed the weights since, as by pruning them."""
        return self.iteration is None or (self.is_this_iteration and self._writes == self._count_writes())

    def _count_writes(self) -> list[int]:
        return [write_count(each) for each in self.model.parameters() if not torch.nn.parameter.is_lazy(each)]

    def state_dict(self) -> dict[str, Any]:
        return {"iteration": self.iteration, "closing": self.closing, "is_now": self.is_now}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.iteration, self.closing = state["iteration"], state["closing"]
        self._writes = self._count_writes() if state["is_now"] else None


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
