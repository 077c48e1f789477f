"""One pass over a validation set, on every rank, and the scores that come of it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from .. import rng
from ..data.feed import Feed
from ..distributed.collectives import noticing_collectives
from ..distributed.world import World, in_turn
from ..errors import ConfigError, first_few
from ..metrics.builtin import Perplexity
from ..metrics.counting import exact_sum
from ..metrics.task import Task
from ..metrics.torchmetrics import TorchMetric
from ..model.batch_loss import BatchLoss, rows_in
from ..model.forward import as_outputs
from ..model.widening import widened
from ..optim.optimization import as_number
from ..plan import RunPlan
from ..reporting.log_buffer import logged_in
from ..reporting.throughput import size_of
from ..storage.checksum import content_mark
from ..torch_private import own_buffers
from ..trees import map_leaves, map_tensors, to_device
from ..wrappers import local, named_modules
from .global_batch.validation_state import ValidationState
from .gradients.shared_loss import gradients_kept
from .hook_runner import HookRunner
from .state import TrainState

# Each batch with its samples, or None if the data came in batches.
_Batches = Generator[tuple[Any, int | None], None, None]


class AbandonedError(Exception):
    """A signal came during an evaluation."""


class Validation:
    """Feeds a set's batches to `evaluation_step`, and merges what all ranks have made of them.

    It keeps nothing between passes, and so `build_metrics` is called for each, with the name of its set.
    """

    def __init__(
        self,
        plan: RunPlan,
        state: TrainState,
        hooks: HookRunner,
        task: Task,
        build_metrics: Callable[[str], list[Any]],
        batch_loss: BatchLoss | None,
    ) -> None:
        self.build_metrics = build_metrics
        self._batch_loss = batch_loss
        self._plan = plan
        self._keeps_gradients = plan.config.settings.evaluation.grad
        self._world = plan.world
        self._state = state
        self._batch = state.batch
        self._hooks = hooks
        self._counter = task.counter

    def put_back(self, *, keeps_notes: bool = False) -> None:
        """Undo what the batches have left in the modules. Only a global batch needs that: see `ValidationState`."""

    def predict(self, feed: Feed, saving_fn: Callable[[Any, Any], Any]) -> None:
        """Hand each of this rank's batches to `saving_fn`, with its outputs."""
        with contextlib.closing(self._batches(feed, None, lambda: False)) as batches:
            for batch, _ in batches:
                saving_fn(batch, self._step(batch))

    def score(self, name: str, feed: Feed, limit: int | None, should_stop: Callable[[], bool]) -> dict[str, Any]:
        """The metrics and the mean losses of one set, on every rank. Raises `AbandonedError` if any should stop."""
        metrics = self.build_metrics(name.removeprefix("val/"))
        count = 0
        terms: dict[str, list[tuple[Any, Any]]] = {}  # For each logged value, the batches' with their weights.
        has_perplexity = any(isinstance(each, Perplexity) for each in metrics)
        observing = self._counter.attached(is_evaluating=True, wants_likelihood=has_perplexity)
        with observing, contextlib.closing(self._batches(feed, limit, should_stop)) as batches:
            for batch, size in batches:
                count += 1
                self._batch.data_batch = batch
                self._hooks.invoke("before_val_iter")
                self._state.scores.eval_outputs = outputs = self._counted_step(self._batch.data_batch)
                for key, term in self._logged(outputs, size or size_of(batch)).items():
                    terms.setdefault(f"val_{key}", []).append(term)
                for metric in metrics:
                    metric.add(outputs, self._batch.data_batch)
                self._counter.end()
                self._hooks.invoke("after_val_iter")
        ours = [metric.states() if isinstance(metric, TorchMetric) else metric for metric in metrics]
        numbers = {key: [(float(value), float(weight)) for value, weight in pairs] for key, pairs in terms.items()}
        parts = self._world.gather((should_stop(), count, numbers, ours))
        if any(part[0] for part in parts):
            raise AbandonedError
        if not any(part[1] for part in parts):
            raise ConfigError("The validation data gives no batch: it is empty.")
        means = _means([part[2] for part in parts])
        if "val_loss" not in means and any("val_loss" in part[2] for part in parts):
            raise ConfigError(
                "The validation data has nothing to score: every label is ignored, or every loss_weight is 0. "
                "See whether truncating has cut off the answers."
            )
        values = {"val_loss": means["val_loss"]} if "val_loss" in means else {}
        for index, metric in enumerate(metrics):
            busy = {rank: part[3][index] for rank, part in enumerate(parts) if part[1]}
            result = self._merged_result(metric, busy)
            if not isinstance(result, Mapping):
                raise ConfigError(f"{type(metric).__name__}.evaluate must return a dict of names and values.")
            clash = values.keys() & result.keys()
            if clash:
                raise ConfigError(f"Two metrics are named {clash.pop()!r}. Give one another name.")
            values.update(map_leaves(_plain, dict(result)))
        return values | {key: mean for key, mean in means.items() if key not in values}

    def _counted_step(self, batch: Any) -> Mapping[str, Any]:
        """The batch's outputs. If a compiled function has hidden a cross entropy, it is computed again in the open."""
        self._counter.begin()
        with self._counter.tracing():
            outputs = as_outputs(self._step(batch))
            is_scored = "loss" in outputs and not getattr(outputs["loss"], "ndim", 0)  # Else that is a row too.
            if self._batch_loss is not None and not is_scored:
                outputs = {**outputs, **self._batch_loss(rows_in(outputs))}
        return self._counted_step(batch) if self._counter.has_missed else outputs

    def _logged(self, outputs: Mapping[str, Any], samples: int) -> dict[str, tuple[Any, Any]]:
        """What training would log of a batch, with the trained sum as `loss`. Each value comes with its weight."""
        trained = self._hooks.loss_keys
        keys = trained if all(key in outputs for key in trained) else ("loss",)
        # A model may give one of its buffers, which the next batch changes.
        losses, log_vars = map_tensors(torch.Tensor.clone, logged_in(outputs))
        if outputs.get(keys[0]) is not None:
            losses["loss"] = sum(torch.as_tensor(outputs[key]).mean() for key in keys)
        loss = losses["loss"] if isinstance(outputs.get(keys[0]), torch.Tensor) else None
        weight = self._counter.weight(outputs.get("loss_weight"), loss, lambda: samples).count()
        terms = {key: (value, weight) for key, value in losses.items()}
        by_samples = {key: (value, samples * ((value == value) | (weight != 0))) for key, value in log_vars.items()}
        return terms | by_samples | {key: terms[key] for key in terms.keys() & {"loss"}}

    def _merged_result(self, metric: Any, busy: dict[int, Any]) -> Any:
        """A metric's result over all ranks. `busy` has what the ranks that had a batch made of it."""
        world = self._world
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
        self._state.records.stopwatch.evaluation_batches += 1
        if self._plan.has_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if self._state.modules.widening.widens_batches:
            batch = widened(batch)
        with self._hooks.autocast(), self._state.modules.without_cache:
            outputs = self._with_gradients(batch) if self._keeps_gradients else self._hooks.evaluation_step(batch)
        # A metric may keep them, and the graph's next run would overwrite them.
        return map_tensors(torch.Tensor.clone, outputs) if self._plan.has_cuda_graphs else outputs

    def _with_gradients(self, batch: Any) -> Any:
        """A backward pass in the step leaves nothing for training, and no metric keeps a graph."""
        modules = self._state.modules
        with gradients_kept([*modules.trained.parameters(), *modules.loss_parameters]), torch.enable_grad():
            return map_tensors(torch.Tensor.detach, self._hooks.evaluation_step(batch))

    def _batches(self, feed: Feed, limit: int | None, should_stop: Callable[[], bool]) -> _Batches:
        """This rank's batches, on the device.

        A forward pass that is sharded or exchanges values needs every rank. Then one that has run out repeats another's
        batch unscored. Whether the user's code exchanges values shows in the first batch.
        """
        device, world = self._plan.device, self._world
        lockstep = _Lockstep(world, is_needed=self._state.modules.placement.is_sharded)
        with contextlib.closing(feed.evaluate(limit)) as batches:
            for count in itertools.count():
                # Ranks compare a stream's first batch, so each must read it, also one that has had a signal.
                item = None if count and should_stop() else next(batches, None)
                if item is None:
                    spare = lockstep.spare()
                    if spare is None:
                        break
                    self._step(to_device(spare[0], device))
                    continue
                with lockstep.scoring(item):
                    yield (item[0] if device.type == "cpu" else to_device(item[0], device)), item[1]


class _Lockstep:
    """Keeps the ranks in step through a pass, if its forward passes need all of them. Its methods are collectives."""

    def __init__(self, world: World, *, is_needed: bool) -> None:
        self._world = world
        self._is_needed: bool | None = is_needed if is_needed or world.size == 1 else None

    @contextlib.contextmanager
    def scoring(self, item: Any) -> Iterator[None]:
        """Around a batch of this rank's own."""
        if self._is_needed is not None:
            self._offer(item)
            yield
            return
        with noticing_collectives(lambda: self._agree(item, is_needed=True)):
            yield
        self._agree(item, is_needed=False)

    def spare(self) -> Any:
        """For a rank that has run out: the batch that it must repeat, or None if it is done."""
        return self._agree(None, is_needed=False) if self._is_needed is None else self._offer(None)

    def _agree(self, item: Any, *, is_needed: bool) -> Any:
        """In the first round: before its first collective, or else after it."""
        if self._is_needed is not None:
            return None
        self._is_needed = self._world.any(is_needed)
        return self._offer(item)

    def _offer(self, item: Any) -> Any:
        """Ranks that have no batch in this round get one from a rank that has."""
        busy = self._world.gather(item is not None) if self._is_needed else []
        return self._world.broadcast(item, source=busy.index(True)) if any(busy) and not all(busy) else None


class GlobalValidation(Validation):
    """With a global batch, a validation batch finds and leaves the same on whichever rank it is scored.

    Each is seeded by its position, what it has changed is put back, and what it has logged is shared in order.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._has_compared = False
        self._named: set[Any] = set()
        self._last_pass: ValidationState | None = None

    def put_back(self, *, keeps_notes: bool = False) -> None:
        last, self._last_pass = self._last_pass, None
        if last is not None:
            last.put_back(keeps_notes=keeps_notes)

    def _batches(self, feed: Feed, limit: int | None, should_stop: Callable[[], bool]) -> _Batches:
        """Reading them to their end is a collective."""
        world, log_buffer = self._world, self._state.log_buffer
        self.put_back()
        found = self._last_pass = ValidationState(self._state.computing)
        marks = {} if self._has_compared else self._buffer_marks()
        logged = []
        try:
            with contextlib.closing(super()._batches(feed, limit, should_stop)) as batches:
                for count, batch in enumerate(batches):
                    if count:
                        found.before_next_batch()
                    self._seed(1 + count * world.size + world.rank)
                    found.start.reseed_generators(count * world.size + world.rank)
                    with log_buffer.diverted() as rows:
                        yield batch
                    logged.append(rows)
                    if not self._has_compared:
                        self._compare(marks)
                    found.start.restore_buffers()
        finally:
            found.start.restore_buffers()
            self._name([name for name in found.end_pass() if name not in self._named], "attributes")
        self._seed(0)
        own = [[(key, float(as_number(value)), count) for key, value, count in rows] for rows in logged]
        for row in itertools.chain.from_iterable(in_turn(world.gather(own))):
            log_buffer.add(*row)
        if feed.splits_itself and feed not in self._named:
            self._named.add(feed)
            self._state.records.logger.warning(
                f"The bits depend on the number of ranks: the validation stream {type(feed.source.dataset).__name__} "
                "gives each rank its own share."
            )

    def _seed(self, position: int) -> None:
        rng.seed_run(rng.offset(rng.derive(self._plan.seed, "validation"), position), self._plan.device)

    def _buffer_marks(self) -> dict[tuple[str, str], int | None]:
        return {
            (role, prefix + name): None if buffer is None else content_mark(local(buffer))
            for role, root in self._state.modules.by_role.items()
            for prefix, module in named_modules(root)
            for name, buffer in own_buffers(module).items()
        }

    def _compare(self, before: dict[tuple[str, str], int | None]) -> None:
        """After the run's first batch alone, since it waits for the device."""
        self._has_compared = True
        now = self._buffer_marks()
        self._name([key[1] for key, mark in before.items() if now.get(key) != mark], "buffers")

    def _name(self, changed: list[str], kind: str) -> None:
        self._named.update(changed)
        if changed:
            self._state.records.logger.info(
                f"A validation batch has changed {first_few(changed)}. With a global batch, the {kind} are put back "
                "after each, so that they don't depend on the ranks."
            )


def _means(ranks: list[dict[str, list[tuple[float, float]]]]) -> dict[str, float]:
    """Each key's weighted mean. The sums are exact, so it is the same however the ranks have shared the batches."""
    means = {}
    for key in dict.fromkeys(key for rank in ranks for key in rank):
        counted = [(value, weight) for rank in ranks for value, weight in rank.get(key, ()) if weight]
        if counted:
            terms = [value * weight for value, weight in counted]
            means[key] = exact_sum(terms) / math.fsum(weight for _, weight in counted)
    return means


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
