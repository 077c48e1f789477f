"""The `Hook` base class and the built-in hooks."""

from .accumulation import GradientAccumulationHook
from .checkpoint.best import BestCkptSaverHook
from .checkpoint.load import LoadCheckpointHook
from .checkpoint.periodic import CheckpointHook
from .early_stop import EarlyStopHook
from .ema import EMAHook
from .evaluation import EvaluationHook
from .hook import Hook
from .logger import LoggerHook
from .lr_scheduler import LrSchedulerHook, PlateauLrSchedulerHook
from .non_finite import NonFiniteHook
from .optimizer import OptimizerHook
from .priority import Priority
from .rollback import RollbackHook
from .text_logger import TextLoggerHook
from .timer import IterTimerHook
from .tracking.code_snapshot import CodeSnapshotHook
from .tracking.mlflow import MLflowHook
from .tracking.profiler import ProfilerHook
from .tracking.progress import ProgressHook
from .tracking.tensorboard import TensorboardHook
from .tracking.wandb import WandbHook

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
