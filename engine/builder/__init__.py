"""Registries, and building components from `{type: ..., **arguments}`."""

from .build import (
    build_dataset,
    build_from_cfg,
    build_hook,
    build_loss,
    build_lr_scheduler,
    build_metric,
    build_model,
    build_optimizer,
    build_trainer,
)
from .registry import DATASETS, HOOKS, LOSSES, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, TRAINERS, Registry

__all__ = [
    "DATASETS",
    "HOOKS",
    "LOSSES",
    "LR_SCHEDULERS",
    "METRICS",
    "MODELS",
    "OPTIMIZERS",
    "TRAINERS",
    "Registry",
    "build_dataset",
    "build_from_cfg",
    "build_hook",
    "build_loss",
    "build_lr_scheduler",
    "build_metric",
    "build_model",
    "build_optimizer",
    "build_trainer",
]
