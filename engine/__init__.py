"""A hook-based PyTorch trainer whose runs resume bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING

from .version import __version__

if TYPE_CHECKING:
    from .builder import DATASETS, HOOKS, LOSSES, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, TRAINERS, build_trainer
    from .checkpoint.manager import CheckpointManager
    from .checkpoint.processor import CheckpointProcessor
    from .checkpoint.snapshot import Snapshot
    from .errors import CheckpointError, ConfigError, EngineError
    from .hooks import Hook, Priority
    from .lightning import LightningTrainer
    from .rng import seeded, set_seed
    from .trainer import EpochBasedTrainer

__all__ = [
    "DATASETS",
    "HOOKS",
    "LOSSES",
    "LR_SCHEDULERS",
    "METRICS",
    "MODELS",
    "OPTIMIZERS",
    "TRAINERS",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointProcessor",
    "ConfigError",
    "EngineError",
    "EpochBasedTrainer",
    "Hook",
    "LightningTrainer",
    "Priority",
    "Snapshot",
    "__version__",
    "build_trainer",
    "seeded",
    "set_seed",
]

# Names load on first use, so that `engine --help` does not wait for torch.
_HOMES = {
    "CheckpointError": ".errors",
    "CheckpointManager": ".checkpoint.manager",
    "CheckpointProcessor": ".checkpoint.processor",
    "ConfigError": ".errors",
    "EngineError": ".errors",
    "EpochBasedTrainer": ".trainer",
    "Hook": ".hooks",
    "LightningTrainer": ".lightning",
    "Priority": ".hooks",
    "Snapshot": ".checkpoint.snapshot",
    "seeded": ".rng",
    "set_seed": ".rng",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("builder", "hooks"):
            return import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES.get(name, ".builder"), __name__), name)

    def __dir__() -> list[str]:
        return list(__all__)
