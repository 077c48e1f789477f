"""Reads a checkpoint for a trainer, and does all that may refuse it, so that a refusal leaves the run as it was."""

from __future__ import annotations

import os
from typing import Any

from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.format.encoding import decode
from ..checkpoint.loading import LoadedCheckpoint, RunShape
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.weights import Purpose
from ..data.batch_plan import count_steps
from ..errors import CheckpointError
from ..storage.location import Location
from .hook_runner import HookRunner
from .start import Carryover
from .state import TrainState


class CheckpointReader:
    """Checks that a checkpoint fits the model and the run, and finds the frozen base that it may need.

    Args:
        load_from: `train.load_from`, which has the weights that a `trainable_only` checkpoint leaves out.
    """

    def __init__(self, checkpointer: Checkpointer, state: TrainState, hooks: HookRunner, load_from: str | None) -> None:
        self._checkpointer = checkpointer
        self._state = state
        self._weights = state.weights
        self._hooks = hooks
        is_path = load_from and "://" not in load_from  # A rollback may need it after a hook's `os.chdir`.
        self._load_from = os.path.abspath(os.path.expanduser(load_from)) if load_from and is_path else load_from

    def check(self, loaded: LoadedCheckpoint, load_all_state: bool, strict: bool | None, carryover: Carryover) -> None:
        """Refuse a checkpoint that the trainer can't take, and give the model the frozen base that it leaves out.

        Weights that were loaded before are taken for that base. Those of a run are replaced only once all fits.
        """
        if load_all_state and loaded.snapshot.trainer_state is None:
            raise CheckpointError(
                f"{loaded.location} has weights alone, and no trainer state with a manifest to resume from. "
                "To start a new run from these weights, pass load_all_state=False (--weights-only)."
            )
        if load_all_state and strict is not False:
            self._state.frozen.check_same_as(loaded.snapshot.trainer_state or {}, str(loaded.location))
        is_training = self._state.scores.mode == "train"
        purpose: Purpose = "resume" if load_all_state else "finetune" if is_training else "evaluate"
        base = None if carryover.has_loaded_weights else self._base_of(loaded, strict)
        if base is not None and carryover.is_new:  # The model may have no values yet that could be compared.
            self._weights.restore(base)
            base = None
        self._weights.check(loaded.snapshot, str(loaded.location), purpose, strict, base)
        if base is not None:
            self._weights.restore(base)
        if purpose == "evaluate":
            self._weights.widen_like(loaded.snapshot)

    def restore_loss(self, loaded: LoadedCheckpoint) -> None:
        """Weights alone go with the loss's trained parameters, which are in the trainer state."""
        modules = self._state.modules
        if (
            any(each.requires_grad for each in modules.loss_parameters)
            and loaded.stored
            and loaded.stored.summary.resumable
        ):
            state = self._checkpointer.read(loaded.location, True).snapshot.trainer_state or {}
            modules.loss.load_state_dict(decode(state.get("objects", {}).get("loss", {})), strict=False)

    def read_for_rollback(self, name: Location, strict: bool | None) -> tuple[LoadedCheckpoint, Snapshot | None]:
        """A checkpoint that the run can go back to, and the frozen base that must be restored first, if any."""
        loaded = self._checkpointer.read(name, True)
        refusal = f"Can't go back to {loaded.location}:"
        if loaded.snapshot.trainer_state is None:
            raise CheckpointError(f"{refusal} it has weights alone, and no trainer state.")
        target, reached = self.state_of(loaded)["counters"]["iter"], self._state.progress.iter
        if target > reached:
            raise CheckpointError(f"{refusal} it is ahead of the run, at iteration {target} and not {reached}.")
        if self._checkpointer.is_left_over(loaded.stored):
            raise CheckpointError(f"{refusal} it is left over from another run, or from a part that was abandoned.")
        if not self._state.feeds.train.can_rewind:
            raise CheckpointError(
                f"{refusal} the training data is an iterator, which can't be read again. "
                "Pass an IterableDataset whose __iter__ makes a new one."
            )
        base = None
        if not self._weights.has_base_of(loaded.snapshot):
            base = self._base_of(loaded, strict)
            if base is None or not self._weights.has_base_of(loaded.snapshot, base):
                raise CheckpointError(
                    f"{refusal} it was saved with trainable_only, and leaves out weights that the model no longer has "
                    "as they were. Set train.load_from to a file that has them, or resume from it in a new process."
                )
        self._weights.check(loaded.snapshot, str(loaded.location), "resume", strict, base)
        self._state.check(self.state_of(loaded))
        return loaded, base

    def _base_of(self, partial: LoadedCheckpoint, strict: bool | None) -> Snapshot | None:
        """For a `trainable_only` checkpoint or an adapter, the weights that it was trained on."""
        meta = partial.snapshot.meta
        origin = meta.get("origin")
        name = self._load_from or (origin["names"][-1] if origin and not origin["load_all_state"] else None)
        if not (meta.get("base") or meta.get("left_out")) or not name:
            return None
        base = self._checkpointer.read(self._checkpointer.location(name), False)
        # A `trainable_only` checkpoint has the base's fingerprint, which is the closer check.
        is_lenient = bool(meta.get("base")) or strict is False
        self._weights.check(base.snapshot, str(base.location), "finetune", False if is_lenient else None)
        return base.snapshot

    def snapshot_of(self, loaded: LoadedCheckpoint) -> Snapshot:
        """Its content in our layout. Ask again after `before_run`, which sets the window and may add hooks."""
        return loaded.for_trainer(self._shape)

    def state_of(self, loaded: LoadedCheckpoint) -> dict[str, Any]:
        return self.snapshot_of(loaded).trainer_state or {}

    def _shape(self) -> RunShape:
        """What is needed to convert another trainer's counters and state into ours."""
        state = self._state
        hooks = {name: type(hook).__name__ for name, hook in self._hooks.stateful().items()}
        window = max([state.optimization.cumulative_iters, *(traits.window for traits in self._hooks.traits())])
        feed, length = state.feeds.train, state.feeds.epoch_length
        samples, drop_last = feed.settings()["training samples"], feed.source.drop_last
        is_one_pass = samples and count_steps(samples, feed.samples_per_step, drop_last) == length
        return RunShape(
            epoch_length=length,
            epoch_samples=samples if is_one_pass else None,
            drop_last=drop_last,
            window=window,
            samples_per_step=feed.samples_per_step,
            hooks=hooks,
            has_averages=state.scored.averages is not None,
            max_epochs=state.progress.max_epochs,
        )
