"""The `Hook` base class and the built-in hooks."""

from .accumulation import GradientAccumulationHook
from .checkpoint.best import BestCkptSaverHook
from .checkpoint.load import LoadCheckpointHook
from .checkpoint.periodic import CheckpointHook
from .early_stop import EarlyStopHook
from .ema import EMAHook
from .evaluation import EvaluationHook
from .hook import Hook
from .lr_scheduler import LrSchedulerHook, PlateauLrSchedulerHook
from .non_finite import NonFiniteHook
from .optimizer import OptimizerHook
from .priority import Priority
from .progress import ProgressHook
from .text_logger import TextLoggerHook
from .timer import IterTimerHook

__all__ = [
    "BestCkptSaverHook",
    "CheckpointHook",
    "EMAHook",
    "EarlyStopHook",
    "EvaluationHook",
    "GradientAccumulationHook",
    "Hook",
    "IterTimerHook",
    "LoadCheckpointHook",
    "LrSchedulerHook",
    "NonFiniteHook",
    "OptimizerHook",
    "PlateauLrSchedulerHook",
    "Priority",
    "ProgressHook",
    "TextLoggerHook",
]
