"""Evaluates and predicts, and leaves training as it found it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from .. import rng
from ..builder import METRICS
from ..builder.arguments import parameters
from ..builder.build import construct, split_spec
from ..config.loading import LoadedConfig
from ..data.feed import Feed
from ..distributed.parallel import Parallel
from ..errors import ConfigError
from ..hooks.optimizer import loss_keys_of
from ..metrics.builtin import TorchMetric
from ..trees import leaves, map_leaves, to_device
from ..wrappers import local, named_parameters
from .forward import as_outputs

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


class AbandonedError(Exception):
    """A signal came during an evaluation."""


class Evaluator:
    def __init__(self, trainer: EpochBasedTrainer, config: LoadedConfig, parallel: Parallel) -> None:
        self._trainer, self._config, self._parallel, self._world = trainer, config, parallel, parallel.world

    def build_metrics(self) -> list[Any]:
        metrics = []
        for index, spec in enumerate(self._config.settings.evaluation.metrics):
            place = self._config.place / "evaluation" / "metrics" / index
            factory, given = split_spec(spec, METRICS, place)
            name = None if "name" in parameters(factory)[0] else given.pop("name", None)
            metric = construct(factory, given, place)
            if not hasattr(metric, "add") and hasattr(metric, "update") and hasattr(metric, "compute"):
                metric = TorchMetric(metric, name, self._trainer.device)
            elif name is not None:
                raise (place / "name").error("only a torchmetrics class takes a name; ours name their own results.")
            needed = [
                "add",
                "evaluate",
                *(["merge"] if self._world.size > 1 and not isinstance(metric, TorchMetric) else []),
            ]
            if lacking := [method for method in needed if not hasattr(metric, method)]:
                raise place.error(
                    f"{type(metric).__name__} has no method {lacking[0]}. A metric needs {', '.join(needed)}."
                )
            metrics.append(metric)
        return metrics

    def evaluate(
        self, feeds: Mapping[str, Feed], extra: Mapping[str, Any], should_stop: Callable[[], bool]
    ) -> dict[str, Any]:
        """Score each validation set. Hooks see `extra` among the metrics too."""
        trainer, values = self._trainer, {}
        with rng.preserved(rng.derive(self._config.settings.seed, "evaluation")):
            with self._evaluating():
                trainer.invoke_hook("before_val")
                for name, feed in feeds.items():
                    trainer.invoke_hook("before_val_epoch")
                    scores = self._score(feed, should_stop)
                    values.update({f"{name}/{key}" if name else key: value for key, value in scores.items()})
                    trainer.invoke_hook("after_val_epoch")
            trainer.metric_values = {**values, **extra}
            trainer.invoke_hook("after_val")
        return values

    def predict(self, feed: Feed, step: Callable[[Any], Any], saving_fn: Callable[[Any, Any], Any]) -> None:
        with rng.preserved(rng.derive(self._config.settings.seed, "evaluation")), self._evaluating():
            for batch, _ in self._batches(feed, None, step, lambda: False):
                with self._trainer.autocast():
                    outputs = step(batch)
                saving_fn(batch, outputs)

    def _score(self, feed: Feed, should_stop: Callable[[], bool]) -> dict[str, Any]:
        trainer, metrics = self._trainer, self.build_metrics()
        losses: list[tuple[Any, Any]] = []
        trained = loss_keys_of(trainer)
        batches, limit = 0, self._config.settings.evaluation.val_iters_per_epoch
        for batch, size in self._batches(feed, limit, trainer.evaluation_step, should_stop):
            batches += 1
            trainer.data_batch = batch
            trainer.invoke_hook("before_val_iter")
            with trainer.autocast():
                trainer.eval_outputs = outputs = as_outputs(trainer.evaluation_step(trainer.data_batch))
            keys = trained if all(key in outputs for key in trained) else ["loss"]
            if outputs.get(keys[0]) is not None:
                loss = sum(torch.as_tensor(outputs[key]).mean() for key in keys)
                weight = outputs.get("loss_weight")
                losses.append((loss, size or _size_of(batch) if weight is None else weight))
            for metric in metrics:
                metric.add(outputs, trainer.data_batch)
            trainer.invoke_hook("after_val_iter")
        ours: list[Any] = [None if isinstance(metric, TorchMetric) else metric for metric in metrics]
        parts = self._world.gather(
            (should_stop(), batches, [(float(loss), float(weight)) for loss, weight in losses], ours)
        )
        if any(part[0] for part in parts):
            raise AbandonedError
        if not any(part[1] for part in parts):
            raise ConfigError("The validation data gives no batch: it is empty.")
        values = _mean_loss([pair for part in parts for pair in part[2]])
        for index, metric in enumerate(metrics):
            if ours[index] is not None:
                metric, *others = (part[3][index] for part in parts if part[1])
                for other in others:
                    metric.merge(other)
            if not isinstance(result := metric.evaluate(), Mapping):
                raise ConfigError(f"{type(metric).__name__}.evaluate must return a dict of names and values.")
            if clash := values.keys() & result.keys():
                raise ConfigError(f"Two metrics are named {clash.pop()!r}. Give one another name.")
            values.update(map_leaves(_plain, dict(result)))
        return values

    def _batches(
        self, feed: Feed, limit: int | None, step: Callable[[Any], Any], should_stop: Callable[[], bool]
    ) -> Iterator[tuple[Any, int | None]]:
        device, world = self._trainer.device, self._world
        with contextlib.closing(feed.evaluate(limit)) as batches:
            spare = None
            for count in itertools.count():
                # Ranks compare a stream's first batch, so each must read it, also one that has had a signal.
                item = None if count and should_stop() else next(batches, None)
                if not self._parallel.sharded:
                    if item is None:
                        return
                elif not any(busy := world.gather(item is not None)):
                    return
                elif not all(busy):
                    # A sharded forward pass needs every rank, so one that has run out repeats a batch unscored.
                    if spare is None:
                        spare = world.broadcast(item, source=busy.index(True))
                    if item is None:
                        assert spare is not None
                        with self._trainer.autocast():
                            step(to_device(spare[0], device))
                        continue
                assert item is not None
                yield (item[0] if device.type == "cpu" else to_device(item[0], device)), item[1]

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        trainer = self._trainer
        modes = [(module, module.training) for module in trainer.model.modules()]
        batch = trainer.data_batch
        self._parallel.share_buffers()
        self._swap_averages()
        try:
            trainer.model.eval()
            with torch.no_grad():
                yield
        finally:
            self._parallel.after_evaluation()
            self._swap_averages()
            for module, training in modes:  # Outermost first, and `train` may be the user's own.
                if module.training != training:
                    module.train(training)
            trainer.data_batch, trainer.eval_outputs = batch, {}

    def _swap_averages(self) -> None:
        if not (averages := self._trainer.evaluation_weights):
            return
        with torch.no_grad():
            for name, parameter in named_parameters(self._trainer.model).items():
                if name in averages:
                    live, average = local(parameter), local(averages[name])
                    kept = live.clone()
                    live.copy_(average)
                    average.copy_(kept)


def _mean_loss(pairs: list[tuple[float, float]]) -> dict[str, Any]:
    """The sum is exact, so it is the same however the batches were shared among ranks."""
    counted = [(loss, weight) for loss, weight in pairs if weight]
    if not counted:
        return {}
    terms = [loss * weight for loss, weight in counted]
    total = math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)
    return {"val_loss": total / math.fsum(weight for _, weight in counted)}


def _size_of(batch: Any) -> int:
    return next((len(leaf) for _, leaf in leaves(batch) if getattr(leaf, "ndim", 0)), 1)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
