"""Builds the objects that do a trainer's work, in the order in which they need each other.

Everything is built from the `RunPlan`, and is whole when it is built. Where runs differ, this is where the variant is
chosen: the dealer, the gradient sum, the step and the validation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import libraries, rng
from ..builder.imports import import_custom
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.state.optimizers import follow_parameters
from ..config.loading import LoadedConfig
from ..config.paths import Keys
from ..config.schema import Settings
from ..distributed import fsdp
from ..hooks import Hook
from ..metrics.task import Task
from ..model import precision
from ..model.batch_loss import BatchLoss
from ..model.building import ModelBuilder
from ..model.deferred import MissingWeights
from ..model.forward import Forward
from ..model.modules import Modules, place_model
from ..model.widening import Widening, follow_precision
from ..optim import kinds
from ..optim.optimization import Optimization
from ..plan import RunPlan, make_plan
from ..process.monitor import SignalMonitor
from ..reporting.records import RunRecords
from ..training.closure import ClosureStep
from ..training.evaluation import Evaluator
from ..training.global_batch.batch_loss import BatchLossStep
from ..training.global_batch.dealer import GlobalDealer
from ..training.gradients.ordered import OrderedSum
from ..training.gradients.sums import choose_sum
from ..training.healing.healer import Healer
from ..training.hook_runner import HookRunner
from ..training.length import RunLength
from ..training.loop import Boundary, Loop
from ..training.media import Media
from ..training.progress import Batch, Progress
from ..training.restore import Restorer
from ..training.saves import Saves
from ..training.session import Session
from ..training.state import TrainState
from ..training.step import Dealer, Step
from ..training.survivor import NoSurvivor, Survivor, can_survive
from ..training.validation import GlobalValidation, Validation
from ..trees import KeyPath, leaves
from ..wrappers import named_parameters, unwrap
from . import components, frozen, global_batch
from .datasets import Datasets, is_function
from .default_hooks import add_all_hooks
from .optimizers import Pairs, build_optimization, given_pairs

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@dataclass
class Passed:
    """What the user has given the trainer as objects. The rest is built from the config."""

    model: nn.Module | Callable[[], nn.Module] | None
    frozen_models: Mapping[str, nn.Module] | None
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    samplers: Any
    optimizers: Any
    callbacks: Iterable[Hook] | Hook | None
    has_own_step: bool  # Whether `train_step` is overridden.

    @property
    def data(self) -> dict[str, Any]:
        return {"train": self.train_dataset, "val": self.eval_dataset}

    @property
    def pairs(self) -> Pairs:
        """The optimizers that are built already."""
        return {} if is_function(self.optimizers) else given_pairs(self.optimizers)

    @property
    def has_optimizers(self) -> bool:
        return is_function(self.optimizers) or bool(self.pairs)

    def by_key(self) -> dict[Keys, Any]:
        """Those that take the place of a component in the config, by the path of its key."""
        sections = {"dataset": self.data, "frozen_models": self.frozen_models or {}}
        inner = {(section, name): each for section, some in sections.items() for name, each in some.items()}
        return {("model",): self.model, ("train", "optimizer"): self.has_optimizers or None, **inner}

    def names(self, trainer: EpochBasedTrainer) -> list[str]:
        """Which of them there are. A subclass that passes its own methods is still built from the config alone."""
        given = vars(self) | {"callbacks": self.callbacks or None}
        given |= {} if self.has_optimizers else {"optimizers": None}
        given = {name: value for name, value in given.items() if getattr(value, "__self__", None) is not trainer}
        return [name for name, value in given.items() if value is not None and value is not False]


def settings_in(cfg: Mapping[str, Any]) -> dict[KeyPath, Any]:
    """The values of a config that the engine reads, by their paths."""
    return dict(leaves({key: value for key, value in cfg.items() if key in Settings.model_fields}))


class Core:
    """Holds the objects for the trainer and the built-in hooks. None is given the core. `hooks` has the trainer.

    Building it is a collective. The attributes that the trainer shows to hooks are those of `state`.
    """

    def __init__(
        self, trainer: EpochBasedTrainer, config: LoadedConfig, passed: Passed, device: str | torch.device | None
    ) -> None:
        self.passed = passed
        self.settings_as_built = settings_in(config.cfg)
        # The config is checked before this process joins the other ranks.
        import_custom(config.settings.custom_imports, config.place / "custom_imports")
        pairs = passed.pairs
        frozen.check_passed(passed.frozen_models)
        components.check_components(config, passed=passed.by_key())
        plan = self.plan = make_plan(config, device, has_own_step=passed.has_own_step, keeps_modes=trainer.keeps_modes)
        trainer.device, trainer.world = plan.device, plan.world  # A function that was passed may need them.
        records = RunRecords(plan, passed.names(trainer))
        logger = records.logger
        hooks = self.hooks = HookRunner(trainer, records.stopwatch)

        # The user's objects, and the state that they make up.
        with precision.threads(plan):
            state = self.state = _build_state(plan, passed, pairs, hooks, records)
        model, loss = state.modules.trained, None if plan.has_batch_loss else state.modules.loss
        batch_loss = BatchLoss(state.modules.loss, plan.device) if plan.has_batch_loss else None
        self.forward = self.evaluation_forward = Forward(model, loss)
        task = self.task = Task(model, loss, is_compiled=plan.compile_options is not None)

        # Saving and restoring.
        self.checkpointer = Checkpointer(
            state,
            plan.world,
            logger,
            components.build_processor(config),
            plan.train.checkpoint.async_save,
            plan.train.checkpoint.mirror,
            before_commit=records.sync,
            replicas=plan.train.parallel.replicas if plan.world.size > 1 else 1,
        )
        saves = self.saves = Saves(plan, self.checkpointer, state, hooks)
        self.media = Media(state, hooks, plan.world.is_main, logger)
        self.restorer = Restorer(plan, state, saves, hooks, self.media, logger)

        # The step. Whether it needs closures is known only once the hooks have started, so both kinds are built.
        sums = self.sums = choose_sum(plan, state.modules, state.optimization)
        if plan.is_global:
            assert isinstance(sums, OrderedSum)
            dealer: Dealer = GlobalDealer(plan, state, sums, hooks, task.counter)
        else:
            dealer = Dealer(plan, state, sums, hooks, task.counter)
        survivor = Survivor(plan, state, saves, hooks, logger) if can_survive(plan, state) else NoSurvivor()
        before_update = [saves.wait_for_copy] if plan.train.checkpoint.async_save == "overlap" else []
        before_update += [survivor.before_update] if isinstance(survivor, Survivor) else []
        before_update += [state.frozen.before_update] if state.modules.frozen else []
        kind = Step if batch_loss is None else partial(BatchLossStep, batch_loss)
        self.step = self._plain_step = kind(plan, state, dealer, sums, hooks, task.counter, before_update)
        self._closure_step = ClosureStep(plan, state, dealer, sums, hooks, task.counter, before_update)

        # Evaluation.
        scored = _build_evaluation_loss(plan)
        if scored is not None and plan.has_batch_loss:
            batch_loss = BatchLoss(scored, plan.device)
        elif scored is not None:
            self.evaluation_forward = Forward(model, scored, must_score=True)
            own = Task(model, scored, counter=task.counter)
            task = own if own.is_known or not task.is_known else task
        build_metrics = partial(components.build_metrics, plan, task)
        scoring = GlobalValidation if plan.is_global else Validation
        validation = scoring(plan, state, hooks, task, build_metrics, batch_loss)
        evaluator = self.evaluator = Evaluator(plan, state, validation, sums, hooks)

        # The loop, and the calls around it.
        healer = self.healer = Healer(state, saves, hooks, plan.world, logger)
        signals = self.interrupts = SignalMonitor(
            plan.train, logger, lambda: saves.checkpointer.is_busy, is_launched=plan.world.size > 1
        )
        boundary = Boundary(plan, state, healer, evaluator, saves, signals, survivor, logger)
        loop = Loop(plan, state, self._choose_step, boundary, healer, evaluator, saves, hooks)
        self.session = Session(plan, state, self.restorer, loop, healer, evaluator, saves, hooks, signals)

        if plan.world.rank and not plan.is_global:
            rng.set_seed(rng.derive(plan.seed, plan.world.rank))  # Each rank has its own dropout.

    def _choose_step(self) -> Step:
        self.step = self._closure_step if self.state.optimization.has_closures else self._plain_step
        return self.step


def _build_evaluation_loss(plan: RunPlan) -> Any:
    """It is never trained or saved, so it draws nothing from the run's streams."""
    with rng.preserved(plan.seed):
        loss = components.build_loss(plan, plan.config.settings.evaluation.loss, plan.place / "evaluation" / "loss")
    return loss.eval() if isinstance(loss, nn.Module) else loss


def _build_state(plan: RunPlan, passed: Passed, pairs: Pairs, hooks: HookRunner, records: RunRecords) -> TrainState:
    """The order in which the user's objects are built decides what each draws from the seed, so it must stay."""
    rng.set_seed(plan.seed)
    modules = _build_modules(plan, passed, [optimizer for optimizer, _ in pairs.values()], records)
    progress = Progress(plan.train.max_epochs, plan.train.max_iters, plan.train.max_updates)
    feeds = Datasets(plan, modules.trained, passed.data, passed.data_collator, passed.samplers, records, progress)
    add_hooks = partial(add_all_hooks, hooks, plan.config, passed.callbacks, has_validation=feeds.has_validation)

    def count_updates() -> int | None:
        start = Progress(progress.max_epochs, progress.max_iters, progress.max_updates)
        none = Optimization({}, modules.trained, plan, is_joint=False, layout="")
        return RunLength(start, Batch(), none, feeds, hooks, records.logger).outlook().updates_left

    if is_function(passed.optimizers):  # It may ask for the run's length, which depends on the hooks.
        add_hooks(has_scheduler=True)
        pairs = given_pairs(passed.optimizers(unwrap(modules.trained), count_updates))
        optimization = build_optimization(plan, modules, pairs)
    else:
        optimization = build_optimization(plan, modules, pairs)
        add_hooks(has_scheduler=any(each.scheduler is not None for each in optimization.schedules.values()))
    return TrainState(plan, progress, modules, optimization, feeds, hooks, records)


def _build_modules(plan: RunPlan, passed: Passed, optimizers: list[Any], records: RunRecords) -> Modules:
    """Build the model and place it, with the `optimizers` that the user has built for it, and then the rest."""
    builder = ModelBuilder(plan, plan.config.settings.model, plan.place / "model", records.logger)
    given_model: Any = passed.model
    model = builder.build(given_model() if is_function(given_model) else given_model, may_defer=True)
    for wrapper in libraries.wrappers_in(model):
        follow_precision(wrapper, plan)
    if plan.is_global:
        global_batch.check_model(model, plan)
    missing = builder.missing_in(model)
    widening = Widening(model, plan)
    # An optimizer of the config gets every parameter.
    is_configured = bool(plan.train.optimizers) or (bool(plan.train.optimizer) and not optimizers)
    is_configured |= is_function(passed.optimizers)
    given = {parameter for optimizer in optimizers for parameter in kinds.parameters_of(optimizer)}
    widened = widening.follow(lambda parameter: is_configured or parameter in given, optimizers)
    before = named_parameters(model) if optimizers else {}  # Else whole weights can go as soon as they are sharded.
    was_elsewhere = any(parameter.device != plan.device for parameter in before.values())
    placement = place_model(model, plan, set(missing))
    now = named_parameters(model) if optimizers else {}
    if any(now[name] is not parameter for name, parameter in before.items()):
        fsdp.repoint(optimizers, before, now)
    for optimizer in optimizers if was_elsewhere and not placement.is_sharded else ():
        follow_parameters(optimizer, now)
    blanks = MissingWeights(model, plan.world, missing, builder.build_whole if builder.is_deferred else None)
    widening.note_placed()
    key = "batch_loss" if plan.has_batch_loss else "loss"
    loss = components.build_loss(plan, getattr(plan.config.settings, key), plan.place / key)
    if widened:
        records.logger.info(widening.describe(widened))
    if widening.widens_batches and isinstance(loss, nn.Module):
        loss.float()
    others = frozen.build_frozen(plan, passed.frozen_models or {}, model, records.logger)
    return Modules(plan, model, loss, others, placement, blanks, widening, records.logger)
