"""The trainer's public interface. The work is done by the core, which `setup/core.py` builds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, overload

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
from .distributed.world import World
from .errors import ConfigError, EngineError
from .hooks import Hook
from .hooks.hook import STAGES
from .model import precision
from .optim.optimization import DEFAULT
from .redaction import hide
from .setup import preflight
from .setup.core import Core, Passed
from .setup.takeover import current_takeover
from .storage.location import Location
from .training.progress import HIDDEN, NO_BATCH
from .training.requests import RollbackRequest
from .training.session import TrainResult
from .training.start import StartOptions
from .trees import map_leaves
from .wrappers import unwrap

H = TypeVar("H", bound=Hook)
PathLike = str | os.PathLike[str]


class WindowState(NamedTuple):
    """How far the batches of one update have got.

    Attributes:
        size: The batches of a whole accumulation window. An epoch's last may get fewer.
        filled: The batches that it has, with the current one.
        closes: Whether the current batch is its last.
    """

    size: int
    filled: int
    closes: bool


def _view(path: str, doc: str, *, can_be_set: bool = False) -> Any:
    """A property of the trainer that is an attribute of an object in the core's state."""
    owner, _, name = f"_engine_core.state.{path}".rpartition(".")

    def set_value(trainer: EpochBasedTrainer, value: Any) -> None:
        if not can_be_set or "_engine_core" not in vars(trainer):
            when = " before the trainer is built" if can_be_set else ""
            raise AttributeError(f"trainer.{name} can't be set{when}. For a value of your own, choose another name.")
        setattr(attrgetter(owner)(trainer), name, value)

    return property(attrgetter(f"{owner}.{name}"), set_value, doc=doc)


@TRAINERS.register_module("trainer")
@TRAINERS.register_module()
class EpochBasedTrainer:
    """Trains a model by calling hooks in priority order. Arguments win over the config.

    A subclass may override `train_step` and `evaluation_step`. The counters start from 0, and advance after their
    stage's hooks.

    `model`, `train_dataset` and `eval_dataset` may be functions without arguments. They are called under the run's
    seed, once `device` and `world` are set. For data, a result of None means the config's. `optimizers` may be a
    function of the placed model and of `count_updates`, which returns the run's length in updates, or None.

    Args:
        model: The model to train. Without one, the config's `model` is built.
        cfg_file: A YAML or JSON config.
        cfg: A config as a mapping.
        frozen_models: Further models by name, such as a teacher, in place of the config's of those names.
        train_dataset: A dataset, a `DataLoader` or a stream, in place of the config's `dataset.train`.
        eval_dataset: The same for `dataset.val`, or a mapping of names to several.
        data_collator: Makes a batch of a list of samples. A mapping has one for `train` and one for `val`.
        samplers: A sampler for training, or a mapping with one for `train` and one for `val`.
        optimizers: `(optimizer, scheduler)`, or a mapping of names to such pairs.
        callbacks: Hook objects, in addition to the config's hooks.
        cfg_options: Changes to the config by dotted keys, such as `{"train.optimizer.lr": 0.1}`.
        cfg_modify_fn: Gets the config after those, and changes it or returns another.
        seed: In place of the config's `seed`.
        work_dir: In place of `train.work_dir`, the folder for checkpoints and logs.
        max_epochs: In place of `train.max_epochs`.
        device: By default this rank's GPU if there is one, else MPS, else the CPU.

    Attributes:
        keeps_modes: A subclass sets it to True in order to train a model in the modes that it comes in. Else a model
            in eval mode, and a pretrained part that is trained, are put in train mode.
        cfg: The merged config. Changing it after the trainer is built is an error.
        stored_cfg: The config as files and logs show it, without secrets.
        work_dir: The folder for checkpoints and logs.
        device: This rank's device.
        world: The ranks. It has `rank`, `size` and `is_main`. `gather(value)` returns every rank's value,
            `mean(tensor)` the mean over the ranks, and `on_each(function)` every rank's result. All ranks must call.
        log_buffer: `log_buffer.update({"name": value})` adds to the logged means. In an epoch's or an evaluation's
            stage, the values get a row of their own.

    Raises:
        ConfigError: The config or an argument is wrong. The message names the key.
    """

    keeps_modes = False
    device: torch.device
    world: World
    epoch: int = _view("progress.epoch", "The epochs that are done.", can_be_set=True)
    iter: int = _view("progress.iter", "The batches that are done in the run.", can_be_set=True)
    inner_iter: int = _view("progress.inner_iter", "The batches that are done in the epoch.", can_be_set=True)
    updates: int = _view("progress.updates", "The updates that are done. See `update`.", can_be_set=True)
    max_epochs: int | None = _view("progress.max_epochs", "The run's limit in epochs.", can_be_set=True)
    replaying: bool = _view("progress.replaying", "Whether a resume is calling `before_train_epoch` again.")
    train_outputs: Mapping[str, Any] = _view("batch.train_outputs", "What `train_step` has given.", can_be_set=True)
    mode: str = _view("scores.mode", "`train`, `eval` or `predict`.")
    evaluation_counts: bool = _view("scores.evaluation_counts", "False in a direct call of `evaluate`.")
    eval_sets: tuple[str, ...] = _view("scores.eval_sets", "The sets of the evaluation under way. A lone one is `''`.")
    eval_outputs: Mapping[str, Any] = _view("scores.eval_outputs", "What `evaluation_step` has given.", can_be_set=True)
    metric_values: dict[str, Any] = _view("scores.metric_values", "The last evaluation's result.", can_be_set=True)
    stop_reason: str | None = _view("stop_reason", "Why the run trains no further, or None while it does.")
    is_finished: bool = _view("is_finished", "Whether there is a `stop_reason`.")
    logger: logging.Logger = _view("records.logger", "Writes to the console and to `train.log`.")
    has_validation: bool = _view("feeds.has_validation", "Whether there is validation data.")
    iters_per_epoch: int | None = _view("feeds.epoch_length", "The batches of an epoch, or None if unknown.")
    optimizers: dict[str, torch.optim.Optimizer] = _view("optimization.optimizers", "The optimizers by name.")

    def __init_subclass__(cls, **options: Any) -> None:
        """The core goes by its own values, so a subclass that hid one would be ignored in silence."""
        super().__init_subclass__(**options)
        for name in _CORES_OWN:
            if getattr(cls, name) is not getattr(EpochBasedTrainer, name):
                raise ConfigError(
                    f"{cls.__name__} defines {name}, which the trainer keeps itself. Choose another name. "
                    "To set a limit use the config, and to end a run call request_stop."
                )

    def __setattr__(self, name: str, value: Any) -> None:
        """The arguments are used as the trainer is built. A subclass may keep one, but can't replace it."""
        if name in _ARGUMENTS and "_engine_core" in vars(self) and value is not getattr(self._engine_core.passed, name):
            raise AttributeError(
                f"Setting trainer.{name} would have no effect. Build a trainer with {name}=... instead."
            )
        super().__setattr__(name, value)

    @with_hints
    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module] | None = None,
        cfg_file: PathLike | None = None,
        *,
        cfg: Mapping[str, Any] | None = None,
        frozen_models: Mapping[str, nn.Module] | None = None,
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
        takeover = current_takeover()  # Set by `engine replay`.
        load, device = (load_config, device) if takeover is None else (takeover.load_config, takeover.device or device)
        config = load(cfg_file, cfg, cfg_options, cfg_modify_fn, arguments)
        self.cfg = config.cfg
        self.stored_cfg = config.stored  # As files and logs may show it: without secrets.
        self.work_dir = local_folder(config.settings.train.work_dir, "work_dir")

        has_own_step = type(self).train_step is not EpochBasedTrainer.train_step
        passed = Passed(
            model,
            frozen_models,
            train_dataset,
            eval_dataset,
            data_collator,
            samplers,
            optimizers,
            callbacks,
            has_own_step,
        )
        with rng.preserved():  # The run has streams of its own, and the caller's stay the caller's.
            # The one private attribute, under a name that no subclass has.
            core = self._engine_core = Core(self, config, passed, device)
            self.log_buffer = core.state.log_buffer
            core.hooks.invoke("_engine_attach")
            with precision.threads(core.plan):
                core.hooks.invoke("after_init")
            core.restorer.carryover.keep_streams()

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
        """Train to the run's limit. After a signal or `max_minutes`, this saves and then raises.

        Args:
            checkpoint_path: A checkpoint to start from. `best` and `latest` are those in `work_dir`.
            load_all_state: Whether to resume from it, or to start a new run from its weights.
            strict: Whether its keys must be exactly the model's. By default they must be for a resume.
            resume: Whether to continue the run in `work_dir` if that has a checkpoint. By default `train.resume`.
            fresh: Start anew in `work_dir`, and move the run that is there to `superseded/`.

        Returns:
            The last metrics, the best and the last checkpoint, and why the run has ended.

        Raises:
            ConfigError: The job can't run as it is.
            CheckpointError: The checkpoint is damaged or does not fit, or `work_dir` holds another run.
            SystemExit: SIGTERM, SIGUSR1 or `max_minutes` has stopped the run. Ctrl-C gives `KeyboardInterrupt`.
        """
        core = self._engine_core
        preflight.check_config_is_unchanged(core, self.cfg)
        preflight.check_can_train(core)
        options = StartOptions(_own(checkpoint_path, self.work_dir), load_all_state, strict, resume, fresh)
        takeover = current_takeover()
        if takeover is not None:
            takeover.train(self, options)
        describe = functools.partial(preflight.describe, core)
        return core.session.train(options, Location.parse(self.work_dir).local, describe)

    def train_step(self, model: nn.Module, inputs: Any) -> Any:
        """Compute one batch's outputs. An override may call `update` itself, once for each optimizer."""
        return self._engine_core.forward(model, inputs, training=True)

    def update(self, loss: torch.Tensor | None, name: str = DEFAULT, *, weight: Any = None) -> None:
        """Add the gradients of `loss` to the accumulation window, and step the optimizer if this batch closes it.

        Call it from a `train_step` of your own. It does the scaling, the backward pass, the clipping and the step.
        `trainer.updates` counts each call that steps. Under `max_updates`, all steps of one window count as one.

        Args:
            loss: A mean over the batch. None says that the batch trains nothing, which must then hold on all ranks.
            name: The optimizer that gets the gradients. Without a name, all do.
            weight: The count behind that mean, such as the batch's tokens. It weighs the batch against others.
        """
        self._engine_core.step.add_loss(loss, name, weight)

    # Evaluation

    def evaluate(
        self, checkpoint_path: PathLike | None = None, *, dataset: Any = None, strict: bool | None = None
    ) -> dict[str, Any]:
        """Score the validation data, or other data. It takes no lock and writes nothing.

        Args:
            checkpoint_path: The weights to score. By default those in memory. `best` and `latest` are this run's.
            dataset: Data to score whole instead: a key of the config's `dataset`, such as `test`, a dataset, a
                `DataLoader`, or a mapping of names to several.
            strict: Whether the checkpoint's keys must be exactly the model's.

        Returns:
            The metrics by name, on every rank.
        """
        dataset = None if isinstance(dataset, str) and dataset == "val" else dataset
        if dataset is None and not self.has_validation:
            raise self._engine_core.plan.place.error(
                "there is no validation data. Set dataset.val, or pass eval_dataset."
            )
        preflight.check_config_is_unchanged(self._engine_core, self.cfg)
        if dataset is None:
            preflight.check_metrics(self._engine_core)
        return self._engine_core.session.evaluate(_own(checkpoint_path, self.work_dir), strict, dataset)

    def predict(
        self, dataset: Any, saving_fn: Callable[[Any, Any], Any], checkpoint_path: PathLike | None = None
    ) -> None:
        """Call `saving_fn(inputs, outputs)` for each batch of `dataset`. Each rank gets its own share."""
        self._engine_core.session.predict(dataset, saving_fn, _own(checkpoint_path, self.work_dir))

    def evaluation_step(self, data: Any) -> Any:
        """Compute one batch's outputs, in eval mode and without gradients. `predict` gets the model's own."""
        forward, model = self._engine_core.evaluation_forward, self._engine_core.sums.evaluation_model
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
        return precision.autocast(self._engine_core.plan)

    # Logging

    def log_image(self, name: str, image: Any) -> None:
        """Show a tensor, an array, a PIL image or a figure at this step, in every logger that can. A batch is a grid.

        Only rank 0's calls count, and only during `train()`.
        """
        core = self._engine_core
        core.media.log("image", name, image, is_training=core.restorer.carryover.is_training)

    def log_text(self, name: str, text: str) -> None:
        """Show a text at this step, as `log_image` does an image."""
        core = self._engine_core
        core.media.log("text", name, text, is_training=core.restorer.carryover.is_training)

    # Checkpoints and requests

    def save_checkpoint(self, name: str) -> str:
        """Save now, outside the loop, under a name that is never pruned. Returns the model file."""
        if self._engine_core.restorer.carryover.is_training:
            raise EngineError("During training, call request_checkpoint(name): the loop saves when its window closes.")
        return self._engine_core.session.save(name, Location.parse(self.work_dir).local)

    def set_processor(self, processor: CheckpointProcessor) -> None:
        """Have checkpoints written and read by `processor` from now on."""
        if not isinstance(processor, CheckpointProcessor):
            raise ConfigError(f"Expected an instance of a subclass of CheckpointProcessor, found {processor!r}.")
        self._engine_core.checkpointer.processor = processor

    def request_evaluation(self, *, all_ranks: bool = False) -> None:
        """Evaluate when the accumulation window closes.

        Any request may come from one rank alone. It then acts on all ranks one window later, or at once with a global
        batch. With `all_ranks` you promise that every rank makes it at this iteration, and it is not delayed.
        """
        if not (self.has_validation or self._engine_core.hooks.shows_samples()):
            raise ConfigError("An evaluation was requested, but there is no validation data.")
        self._engine_core.state.requests.add("evaluation", None, all_ranks)

    def request_checkpoint(
        self, name: str | None = None, *, at_end: bool = False, all_ranks: bool = False, **options: Any
    ) -> None:
        """Save when the accumulation window closes.

        Args:
            name: The checkpoint's name. One with a name is never deleted.
            at_end: Save when the run ends instead.
            all_ranks: See `request_evaluation`.
            options: `series` names a group of checkpoints, of which `keep` are kept (-1 for all): the newest, or with
                `score` and `rule` the best. `permanent` keeps this one for good. `metric_key`, `filename`, `save_dir`,
                `save_trainer_state` and `trainable_only` are as in the save hooks.
        """
        if options.get("trainable_only") is None:
            options["trainable_only"] = self._engine_core.state.modules.has_adapter
        request = construct(
            SaveRequest, {"name": name, **map_leaves(_as_plain, options)}, ConfigPath(("request_checkpoint",))
        )
        self._engine_core.state.requests.add("at_end" if at_end else "save", dataclasses.asdict(request), all_ranks)

    def request_rollback(self, checkpoint: PathLike, *, all_ranks: bool = False) -> None:
        """Go back to `checkpoint` when the window closes, as `train(checkpoint)` in a new process would.

        A bare name, such as `latest`, `best` or `epoch_2`, means one of this run's. What came after it moves to
        `superseded/` at once. Hooks get their saved state back, but no second `before_run`.
        """
        if not isinstance(checkpoint, (str, os.PathLike)):
            raise ConfigError(f"request_rollback takes a checkpoint's name or path, found {checkpoint!r}.")
        self._engine_core.restorer.request_rollback(RollbackRequest(os.fspath(checkpoint)), all_ranks)

    def request_stop(self, reason: str = "requested", *, by: Hook | None = None, all_ranks: bool = False) -> None:
        """End the run when the window closes. A resume goes on from there, unless the stop names its hook.

        A stop `by` a hook holds until that hook's settings change, or the run's limit is raised.
        """
        terms = {"by": None} if by is None else self._engine_core.state.settings.stop_terms(by)
        self._engine_core.state.requests.add("stop", {"reason": hide(str(reason)), **terms}, all_ranks)

    # Hooks

    @property
    def hooks(self) -> list[Hook]:
        """The hooks, in the order in which they are called."""
        return list(self._engine_core.hooks.hooks)

    def register_hook(self, hook: Hook) -> None:
        """Add a hook, and call its `after_init`. During training its `before_run` is called too."""
        self._engine_core.hooks.add(hook)
        hook._engine_attach(self)
        hook.after_init(self)
        if self._engine_core.restorer.carryover.is_training:
            hook.before_run(self)

    def register_hook_from_cfg(self, hook_cfg: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> list[Hook]:
        """Build hooks from one config section or several, register them, and return them."""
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
        hooks = self._engine_core.hooks
        if stage not in STAGES:  # A hook may have gained it since the last call.
            hooks.refresh()
        hooks.invoke(stage, *arguments)

    # What hooks read

    @property
    def model(self) -> nn.Module:
        """The model as a step calls it, so perhaps compiled or wrapped. See `unwrap_module`."""
        return self._engine_core.sums.model

    @property
    def frozen_models(self) -> Mapping[str, nn.Module]:
        """The frozen models by name: on the device, sharded under FSDP, in eval mode, and never trained or saved."""
        return MappingProxyType({name: each.compiled for name, each in self._engine_core.state.modules.frozen.items()})

    @staticmethod
    def unwrap_module(model: nn.Module) -> Any:
        """The module inside DDP and `torch.compile`."""
        return unwrap(model)

    @property
    def optimizer(self) -> Any:
        """The only optimizer, or the first of several."""
        first = self._engine_core.state.optimization.first
        return first and first.optimizer

    @property
    def update_window(self) -> WindowState:
        """The accumulation window of the current batch, from its `train_step` to its `after_train_iter`."""
        optimization = self._engine_core.state.optimization
        return WindowState(optimization.cumulative_iters, optimization.window.filled, optimization.window.closes)

    @property
    def stepping_optimizers(self) -> list[Any]:
        """In the three stages of an update, the optimizers that make it. There are several if they share a loss."""
        return [each.optimizer for each in self._engine_core.state.optimization.stepping.members]

    @property
    def lr_scheduler(self) -> Any:
        """The scheduler of `optimizer`, or None."""
        first = self._engine_core.state.optimization.first
        return first and first.scheduler

    @property
    def run_id(self) -> str | None:
        """The same across a run's resumes. Known on rank 0, from LoadCheckpointHook's `before_run` on."""
        return self._engine_core.checkpointer.run_id

    @property
    def data_batch(self) -> Any:
        """The current batch, on the device. A hook may replace it.

        With a global batch, only `before_micro_batch` and `after_micro_batch` have one.
        """
        batch = self._engine_core.state.batch.data_batch
        if batch is HIDDEN:
            raise ConfigError(NO_BATCH)
        return batch

    @data_batch.setter
    def data_batch(self, batch: Any) -> None:
        self._engine_core.state.batch.data_batch = batch

    @property
    def max_iters(self) -> int | None:
        """The iterations that the run will have, if that is known. Under `max_updates`, a skipped update adds more."""
        return self._engine_core.state.length.last_iter()

    @max_iters.setter
    def max_iters(self, limit: int | None) -> None:
        self._engine_core.state.progress.max_iters = limit

    @property
    def max_updates(self) -> int | None:
        """The run's limit in updates. It can be changed only in a run whose config has one."""
        return self._engine_core.state.progress.max_updates

    @max_updates.setter
    def max_updates(self, limit: int | None) -> None:
        if self._engine_core.plan.train.max_updates is None:
            raise ConfigError(
                "This run does not count updates, so its hooks don't. Set train.max_updates in the config."
            )
        self._engine_core.state.progress.max_updates = limit


_ARGUMENTS = ("train_dataset", "eval_dataset", "data_collator", "samplers")
_CORES_OWN = (
    *("epoch", "iter", "inner_iter", "updates", "max_epochs", "max_iters", "max_updates", "stop_reason", "is_finished"),
    *(
        "data_batch",
        "train_outputs",
        "eval_outputs",
        "metric_values",
        "mode",
        "evaluation_counts",
        "replaying",
        "logger",
    ),
)


def _own(checkpoint: PathLike | None, work_dir: str) -> PathLike | None:
    """The two names that every run has mean the run's own. A file of such a name is `./best`."""
    return os.path.join(work_dir, checkpoint) if checkpoint in ("best", "latest") else checkpoint


def _as_plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value
