"""A hook. What its `state_dict` returns is saved with each checkpoint."""

from dataclasses import dataclass
from typing import Any

from engine import HOOKS, EpochBasedTrainer, Hook


@HOOKS.register_module()
@dataclass
class MilestoneHook(Hook):
    """Says once in a run, however often that is resumed, when the accuracy has reached `goal`."""

    goal: float = 0.9

    def __post_init__(self) -> None:
        self.reached = False

    def after_val(self, trainer: EpochBasedTrainer) -> None:
        if trainer.evaluation_counts and not self.reached and trainer.metric_values["accuracy"] >= self.goal:
            self.reached = True
            trainer.logger.info(f"The accuracy has reached {self.goal} after {trainer.iter} iterations.")

    def state_dict(self) -> dict[str, Any]:
        return {"reached": self.reached}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reached = state_dict["reached"]
