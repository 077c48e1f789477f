"""Measures what no rule can know: whether a job's update and scores depend on how its samples are split into batches.

Accumulation, several ranks and a global batch all assume that they don't. That fails for a loss that compares the
samples of a batch, and for a mean over tokens whose count the trainer is not told.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import rng
from ..data.feed import Feed
from ..data.indexed import IndexedFeed
from ..data.source import DataSource
from ..distributed.world import World
from ..errors import EngineError
from ..metrics.counting import backward
from ..model import precision
from ..model.forward import as_outputs, loss_in
from ..model.widening import widened
from ..trainer import EpochBasedTrainer
from ..trees import leaves, map_tensors, to_device
from ..wrappers import local

_LEAST_SAMPLES = 3  # The fewest that have two unequal parts.
_TRIED_BATCHES = 4
_SCORED_BATCHES = 2
_NOISY = ("Dropout", "BatchNorm", "DropPath", "StochasticDepth")


class NotMeasured(Exception):
    """The batch could not be trained in two parts. The text says why."""


class Split(NamedTuple):
    """A batch, trained whole and in two parts."""

    parts: tuple[int, int]
    difference: float  # Of the two gradients, as a share of the whole batch's length.
    is_rounding: bool


class Scored(NamedTuple):
    """The same samples, scored at two batch sizes."""

    sizes: tuple[int, int]
    differing: dict[str, tuple[float, float]]


def split_update(trainer: EpochBasedTrainer) -> Split:
    """Train a few batches whole and in two unequal parts, with dropout and batch statistics off. No weight changes.

    Returns the first that differs, or else the last. Every rank does the same, on the same samples.
    Raises `NotMeasured` if the job does not allow it.
    """
    if trainer._engine_core.plan.has_batch_loss:
        raise NotMeasured("batch_loss gets the whole batch, however it is split")
    feed = trainer._engine_core.state.feeds.train
    size = max(feed.source.batch_size or 0, _LEAST_SAMPLES)
    count, join = _first_samples(feed, size * _TRIED_BATCHES)
    if count < 2:
        raise NotMeasured("a batch has one sample")
    size = min(size, count) if feed.source.is_collated else count
    for start in range(0, count - size + 1, size):  # The rows of one batch may happen to be equally long.
        split = _split(trainer, join, start, size)
        if not split.is_rounding:
            break
    return split


def _split(trainer: EpochBasedTrainer, join: Callable[[int, int], Any], start: int, count: int) -> Split:
    """Compare the gradient of `count` samples as one batch with that of two unequal parts.

    The whole batch is trained twice, with two seeds. If those differ, the comparison would show only noise.
    """
    core = trainer._engine_core
    first = max(count // 3, 1)
    for is_all_eval in (True, False):  # In eval mode some models compute no loss, or have no backward pass.
        try:
            with _without_noise(core.state.modules.by_role.values(), is_all_eval=is_all_eval):
                whole, again = (_gradient(trainer, join, [(start, start + count)], seed) for seed in (0, 1))
                split = _gradient(trainer, join, [(start, start + first), (start + first, start + count)], 0)
            break
        except Exception as error:
            if not is_all_eval:
                raise NotMeasured(f"the step failed on a part of a batch ({error!r:.120})") from error
    tolerance = _tolerance(trainer)
    if _distance(again, whole, trainer.world) > tolerance:
        raise NotMeasured("the step draws random numbers, also with dropout off")
    difference = _distance(split, whole, trainer.world)
    return Split((first, count - first), difference, difference <= tolerance)


def score_at_two_sizes(trainer: EpochBasedTrainer) -> Scored:
    """Score the first samples of the first validation set in batches of the usual size, and in smaller ones."""
    core = trainer._engine_core
    name, feed = next(iter(core.state.feeds.validation.items()))
    count, join = _first_samples(feed, _SCORED_BATCHES * max(feed.source.batch_size or 0, _LEAST_SAMPLES))
    usual = min(feed.source.batch_size or count, count)
    sizes = usual, usual // 2 or 2
    count = min(count, min(sizes) * (core.plan.config.settings.evaluation.val_iters_per_epoch or count))
    scores = []
    for size in sizes:
        source = DataSource(range(count), size, lambda places: join(places[0], places[-1] + 1))
        batches = IndexedFeed(source, feed.seed, feed.world, feed.logger, feed.report)
        with core.evaluator.inferring("eval"):
            scores.append(core.evaluator.score({name: batches}, names_sets=False))
    pairs = {key: (value, scores[1].get(key)) for key, value in scores[0].items() if isinstance(value, float)}
    tolerance = _tolerance(trainer) / 10
    differing = {
        key: (value, other)
        for key, (value, other) in pairs.items()
        if other is not None and abs(value - other) > tolerance * max(abs(value), abs(other), 1e-3)
    }
    return Scored(sizes, differing)


def _tolerance(trainer: EpochBasedTrainer) -> float:
    """What rounding alone can make of a difference. A GPU's convolutions have TF32 by default."""
    if trainer._engine_core.plan.train.precision != "fp32":
        return 0.05
    return 1e-3 if trainer.device.type == "cpu" else 1e-2


def _first_samples(feed: Feed, most: int) -> tuple[int, Callable[[int, int], Any]]:
    """How many of the data's first samples there are, and what makes a batch of those from one place to another."""
    source = feed.source
    plain = dataclasses.replace(source, workers=0, micro_batches=None, global_batch_size=None, drop_last=False)
    reader = type(feed)(
        dataclasses.replace(plain, collate=list) if source.is_collated else plain,
        feed.seed,
        World(),
        feed.logger,
        feed.report,
    )
    with rng.preserved(), contextlib.closing(reader.train(0, most, most)) as batches:
        if not source.is_collated:
            return _cut_into_samples(next(batches, (None,))[0])
        samples: list[Any] = []
        for batch, _ in batches:
            samples += batch
            if len(samples) >= most:
                break
    return len(samples[:most]), lambda start, end: source.collate(copy.deepcopy(samples[start:end]))


def _cut_into_samples(batch: Any) -> tuple[int, Callable[[int, int], Any]]:
    """A batch that has come ready can be cut if it is nothing but tensors of one length."""
    lengths = {len(leaf) if isinstance(leaf, torch.Tensor) and leaf.ndim else None for _, leaf in leaves(batch)}
    count = lengths.pop() if len(lengths) == 1 else None
    if count is None:
        raise NotMeasured("the data comes in batches that can't be cut")
    return count, lambda start, end: map_tensors(lambda tensor: tensor[start:end].clone(), batch)


@contextlib.contextmanager
def _without_noise(roots: Any, *, is_all_eval: bool) -> Iterator[None]:
    """Attention and others keep their dropout in no module of its own, so only eval mode turns all of it off."""
    modes = [(module, module.training) for root in roots for module in root.modules()]
    for module, _ in modes:
        if is_all_eval or any(word in type(module).__name__ for word in _NOISY):
            module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class _Collecting:
    """Stands in for the step. It adds up each optimizer's weighted gradients, and updates nothing."""

    def __init__(self, trainer: EpochBasedTrainer) -> None:
        self._core = trainer._engine_core
        self.sums: dict[tuple[str, nn.Parameter], torch.Tensor] = {}
        self.weights: dict[str, float] = {}

    def add_loss(self, loss: torch.Tensor | None, name: str, given: Any) -> None:
        """Add the loss's gradients to `sums`, weighted as an accumulation window would, and update nothing."""
        core = self._core
        batch, optimization = core.state.batch, core.state.optimization
        batch.is_loss_added = True
        if loss is None:
            return
        given = batch.train_outputs.get("loss_weight") if given is None else given
        weight = float(core.task.counter.weight(given, loss, batch.count_samples).count())
        self.weights[name] = self.weights.get(name, 0.0) + weight
        with precision.without_autocast(core.plan), core.task.counter.tracing():
            backward(loss, keeps_graph=True)
        for parameter in optimization.updater(name).parameters:
            if parameter.grad is not None and weight:
                gradient = local(parameter.grad.to_dense()) * weight
                self.sums[name, parameter] = self.sums.get((name, parameter), 0) + gradient
        core.state.modules.trained.zero_grad()
        optimization.discard()


def _gradient(
    trainer: EpochBasedTrainer, join: Callable[[int, int], Any], parts: Sequence[tuple[int, int]], seed: int
) -> dict[Any, torch.Tensor]:
    """The gradients of one update on these parts of the samples, as the step would weigh them."""
    core, collecting = trainer._engine_core, _Collecting(trainer)
    modules, batch, counter = core.state.modules, core.state.batch, core.task.counter
    step, core.step = core.step, collecting  # type: ignore[assignment]
    try:
        with modules.computing(), modules.without_cache, counter.attached(), torch.enable_grad():
            for start, end in parts:
                with core.state.before_repeat(modules.by_role).restoring(), rng.preserved(seed):
                    data = to_device(join(start, end), trainer.device)
                    batch.data_batch = widened(data) if modules.widening.widens_batches else data
                    batch.samples, batch.train_outputs, batch.is_loss_added = end - start, {}, False
                    counter.begin()
                    core.hooks.invoke("before_micro_batch")
                    with trainer.autocast(), counter.tracing():
                        outputs = trainer.train_step(modules.trained, batch.data_batch)
                    batch.train_outputs = as_outputs(batch.train_outputs if outputs is None else outputs)
                    core.hooks.invoke("after_micro_batch")
                    if not batch.is_loss_added:
                        trainer.update(loss_in(batch.train_outputs, core.hooks.loss_keys))
    finally:
        core.step = step
        modules.reshard()
    if not collecting.sums:
        raise EngineError("no parameter got a gradient")
    return {key: total / collecting.weights[key[0]] for key, total in collecting.sums.items()}


def _distance(gradient: dict[Any, torch.Tensor], other: dict[Any, torch.Tensor], world: World) -> float:
    """Their difference's length, as a share of the length of `other`. Under FSDP each rank has a part of both."""
    zero = torch.zeros(())
    apart = sum(_squared(gradient.get(key, zero) - other.get(key, zero)) for key in gradient | other)
    length = sum(map(_squared, other.values()))
    apart, length = map(sum, zip(*world.gather((apart, length)), strict=True))
    return math.sqrt(apart / length) if length else float(bool(apart))


def _squared(tensor: torch.Tensor) -> float:
    return float(tensor.abs().float().norm()) ** 2
