"""The trainer's public interface. The work is done by the core, which `setup/assembly.py` builds."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import nn

from . import rng
from .builder import TRAINERS, build_hook
from .builder.build import construct
from .checkpoint.history.request import SaveRequest, local_folder
from .checkpoint.processor import CheckpointProcessor
from .config.loading import load_config
from .config.other_names import with_hints
from .config.paths import ConfigPath
from .config.tree import Config
from .errors import ConfigError, EngineError
from .hooks import Hook
from .optim.optimization import DEFAULT
from .reporting.stopwatch import Stopwatch
from .run.result import TrainResult
from .setup.assembly import Assembly, Passed
from .storage.location import Location
from .training.attributes import HiddenBatch, expose
from .training.hook_runner import HookRunner
from .training.requests import RollbackRequest
from .training.start import StartOptions
from .trees import map_leaves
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

    # The fields of the core's records: see `training/attributes.py`.
    epoch: int
    iter: int
    inner_iter: int
    updates: int
    max_epochs: int | None
    max_updates: int | None = None  # A limit only in a run whose config has one.
    mode: str
    replaying: bool
    evaluation_counts: bool
    data_batch: Any = HiddenBatch()
    train_outputs: Mapping[str, Any]
    eval_outputs: Mapping[str, Any]
    metric_values: dict[str, Any]
    logger: logging.Logger

    @with_hints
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
        config = load_config(cfg_file, cfg, cfg_options, cfg_modify_fn, arguments)
        self.cfg = config.cfg
        self.stored_cfg = config.stored  # As files and logs may show it: without secrets.
        self.work_dir = local_folder(config.settings.train.work_dir, "work_dir")

        has_own_step = type(self).train_step is not EpochBasedTrainer.train_step
        passed = Passed(
            model, train_dataset, eval_dataset, data_collator, samplers, optimizers, callbacks, device, has_own_step
        )
        stopwatch = Stopwatch()
        # The one private attribute, under a name that no subclass has.
        core = self._engine_core = Assembly(config, passed, HookRunner(self, stopwatch), stopwatch)
        self.device, self.world, self.log_buffer = core.device, core.world, core.log_buffer
        records = [core.progress, core.batch, core.scores, core.replay, core.voice, core.averages]
        expose(self, *records, *([core.update_limit] if config.settings.train.max_updates else []))
        for hook in core.hooks.hooks:
            hook._engine_attach(self)
        with core.precision.threads():
            core.hooks.invoke("after_init")
        core.memory.keep_streams()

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
        self._engine_core.check_can_train()
        if self.max_updates != self._engine_core.length.max_updates:
            self.logger.warning("trainer.max_updates is no limit unless the config has one. Set train.max_updates.")
        options = StartOptions(checkpoint_path, load_all_state, strict, resume, fresh)
        return self._engine_core.calls.train(options, Location.parse(self.work_dir).local)

    def train_step(self, model: nn.Module, inputs: Any) -> Any:
        """Compute one batch's outputs. An override may call `update` itself, once for each optimizer."""
        return self._engine_core.forward(model, inputs, training=True)

    def update(self, loss: torch.Tensor, name: str = DEFAULT, *, weight: Any = None) -> None:
        """Add the gradients of `loss` to the window, for the optimizer `name` alone, and step when it closes.

        Without a name, it is for all optimizers. `weight`, such as a count of tokens, is this batch's share in the
        window's mean.
        """
        self._engine_core.step.add_loss(loss, name, weight)

    # Evaluation

    def evaluate(self, checkpoint_path: PathLike | None = None, *, strict: bool | None = None) -> dict[str, Any]:
        """Score the weights of `checkpoint_path`, or those in memory. It takes no lock and writes nothing."""
        if not self.has_validation:
            place = self._engine_core.config.place
            raise place.error("there is no validation data. Set dataset.val, or pass eval_dataset.")
        return self._engine_core.calls.evaluate(checkpoint_path, strict)

    def predict(
        self, dataset: Any, saving_fn: Callable[[Any, Any], Any], checkpoint_path: PathLike | None = None
    ) -> None:
        """Call `saving_fn(inputs, outputs)` for each batch of `dataset`. Each rank gets its own share."""
        self._engine_core.calls.predict(dataset, saving_fn, checkpoint_path)

    def evaluation_step(self, data: Any) -> Any:
        """Compute one batch's outputs, in eval mode and without gradients. `predict` gets the model's own."""
        forward, model = self._engine_core.forward, self._engine_core.parallel.evaluation_model
        if self.mode == "predict":
            return forward.call(model, data, training=False)[0]
        return forward(model, data, training=False)

    @contextlib.contextmanager
    def scored_weights(self) -> Iterator[Any]:
        """Gives the plain model as an evaluation has it: averaged or schedule-free, in eval mode, without gradients.

        Afterwards the weights, the modes and the random streams are as they were.
        """
        core = self._engine_core
        core.saves.wait_for_copy()
        with rng.preserved(), core.evaluator.with_scored_weights():
            yield unwrap(self.model)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The run's precision, for code that calls the model outside a step."""
        return self._engine_core.precision.autocast()

    # Logging

    def log_image(self, name: str, image: Any) -> None:
        """Show a tensor, an array, a PIL image or a figure at this step, in every logger that can. A batch is a grid.

        Only rank 0's calls count, and only during `train()`.
        """
        core = self._engine_core
        core.media.log("image", name, image, is_training=core.calls.is_training)

    def log_text(self, name: str, text: str) -> None:
        """Show a text at this step, as `log_image` does an image."""
        core = self._engine_core
        core.media.log("text", name, text, is_training=core.calls.is_training)

    # Checkpoints and requests

    def save_checkpoint(self, name: str) -> str:
        """Save now, outside the loop, under a name that is never pruned. Returns the model file."""
        if self._engine_core.calls.is_training:
            raise EngineError("During training, call request_checkpoint(name): the loop saves when its window closes.")
        return self._engine_core.calls.save(name, Location.parse(self.work_dir).local)

    def set_processor(self, processor: CheckpointProcessor) -> None:
        if not isinstance(processor, CheckpointProcessor):
            raise ConfigError(f"Expected an instance of a subclass of CheckpointProcessor, found {processor!r}.")
        self._engine_core.checkpointer.processor = processor

    def request_evaluation(self, *, all_ranks: bool = False) -> None:
        """Evaluate when the window closes.

        Any request may come from one rank alone, and then acts on all a window later, or at once under a global
        batch. With `all_ranks` you promise that every rank makes it at this iteration, and it is not delayed.
        """
        if not self.has_validation:
            raise ConfigError("An evaluation was requested, but there is no validation data.")
        self._engine_core.requests.add("evaluation", None, all_ranks)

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
        self._engine_core.requests.add("at_end" if at_end else "save", dataclasses.asdict(request), all_ranks)

    def request_rollback(self, checkpoint: PathLike, *, all_ranks: bool = False) -> None:
        """Go back to `checkpoint` when the window closes, as `train(checkpoint)` in a new process would.

        A bare name, such as `latest`, `best` or `epoch_2`, means one of this run's. What came after it moves to
        `superseded/` at once. Hooks get their saved state back, but no second `before_run`.
        """
        if not isinstance(checkpoint, (str, os.PathLike)):
            raise ConfigError(f"request_rollback takes a checkpoint's name or path, found {checkpoint!r}.")
        self._engine_core.rollbacks.request(RollbackRequest(os.fspath(checkpoint)), all_ranks)

    def request_stop(self, reason: str = "requested", *, by: Hook | None = None, all_ranks: bool = False) -> None:
        """End the run when the window closes. A resume goes on from there, unless the stop names its hook.

        A stop `by` a hook holds until that hook's settings change, or the run's limit is raised.
        """
        terms = {"by": None} if by is None else self._engine_core.settings.stop_terms(by)
        self._engine_core.requests.add("stop", {"reason": reason, **terms}, all_ranks)

    # Hooks

    @property
    def hooks(self) -> list[Hook]:
        """In the order in which they are called."""
        return list(self._engine_core.hooks.hooks)

    def register_hook(self, hook: Hook) -> None:
        self._engine_core.hooks.add(hook)
        hook._engine_attach(self)
        hook.after_init(self)
        if self._engine_core.calls.is_training:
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
        self._engine_core.hooks.invoke_any(stage, *arguments)

    # What hooks read

    @property
    def model(self) -> nn.Module:
        """The model as a step calls it, so perhaps compiled or wrapped. See `unwrap_module`."""
        return self._engine_core.parallel.model

    @staticmethod
    def unwrap_module(model: nn.Module) -> Any:
        """The module inside DDP and `torch.compile`."""
        return unwrap(model)

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return self._engine_core.optimization.optimizers

    @property
    def optimizer(self) -> Any:
        """The only optimizer, or the first of several."""
        first = self._engine_core.optimization.first
        return first and first.optimizer

    @property
    def lr_scheduler(self) -> Any:
        first = self._engine_core.optimization.first
        return first and first.scheduler

    @property
    def run_id(self) -> str | None:
        """The same across a run's resumes. Known on rank 0, from LoadCheckpointHook's `before_run` on."""
        return self._engine_core.checkpointer.run_id

    @property
    def has_validation(self) -> bool:
        return self._engine_core.feeds.has_validation

    @property
    def iters_per_epoch(self) -> int | None:
        """None for a stream, unless `train_iters_per_epoch` is set."""
        return self._engine_core.feeds.epoch_length

    @property
    def max_iters(self) -> int | None:
        """The iterations that the run will have, if that is known. Under `max_updates`, a skipped update adds more."""
        return self._engine_core.length.last_iter()

    @max_iters.setter
    def max_iters(self, limit: int | None) -> None:
        self._engine_core.progress.iter_limit = limit

    @property
    def stop_reason(self) -> str | None:
        """Why the run trains no further; None while it does."""
        stop = self._engine_core.requests.stop
        return self._engine_core.length.reached() if stop is None else str(stop["reason"])

    @property
    def is_finished(self) -> bool:
        return self.stop_reason is not None


def _as_plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value
