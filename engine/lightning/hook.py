"""Calls a LightningModule's hooks from this trainer's stages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import ConfigError
from ..hooks import Hook, Priority
from ..trainer import EpochBasedTrainer
from .job import has_global_batch, is_sharded, overrides
from .logs import Logs
from .manual import ManualOptimization, with_gradients
from .optimizers import SchedulerConfig
from .view import TrainerView

if TYPE_CHECKING:
    from .trainer import LightningTrainer


class LightningHook(Hook):
    """Calls the module's hooks where Lightning does, and steps its schedulers by Lightning's rules.

    With a global batch, Lightning's batch is the whole one, and `training_step` comes for each of its micro-batches.
    """

    PRIORITY = Priority.ABOVE_NORMAL + 5  # After the update, and before all that read the metrics.

    def __init__(self, trainer: LightningTrainer) -> None:
        self.view = TrainerView(trainer, self)
        self.logs = Logs(trainer)
        self.manual = ManualOptimization(trainer, self)
        self.schedules: list[SchedulerConfig] = []
        self.loaders: dict[str, Any] = {}  # By split.
        self.count_updates: Callable[[], int | None] | None = None
        self.stated_window: int | None = None  # What the module was told before the hooks were built.
        self.phase = "validation"  # What an evaluation is at present.
        self.is_fitting = False
        self.is_scoring = False
        self.extra_steps = 0  # By which Lightning's `global_step` exceeds `updates`.
        self._trainer = trainer
        self._steps = 0  # What `global_step` is to be, inside an iteration.
        self._losses = 0  # In the open window.
        self._plateau_step: int | None = None  # The batches of the epoch at an update that plateaus have yet to see.
        self._is_settled = True
        self._scores: dict[str, Any] = {}  # Of the evaluation under way.
        self._batch: Any = None
        self._result: list[Any] | None = None  # Of the current validation batch, once it has one.
        self._batch_index = self._loader_index = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "logs": self.logs.state_dict(),
            "gradients": self.manual.kept,
            "extra_steps": self.extra_steps,
            "plateau_step": self._plateau_step,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logs.load_state_dict(state_dict["logs"])
        self.manual.kept = dict(state_dict["gradients"])
        self.extra_steps = state_dict["extra_steps"]
        self._plateau_step = state_dict["plateau_step"]

    @property
    def _module(self) -> Any:
        return self._trainer.module

    def _transferred(self, batch: Any, loader_index: int = 0) -> Any:
        owners = (self._trainer.datamodule, self._module)
        owner = next((each for each in owners if each is not None and overrides(each, "on_after_batch_transfer")), None)
        return batch if owner is None else owner.on_after_batch_transfer(batch, loader_index)

    def _call_between_batches(self, phase: str, *names: str) -> None:
        for name in names:
            if overrides(self._module, name):
                with self.logs.between_batches(phase):
                    getattr(self._module, name)()

    # Training

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Call the module's hooks of a start, and refuse a change that no resume could follow."""
        self.is_fitting = True
        if self.stated_window not in (None, trainer.update_window.size):
            raise ConfigError(
                f"The module has read accumulate_grad_batches as {self.stated_window}, and a hook has made it "
                f"{trainer.update_window.size}. Set it as cumulative_iters in train.optimizer.options."
            )
        known = set(self._module.state_dict())
        self._call_between_batches("train", "on_fit_start", "on_train_start")
        for key in (key for key in self._module.state_dict() if key not in known):
            raise ConfigError(
                f"on_fit_start or on_train_start has added {key} to the module, so no resume could load its "
                "checkpoints. Build it in __init__ or configure_model, and only fill it there."
            )

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        self._call_between_batches("train", "on_train_end", "on_fit_end")
        self.is_fitting = False

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self.is_fitting = self.is_scoring = False
        self.logs.abandon()
        if self._trainer.datamodule is not None:
            self._trainer.datamodule.on_exception(error)

    def before_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        self._call_between_batches("train", "on_train_epoch_start")

    def after_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        self._step_due_plateaus()
        means = self.logs.close("train")
        self._call_between_batches("train", "on_train_epoch_end")
        means |= self.logs.close("train")
        self.logs.reset_metrics("train")
        trainer.log_buffer.update(means)
        self._step_schedulers("epoch", trainer.epoch + 1, plateaus=True)

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self._step_due_plateaus()
        self._steps, self._is_settled = self.view.global_step, False
        if has_global_batch(self._trainer):
            self._batch = _NoBatch()
        else:
            self._batch = trainer.data_batch = self._transferred(trainer.data_batch)
            self.logs.open("train", self._batch)
        with self.logs.in_iteration():
            if self._module.on_train_batch_start(self._batch, trainer.inner_iter) == -1:
                raise ConfigError("on_train_batch_start has returned -1. To end an epoch, set train_iters_per_epoch.")

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        if has_global_batch(self._trainer):
            trainer.data_batch = self._transferred(trainer.data_batch)
            self.logs.open("train", trainer.data_batch)

    def after_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        module, loss = self._module, trainer.train_outputs.get("loss")
        if module.automatic_optimization and trainer.update_window.filled == 1:
            self._losses = 0
            if not has_global_batch(self._trainer):
                module.on_before_zero_grad(trainer.optimizer)
        if module.automatic_optimization and loss is not None:
            self._losses += 1
            if overrides(module, "on_before_backward"):
                module.on_before_backward(loss / trainer.update_window.size)
        if has_global_batch(self._trainer):
            self.logs.finish()

    def before_grad_clip(self, trainer: EpochBasedTrainer) -> None:
        """In Lightning each loss is divided by the size of a whole window, also in one that gets fewer."""
        module, size = self._module, trainer.update_window.size
        [optimizer] = trainer.stepping_optimizers
        if has_global_batch(self._trainer):
            self._settle()
        elif module.automatic_optimization and self._losses < size:
            for parameter in with_gradients(optimizer):
                parameter.grad.mul_(self._losses / size)
        with self.logs.in_iteration():
            if module.automatic_optimization and has_global_batch(trainer):
                module.on_before_zero_grad(optimizer)  # Once for each update, and not for each micro-batch.
            if module.automatic_optimization and overrides(module, "on_after_backward"):
                if size > 1:
                    raise ConfigError("on_after_backward can't go with cumulative_iters. Use on_before_optimizer_step.")
                module.on_after_backward()
            self.manual.clip_as_asked(optimizer)
            module.on_before_optimizer_step(optimizer)
            if module.automatic_optimization and overrides(module, "configure_gradient_clipping"):
                module.configure_gradient_clipping(optimizer, gradient_clip_val=None, gradient_clip_algorithm=None)

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Takes the place of the module's `clip_gradients`."""
        algorithm = str(getattr(gradient_clip_algorithm, "value", gradient_clip_algorithm) or "norm").lower()
        if algorithm not in ("norm", "value"):
            raise ConfigError(f"gradient_clip_algorithm must be norm or value, found {gradient_clip_algorithm!r}.")
        if is_sharded(self._module):
            raise ConfigError("clip_gradients can't go with FSDP. Set grad_clip in train.optimizer.options.")
        if gradient_clip_val:
            self.manual.clip(optimizer, gradient_clip_val, algorithm)

    def after_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        """Lightning counts each optimizer's step, where `max_updates` counts a window's as one."""
        if not self._module.automatic_optimization:
            self._steps += 1
            self.extra_steps = self._steps - trainer.updates

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """The schedulers come first, since a skipped iteration ends where a hook asks for its outputs."""
        module, batch, self._batch = self._module, self._batch, None
        try:
            if has_global_batch(self._trainer):
                self._settle()
                self.manual.step_schedulers_as_asked()
            if module.automatic_optimization:
                self._advance(trainer)
            if overrides(module, "on_train_batch_end"):
                outputs = {key: trainer.train_outputs[key] for key in trainer.train_outputs if key != "loss_weight"}
                if module.automatic_optimization and "loss" in outputs:
                    outputs["loss"] = outputs["loss"].detach() / trainer.update_window.size
                with self.logs.in_iteration():
                    module.on_train_batch_end(outputs, batch, trainer.inner_iter)
        finally:
            if not has_global_batch(self._trainer):
                self.logs.finish()
        if not has_global_batch(self._trainer):
            self._settle()

    def _settle(self) -> None:
        """Once in an iteration, as soon as all its batches are done."""
        if not self._is_settled:
            self._is_settled = True
            self.logs.settle("train")

    def _advance(self, trainer: EpochBasedTrainer) -> None:
        """A window counts as a step also if it has made no update."""
        if trainer.update_window.closes:
            self.extra_steps = self._steps + 1 - trainer.updates
            self._step_schedulers("step", trainer.inner_iter + 1, plateaus=False)
            self._plateau_step = trainer.inner_iter + 1
        if self.end_of_epoch(trainer):
            self._step_schedulers("epoch", trainer.epoch + 1, plateaus=False)

    def _step_due_plateaus(self) -> None:
        """They wait for the evaluation that may follow an update."""
        count, self._plateau_step = self._plateau_step, None
        if count is not None:
            self._step_schedulers("step", count, plateaus=True)

    def _step_schedulers(self, interval: str, count: int, *, plateaus: bool) -> None:
        for each in self.schedules if self._module.automatic_optimization else ():
            if each.interval != interval or each.reduce_on_plateau != plateaus or count % each.frequency:
                continue
            value = self.logs.latest.get(each.monitor or "") if plateaus else None
            if plateaus and value is None and each.strict:
                names = ", ".join(self.logs.latest) or "nothing"
                raise ConfigError(f"The scheduler monitors {each.monitor!r}, but the module has logged {names}.")
            if not plateaus or value is not None:
                self._module.lr_scheduler_step(each.scheduler, value)

    # Evaluation

    @contextlib.contextmanager
    def scoring(self, phase: str) -> Iterator[None]:
        """Around a direct call, whose scores no scheduler is to see."""
        found, latest = self.phase, dict(self.logs.latest)
        self.phase = phase
        self._batch_index = 0
        try:
            yield
        finally:
            self.phase, self.is_scoring = found, False
            self.logs.latest = latest

    def before_val(self, trainer: EpochBasedTrainer) -> None:
        self.is_scoring = True
        self._loader_index = 0
        self._scores = {}
        self.logs.begin_evaluation()
        if trainer.evaluation_counts:
            self.manual.kept = {}  # Lightning clears the gradients here.
        self._call_between_batches("val", f"on_{self.phase}_start", f"on_{self.phase}_epoch_start")

    def before_val_epoch(self, trainer: EpochBasedTrainer) -> None:
        self._batch_index = trainer.world.rank if has_global_batch(self._trainer) else 0

    def _position(self) -> tuple[int, ...]:
        """The batch's index, and its loader's if there are several."""
        return (self._batch_index, self._loader_index) if len(self._trainer.eval_sets) > 1 else (self._batch_index,)

    def before_val_iter(self, trainer: EpochBasedTrainer) -> None:
        self._batch = trainer.data_batch = self._transferred(trainer.data_batch, self._loader_index)
        self._result = []
        self.logs.open("val", self._batch, *self._position()[1:])
        getattr(self._module, f"on_{self.phase}_batch_start")(self._batch, *self._position())

    def score(self, step: Callable[..., Any], batch: Any) -> Any:
        """A rank that has run out may be given another's batch, for the ranks to stay in step. That leaves no log."""
        if self._result is None:
            with self.logs.unrecorded("val", batch):
                return step(self._transferred(batch, self._loader_index), *self._position())
        self._result = self._result or [step(batch, *self._position())]
        return self._result[0]

    def after_val_iter(self, trainer: EpochBasedTrainer) -> None:
        [result], self._result = self._result or [None], None
        getattr(self._module, f"on_{self.phase}_batch_end")(result, self._batch, *self._position())
        self.logs.finish()
        self._batch = None
        self._batch_index += trainer.world.size if has_global_batch(self._trainer) else 1

    def after_val_epoch(self, trainer: EpochBasedTrainer) -> None:
        self.logs.settle("val")
        self._scores |= self.logs.close("val")
        self._loader_index += 1

    def after_val(self, trainer: EpochBasedTrainer) -> None:
        names = f"on_{self.phase}_epoch_end", f"on_{self.phase}_end"
        has_any = any(overrides(self._module, name) for name in names)
        with trainer.scored_weights() if has_any else contextlib.nullcontext():
            self._call_between_batches("val", names[0])
            self._scores |= self.logs.close("val")
            self._call_between_batches("val", names[1])
        self.logs.reset_metrics("val")
        trainer.metric_values = trainer.metric_values | {name: float(each) for name, each in self._scores.items()}
        self.is_scoring = False

    def predict(self, step: Callable[..., Any], batch: Any) -> Any:
        """A prediction has no stages. Its first batch comes after the checkpoint is loaded, and so begins it."""
        module, index = self._module, self._batch_index
        if not self.is_scoring:
            self.is_scoring = True
            module.on_predict_start()
            module.on_predict_epoch_start()
        batch = self._transferred(batch)
        module.on_predict_batch_start(batch, index)
        result = step(batch, index)
        module.on_predict_batch_end(result, batch, index)
        self._batch_index += 1
        return result

    def end_prediction(self) -> None:
        with self._trainer.scored_weights():
            self._module.on_predict_epoch_end()
            self._module.on_predict_end()


class StateHook(Hook):
    """Has checkpoints hold an object's `state_dict`, under the name that it has in Lightning's own."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name = name
        self._owner = owner

    def state_dict(self) -> dict[str, Any]:
        return dict(self._owner.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._owner.load_state_dict(state_dict)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """Does nothing. The trainer takes back a dropped window's changes only in hooks that have such a stage."""


class _NoBatch:
    """What `on_train_batch_start` and `on_train_batch_end` get of a global batch, which no rank has whole."""

    def __getattr__(self, name: Any) -> NoReturn:
        if str(name).startswith("__"):
            raise AttributeError(name)
        raise ConfigError(
            "With a global batch, on_train_batch_start and on_train_batch_end come once for each update, and without "
            "the batch. Use it in training_step or in on_after_batch_transfer."
        )

    __getitem__ = __getattr__

    def __len__(self) -> NoReturn:
        self.__getattr__("len")
