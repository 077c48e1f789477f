"""Decides what a run starts from."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ...builder import HOOKS
from ..core import core_of
from ..hook import Hook
from ..priority import Priority
from ..traits import Traits

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class LoadCheckpointHook(Hook):
    """Starts the run from a named checkpoint, a resume, `load_from` or scratch. The arguments of `train` win.

    Args:
        checkpoint_file: The checkpoint that a new trainer starts from.
        load_all_state: Whether to resume from it, or to take its weights alone.
        strict: Whether its keys must be exactly the model's. By default a resume needs that, and a new run may have a
            new head or adapter and pass over keys that the model lacks.
    """

    PRIORITY = Priority.HIGH

    checkpoint_file: str | None = None
    load_all_state: bool = True
    strict: bool | None = None

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), is_timed=False)

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        core_of(trainer).restorer.choose_and_load(self)

    @classmethod
    def load_checkpoint(
        cls,
        filename: str | os.PathLike[str],
        trainer: EpochBasedTrainer,
        load_all_state: bool = True,
        strict: bool | None = None,
    ) -> dict[str, Any]:
        """Restore a checkpoint through the trainer's processor. Every load goes through here, so it can be overridden.

        In the middle of a run, loading all state is a request for a rollback, which acts when the window closes.

        Args:
            filename: A checkpoint's path or URL.
            trainer: The trainer to load into.
            load_all_state: Whether to restore the trainer state too, or the weights alone.
            strict: Whether its keys must be exactly the model's.

        Returns:
            The checkpoint's metadata.

        Raises:
            CheckpointError: It is missing or damaged, or does not fit the model.
        """
        return core_of(trainer).restorer.load(filename, load_all_state, strict)
