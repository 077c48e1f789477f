"""The base class of hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..errors import ConfigError
from .core import core_of
from .priority import Priority, as_number
from .traits import Traits

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

# The public stages, in the order in which they come. The groups decide whose state a savepoint holds.
MICRO_BATCH_STAGES = ("before_micro_batch", "after_micro_batch")
ITERATION_STAGES = ("before_train_iter", "after_train_iter")
UPDATE_STAGES = ("before_grad_clip", "before_optimizer_step", "after_optimizer_step")
PASS_STAGES = ("before_val", "before_val_epoch", "before_val_iter", "after_val_iter", "after_val_epoch")
EVALUATION_STAGES = (*PASS_STAGES, "after_val")
STAGES = (
    *("after_init", "before_run", "before_train_epoch", "before_train_iter", *MICRO_BATCH_STAGES),
    *(*UPDATE_STAGES, "after_train_iter", *EVALUATION_STAGES),
    *("after_train_epoch", "after_save", "after_run", "on_exception"),
)


class Hook:
    """Override the stages that you need. They are called in this order::

        before_run
        for each epoch:
            before_train_epoch
            for each batch:
                before_train_iter
                for each micro-batch:   # One, unless the run has a global batch
                    before_micro_batch, train_step, after_micro_batch
                after_train_iter        # OptimizerHook: before_grad_clip, before_optimizer_step, after_optimizer_step
                if the accumulation window is closed:
                    the evaluation, saves, rollback and stop that were requested
            after_train_epoch
        after_run                       # or on_exception

    An evaluation is::

        before_val
        for each validation set:
            before_val_epoch
            for each batch: before_val_iter, evaluation_step, after_val_iter
            after_val_epoch
        after_val

    The attributes that training changes are saved and restored. `_not_saved` names those that are not to be, and
    `_should_save = False` leaves out all. A hook that has its own `state_dict` and `load_state_dict` goes by those.
    """

    PRIORITY: int = Priority.NORMAL
    _should_save = True
    _idle_stages: tuple[str, ...] = ()  # Stages that a built-in hook has no use for in this run.

    @property
    def priority(self) -> int:
        """Hooks with a lower number are called first. It can be set to a number, or to the name of a `Priority`."""
        return as_number(self.PRIORITY)

    @priority.setter
    def priority(self, value: int | str) -> None:
        self.PRIORITY = as_number(value)

    @property
    def name(self) -> str:
        """By default the class's name, plus the metric that the hook watches."""
        metric = getattr(self, "metric_key", None)
        return vars(self).get("_given_name") or type(self).__name__ + (f"/{metric}" if metric else "")

    @name.setter
    def name(self, value: str) -> None:
        if not isinstance(value, str) or not value:
            raise ConfigError(f"A hook's name must be text, found {value!r}.")
        self._given_name = value

    def _engine_has_own_name(self) -> bool:
        return "_given_name" in vars(self)

    def _engine_traits(self) -> Traits:
        """A save hook of the user's states its folder in an attribute. Built-in hooks override this."""
        folder = getattr(self, "save_dir", None)
        return Traits(folder if isinstance(folder, str) else None, bool(getattr(self, "trainable_only", False)))

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        """What a built-in hook does before `after_init`, which a subclass may override without calling it."""

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        """For a built-in hook that writes somewhere: the run has gone back, and its records may have moved."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint is to hold of this hook: numbers, text, tensors, arrays, and containers of those."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. It may be called more than once in a resume."""

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        """Once the hook is registered with a trainer that is built."""

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """On a resume, hooks after LoadCheckpointHook see the weights and the counters."""

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        """The run is over and its checkpoints are durable. A signal or an error calls `on_exception` instead."""

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        """Before each `train_step`, with its `data_batch`. With a global batch, on the rank that computes it."""

    def after_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        """After each `train_step`, with its `train_outputs`. A change to their loss is trained."""

    def before_grad_clip(self, trainer: EpochBasedTrainer) -> None:
        """The gradients of `trainer.stepping_optimizers` are averaged and unscaled, and not yet clipped."""

    def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        """The gradients are final: averaged, unscaled and clipped."""

    def after_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        """The weights have changed. Not called for an update that was skipped."""

    def before_val(self, trainer: EpochBasedTrainer) -> None:
        """The model is in eval mode."""

    def after_val(self, trainer: EpochBasedTrainer) -> None:
        """`trainer.metric_values` holds the result."""

    def before_epoch(self, trainer: EpochBasedTrainer) -> None:
        """Called for training and for each validation set, unless the specific stage is overridden."""

    def after_epoch(self, trainer: EpochBasedTrainer) -> None:
        """See `before_epoch`."""

    def before_iter(self, trainer: EpochBasedTrainer) -> None:
        """See `before_epoch`."""

    def after_iter(self, trainer: EpochBasedTrainer) -> None:
        """See `before_epoch`."""

    def before_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        """An epoch begins. A resume inside an epoch calls it again, with `trainer.replaying` set."""
        self.before_epoch(trainer)

    def after_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        """The epoch's batches are done, and so is the evaluation that its last has asked for."""
        self.after_epoch(trainer)

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """An iteration begins. Without a global batch, `trainer.data_batch` has its batch."""
        self.before_iter(trainer)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """`trainer.train_outputs` has the outputs. Hooks that come after OptimizerHook find the update made."""
        self.after_iter(trainer)

    def before_val_epoch(self, trainer: EpochBasedTrainer) -> None:
        """The pass over one validation set begins."""
        self.before_epoch(trainer)

    def after_val_epoch(self, trainer: EpochBasedTrainer) -> None:
        """The pass over one validation set is over."""
        self.after_epoch(trainer)

    def before_val_iter(self, trainer: EpochBasedTrainer) -> None:
        """Before each `evaluation_step`, with its `data_batch`."""
        self.before_iter(trainer)

    def after_val_iter(self, trainer: EpochBasedTrainer) -> None:
        """After each `evaluation_step`, with its `eval_outputs`."""
        self.after_iter(trainer)

    def after_save(self, trainer: EpochBasedTrainer, path: str) -> None:
        """A checkpoint is durable. Called on rank 0, some iterations later if it was saved in the background."""

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        """`train()` is about to raise `error`. Other ranks may be gone, so make no collective call."""

    @staticmethod
    def every_n_epochs(trainer: EpochBasedTrainer, n: int) -> bool:
        """Whether the current epoch is the n-th, the 2n-th and so on."""
        return n > 0 and (trainer.epoch + 1) % n == 0

    @staticmethod
    def every_n_iters(trainer: EpochBasedTrainer, n: int) -> bool:
        """Whether the current batch is the n-th of the run, the 2n-th and so on."""
        return n > 0 and (trainer.iter + 1) % n == 0

    @staticmethod
    def every_n_inner_iters(trainer: EpochBasedTrainer, n: int) -> bool:
        """Whether the current batch is the n-th of its epoch, the 2n-th and so on."""
        return n > 0 and (trainer.inner_iter + 1) % n == 0

    @staticmethod
    def end_of_epoch(trainer: EpochBasedTrainer) -> bool:
        """Whether the current batch is the epoch's last. Works for streams too."""
        return core_of(trainer).state.progress.batches_left == 0

    @staticmethod
    def is_last_epoch(trainer: EpochBasedTrainer) -> bool:
        """Whether the current epoch is the one that reaches `max_epochs`."""
        return trainer.epoch + 1 == trainer.max_epochs

    @staticmethod
    def is_last_iter(trainer: EpochBasedTrainer) -> bool:
        """Whether the run ends with the current batch, unless something stops it sooner."""
        is_last_of_epochs = Hook.end_of_epoch(trainer) and Hook.is_last_epoch(trainer)
        return is_last_of_epochs or core_of(trainer).state.length.is_last_batch()
