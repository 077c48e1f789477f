"""Gets a checkpoint ready for a trainer: read, verified, and known to fit the model."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.loading import LoadedCheckpoint, RunShape
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.model_state import ModelState
from ..checkpoint.state.weights import Purpose
from ..data.feed import Feeds
from ..errors import CheckpointError
from ..optim.optimization import Optimization
from .attributes import Scores
from .hook_runner import HookRunner
from .memory import Memory


@dataclass
class CheckpointReader:
    """Does all that may refuse a checkpoint, so that the restorer is left with what changes the run."""

    checkpointer: Checkpointer
    weights: ModelState
    memory: Memory
    scores: Scores
    load_from: str | None
    feeds: Feeds
    optimization: Optimization
    hooks: HookRunner

    def __post_init__(self) -> None:
        if self.load_from and "://" not in self.load_from:  # A rollback may need it after a hook's `os.chdir`.
            self.load_from = os.path.abspath(os.path.expanduser(self.load_from))

    def check(self, loaded: LoadedCheckpoint, load_all_state: bool, strict: bool | None) -> None:
        """Refuse a checkpoint that the trainer can't take. A model without weights first gets its frozen base."""
        if load_all_state and loaded.snapshot.trainer_state is None:
            raise CheckpointError(
                f"{loaded.location} has weights alone, and no trainer state with a manifest to resume from. "
                "To start a new run from these weights, pass load_all_state=False (--weights-only)."
            )
        if not self.memory.has_weights and (base := self._base_of(loaded)):
            self.weights.restore(base.snapshot)
        purpose: Purpose = "resume" if load_all_state else "finetune" if self.scores.mode == "train" else "evaluate"
        self.weights.check(loaded.snapshot, str(loaded.location), purpose, strict)

    def check_in_run(self, loaded: LoadedCheckpoint, strict: bool | None) -> Snapshot | None:
        """The same for a run that goes back, and nothing changes. Returns a frozen base that must be restored first."""
        snapshot, base = loaded.snapshot, None
        if not self.weights.has_base_of(snapshot):
            base = found.snapshot if (found := self._base_of(loaded)) else None
            if base is None or not self.weights.has_base_of(snapshot, base):
                raise CheckpointError(
                    f"Can't go back to {loaded.location}: it was saved with trainable_only, and leaves out weights "
                    "that the model no longer has as they were. Set train.load_from to a file that has them, or "
                    "resume from it in a new process."
                )
        self.weights.check(snapshot, str(loaded.location), "resume", strict, base)
        return base

    def _base_of(self, partial: LoadedCheckpoint) -> LoadedCheckpoint | None:
        """For a `trainable_only` checkpoint or an adapter, the weights that it was trained on."""
        meta = partial.snapshot.meta
        origin = meta.get("origin")
        name = self.load_from or (origin["names"][-1] if origin and not origin["load_all_state"] else None)
        if not (meta.get("base") or meta.get("left_out")) or not name:
            return None
        base = self.checkpointer.read(self.checkpointer.location(name), False)
        self.weights.check(base.snapshot, str(base.location), "finetune", None)
        return base

    def snapshot_of(self, loaded: LoadedCheckpoint) -> Snapshot:
        """Ask again after `before_run`, which sets the window and may add hooks."""
        return loaded.for_trainer(self._shape)

    def _shape(self) -> RunShape:
        hooks = {name: type(hook).__name__ for name, hook in self.hooks.stateful().items()}
        window = max([self.optimization.cumulative_iters, *(traits.window for traits in self.hooks.traits())])
        samples = self.feeds.train.samples_per_step
        return RunShape(self.feeds.epoch_length, window, samples, hooks, self.weights.has_averages)
