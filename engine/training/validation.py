"""One pass over a validation set, on every rank, and the scores that come of it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..data.feed import Feed
from ..distributed.parallel import Parallel
from ..errors import ConfigError
from ..metrics.task import Task
from ..metrics.torchmetrics import TorchMetric
from ..reporting.log_buffer import logged_in
from ..reporting.work import size_of
from ..trees import map_leaves, map_tensors, to_device
from .attributes import Batch, Scores
from .forward import as_outputs
from .global_validation import GlobalValidation
from .hook_runner import HookRunner


class AbandonedError(Exception):
    """A signal came during an evaluation."""


@dataclass
class Validation:
    """Feeds batches to `evaluation_step` for the evaluator. It keeps nothing: metrics are built for each pass."""

    build_metrics: Callable[[], list[Any]]
    max_batches: int | None
    scores: Scores
    batch: Batch
    hooks: HookRunner
    parallel: Parallel
    device: torch.device
    task: Task
    has_graphs: bool
    alike: GlobalValidation | None
    steps: int = 0  # Of all passes.

    def predict(self, feed: Feed, saving_fn: Callable[[Any, Any], Any]) -> None:
        with self._batches(feed, None, lambda: False) as batches:
            for batch, _ in batches:
                saving_fn(batch, self._step(batch))

    def score(self, feed: Feed, should_stop: Callable[[], bool]) -> dict[str, Any]:
        metrics, count = self.build_metrics(), 0
        terms: dict[str, list[tuple[Any, Any]]] = {}  # For each logged value, the batches' with their weights.
        with self._batches(feed, self.max_batches, should_stop) as batches:
            for batch, size in batches:
                count += 1
                self.batch.data_batch = batch
                self.hooks.invoke("before_val_iter")
                self.scores.eval_outputs = outputs = as_outputs(self._step(self.batch.data_batch))
                logged, weight = self._logged(outputs, size or size_of(batch))
                for key, value in logged.items():
                    terms.setdefault(f"val_{key}", []).append((value, weight))
                for metric in metrics:
                    metric.add(outputs, self.batch.data_batch)
                self.hooks.invoke("after_val_iter")
        ours = [metric.states() if isinstance(metric, TorchMetric) else metric for metric in metrics]
        numbers = {key: [(float(value), float(weight)) for value, weight in pairs] for key, pairs in terms.items()}
        parts = self.parallel.world.gather((should_stop(), count, numbers, ours))
        if any(part[0] for part in parts):
            raise AbandonedError
        if not any(part[1] for part in parts):
            raise ConfigError("The validation data gives no batch: it is empty.")
        means = _means([part[2] for part in parts])
        values = {"val_loss": means["val_loss"]} if "val_loss" in means else {}
        for index, metric in enumerate(metrics):
            busy = {rank: part[3][index] for rank, part in enumerate(parts) if part[1]}
            if not isinstance(result := self._merged_result(metric, busy), Mapping):
                raise ConfigError(f"{type(metric).__name__}.evaluate must return a dict of names and values.")
            if clash := values.keys() & result.keys():
                raise ConfigError(f"Two metrics are named {clash.pop()!r}. Give one another name.")
            values.update(map_leaves(_plain, dict(result)))
        return values | {key: mean for key, mean in means.items() if key not in values}

    def _logged(self, outputs: Mapping[str, Any], size: int) -> tuple[dict[str, Any], Any]:
        """What training would log of a batch, with the trained sum as `loss`, and the batch's weight."""
        trained, batch = self.hooks.loss_keys(), self.batch.data_batch
        keys = trained if all(key in outputs for key in trained) else ("loss",)
        # A model may give one of its buffers, which the next batch changes.
        logged = map_tensors(torch.Tensor.clone, logged_in(outputs))
        if outputs.get(keys[0]) is not None:
            logged["loss"] = sum(torch.as_tensor(outputs[key]).mean() for key in keys)
        weight = outputs.get("loss_weight")
        if weight is None and keys == ("loss",) and "loss" in outputs:
            weight = self.task.scored_tokens(outputs, batch)
        return logged, size * self.task.zero_if_void(logged.get("loss"), batch) if weight is None else weight

    def _merged_result(self, metric: Any, busy: dict[int, Any]) -> Any:
        """`busy` has what the ranks that had a batch made of this metric."""
        world = self.parallel.world
        if not isinstance(metric, TorchMetric):
            metric, *others = busy.values()
            for other in others:
                metric.merge(other)
        elif world.size > 1 and not metric.merges_itself:

            def on_first() -> Any:  # It has seen a batch, and so knows what the metric learns from one.
                metric.take_states(list(busy.values()))
                return map_leaves(_plain, metric.evaluate())

            return world.on_each(lambda: on_first() if world.rank == min(busy) else None)[min(busy)]
        return metric.evaluate()

    def _step(self, batch: Any) -> Any:
        self.steps += 1
        if self.has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.hooks.autocast():
            outputs = self.hooks.evaluation_step(batch)
        # A metric may keep them, and the graph's next run would overwrite them.
        return map_tensors(torch.Tensor.clone, outputs) if self.has_graphs else outputs

    def _batches(
        self, feed: Feed, limit: int | None, should_stop: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[Iterator[tuple[Any, int | None]]]:
        batches = self._read(feed, limit, should_stop)
        return contextlib.closing(batches if self.alike is None else self.alike.around(batches, feed))

    def _read(
        self, feed: Feed, limit: int | None, should_stop: Callable[[], bool]
    ) -> Generator[tuple[Any, int | None], None, None]:
        device, world = self.device, self.parallel.world
        with contextlib.closing(feed.evaluate(limit)) as batches:
            spare = None
            for count in itertools.count():
                # Ranks compare a stream's first batch, so each must read it, also one that has had a signal.
                item = None if count and should_stop() else next(batches, None)
                if not self.parallel.sharded:
                    if item is None:
                        break
                elif not any(busy := world.gather(item is not None)):
                    break
                elif not all(busy):
                    # A sharded forward pass needs every rank, so one that has run out repeats a batch unscored.
                    if spare is None:
                        spare = world.broadcast(item, source=busy.index(True))
                    if item is None:
                        assert spare is not None
                        self._step(to_device(spare[0], device))
                        continue
                assert item is not None
                yield (item[0] if device.type == "cpu" else to_device(item[0], device)), item[1]


def _means(ranks: list[dict[str, list[tuple[float, float]]]]) -> dict[str, float]:
    """The sums are exact, so they are the same however the batches were shared among ranks."""
    means = {}
    for key in dict.fromkeys(key for rank in ranks for key in rank):
        if counted := [(value, weight) for rank in ranks for value, weight in rank.get(key, ()) if weight]:
            terms = [value * weight for value, weight in counted]
            total = math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)
            means[key] = total / math.fsum(weight for _, weight in counted)
    return means


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
