"""What a LightningModule gives `self.log`, and the values for steps and epochs that come of it."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..errors import ConfigError
from .job import base_of, has_global_batch
from .lists import Additions, Lists
from .metrics import Metrics, MetricState

if TYPE_CHECKING:
    from .trainer import LightningTrainer


_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


class _Entry(NamedTuple):
    """One call of `self.log`."""

    name: str
    value: torch.Tensor | None  # That of the batch.
    metric: str | None  # The path of the metric, if it is one that was logged.
    weight: int
    reduction: str
    step_name: str | None  # What its value for a step is called, if it has one.
    epoch_name: str | None
    is_shown: bool
    is_synced: bool


@dataclass
class _Record:
    """What the module does for one batch, or in one hook between batches."""

    phase: str  # `train` or `val`
    batch: Any = None
    loader_index: int | None = None
    is_for_step: bool = True
    has_step: bool = False
    shared: _Shared = field(default_factory=lambda: _Shared([], {}, {}, []))


class _Shared(NamedTuple):
    """The part of a record that all ranks get."""

    entries: list[_Entry]
    states: dict[str, MetricState]
    collected: Additions
    requests: list[tuple[Any, ...]]  # What manual optimization has put off until the update.


class Logs:
    """The module's logged values: those of a step go to the trainer's log, and those of an epoch are reduced here.

    Each batch has a record. `settle` gives all ranks every record and adds them in the order of their batches, so every
    rank has the same state, and it does not depend on the number of ranks.

    Attributes:
        latest: The last value of each name, which Lightning calls `callback_metrics`.
        requests: Those of the first batch that was settled last.
    """

    def __init__(self, trainer: LightningTrainer) -> None:
        self.latest: dict[str, torch.Tensor] = {}
        self.requests: list[tuple[Any, ...]] = []
        self.record: _Record | None = None
        self._trainer = trainer
        self._metrics = Metrics(trainer)
        self._lists = Lists(trainer)
        self._sums: dict[str, dict[str, dict[str, Any]]] = {"train": {}, "val": {}}  # By phase and name.
        self._logged_metrics: dict[str, list[str]] = {"train": [], "val": []}
        self._waiting: list[_Shared] = []

    def state_dict(self) -> dict[str, Any]:
        """An evaluation is never saved half done."""
        return {"latest": self.latest, "sums": self._sums["train"], "metrics": self._logged_metrics["train"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest = dict(state["latest"])
        self._sums["train"] = dict(state["sums"])
        self._logged_metrics["train"] = list(state["metrics"])
        self._metrics.forget()
        self.record, self._waiting = None, []

    def abandon(self) -> None:
        """After an error, which may have come inside a batch."""
        self._metrics.put_back()
        self.record, self._waiting = None, []

    def begin_evaluation(self) -> None:
        self.abandon()
        self._sums["val"], self._logged_metrics["val"] = {}, []

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Takes the place of the module's `log`. What is logged for a batch is always reduced over the ranks."""
        record, reduction = self.record, _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
        if record is None:
            raise ConfigError(f"self.log({name!r}) works in the steps and hooks of training, validation and testing.")
        if reduction is None or sync_dist_group is not None:
            raise ConfigError(f"self.log({name!r}) reduces by mean, sum, min or max, over all ranks. Or log a metric.")
        is_training_step = record.phase == "train" and record.is_for_step
        on_step = is_training_step if on_step is None else on_step
        on_epoch = not is_training_step if on_epoch is None else on_epoch
        if not (on_step or on_epoch):
            raise ConfigError(f"self.log({name!r}) has neither on_step nor on_epoch.")
        metric = self._metrics.path_of(name, value)
        number = self._as_number(name, value) if metric is None else self._metrics.last_value(value)
        is_weighed = reduction == "mean" and record.batch is not None
        is_weighed &= (on_epoch and metric is None) or (on_step and has_global_batch(self._trainer))
        weight = batch_size or (self._size_of(record.batch) if is_weighed else 1)
        has_suffix = add_dataloader_idx and record.loader_index is not None
        suffix = f"/dataloader_idx_{record.loader_index}" if has_suffix else ""
        step_name = f"{name}{'_step' if on_epoch else ''}{suffix}" if on_step and number is not None else None
        epoch_name = f"{name}{'_epoch' if on_step else ''}{suffix}" if on_epoch else None
        is_shown, is_synced = logger is not False or prog_bar, sync_dist and not rank_zero_only
        entry = _Entry(name + suffix, number, metric, weight, reduction, step_name, epoch_name, is_shown, is_synced)
        record.shared.entries.append(entry)

    def _as_number(self, name: str, value: Any) -> torch.Tensor:
        number = torch.tensor(value) if isinstance(value, numbers.Number) else value
        if not isinstance(number, torch.Tensor) or number.numel() != 1:
            found = f"the shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
            raise ConfigError(f"self.log({name!r}) takes one number or a metric, found {found}.")
        return number.detach().reshape(()).to(torch.promote_types(number.dtype, torch.float32), copy=True)

    def _size_of(self, batch: Any) -> int:
        """By Lightning's own rule."""
        package = getattr(base_of(self._trainer.module), "__module__", "").removesuffix(".core.module")
        return int(importlib.import_module(f"{package}.utilities.data").extract_batch_size(batch))

    # The records

    def open(self, phase: str, batch: Any, loader_index: int | None = None) -> None:
        self.record = _Record(phase, batch, loader_index)
        self._metrics.set_aside()
        self._lists.note()

    def finish(self) -> None:
        """The batch's record waits for `settle`."""
        record, self.record = self.record, None
        if record is not None:
            record.shared.states.update(self._metrics.put_back(checks=True))
            record.shared.collected.update(self._lists.take_additions())
            if self._waiting:
                self._metrics.join_counts(self._waiting[0].states, record.shared.states)
            self._waiting.append(record.shared)

    @contextlib.contextmanager
    def of_step(self, batch: Any) -> Iterator[None]:
        """Around `training_step`. A further call, as for a closure or to keep ranks in step, leaves no record."""
        if self.record is not None and not self.record.has_step:
            self.record.has_step = True
            yield
        else:
            with self.unrecorded("train", batch):
                yield

    @contextlib.contextmanager
    def unrecorded(self, phase: str, batch: Any) -> Iterator[None]:
        """Around a step whose logs count for nothing. Outside a batch's record, neither does what it collects."""
        found, self.record = self.record, _Record(phase, batch)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "record", found)
            if found is None:
                self._metrics.set_aside()
                stack.callback(self._metrics.put_back)
                self._lists.note()
                stack.callback(self._lists.take_additions)
            yield

    @contextlib.contextmanager
    def in_iteration(self) -> Iterator[None]:
        """Around an iteration's hook. With a global batch it has no batch's record, and is the same on all ranks."""
        if self.record is not None:
            yield
            return
        record = self.record = _Record("train")
        with self._metrics.without_sync():
            yield
        self.record = None
        self._add("train", record.shared.entries)

    @contextlib.contextmanager
    def between_batches(self, phase: str) -> Iterator[None]:
        """Around any other hook. As in Lightning, a value is rank 0's unless it has `sync_dist`. A collective.

        With a global batch every rank has had all the data, so there is nothing to add to rank 0's.
        """
        record = self.record = _Record(phase, is_for_step=False)
        with self._metrics.between_batches():
            yield
        self.record = None
        first, *others = self._trainer.world.gather(record.shared.entries)
        others = [] if has_global_batch(self._trainer) else others
        self._add(phase, first + [entry for entries in others for entry in entries if entry.is_synced])

    def settle(self, phase: str) -> None:
        """Add up the records of all ranks. A collective."""
        ranks, self._waiting = self._trainer.world.gather(self._waiting), []
        records = [each for turn in itertools.zip_longest(*ranks) for each in turn if each is not None]
        for record in records:
            self._metrics.add(record.states)
            self._lists.add(record.collected)
        self._add(phase, [entry for record in records for entry in record.entries])
        self.requests = records[0].requests if records else []

    def _add(self, phase: str, entries: Sequence[_Entry]) -> None:
        """The entries are those of one step in training, and of one set in an evaluation."""
        steps: dict[str, dict[str, Any]] = {}
        for entry in entries:
            if entry.step_name:
                steps[entry.step_name] = _reduced(steps.get(entry.step_name), entry._replace(metric=None))
            if entry.metric is not None and entry.metric not in self._logged_metrics[phase]:
                self._logged_metrics[phase].append(entry.metric)
            if entry.epoch_name:
                self._sums[phase][entry.epoch_name] = _reduced(self._sums[phase].get(entry.epoch_name), entry)
        values = {step_name: _result(each) for step_name, each in steps.items()}
        self._trainer.log_buffer.update({name: value for name, value in values.items() if steps[name]["is_shown"]})
        for step_name, value in values.items() if phase == "train" else ():
            self.latest |= dict.fromkeys([steps[step_name]["name"], step_name], value)

    # An epoch's values

    def close(self, phase: str) -> dict[str, torch.Tensor]:
        """The values that have been reduced since the last call. In training, those alone that are for loggers."""
        values: dict[str, torch.Tensor] = {}
        for epoch_name, each in self._sums[phase].items():
            value = _result(each) if each["metric"] is None else self._metrics.compute(each["metric"], each["name"])
            self.latest |= dict.fromkeys([each["name"], epoch_name], value)
            if phase == "val":
                values |= dict.fromkeys([each["name"], epoch_name], value)
            elif each["is_shown"]:
                values[epoch_name] = value
        self._sums[phase] = {}
        return values

    def reset_metrics(self, phase: str) -> None:
        """Those that were logged as objects start each epoch anew."""
        for path in self._logged_metrics[phase]:
            self._trainer.module.get_submodule(path).reset()
        self._logged_metrics[phase] = []


def _reduced(so_far: Mapping[str, Any] | None, entry: _Entry) -> dict[str, Any]:
    """What a name has had in an epoch, with one more entry."""
    total: Any = None if entry.metric else entry.value
    if total is not None and entry.reduction == "mean":
        total = total * entry.weight
    if total is not None and so_far is not None and so_far["total"] is not None:
        join = {"min": torch.minimum, "max": torch.maximum}.get(entry.reduction, torch.add)
        total = join(so_far["total"].to(total.device), total)
    kept = {key: getattr(entry, key) for key in ("name", "metric", "reduction", "is_shown")}
    return kept | {"total": total, "weight": entry.weight + (so_far["weight"] if so_far else 0)}


def _result(reduced: Mapping[str, Any]) -> torch.Tensor:
    total: torch.Tensor = reduced["total"]
    return total / reduced["weight"] if reduced["reduction"] == "mean" else total
