"""Gets a checkpoint ready for a trainer: read, verified, and known to fit the model."""

from __future__ import annotations

from dataclasses import dataclass

from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.loading import LoadedCheckpoint, RunShape
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.model_state import ModelState
from ..checkpoint.state.weights import Purpose
from ..data.feed import Feeds
from ..errors import CheckpointError
from ..optim.optimization import Optimization
from .hook_runner import HookRunner


@dataclass
class CheckpointReader:
    """Does all that may refuse a checkpoint, so that the restorer is left with what changes the run."""

    checkpointer: Checkpointer
    weights: ModelState
    load_from: str | None
    feeds: Feeds
    optimization: Optimization
    hooks: HookRunner

    def check(self, loaded: LoadedCheckpoint, purpose: Purpose, strict: bool | None, *, has_weights: bool) -> None:
        """Refuse a checkpoint that does not serve `purpose`. A model without weights first gets its frozen base."""
        if purpose == "resume" and loaded.snapshot.trainer_state is None:
            raise CheckpointError(
                f"{loaded.location} has weights alone, and no trainer state with a manifest to resume from. "
                "To start a new run from these weights, pass load_all_state=False (--weights-only)."
            )
        if not has_weights and (base := self._base_of(loaded)):
            self.weights.restore(base.snapshot)
        self.weights.check(loaded.snapshot, str(loaded.location), purpose, strict)

    def _base_of(self, partial: LoadedCheckpoint) -> LoadedCheckpoint | None:
        """For a `trainable_only` checkpoint, the weights that its run was started from."""
        meta = partial.snapshot.meta
        origin = meta.get("origin")
        name = self.load_from or (origin["names"][-1] if origin and not origin["load_all_state"] else None)
        if not meta.get("base") or not name:
            return None
        base = self.checkpointer.read(self.checkpointer.location(name), False)
        self.weights.check(base.snapshot, str(base.location), "finetune", None)
        return base

    def snapshot_of(self, loaded: LoadedCheckpoint) -> Snapshot:
        """Ask again after `before_run`, which sets the window and may add hooks."""
        return loaded.for_trainer(self._shape)

    def _shape(self) -> RunShape:
        hooks = {name: type(hook).__name__ for name, hook in self.hooks.stateful().items()}
        window, samples = self.optimization.cumulative_iters, self.feeds.train.samples_per_step
        return RunShape(self.feeds.epoch_length, window, samples, hooks)
