"""The `Hook` base class and the built-in hooks."""

from .accumulation import GradientAccumulationHook
from .checkpoint.best import BestCkptSaverHook
from .checkpoint.load import LoadCheckpointHook
from .checkpoint.periodic import CheckpointHook
from .code_snapshot import CodeSnapshotHook
from .early_stop import EarlyStopHook
from .ema import EMAHook
from .evaluation import EvaluationHook
from .hook import Hook
from .logger import LoggerHook
from .lr_scheduler import LrSchedulerHook, PlateauLrSchedulerHook
from .mlflow import MLflowHook
from .non_finite import NonFiniteHook
from .optimizer import OptimizerHook
from .priority import Priority
from .profiler import ProfilerHook
from .progress import ProgressHook
from .rollback import RollbackHook
from .tensorboard import TensorboardHook
from .text_logger import TextLoggerHook
from .timer import IterTimerHook
from .wandb import WandbHook

__all__ = [
    "BestCkptSaverHook",
    "CheckpointHook",
    "CodeSnapshotHook",
    "EMAHook",
    "EarlyStopHook",
    "EvaluationHook",
    "GradientAccumulationHook",
    "Hook",
    "IterTimerHook",
    "LoadCheckpointHook",
    "LoggerHook",
    "LrSchedulerHook",
    "MLflowHook",
    "NonFiniteHook",
    "OptimizerHook",
    "PlateauLrSchedulerHook",
    "Priority",
    "ProfilerHook",
    "ProgressHook",
    "RollbackHook",
    "TensorboardHook",
    "TextLoggerHook",
    "WandbHook",
]
