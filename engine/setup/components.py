"""Checks the config's components, and builds the loss and the processor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..builder import DATASETS, LOSSES, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, Registry
from ..builder.arguments import check_arguments, parameters
from ..builder.build import build, split_spec
from ..builder.registry import IMPORTABLE
from ..checkpoint.processor import CheckpointProcessor
from ..config.loading import LoadedConfig
from ..config.paths import ConfigPath
from .datasets import dataset_specs


def check_components(config: LoadedConfig, passed: Mapping[str, Any]) -> None:
    """Check the type and arguments of each component that was not `passed`, without building any."""
    for spec, registry, place, own_keys in _components(config):
        if passed.get(place.keys[1] if registry is DATASETS else place.keys[0]) is not None:
            continue
        factory, given = split_spec(spec, registry, place)
        takes_first = registry in (OPTIMIZERS, LR_SCHEDULERS)
        supplied = ["optimizer", *list(parameters(factory)[0])[:1]] if takes_first else []
        check_arguments(factory, {key: given[key] for key in given if key not in own_keys}, supplied, place)


def _components(config: LoadedConfig) -> Iterator[tuple[Any, Registry, ConfigPath, tuple[str, ...]]]:
    settings, root = config.settings, config.place
    singles = [(settings.model, MODELS, root / "model"), (settings.loss, LOSSES, root / "loss")]
    singles += [
        (spec, DATASETS, place) for split in ("train", "val") for spec, place in dataset_specs(config, split).values()
    ]
    yield from ((*single, ()) for single in singles if single[0] is not None)
    for index, spec in enumerate(settings.evaluation.metrics):
        yield spec, METRICS, root / "evaluation" / "metrics" / index, ("name",)
    sections: list[tuple[Any, ConfigPath]] = [(settings.train, root / "train")]
    sections += [
        (named, root / "train" / "optimizers" / name) for name, named in (settings.train.optimizers or {}).items()
    ]
    for section, place in sections:
        for key, registry in (("optimizer", OPTIMIZERS), ("lr_scheduler", LR_SCHEDULERS)):
            if getattr(section, key) is not None:
                yield getattr(section, key), registry, place / key, ("options",)
    if settings.train.optimizers and (settings.train.optimizer or settings.train.lr_scheduler):
        raise (root / "train").error("give either `optimizer` and `lr_scheduler`, or `optimizers`, not both.")


def build_loss(config: LoadedConfig, device: torch.device) -> Any:
    if config.settings.loss is None:
        return None
    loss = build(config.settings.loss, LOSSES, config.place / "loss")
    return loss.to(device) if isinstance(loss, nn.Module) else loss


def build_processor(config: LoadedConfig) -> CheckpointProcessor:
    spec, place = (config.settings.train.checkpoint.processor, config.place / "train" / "checkpoint" / "processor")
    processor = CheckpointProcessor() if spec is None else build(spec, IMPORTABLE, place)
    if not isinstance(processor, CheckpointProcessor):
        raise place.error(f"{type(processor).__name__} is not a subclass of CheckpointProcessor.")
    return processor
