"""Builds the objects of a trainer's core, and gives each the others that it needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import rng
from ..builder.imports import import_custom
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.state.model_state import ModelState
from ..checkpoint.state.parts import RngPart
from ..config.loading import LoadedConfig
from ..distributed import launch
from ..errors import EngineError
from ..hooks import Hook
from ..logs import relay
from ..metrics.task import Task
from ..optim.averages import Averages
from ..optim.scored import ScoredWeights
from ..reporting.incidents import BAD_SAMPLE, DEAD_WORKER, Incident, IncidentLog
from ..reporting.log_buffer import LogBuffer
from ..reporting.records import RunRecords
from ..reporting.stopwatch import Stopwatch
from ..reporting.work import Work
from ..training import precision
from ..training.attributes import Batch, Progress, Replay, Scores, UpdateLimit, Voice
from ..training.calls import Calls
from ..training.changes import GivenSettings
from ..training.closure import WindowRecord
from ..training.evaluation import Evaluator
from ..training.forward import Forward
from ..training.global_step import GlobalStep
from ..training.global_validation import GlobalValidation
from ..training.healing.anchors import Anchors
from ..training.healing.healer import Healer, HealerPart
from ..training.healing.sieve import Sieve
from ..training.healing.skips import Skips
from ..training.healing.watch import SpikeWatch
from ..training.healing.window_mark import WindowMarks
from ..training.hook_runner import HookRunner
from ..training.interrupts import Interrupts
from ..training.length import RunLength
from ..training.length_watch import LengthWatch
from ..training.loop import Loop
from ..training.media import Media
from ..training.memory import Memory
from ..training.modes import ModelModes
from ..training.optimizers_part import OptimizersPart
from ..training.progress import EpochPhase
from ..training.reader import CheckpointReader
from ..training.requests import Requests
from ..training.restorer import Restorer
from ..training.rollback import Rollbacks
from ..training.saves import Saves
from ..training.stalls.watchdog import Watchdog
from ..training.starter import Starter
from ..training.state import TrainState
from ..training.state_parts import DataPart, HooksPart, PerRank, ProgressPart, Shared, Stateful
from ..training.step import Step
from ..training.undo import Undo
from ..training.unsaved import UnsavedNumbers
from ..training.validation import Validation
from ..trees import to_device
from . import components, optimizers
from .datasets import Datasets
from .default_hooks import add_configured_hooks
from .global_batch import GlobalJob, ordered_sum
from .metrics import build_metrics
from .model import ModelSetup
from .param_groups import errors_at


@dataclass
class Passed:
    """What the user gave the trainer as objects. The rest is built from the config."""

    model: nn.Module | None
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    samplers: Any
    optimizers: Any
    callbacks: Iterable[Hook] | Hook | None
    device: str | torch.device | None
    has_own_step: bool  # Whether `train_step` is overridden.

    @property
    def data(self) -> dict[str, Any]:
        return {"train": self.train_dataset, "val": self.eval_dataset}

    def objects(self) -> list[str]:
        """The names of those that are part of the job."""
        given = vars(self) | {"device": None, "callbacks": self.callbacks or None}
        given["optimizers"] = any(map(any, optimizers.given_pairs(self.optimizers).values()))
        return [name for name, value in given.items() if value is not None and value is not False]


class Assembly:
    """Holds the core's objects for the trainer and the built-in hooks. None of them is given the assembly."""

    def __init__(self, config: LoadedConfig, passed: Passed, hooks: HookRunner, stopwatch: Stopwatch) -> None:
        self.config, self.hooks, self.stopwatch = config, hooks, stopwatch
        self._has_own_step = passed.has_own_step
        train = config.settings.train
        self.progress, self._phase = Progress(train.max_epochs, train.max_iters), EpochPhase()
        self.batch, self.scores, self.replay, self.averages = Batch(), Scores(), Replay(), Averages()
        self.update_limit = UpdateLimit(train.max_updates)
        self.memory, self.interrupts = Memory(), Interrupts()
        self.is_global = train.dataloader.global_batch_size is not None
        self._join(passed)
        with precision.threads(precision.thread_count(train, self.device)):
            self._build_components(passed)
        self._build_evaluator()
        self._build_state()
        self._build_run()
        if self.world.rank and not self.is_global:
            rng.set_seed(rng.derive(config.settings.seed, self.world.rank))  # Each rank has its own dropout.

    def _join(self, passed: Passed) -> None:
        """The device and the other ranks, once the config is known to be sound."""
        config, train = self.config, self.config.settings.train
        import_custom(config.settings.custom_imports, config.place / "custom_imports")
        optimizers.given_pairs(passed.optimizers)  # For its refusals.
        components.check_components(config, passed={"model": passed.model, **passed.data})
        precision.prepare(train)
        device = self.device = launch.choose_device(passed.device)
        world = self.world = launch.join(device, train.parallel.timeout)
        self.work = Work(device)
        self.records = RunRecords(world, config.stored)
        self.log_buffer = LogBuffer(world, self.work, is_global=self.is_global)
        voice = self.voice = Voice(self.records.logger)
        self.logger = relay(lambda: voice.logger)
        self.incidents = IncidentLog(world, self.logger, passed=passed.objects())

    def _build_components(self, passed: Passed) -> None:
        """The user's objects. Their order decides what each draws from the seed, so it must stay."""
        config, train, device, world = self.config, self.config.settings.train, self.device, self.world
        pairs = optimizers.given_pairs(passed.optimizers)
        rng.set_seed(config.settings.seed)
        setup = ModelSetup(config, device, world, self.logger)
        recomputed = setup.recomputed(model := setup.build(passed.model))
        self.parallel, self._missing = setup.place(model, pairs, passed.has_own_step)
        is_chosen = passed.device is not None
        self.precision = precision.Precision(train, device, self.parallel, recomputed, is_chosen=is_chosen)
        self.forward = Forward(model, components.build_loss(config, device))
        self._modules = [each for each in (self.parallel.model, self.forward.loss) if isinstance(each, nn.Module)]
        self._task = Task(model, self.forward.loss)
        self.optimization = optimizers.build_optimization(
            model, config, pairs, self.parallel, device, custom_step=passed.has_own_step
        )
        self.scored = ScoredWeights(model, self.averages, self.optimization.optimizers.values())
        self.feeds = Datasets(
            config,
            passed.data,
            passed.data_collator,
            passed.samplers,
            world,
            device,
            self.logger,
            partial(_note_of_data, self.incidents, self.progress),
        )
        self.length = RunLength(self.progress, self.update_limit, self.optimization, self.feeds, self.hooks)
        has_scheduler = any(schedule.scheduler is not None for schedule in self.optimization.schedules.values())
        add_configured_hooks(self.hooks, config, has_validation=self.feeds.has_validation, has_scheduler=has_scheduler)
        for hook in [passed.callbacks] if isinstance(passed.callbacks, Hook) else passed.callbacks or ():
            self.hooks.add(hook)

    def _build_evaluator(self) -> None:
        self._build_metrics = partial(build_metrics, self.config, self.device, self.world.size, self._task)
        max_batches = self.config.settings.evaluation.val_iters_per_epoch
        seed = self.config.settings.seed
        alike = GlobalValidation(seed, self._modules, self.log_buffer, self.world, self.device, self.logger)
        self.evaluator = Evaluator(
            scores=self.scores,
            batch=self.batch,
            validation=Validation(
                self._build_metrics,
                max_batches,
                self.scores,
                self.batch,
                self.hooks,
                self.parallel,
                self.device,
                self._task,
                self.precision.has_graphs,
                alike if self.is_global else None,
            ),
            feeds=self.feeds,
            hooks=self.hooks,
            parallel=self.parallel,
            scored=self.scored,
            precision=self.precision,
            log_buffer=self.log_buffer,
            seed=seed,
            loss=self.forward.loss,
        )

    def _build_state(self) -> None:
        """Everything that a checkpoint holds, in the order in which it is restored. New state is a new part here."""
        model, loss, progress, world = self.parallel.model, self.forward.loss, self.progress, self.world
        seed = self.config.settings.seed
        self.settings = GivenSettings(
            self.config,
            progress,
            self.length,
            self.hooks,
            self.feeds,
            self.parallel,
            self.device,
            self.precision.thread_count,
        )
        self.requests = Requests(world, self.feeds.has_validation, self.settings.stop_holds, is_prompt=self.is_global)
        self._modes = ModelModes(model)
        self._unsaved = UnsavedNumbers(model, loss, self.hooks, self.feeds, self._phase)
        self.skips, self._healer_part = Skips(self.config.settings.train.skip_iters, progress), HealerPart()
        parts = {
            "settings": self.settings,
            "optimizers": OptimizersPart(
                self.optimization,
                model,
                loss if isinstance(loss, nn.Module) and loss.state_dict() else None,
                world.is_main,
            ),
            "hooks": HooksPart(self.hooks, world, self.is_global, self.logger),
            "metrics": Shared("metrics", self.evaluator),
            "rows": Shared("rows", self.records),
            "log_buffer": PerRank("log_buffer", self.log_buffer),
            "data": DataPart(self.feeds, progress),
            "skips": self.skips,
            "healer": self._healer_part,
            "modes": Shared("modes", self._modes),
            "unsaved": self._unsaved,
            "rng": RngPart(lambda: rng.set_seed(rng.derive(seed, world.rank, progress.iter))),
        }
        weights, position = (
            ModelState(
                model,
                self.scored,
                self.logger,
                {"loss": loss} if isinstance(loss, nn.Module) else {},
                missing=self._missing,
            ),
            ProgressPart(progress, self._phase, self.batch),
        )
        self.state = TrainState(weights, position, self.requests, parts, self.optimization, world, self.is_global)

    def _build_run(self) -> None:
        """What acts on that state: saving, restoring, the step and the loop."""
        train, state, hooks = self.config.settings.train, self.state, self.hooks
        checkpointer = self.checkpointer = Checkpointer(
            state,
            self.world,
            self.logger,
            components.build_processor(self.config),
            train.checkpoint.async_save,
            train.checkpoint.mirror,
            before_commit=self.records.sync,
            replicas=train.parallel.replicas if self.world.size > 1 else 1,
        )
        saves = self.saves = Saves(
            checkpointer,
            state,
            self.scores,
            self.config.stored,
            hooks,
            self.log_buffer,
            self.stopwatch,
            self.optimization,
            self.incidents,
            self.logger,
        )
        reader = CheckpointReader(
            checkpointer, state.weights, self.memory, self.scores, train.load_from, self.feeds, self.optimization, hooks
        )
        watch = LengthWatch(self.length, self.logger)
        restorer = Restorer(
            state,
            self.memory,
            self.replay,
            reader,
            checkpointer,
            saves,
            self.records,
            hooks,
            self._unsaved,
            watch,
            self.logger,
        )
        self.starter = Starter(
            restorer,
            state,
            self.memory,
            self._modes,
            self.optimization,
            reader,
            checkpointer,
            hooks,
            self.logger,
            shares_first_streams=self.world.is_main or self.is_global,
        )
        self.rollbacks = Rollbacks(
            restorer=restorer,
            state=state,
            requests=self.requests,
            memory=self.memory,
            replay=self.replay,
            reader=reader,
            checkpointer=checkpointer,
            saves=saves,
            feeds=self.feeds,
            records=self.records,
            hooks=hooks,
            logger=self.logger,
        )
        self.step = self._build_step(watch)
        sieve = self._build_sieve()
        plain: list[Stateful] = [self.evaluator, self.records, self._modes]
        undo = Undo(state.weights.model, self.averages, self.optimization, self.requests, self.log_buffer, hooks, plain)
        loop = Loop(
            progress=self.progress,
            phase=self._phase,
            length=self.length,
            requests=self.requests,
            feeds=self.feeds,
            step=self.step,
            sieve=sieve,
            optimization=self.optimization,
            evaluator=self.evaluator,
            saves=saves,
            undo=undo,
            checkpointer=checkpointer,
            hooks=hooks,
            interrupts=self.interrupts,
            stopwatch=self.stopwatch,
            world=self.world,
            device=self.device,
            logger=self.logger,
        )
        self.media = Media(self.length, self.replay, hooks, self.world.is_main, self.logger)
        self.calls = Calls(
            settings=train,
            describe=self._describe,
            progress=self.progress,
            requests=self.requests,
            memory=self.memory,
            restorer=restorer,
            starter=self.starter,
            rollbacks=self.rollbacks,
            loop=loop,
            healer=sieve.healer,
            watchdog=self._build_watchdog(),
            incidents=self.incidents,
            evaluator=self.evaluator,
            saves=saves,
            checkpointer=checkpointer,
            feeds=self.feeds,
            optimization=self.optimization,
            precision=self.precision,
            hooks=hooks,
            interrupts=self.interrupts,
            records=self.records,
            log_buffer=self.log_buffer,
            media=self.media,
            work=self.work,
            stopwatch=self.stopwatch,
            world=self.world,
            logger=self.logger,
        )

    def _build_step(self, watch: LengthWatch) -> Step:
        train, weights, device = self.config.settings.train, self.state.weights, self.device
        kind: Callable[..., Step] = Step
        if (size := train.dataloader.global_batch_size) is not None:

            def move(batch: Any) -> Any:
                pins = device.type == "cuda" and self.feeds.train.source.pin_memory
                return batch if device.type == "cpu" else to_device(batch, device, pin=pins)

            sums, seed = ordered_sum(self.parallel), self.config.settings.seed
            kind = partial(
                GlobalStep,
                size=size,
                seed=seed,
                sums=sums,
                modules=self._modules,
                device=device,
                move=move,
                feeds=self.feeds,
            )
        return kind(
            progress=self.progress,
            batch=self.batch,
            optimization=self.optimization,
            parallel=self.parallel,
            precision=self.precision,
            hooks=self.hooks,
            log_buffer=self.log_buffer,
            work=self.work,
            task=self._task,
            base=weights.base,
            scored=self.scored,
            limit=self.update_limit,
            watch=watch,
            record=WindowRecord(self._modules, self.batch, self.log_buffer),
            logger=self.logger,
            before_update=self.saves.wait_for_copy if train.checkpoint.async_save == "overlap" else None,
        )

    def _build_sieve(self) -> Sieve:
        optimization, requests, checkpointer = self.optimization, self.requests, self.checkpointer
        healer = self._healer_part.healer = Healer(
            watch=SpikeWatch(self.parallel, self.work),
            skips=self.skips,
            anchors=Anchors(
                self.state.weights.model, optimization, requests, self.saves, checkpointer, self.world, self.logger
            ),
            incidents=self.incidents,
            progress=self.progress,
            optimization=optimization,
            requests=requests,
            log_buffer=self.log_buffer,
            checkpointer=checkpointer,
            world=self.world,
        )
        marks = WindowMarks(
            self._modules, self.batch, optimization, requests, self.log_buffer, self.records, self.hooks
        )
        return Sieve(self.step, self.skips, healer, marks, self.progress, optimization)

    def _build_watchdog(self) -> Watchdog:
        stopwatch, validation, feeds = self.stopwatch, self.evaluator.validation, self.feeds
        return Watchdog(
            minutes=self.config.settings.train.stall_minutes,
            count=lambda: (stopwatch.iterations, validation.steps),
            is_replaying=lambda: feeds.train.is_catching_up,
            progress=self.progress,
            world=self.world,
            logger=self.logger,
        )

    def global_job(self) -> GlobalJob:
        return GlobalJob(self.config, self.parallel, self.optimization, self.feeds, self.hooks, self.device)

    def _describe(self) -> None:
        self.precision.describe(self.logger)
        if self.is_global:
            self.global_job().describe(self.logger)
        if self.optimization.layout:
            self.logger.info(f"Parameter groups:\n{self.optimization.layout}")
        self.logger.info(f"Hooks, by stage and priority:\n{self.hooks.describe()}")

    def check_can_train(self) -> None:
        """Refuse whatever can be known to be wrong before the folder is touched."""
        place = self.config.place
        if self.calls.is_training:
            raise EngineError("train() is running already.")
        if self.scored.are_in_place:
            raise EngineError("train() can't be called inside scored_weights().")
        if all(limit is None for limit in self.length.limits().values()):
            raise place.error("the run has no end. Set train.max_epochs or train.max_iters, or train.max_updates.")
        if self.is_global:
            self.global_job().check()
        if self.hooks.spike_rules() and not self.feeds.train.can_rewind:
            raise place.error(
                "RollbackHook must be able to go back, but the training data is an iterator, which can't be read "
                "again. Pass an IterableDataset whose __iter__ makes a new one."
            )
        closure = any(traits.gives_closure for traits in self.hooks.traits())
        optimizers.check_optimizers(
            self.optimization,
            self.parallel,
            self.forward.loss,
            self.config,
            self.logger,
            closure=closure,
            custom_step=self._has_own_step,
        )
        for schedule in self.optimization.schedules.values():
            if schedule.reads_length:
                outlook = self.length.outlook()  # It builds the data, whose errors are not the schedule's.
                with errors_at(place / "train" / "lr_scheduler"):
                    schedule.scheduler.phases_for(outlook)
        if self.feeds.train and self.feeds.validation:
            with rng.preserved():
                self._build_metrics()
            for feed in self.feeds.validation.values():
                feed.check_same_on_all_ranks()


def _note_of_data(incidents: IncidentLog, progress: Progress, cause: str, sample: int | str | None) -> None:
    kind = DEAD_WORKER if sample is None else BAD_SAMPLE
    incidents.note(Incident(kind=kind, iter=progress.iter + 1, sample=sample, cause=cause))
