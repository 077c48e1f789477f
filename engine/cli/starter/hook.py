"""A hook. What it keeps in its attributes is saved with each checkpoint."""

from dataclasses import dataclass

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
