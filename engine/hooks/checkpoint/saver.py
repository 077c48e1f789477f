"""What the two save hooks share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ...checkpoint.history.naming import check_template, metrics_in
from ...checkpoint.history.request import check_keep, local_folder
from ...errors import ConfigError
from ..core import core_of
from ..hook import Hook
from ..priority import Priority
from ..traits import Traits
from ..watcher import TRAIN_LOSS

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer


@dataclass(kw_only=True)
class SaveHook(Hook):
    """The options of one series of checkpoints. A subclass decides when to ask for one.

    Args:
        max_checkpoint_num: How many of the most recent to keep. -1 keeps all. 0 is refused, since other tools read it
            both as all and as none.
        save_dir: Their folder. A relative one lies inside `work_dir`, which is also the default.
        filename: A template for their names, of `epoch`, `iter`, `updates` and metrics. `run-{epoch:02d}` gives
            `run-epoch=03`. A name that is taken gets `_v1`, and before the first evaluation a metric is `nan`.
        save_trainer_state: With false they have the weights alone, and can't be resumed from.
        trainable_only: Leave out the weights that the run has never trained. Loading checks that the model has the very
            same ones. It is on by default under the `lora` of a `CausalLM`.
    """

    PRIORITY = Priority.LOW

    max_checkpoint_num: int = -1
    save_dir: str | None = None
    filename: str | None = None
    save_trainer_state: bool = True
    trainable_only: bool | None = None

    def __post_init__(self) -> None:
        check_keep(self.max_checkpoint_num, "max_checkpoint_num")
        if self.filename is not None:
            check_template(self.filename)
        if self.save_dir is not None:
            self.save_dir = local_folder(self.save_dir, "save_dir")

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        if self.trainable_only is None:
            self.trainable_only = core_of(trainer).state.modules.has_adapter

    def _engine_traits(self) -> Traits:
        traits = super()._engine_traits()
        return replace(traits, fills_save_dir=True, needs_own_name=True, saves_state=self.save_trainer_state)

    def check_filename(self, trainer: EpochBasedTrainer) -> None:
        """Refuse a template that names a metric which this run never has."""
        absent = [] if trainer.has_validation else [key for key in metrics_in(self.filename or "") if key != TRAIN_LOSS]
        if absent:
            raise ConfigError(f"filename {self.filename!r}: without validation data, nothing produces {absent[0]!r}.")

    def request(self, trainer: EpochBasedTrainer, **decided: Any) -> None:
        """Ask for a checkpoint of this series. `decided` has the further options of `request_checkpoint`."""
        trainer.request_checkpoint(
            series=self.name,
            keep=self.max_checkpoint_num,
            save_dir=self.save_dir,
            filename=self.filename,
            save_trainer_state=self.save_trainer_state,
            trainable_only=self.trainable_only,
            all_ranks=True,
            **decided,
        )
