"""The trainer: its public face, and the loop."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any, TypeVar, overload

import torch
from torch import nn

from . import rng
from .builder import TRAINERS, build_hook
from .builder.build import construct
from .builder.imports import import_custom
from .checkpoint.history.request import SaveRequest, local_folder
from .checkpoint.processor import CheckpointProcessor
from .config.loading import load_config
from .config.paths import ConfigPath
from .config.tree import Config
from .distributed import launch
from .errors import ConfigError, EngineError
from .hooks import Hook
from .hooks.watcher import TRAIN_LOSS
from .optim.optimization import DEFAULT
from .optim.updater import Updater
from .reporting.log_buffer import LogBuffer
from .reporting.records import RunRecords
from .reporting.stopwatch import Stopwatch
from .run.result import TrainResult
from .setup import components
from .setup.datasets import Datasets
from .setup.default_hooks import add_configured_hooks
from .training import precision
from .training.evaluation import Evaluator
from .training.forward import Forward, as_outputs
from .training.hook_runner import HookRunner
from .training.interrupts import Interrupts
from .training.loop import Loop
from .training.requests import Requests
from .training.restorer import Checkpoints, StartOptions
from .training.state import TrainState
from .trees import map_leaves, to_device
from .wrappers import unwrap

H = TypeVar("H", bound=Hook)
PathLike = str | os.PathLike[str]


@TRAINERS.register_module("trainer")
@TRAINERS.register_module()
class EpochBasedTrainer:
    """Trains a model by calling hooks in priority order. Arguments win over the config.

    `epoch`, `iter` (batches in the run) and `inner_iter` (batches in the epoch) count from 0, and advance
    after their stage's hooks. `updates` counts optimizer steps.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        cfg_file: PathLike | None = None,
        *,
        cfg: Mapping[str, Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        data_collator: Any = None,
        samplers: Any = None,
        optimizers: Any = (None, None),
        callbacks: Iterable[Hook] | Hook | None = None,
        cfg_options: Mapping[str, Any] | None = None,
        cfg_modify_fn: Callable[[Config], Config | None] | None = None,
        seed: int | None = None,
        work_dir: PathLike | None = None,
        max_epochs: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        arguments = {"seed": seed, "train.work_dir": work_dir, "train.max_epochs": max_epochs}
        config = self._config = load_config(cfg_file, cfg, cfg_options, cfg_modify_fn, arguments)
        settings = self._settings = config.settings.train
        import_custom(config.settings.custom_imports, config.place / "custom_imports")
        given = components.given_pairs(optimizers)
        components.check_components(config, passed={"model": model, "train": train_dataset, "val": eval_dataset})

        self.cfg = config.cfg
        self.stored_cfg = config.stored  # As files and logs may show it: without secrets.
        self.work_dir = local_folder(settings.work_dir, "work_dir")
        self.max_epochs = settings.max_epochs
        self.iter_limit = settings.max_iters
        self.epoch = self.iter = self.inner_iter = self.updates = 0
        self.mode = "train"  # Or "eval", or "predict".
        self.replaying = False  # Whether a resume is calling `before_train_epoch` again.
        self.evaluation_counts = False  # Whether the evaluation is the run's own, not a direct call.
        self.batches_left: int | None = None  # After the current one in its epoch; None if unknown but not 0.
        self.data_batch: Any = None
        self.train_outputs: Mapping[str, Any] = {}
        self.eval_outputs: Mapping[str, Any] = {}
        self.metric_values: dict[str, Any] = {}
        self.evaluation_weights: dict[str, torch.Tensor] | None = None

        precision.prepare(settings)
        self.device = launch.choose_device(device)
        self.world = launch.join(self.device, settings.parallel.timeout)
        self.records = RunRecords(self.world.is_main)
        self.logger = self.records.logger
        self.log_buffer = LogBuffer(self.world)
        self.log_buffer.add_reader(TRAIN_LOSS)
        self.stopwatch = Stopwatch()
        self.interrupts = Interrupts()

        rng.set_seed(config.settings.seed)
        module = components.build_model(model, config)
        self._has_own_step = type(self).train_step is not EpochBasedTrainer.train_step
        self._parallel = components.place_model(module, config, self.device, self.world, given, self._has_own_step)
        self._forward = Forward(module, components.build_loss(config, self.device))
        self.optimization = components.build_optimization(module, config, given, self._parallel, self.device)
        data = {"train": train_dataset, "val": eval_dataset}
        self._datasets = Datasets(config, data, data_collator, samplers, self.world, self.device, self.logger)

        self._hooks = HookRunner(self, self.stopwatch.hooks)
        has_scheduler = any(schedule.scheduler is not None for schedule in self.optimization.schedules.values())
        add_configured_hooks(self._hooks, config, has_validation=self.has_validation, has_scheduler=has_scheduler)
        for hook in [callbacks] if isinstance(callbacks, Hook) else callbacks or ():
            self._hooks.add(hook)

        self._requests = Requests(self.world)
        self._state = TrainState(self, config, self._hooks, self._datasets, self._requests, self._forward.loss)
        self._evaluator = Evaluator(self, config, self._parallel)
        self._boundary = Loop(self, self._state, self._requests, self._hooks, self._run_evaluation)
        self.checkpoints = Checkpoints(
            self, config, self._state, self._hooks, self._requests, components.build_processor(config)
        )
        self._is_training = False
        if self.world.rank:
            rng.set_seed(rng.derive(config.settings.seed, self.world.rank))  # Each rank has its own dropout.
        self._hooks.invoke("after_init")
        self.checkpoints.rng = rng.capture()

    # Training

    def train(
        self,
        checkpoint_path: PathLike | None = None,
        load_all_state: bool = True,
        *,
        strict: bool | None = None,
        resume: bool | None = None,
        fresh: bool = False,
    ) -> TrainResult:
        """Train to the limit, from `checkpoint_path` if it is given: with all its state, or its weights alone.

        `resume` continues `work_dir` if it has a checkpoint. `fresh` starts anew there, and moves the old
        run to `superseded/`. After a signal or `max_minutes`, this saves and then raises.
        """
        self._check_ready()
        settings = self._settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._training())
            stack.enter_context(
                self.interrupts.watching(
                    settings.checkpoint.on_signal, settings.max_minutes, relayed=self.world.size > 1
                )
            )
            saver = stack.enter_context(self.checkpoints.opened())
            stack.enter_context(self._boundary.reporting_errors())
            self.checkpoints.start_run(StartOptions(checkpoint_path, load_all_state, strict, resume, fresh))
            self._hooks.refresh()
            self.stopwatch.restart()
            with self._boundary.serving():
                self._loop()
            saver.finish(finished=True)
            self.checkpoints.restore_best()
            self._hooks.invoke("after_run")
            return self._boundary.conclude()

    def _loop(self) -> None:
        state, at_boundary = self._state, self._boundary.at_boundary
        at_boundary()  # What was still pending at the checkpoint.
        while state.epoch_is_read or not self.is_finished:
            if not state.in_epoch:
                self._boundary.begin_epoch()
            with contextlib.closing(self._batches()) as batches:
                for self.data_batch, self.batches_left in batches:
                    self._iteration()
                    state.epoch_is_read = self.batches_left == 0
                    # On an epoch's last batch this only evaluates: saves and a stop come below.
                    if self.optimization.closes and at_boundary():
                        return
            self._boundary.score_epoch()
            self._hooks.invoke("after_train_epoch")
            self.epoch, self.inner_iter = self.epoch + 1, 0
            state.in_epoch = state.epoch_is_read = False
            at_boundary()

    def _iteration(self) -> None:
        invoke, optimization, started = self._hooks.invoke, self.optimization, perf_counter()
        self.log_buffer.iteration = self.iter + 1
        invoke("before_train_iter")
        left = self.batches_left
        if self.iter_limit is not None and (left is None or left >= self.iter_limit - self.iter):
            left = self.iter_limit - self.iter - 1
        optimization.next_batch(left)
        self._parallel.before_step(optimization.filled == 1, optimization.closes)
        self.train_outputs = {}
        if self._settings.precision == "fp32":
            outputs = self.train_step(self._parallel.model, self.data_batch)
        else:
            with self.autocast():
                outputs = self.train_step(self._parallel.model, self.data_batch)
        self.train_outputs = as_outputs(self.train_outputs if outputs is None else outputs)
        self.log_buffer.add_outputs(self.train_outputs)
        invoke("after_train_iter")
        if optimization.closes:
            for updater in optimization.updaters.values():
                if updater.batches:  # A custom step gave it gradients earlier in the window, but not now.
                    self._step(updater)
            optimization.filled = 0
        self.iter, self.inner_iter = self.iter + 1, self.inner_iter + 1
        self.stopwatch.iterations += 1
        self.stopwatch.step += perf_counter() - started

    def _batches(self) -> Generator[tuple[Any, int | None], None, None]:
        if self._state.epoch_is_read:
            return
        cap, moves = self._settings.train_iters_per_epoch, self.device.type != "cpu"
        pins = self.device.type == "cuda" and self._datasets.train.source.pin_memory
        limit = None if cap is None else max(cap - self.inner_iter, 0)
        budget = None if self.iter_limit is None else self.iter_limit - self.iter
        started = perf_counter()
        with contextlib.closing(self._datasets.train.train(self.epoch, limit, budget)) as batches:
            for batch, left in batches:
                batch = to_device(batch, self.device, pin=pins) if moves else batch
                self.stopwatch.data += perf_counter() - started
                yield batch, left
                started = perf_counter()
        if not self.inner_iter:
            hint = " An iterator can be read only once: pass something that can be read again." if self.epoch else ""
            raise ConfigError(f"The training data gave no batch in epoch {self.epoch + 1}: it is empty.{hint}")

    def train_step(self, model: nn.Module, inputs: Any) -> Any:
        """Compute one batch's outputs. An override may call `update` itself, once for each optimizer."""
        return self._forward(model, inputs, training=True)

    def update(self, loss: torch.Tensor, name: str = DEFAULT, *, weight: Any = None) -> None:
        """Add the gradients of `loss` to the window, for the optimizer `name` alone, and step when it closes.

        `weight`, such as a count of tokens, is this batch's share in the window's mean.
        """
        optimization = self.optimization
        updater = optimization.updater(name)
        if loss.numel() != 1 or not loss.requires_grad:
            problem = (
                "does not depend on a trainable parameter" if loss.numel() == 1 else f"has the shape {list(loss.shape)}"
            )
            raise ConfigError(f"The loss must be one number with a gradient, but it {problem}.")
        optimization.was_updated = True
        with precision.outside_autocast(self._settings, self.device):
            updater.backward(loss, weight, optimization.window)
            if optimization.closes:
                self._step(updater)

    def _step(self, updater: Updater) -> None:
        optimization = self.optimization
        if (norm := updater.finish_gradients()) is not None:
            self.log_buffer.add("grad_norm" if len(optimization.updaters) == 1 else f"grad_norm/{updater.name}", norm)
        self.checkpoints.saver.wait_for_copy()
        optimization.stepping, optimization.skips_step = updater.name, False
        self._hooks.invoke("before_optimizer_step")
        if not optimization.skips_step and updater.step():
            self.updates += 1
            self._hooks.invoke("after_optimizer_step")
        updater.close_window()

    def _check_ready(self) -> None:
        """Whatever can be known to be wrong before the folder is touched."""
        place = self._config.place
        if self._is_training:
            raise EngineError("train() is running already.")
        if self.max_epochs is None and self.iter_limit is None:
            raise place.error("the run has no end. Set train.max_epochs or train.max_iters.")
        components.check_optimizers(self, self._forward.loss, place, custom_step=self._has_own_step)
        if self._datasets.train and self._datasets.validation:
            with rng.preserved():
                self._evaluator.build_metrics()

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self._is_training, self.mode = True, "train"
        self._hooks.refresh()
        self.optimization.discard()
        try:
            with precision.kernels(self._settings), torch.enable_grad():
                yield
        finally:
            self._is_training = False
            self._datasets.close()

    # Evaluation

    def evaluate(self, checkpoint_path: PathLike | None = None, *, strict: bool | None = None) -> dict[str, Any]:
        """Score the weights of `checkpoint_path`, or those in memory. It takes no lock and writes nothing."""
        if not self.has_validation:
            raise self._config.place.error("there is no validation data. Set dataset.val, or pass eval_dataset.")
        found = self.metric_values
        with self._inferring("eval", counts=False):
            self.checkpoints.load_for_inference(checkpoint_path, strict)
            values = self._evaluator.evaluate(self._datasets.validation, {}, lambda: False)
        if self._is_training or self.checkpoints.memory != "new":
            self.metric_values = found
        return values

    def predict(
        self, dataset: Any, saving_fn: Callable[[Any, Any], Any], checkpoint_path: PathLike | None = None
    ) -> None:
        """Call `saving_fn(inputs, outputs)` for each batch of `dataset`. Each rank gets its own share."""
        with self._inferring("predict", counts=False):
            self.checkpoints.load_for_inference(checkpoint_path, None)
            self._evaluator.predict(self._datasets.feed(dataset, "val"), self.evaluation_step, saving_fn)

    def evaluation_step(self, data: Any) -> Any:
        """Compute one batch's outputs, in eval mode and without gradients. `predict` gets the model's own."""
        model = self._parallel.evaluation_model
        if self.mode == "predict":
            return self._forward.call(model, data, training=False)[0]
        return self._forward(model, data, training=False)

    def _run_evaluation(self, extra: Mapping[str, Any]) -> None:
        with self._inferring("eval", counts=True):
            self._evaluator.evaluate(self._datasets.validation, extra, lambda: self.interrupts.pending() is not None)

    @contextlib.contextmanager
    def _inferring(self, mode: str, *, counts: bool) -> Iterator[None]:
        found = self.mode, self.evaluation_counts
        self.mode, self.evaluation_counts = mode, counts
        if self._is_training:
            self.checkpoints.saver.wait_for_copy()
        try:
            with precision.kernels(self._settings):
                yield
        finally:
            self.mode, self.evaluation_counts = found
            if not self._is_training:
                self._datasets.close()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The run's precision, for code that calls the model outside a step."""
        return precision.autocast(self._settings, self.device)

    # Checkpoints and requests

    def save_checkpoint(self, name: str) -> str:
        """Save now, outside the loop, under a name that is never pruned. Returns the model file."""
        if self._is_training:
            raise EngineError("During training, call request_checkpoint(name): the loop saves when its window closes.")
        return self.checkpoints.save_now(name)

    def set_processor(self, processor: CheckpointProcessor) -> None:
        if not isinstance(processor, CheckpointProcessor):
            raise ConfigError(f"Expected an instance of a subclass of CheckpointProcessor, found {processor!r}.")
        self.checkpoints.processor = processor

    def request_evaluation(self, *, all_ranks: bool = False) -> None:
        """Evaluate when the window closes.

        Any request may come from one rank alone, and then acts on all a window later. With `all_ranks`
        you promise that every rank makes it at this iteration, and it is not delayed.
        """
        if not self.has_validation:
            raise ConfigError("An evaluation was requested, but there is no validation data.")
        self._requests.add("evaluation", None, all_ranks)

    def request_checkpoint(
        self, name: str | None = None, *, at_end: bool = False, all_ranks: bool = False, **options: Any
    ) -> None:
        """Save when the window closes, or with `at_end` when the run does. A `name` is never pruned.

        Checkpoints of one `series` compete for `keep` places (-1 for all), unless `permanent`: by their
        `score` and `rule` if they have one, else by age. Further options are `metric_key`, `filename` (a
        template), `save_dir`, `save_trainer_state` and `trainable_only`.
        """
        request = construct(
            SaveRequest, {"name": name, **map_leaves(_as_plain, options)}, ConfigPath(("request_checkpoint",))
        )
        self._requests.add("at_end" if at_end else "save", dataclasses.asdict(request), all_ranks)

    def request_stop(self, reason: str = "requested", *, by: Hook | None = None, all_ranks: bool = False) -> None:
        """End the run when the window closes. A resume goes on from there, unless the stop names its hook.

        A stop `by` a hook holds until that hook's settings change, or the run's limit is raised.
        """
        terms = {"by": None} if by is None else {"by": by.name, **self._state.stop_terms(by.name)}
        self._requests.add("stop", {"reason": reason, **terms}, all_ranks)

    # Hooks

    @property
    def hooks(self) -> list[Hook]:
        """In the order in which they are called."""
        return list(self._hooks.hooks)

    def register_hook(self, hook: Hook) -> None:
        self._hooks.add(hook)
        hook.after_init(self)
        if self._is_training:
            hook.before_run(self)

    def register_hook_from_cfg(self, hook_cfg: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> list[Hook]:
        hooks = [build_hook(spec) for spec in ([hook_cfg] if isinstance(hook_cfg, Mapping) else hook_cfg)]
        for hook in hooks:
            self.register_hook(hook)
        return hooks

    @overload
    def get_hook(self, kind: type[H]) -> list[H]: ...
    @overload
    def get_hook(self, kind: str) -> list[Hook]: ...
    def get_hook(self, kind: type[Hook] | str) -> list[Any]:
        """The hooks of a class, or of a name."""
        if isinstance(kind, str):
            return [hook for hook in self.hooks if kind in (hook.name, type(hook).__name__)]
        return [hook for hook in self.hooks if isinstance(hook, kind)]

    def invoke_hook(self, stage: str, *arguments: Any) -> None:
        """Call a stage on every hook. A stage of your own is called on the hooks that have it."""
        if stage in self._hooks.calls:
            self._hooks.invoke(stage, *arguments)
            return
        for hook in self.hooks:
            if hasattr(hook, stage):
                getattr(hook, stage)(self, *arguments)

    # What hooks read

    @property
    def model(self) -> nn.Module:
        """The model as a step calls it, so perhaps compiled or wrapped. See `unwrap_module`."""
        return self._parallel.model

    @staticmethod
    def unwrap_module(model: nn.Module) -> Any:
        """The module inside DDP and `torch.compile`."""
        return unwrap(model)

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: schedule.optimizer for name, schedule in self.optimization.schedules.items()}

    @property
    def optimizer(self) -> Any:
        """The only optimizer, or the first of several."""
        return self.optimization.first and self.optimization.first.optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self.optimization.first and self.optimization.first.scheduler

    @property
    def run_id(self) -> str | None:
        """The same across a run's resumes. Known on rank 0, from LoadCheckpointHook's `before_run` on."""
        return self.checkpoints.run_id

    @property
    def has_validation(self) -> bool:
        return self._datasets.has_validation

    @property
    def iters_per_epoch(self) -> int | None:
        """None for a stream, unless `train_iters_per_epoch` is set."""
        return min(filter(None, [self._datasets.train.length, self._settings.train_iters_per_epoch]), default=None)

    @property
    def max_iters(self) -> int | None:
        """The iterations that the run will have at most, if that is known."""
        length = self.iters_per_epoch if self.max_epochs else None
        by_epochs = None
        if length and self.max_epochs:
            by_epochs = self.iter - self.inner_iter + (self.max_epochs - self.epoch) * length
        return min(filter(None, [self.iter_limit, by_epochs]), default=None)

    @max_iters.setter
    def max_iters(self, limit: int | None) -> None:
        self.iter_limit = limit

    @property
    def stop_reason(self) -> str | None:
        """Why the run trains no further; None while it does."""
        if self._requests.stop is not None:
            return str(self._requests.stop["reason"])
        if self.max_epochs is not None and self.epoch >= self.max_epochs:
            return "max_epochs"
        return "max_iters" if self.iter_limit is not None and self.iter >= self.iter_limit else None

    @property
    def is_finished(self) -> bool:
        return self.stop_reason is not None


def _as_plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value
