"""`train --dry-run`: a few steps, an evaluation, a save and a resume, and what they say of the whole run."""

from __future__ import annotations

import gc
import resource
import statistics
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ..builder import build_trainer
from ..checkpoint.history import catalog
from ..checkpoint.history.catalog import scan_run
from ..config.tree import Config
from ..data.tokens import token_datasets
from ..distributed.world import World
from ..errors import EngineError
from ..hooks import Hook, LrSchedulerHook, Priority
from ..hooks.intervals import occasions_in
from ..storage.location import Location
from ..trainer import EpochBasedTrainer
from ..wrappers import local, named_parameters
from .scratch import confine_config, confine_hooks, scratch_folder, section
from .splitting import NotMeasured, Scored, Split, score_at_two_sizes, split_update

_LEAST_ITERATIONS, _LEAST_WINDOWS, _EVALUATION_BATCHES = 10, 3, 4
_NAME = "dry_run"
_RATE_SAMPLES = 11


class RateCourse(NamedTuple):
    """A learning rate over the whole run."""

    unit: str
    steps: int
    samples: list[float]  # At evenly spread steps, from the first to the last.
    peak: float
    peak_step: int


@dataclass
class Findings:
    """What a dry run has measured.

    Sizes are in bytes, and of the rank that has most. Times are in seconds. None is what can't be known.
    """

    parameters: int = 0
    trainable: int = 0
    memory: dict[str, int] = field(default_factory=dict)
    trained: int = 0  # The trial's iterations before its save, and after the resume.
    resumed: int = 0
    iteration_time: float = 0.0
    evaluation_time: float | None = 0.0  # Of all the validation data.
    evaluation_limit: int | None = None  # The config's `val_iters_per_epoch`.
    metrics: dict[str, Any] = field(default_factory=dict)
    checkpoint_size: int = 0
    save_pause: float = 0.0
    iterations: int | None = None  # The whole run's, as are the next three.
    updates: int | None = None
    evaluations: int = 0
    saves: int = 0
    left_out: list[str] = field(default_factory=list)
    taken_folder: str | None = None  # The real work folder, if it has a run and the config does not resume.
    # A text in place of the next two says why that could not be measured.
    split: Split | str = ""
    scored: Scored | str | None = None
    splits_updates: bool = False  # Whether an update of the real run has several batches.
    without_gradient: list[str] = field(default_factory=list)  # Trained parameters that the trial has not reached.
    rates: dict[str, RateCourse | str] = field(default_factory=dict)  # By optimizer.
    texts: list[tuple[str, str]] = field(default_factory=list)  # Of each dataset of text: its sizes, and a marked row.

    @property
    def total_time(self) -> float | None:
        """An estimate for the whole run, if its length is known."""
        if self.iterations is None:
            return None
        others = self.evaluations * (self.evaluation_time or 0) + self.saves * self.save_pause
        return self.iterations * self.iteration_time + others


class Pilot(Hook):
    """Times the iterations and the evaluation. After a few windows it asks for an evaluation, a save and a stop."""

    PRIORITY = Priority.LOWEST

    def __init__(self, findings: Findings, *, is_resumed: bool) -> None:
        self._findings, self._is_resumed = findings, is_resumed

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        self.first, self._mark = trainer.iter, (trainer.iter, _now(trainer))
        self._windows: list[float] = []  # Each one's seconds per iteration.
        self._batches: list[float] = []
        self.reached: set[torch.nn.Parameter] = set()

    def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        stepping = trainer._engine_core.state.optimization.stepping
        self.reached.update(each for each in stepping.parameters if each.grad is not None)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """Time each window, and end the trial once there are enough, or half the run is done. A resume needs one."""
        core, done = trainer._engine_core, trainer.iter + 1
        if not core.state.optimization.window.closes:
            return
        if not self._windows and not self._is_resumed:
            self._plan(trainer)
        self._windows.append((_now(trainer) - self._mark[1]) / (done - self._mark[0]))
        self._mark = done, _now(trainer)
        has_enough = len(self._windows) >= _LEAST_WINDOWS and done - self.first >= _LEAST_ITERATIONS
        is_half_way = 2 * (done - self.first) >= (self._findings.iterations or sys.maxsize)
        if self._is_resumed:
            trainer.request_stop("dry run", all_ranks=True)
        elif has_enough or is_half_way or self.is_last_iter(trainer):
            if trainer.has_validation:
                trainer.request_evaluation(all_ranks=True)
            trainer.request_checkpoint(_NAME, trainable_only=core.saves.recovery().trainable_only, all_ranks=True)
            trainer.request_stop("dry run", all_ranks=True)

    def _plan(self, trainer: EpochBasedTrainer) -> None:
        """Count the iterations, updates, evaluations and saves of the whole run."""
        core, found, last = trainer._engine_core, self._findings, trainer.max_iters
        if last is None:
            return
        found.iterations, found.updates = last - self.first, core.state.length.outlook().updates_left
        epochs = found.iterations // trainer.iters_per_epoch if trainer.iters_per_epoch else 0
        totals = {"by_step": found.iterations, "by_update": found.updates or 0, "by_epoch": epochs}

        def count(schedules: Iterable[tuple[str, int | None] | None]) -> int:
            active = [each for each in schedules if each is not None and each[0] != "no"]
            return sum(max(occasions_in(*each, totals, core.state.length.total_updates()), 1) for each in active)

        found.evaluations = count(traits.evaluates for traits in core.hooks.traits())
        found.saves = count(traits.saves for traits in core.hooks.traits())

    def before_val(self, trainer: EpochBasedTrainer) -> None:
        self._evaluated = _now(trainer)

    def after_val_iter(self, trainer: EpochBasedTrainer) -> None:
        self._batches.append(_now(trainer) - self._evaluated)
        self._evaluated = _now(trainer)

    def times(self) -> tuple[float, float]:
        """Of a training batch and of a validation batch. The first of each has paid for starting and compiling."""
        windows, batches = (each[1:] or each or [0.0] for each in (self._windows, self._batches))
        return statistics.median(windows), statistics.median(batches)


def dry_run(arguments: Mapping[str, Any], checkpoint: str | None, load_all_state: bool) -> Findings | None:
    """Train a few windows in a scratch folder, evaluate, save, and resume in a new trainer.

    `arguments` build the trainer. The run keeps its limits, so the schedules are the real ones. Returns the findings on
    rank 0, and None on the others.
    """
    found = Findings()
    with scratch_folder(arguments) as (folder, work_dir):

        def shorten(cfg: Config) -> None:
            confine_config(cfg)
            evaluation = section(cfg, "evaluation")
            found.evaluation_limit = evaluation.get("val_iters_per_epoch")
            most = _EVALUATION_BATCHES * World.current().size
            evaluation.val_iters_per_epoch = min(found.evaluation_limit or most, most)

        def prepared(pilot: Pilot) -> EpochBasedTrainer:
            trainer: EpochBasedTrainer = build_trainer(
                None, {**arguments, "work_dir": folder, "cfg_modify_fn": shorten}
            )
            found.left_out = confine_hooks(trainer)
            trainer.register_hook(pilot)
            return trainer

        pilot = Pilot(found, is_resumed=False)
        trainer = prepared(pilot)
        found.metrics = trainer.train(checkpoint, load_all_state).metrics
        if trainer.iter == pilot.first:
            raise EngineError("The run is at its end already, so there is no step to try.")
        _measure(trainer, pilot, found)
        found.rates = _rates(trainer)
        found.texts = _texts(trainer)
        if not trainer._engine_core.plan.train.resume and _is_taken(work_dir):
            found.taken_folder = str(work_dir)
        stopped_at = trainer.iter
        del trainer
        gc.collect()  # There may be no room for two models.
        trainer = prepared(Pilot(found, is_resumed=True))
        trainer.train(resume=True)
        found.resumed = trainer.iter - stopped_at
        _check_splitting(trainer, found)
        return found if trainer.world.is_main else None


def _is_taken(work_dir: Path) -> bool:
    listing = scan_run(Location.parse(work_dir))
    return bool(listing.stored or listing.broken)


def _measure(trainer: EpochBasedTrainer, pilot: Pilot, found: Findings) -> None:
    """Add the sizes and the times of the first trial to `found`. A collective."""
    core = trainer._engine_core
    parameters = [each for each in trainer.model.parameters() if not torch.nn.parameter.is_lazy(each)]
    trainable = [each for each in parameters if each.requires_grad]
    optimization = core.state.optimization
    named = named_parameters(core.state.modules.trained) | dict(core.state.modules.named_loss_parameters())
    trained = {name: each for name, each in named.items() if each.requires_grad and optimization.trains(each)}
    found.without_gradient = [name for name, each in trained.items() if each not in pilot.reached]
    found.parameters, found.trainable = (sum(map(torch.numel, some)) for some in (parameters, trainable))
    memory = {
        "weights": _size(parameters),
        "gradients": _size(trainable),
        "optimizer": _size(core.state.optimization.step_tensors()),
        "gpu_peak": core.state.log_buffer.throughput.own().peak_bytes,
        "host_peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }
    found.memory = {key: max(each[key] for each in ranks) for ranks in [trainer.world.gather(memory)] for key in memory}
    found.trained, found.save_pause = trainer.iter - pilot.first, core.checkpointer.cost
    found.iteration_time, batch_time = pilot.times()
    cap = found.evaluation_limit
    lengths = [min(filter(None, [feed.length, cap]), default=None) for feed in core.state.feeds.validation.values()]
    found.evaluation_time = None if None in lengths else batch_time * sum(filter(None, lengths))
    if trainer.world.is_main:
        stored = [entry for entry in catalog.scan_run(Location(trainer.work_dir)).stored if entry.summary.resumable]
        last = max(stored, key=lambda entry: entry.summary.serial, default=None)
        found.checkpoint_size = sum(record.size for record in last.manifest().files) if last else 0


def _check_splitting(trainer: EpochBasedTrainer, found: Findings) -> None:
    """Add what `splitting` measures to `found`. A collective."""
    core = trainer._engine_core
    found.splits_updates = (
        max(core.hooks.longest_window(), trainer.world.size, core.state.feeds.train.source.micro_batches or 1) > 1
    )
    try:
        found.split = split_update(trainer)
    except NotMeasured as why:
        found.split = str(why)
    try:
        found.scored = score_at_two_sizes(trainer) if trainer.has_validation else None
    except NotMeasured as why:
        found.scored = str(why)


def _rates(trainer: EpochBasedTrainer) -> dict[str, RateCourse | str]:
    """Each optimizer's main rate over the whole run, by stepping its schedule through it."""
    courses: dict[str, RateCourse | str] = {}
    hooks = trainer.get_hook(LrSchedulerHook)
    for name, schedule in trainer._engine_core.state.optimization.schedules.items():
        steps = hooks[0].planned_steps(trainer, schedule) if schedule.unit else None
        if schedule.is_plateau:
            courses[name] = "it follows a metric"
        elif schedule.scheduler is None and schedule.warmup is None:
            courses[name] = f"{schedule.rates[0]:g} throughout"
        elif steps is None:
            courses[name] = "unknown: the run's length is, or your code steps the scheduler"
        else:
            rates = schedule.preview(max(steps, 1))
            count = min(_RATE_SAMPLES, len(rates))
            samples = [rates[round(index * (len(rates) - 1) / max(count - 1, 1))] for index in range(count)]
            courses[name] = RateCourse(str(schedule.unit), steps, samples, max(rates), rates.index(max(rates)) + 1)
    return courses


def _texts(trainer: EpochBasedTrainer) -> list[tuple[str, str]]:
    datasets = token_datasets(trainer._engine_core.state.feeds.train.source.dataset)
    return [(each.describe() or "", row) for each in datasets if (row := each.marked_row())]


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local(tensor).numel() * tensor.element_size() for tensor in tensors)


def _now(trainer: EpochBasedTrainer) -> float:
    """The time, once the device has done all that it was given."""
    if trainer.device.type != "cpu":
        getattr(torch, trainer.device.type).synchronize()
    return perf_counter()
