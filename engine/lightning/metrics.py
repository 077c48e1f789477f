"""The torchmetrics objects of a LightningModule, on several ranks or under a global batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..errors import ConfigError
from .job import has_global_batch

if TYPE_CHECKING:
    from .trainer import LightningTrainer


class MetricState(NamedTuple):
    """What a metric of torchmetrics has gathered: the number of its updates, and its states by name."""

    updates: int
    values: dict[str, Any]


class Metrics:
    """Keeps the module's torchmetrics objects the same on all ranks, each with the batches of all.

    A batch finds them empty, and what it leaves is merged in by the reductions that they declare. So they need not
    exchange anything in `compute`, and a checkpoint's will do on any number of ranks. On one process without a global
    batch they are left alone. torchmetrics has no public names for its count of updates, its caches or its reductions.
    """

    _NOTES = ("_update_count", "_computed", "_forward_cache")
    _MARK = 2**40  # A count that only `reset` takes away.

    def __init__(self, trainer: LightningTrainer) -> None:
        self._trainer = trainer
        self._aside: dict[str, dict[str, Any]] = {}
        self._counts: dict[str, int] = {}  # The ordered ones' updates before the batch.

    def _all(self) -> dict[str, Any]:
        kind = sys.modules["torchmetrics"].Metric  # Lightning has imported it.
        return {path: each for path, each in self._trainer.module.named_modules() if isinstance(each, kind)}

    def _shared(self) -> dict[str, Any]:
        """Those that are kept the same on all ranks."""
        if self._trainer.world.size == 1 and not has_global_batch(self._trainer):
            return {}
        ordered = {part for metric in self._ordered().values() for part in metric.modules()}
        return {path: each for path, each in self._all().items() if each not in ordered}

    def _ordered(self) -> dict[str, Any]:
        """The wrappers that go by the order of their updates, and so can't be merged. Each rank keeps its own."""
        wrappers = sys.modules["torchmetrics"].wrappers
        kinds = wrappers.Running, wrappers.MinMaxMetric
        return {path: each for path, each in self._all().items() if isinstance(each, kinds)}

    def _ordered_counts(self) -> dict[str, int]:
        metrics = self._ordered() if has_global_batch(self._trainer) else {}
        parts = {
            path: [each for each in metric.modules() if hasattr(each, "update_count")]
            for path, metric in metrics.items()
        }
        return {
            path: sum(each.update_count + vars(each).get("_num_vals_seen", 0) for each in some)
            for path, some in parts.items()
        }

    def path_of(self, name: str, value: Any) -> str | None:
        """None for a value that is no metric."""
        if not isinstance(value, nn.Module):
            return None
        path = next((path for path, each in self._all().items() if each is value), None)
        if path is None:
            raise ConfigError(f"self.log({name!r}) was given a {type(value).__name__} that is no metric of the module.")
        return path

    @staticmethod
    def last_value(metric: Any) -> torch.Tensor | None:
        """That of the last batch, if the metric was called and not only updated."""
        value = vars(metric)["_forward_cache"]
        return value.detach() if isinstance(value, torch.Tensor) else None

    def compute(self, path: str, name: str) -> torch.Tensor:
        with self.without_sync():
            value = self._trainer.module.get_submodule(path).compute()
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            raise ConfigError(f"self.log({name!r}) was given a metric whose result is not one number.")
        return value.detach().reshape(())

    # In a batch

    def set_aside(self) -> None:
        """All are noted before any is reset, since a wrapper resets what it holds."""
        metrics, self._counts = self._shared(), self._ordered_counts()
        for path, metric in metrics.items():
            self._aside[path] = metric.metric_state | {name: vars(metric)[name] for name in self._NOTES}
            vars(metric).update({name: [] for name, value in metric.metric_state.items() if isinstance(value, list)})
        for metric in metrics.values():
            metric.reset()
        for path, metric in metrics.items():
            vars(metric)["_update_count"] = self._first_count(metric, self._aside[path])

    def _first_count(self, metric: Any, kept: Mapping[str, Any]) -> int:
        """A running mean goes by the count, and so can't have the mark."""
        has_mean = self._reducers().dim_zero_mean in vars(metric)["_reductions"].values()
        return self._MARK if kept["_update_count"] and not has_mean else 0

    def put_back(self, *, checks: bool = False) -> dict[str, MetricState]:
        """Returns what the batch has added. If it `checks`, a use of the batches that it did not have is refused."""
        aside, self._aside = self._aside, {}
        states, misused = {}, []
        for path, kept in aside.items():
            metric = self._trainer.module.get_submodule(path)
            updates = metric.update_count - self._first_count(metric, kept)
            if kept["_update_count"] and (updates < 0 or vars(metric)["_computed"] is not None):
                misused.append(path)
            if updates > 0:
                states[path] = MetricState(updates, _detached(metric.metric_state))
            vars(metric).update(kept)
        for path, count in self._ordered_counts().items() if checks else ():
            if count != self._counts.get(path):
                raise ConfigError(
                    f"A step has updated {path}, which goes by the order of its updates, and no rank has all the "
                    "micro-batches of a global batch. Update it in on_train_batch_end or at an epoch's end."
                )
        if misused and checks:
            raise ConfigError(
                f"A step has called compute or reset on {misused[0]}, which has only the current batch there. "
                "Log the metric itself, or call it for the batch's value. Compute and reset it at an epoch's end."
            )
        return states

    def forget(self) -> None:
        """A rollback has put the metrics back itself."""
        self._aside = {}

    # Merging

    def add(self, states: Mapping[str, MetricState]) -> None:
        for path, state in states.items():
            metric = self._trainer.module.get_submodule(path)
            merged = self._merged(metric, MetricState(metric.update_count, metric.metric_state), state)
            vars(metric).update(merged.values, _update_count=merged.updates, _computed=None)

    def join_counts(self, earlier: dict[str, MetricState], later: dict[str, MetricState]) -> None:
        """Move to `earlier` the states of whole numbers, whose order makes no difference. They may be large."""
        for path in earlier.keys() & later.keys():
            values = later[path].values.values()
            if all(isinstance(each, torch.Tensor) and not each.is_floating_point() for each in values):
                earlier[path] = self._merged(self._trainer.module.get_submodule(path), earlier[path], later.pop(path))

    def _merged(self, metric: Any, old: MetricState, new: MetricState) -> MetricState:
        """As torchmetrics merges ranks. Where it declares no reduction, `compute` gets a row for each."""
        if not old.updates:
            return MetricState(new.updates, _detached(new.values))
        reducers, updates = self._reducers(), old.updates + new.updates
        values: dict[str, Any] = {}
        for name, reduce in vars(metric)["_reductions"].items():
            first, second = old.values[name], new.values[name]
            if isinstance(first, list):
                values[name] = [*first, *second]
            elif reduce is None:
                values[name] = torch.cat([first.reshape(-1, *second.shape), second[None]])
            elif reduce is reducers.dim_zero_mean:
                values[name] = (first * old.updates + second * new.updates) / updates
            else:
                values[name] = reduce(
                    [first, second] if reduce is reducers.dim_zero_cat else torch.stack([first, second])
                )
        return MetricState(updates, values)

    @staticmethod
    def _reducers() -> Any:
        return sys.modules["torchmetrics.utilities.data"]

    # Between batches

    @contextlib.contextmanager
    def without_sync(self, paths: Collection[str] | None = None) -> Iterator[None]:
        """In the block, `compute` does not merge the ranks a second time."""
        with contextlib.ExitStack() as stack:
            for path, metric in (self._all() if has_global_batch(self._trainer) else self._shared()).items():
                if paths is None or path in paths:
                    stack.callback(setattr, metric, "distributed_available_fn", metric.distributed_available_fn)
                    metric.distributed_available_fn = lambda: False
            yield

    @contextlib.contextmanager
    def between_batches(self) -> Iterator[None]:
        """A hook may give an empty metric this rank's own data. That one merges the ranks as it does in Lightning."""
        world = self._trainer.world
        if has_global_batch(self._trainer):  # There the hook has the same data on all ranks.
            with self.without_sync():
                yield
            return
        counts = {path: metric.update_count for path, metric in self._shared().items()}
        with self.without_sync([path for path, count in counts.items() if count]):
            yield
        metrics = self._shared() if world.size > 1 else {}
        grown = [path for path, metric in metrics.items() if metric.update_count > counts.get(path, 0)]
        for path in filter(counts.get, grown):
            raise ConfigError(
                f"{path} has the batches of all ranks, and a hook has added those of one. Use two metrics."
            )
        own = {path: MetricState(metrics[path].update_count, _detached(metrics[path].metric_state)) for path in grown}
        ranks = world.gather(own)
        for path in grown:
            metrics[path].reset()
        for states in ranks:
            self.add(states)


def _detached(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, since the metrics of a collection share their state, and each may later add to it in place."""
    return {
        name: [each.detach() if isinstance(each, torch.Tensor) else each for each in value]
        if isinstance(value, list)
        else value.detach().clone()
        for name, value in values.items()
    }
