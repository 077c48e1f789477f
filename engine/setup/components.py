"""Checks the config's components, and builds the small ones: the loss, the metrics and the processor."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..builder import DATASETS, LOSSES, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, Registry
from ..builder.arguments import check_arguments, parameters
from ..builder.build import build, construct, split_spec
from ..builder.registry import IMPORTABLE
from ..checkpoint.processor import CheckpointProcessor
from ..config.loading import LoadedConfig
from ..config.paths import ConfigPath, Keys
from ..config.schema import ALL_SETS
from ..distributed.tensors import share_parameters
from ..errors import suggest
from ..metrics.builtin import Accuracy, Perplexity
from ..metrics.task import Task
from ..metrics.torchmetrics import TorchMetric
from ..plan import RunPlan
from .datasets import SPLITS, dataset_specs


def check_components(config: LoadedConfig, passed: Mapping[Keys, Any]) -> None:
    """Check the type and arguments of each component that was not `passed`, without building any.

    `passed` has the user's objects by the paths of the keys that they take the place of.
    """
    for spec, registry, place, own_keys in _components(config):
        if any(passed.get(place.keys[:length]) is not None for length in (1, 2)):
            continue
        factory, given = split_spec(spec, registry, place)
        takes_first = registry in (OPTIMIZERS, LR_SCHEDULERS)
        supplied = ["optimizer", *list(parameters(factory)[0])[:1]] if takes_first else []
        supplied += _open_arguments(factory, given) if registry is LOSSES else []
        check_arguments(factory, {key: given[key] for key in given if key not in own_keys}, supplied, place)
    if isinstance(config.settings.train.compile, dict):
        _check_compile(config.settings.train.compile, config.place / "train" / "compile")


def _check_compile(options: dict[str, Any], place: ConfigPath) -> None:
    check_arguments(torch.compile, options, ["model"], place)
    backend = options.get("backend")
    if isinstance(backend, str):
        known = torch.compiler.list_backends(())
        if backend not in known:
            raise place.error(f"there is no backend {backend!r}.{suggest(backend, known)}")


def _components(config: LoadedConfig) -> Iterator[tuple[Any, Registry, ConfigPath, tuple[str, ...]]]:
    """Each component's section, with its registry, its place, and the keys in it that are the engine's own."""
    settings, root = config.settings, config.place
    if settings.loss is not None and settings.batch_loss is not None:
        raise (root / "batch_loss").error("give either this or `loss`. A term for each sample can be a part of this.")
    singles = [(settings.model, MODELS, root / "model"), (settings.loss, LOSSES, root / "loss")]
    singles += [(settings.batch_loss, LOSSES, root / "batch_loss")]
    singles += [(settings.evaluation.loss, LOSSES, root / "evaluation" / "loss")]
    singles += [
        (spec, DATASETS, place) for split in ("train", "val") for spec, place in dataset_specs(config, split).values()
    ]
    yield from ((*single, ()) for single in singles if single[0] is not None)
    for name, spec in settings.frozen_models.items():
        yield spec, MODELS, root / "frozen_models" / name, ("load_from",)
    for name in settings.evaluation.metrics:
        yield from ((spec, METRICS, place, ("name",)) for spec, place in _metric_specs(config, name))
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


def _metric_specs(config: LoadedConfig, name: str) -> list[tuple[Any, ConfigPath]]:
    """The metrics that the config lists under one key of its mapping, each with its place."""
    place = config.place / "evaluation" / "metrics"
    specs = config.settings.evaluation.metrics.get(name, [])
    return [(spec, (place if name == ALL_SETS else place / name) / index) for index, spec in enumerate(specs)]


def check_metrics_have_sets(config: LoadedConfig, validation: Collection[str]) -> None:
    """Refuse metrics for a set that there is not. `validation` has the validation sets. `test` may come later."""
    known = [name or "val" for name in validation]
    known += [key for key in (*config.settings.dataset, "test") if key not in SPLITS]
    for name in config.settings.evaluation.metrics.keys() - {ALL_SETS, *known}:
        raise (config.place / "evaluation" / "metrics" / name).error(f"there is no set {name!r}.{suggest(name, known)}")


def _open_arguments(factory: Any, given: Mapping[str, Any]) -> list[str]:
    """What a function needs besides the config's keys. If it needs any, it is the loss, and does not make one."""
    known = parameters(factory)[0] if inspect.isfunction(getattr(factory, "func", factory)) else {}
    return [name for name, each in known.items() if each.default is each.empty and name not in given]


def build_loss(plan: RunPlan, spec: Any, place: ConfigPath) -> Any:
    """A loss of the config's: a module on the run's device, a function, or None."""
    if spec is None:
        return None
    factory, given = split_spec(spec, LOSSES, place)
    needed = _open_arguments(factory, given)
    takes_any_rows = plan.has_batch_loss and inspect.isfunction(factory) and inspect.getfullargspec(factory).varkw
    if needed or takes_any_rows:
        return functools.partial(factory, **check_arguments(factory, given, needed, place))
    loss = construct(factory, given, place)
    if isinstance(loss, nn.Module):
        loss.to(plan.device)
        if plan.world.size > 1:
            share_parameters(loss)
    return loss


def build_processor(config: LoadedConfig) -> CheckpointProcessor:
    """The processor that the config names, or else the default."""
    spec = config.settings.train.checkpoint.processor
    place = config.place / "train" / "checkpoint" / "processor"
    processor = CheckpointProcessor() if spec is None else build(spec, IMPORTABLE, place)
    if not isinstance(processor, CheckpointProcessor):
        raise place.error(f"{type(processor).__name__} is not a subclass of CheckpointProcessor.")
    return processor


def build_metrics(plan: RunPlan, task: Task, of_set: str) -> list[Any]:
    """New instances of a set's metrics. One of torchmetrics' is wrapped, so that all have the same methods."""
    metrics = []
    for spec, place in [*_metric_specs(plan.config, ALL_SETS), *_metric_specs(plan.config, of_set or "val")]:
        factory, given = split_spec(spec, METRICS, place)
        name = None if "name" in parameters(factory)[0] else given.pop("name", None)
        metric = construct(factory, given, place)
        if not hasattr(metric, "add") and hasattr(metric, "update") and hasattr(metric, "compute"):
            metric = TorchMetric(metric, name, plan.device)
        elif name is not None:
            raise (place / "name").error("only a torchmetrics class takes a name; ours name their own results.")
        needs_merge = plan.world.size > 1 and not isinstance(metric, TorchMetric)
        needed = ["add", "evaluate", "merge"] if needs_merge else ["add", "evaluate"]
        lacking = [method for method in needed if not hasattr(metric, method)]
        if lacking:
            raise place.error(
                f"{type(metric).__name__} has no method {lacking[0]}. A metric needs {', '.join(needed)}."
            )
        if isinstance(metric, (Accuracy, Perplexity)):
            metric.use_task(task)
        metrics.append(metric)
    return metrics
