"""What `train()` does before it touches the folder: it refuses a job that can't run, and describes one that can."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from .. import rng
from ..data.tokens import token_datasets
from ..errors import ConfigError, EngineError, first_few
from ..model.modules import Modules
from ..plan import RunPlan
from ..process import link
from ..trees import dotted
from ..wrappers import unwrap
from . import components, global_batch
from .core import Core, settings_in
from .optimizers import check_optimizers

_DRIVER = "/dev/nvidiactl"


def check_config_is_unchanged(core: Core, cfg: Mapping[str, Any]) -> None:
    """The trainer was built from its config, so a later change to that would be ignored."""
    built, now = core.settings_as_built, settings_in(cfg)
    changed = [dotted(path) for path in built | now if not _is_same(built.get(path), now.get(path))]
    if changed:
        raise ConfigError(
            f"trainer.cfg was changed after the trainer was built, which has no effect: {first_few(changed)}. "
            "Pass the change as cfg_options, or set a limit as an attribute, such as trainer.max_epochs."
        )


def _is_same(value: Any, other: Any) -> bool:
    is_empty = all(each is None or (isinstance(each, (dict, list)) and not each) for each in (value, other))
    return is_empty or value is other or (isinstance(value, (int, float, str)) and value == other)


def check_can_train(core: Core) -> None:
    """Raise a `ConfigError` for whatever can be known to be wrong. It builds the data, and is a collective."""
    plan, state, hooks = core.plan, core.state, core.hooks
    if core.restorer.carryover.is_training:
        raise EngineError("train() is running already.")
    if state.scored.are_in_place:
        raise EngineError("train() can't be called inside scored_weights().")
    if all(limit is None for limit in state.progress.limits().values()):
        raise plan.place.error("the run has no end. Set train.max_epochs or train.max_iters, or train.max_updates.")
    if torch.version.cuda and _passes_gpu_over(plan):
        raise ConfigError(
            "This machine has NVIDIA's driver, but torch can't start CUDA. See what `nvidia-smi` says. "
            "To train on the CPU, pass device='cpu' (--device cpu)."
        )
    global_batch.check_launch(plan.config, 1, is_elastic=link.attempt().is_elastic)
    if plan.is_global:
        global_batch.check_hooks(plan, state, hooks)
    if hooks.spike_rules and not state.feeds.train.can_rewind:
        raise plan.place.error(
            "RollbackHook must be able to go back, but the training data is an iterator, which can't be read "
            "again. Pass an IterableDataset whose __iter__ makes a new one."
        )
    if not plan.has_own_step and callable(getattr(unwrap(state.modules.trained), "training_step", None)):
        raise ConfigError(
            "The model has a training_step, which this trainer would not call. For a LightningModule, use "
            "engine.LightningTrainer, or `trainer: lightning`. Else call it from a train_step of your own."
        )
    gives_closure = any(traits.gives_closure for traits in hooks.traits())
    check_optimizers(plan, state.optimization, state.modules, state.records.logger, gives_closure=gives_closure)
    if plan.has_batch_loss:
        _check_batch_loss(core, has_closure=gives_closure or state.optimization.has_closures)
    for schedule in state.length.schedules:
        outlook = state.length.outlook()  # It builds the data, whose errors are not the schedule's.
        with (plan.place / "train" / "lr_scheduler").errors():
            schedule.scheduler.phases_for(outlook)
    if state.feeds.train and state.feeds.validation:
        check_metrics(core)
        for name, feed in state.feeds.validation.items():
            with rng.preserved():
                core.evaluator.validation.build_metrics(name)
            feed.check_same_on_all_ranks()


def check_metrics(core: Core) -> None:
    """Refuse metrics for a set that there is not."""
    components.check_metrics_have_sets(core.plan.config, core.state.feeds.validation)


def _check_batch_loss(core: Core, *, has_closure: bool) -> None:
    plan, place = core.plan, core.plan.place / "batch_loss"
    if not plan.is_global and max(core.hooks.longest_window(), plan.world.size) > 1:
        raise place.error(
            "with accumulation or several ranks it would see only a part of each update's samples. Set "
            "train.dataloader.global_batch_size, in place of cumulative_iters."
        )
    if has_closure:
        raise place.error("an optimizer with a closure can't be used with it.")


def describe(core: Core) -> None:
    """Write the first lines of a run's log."""
    state, logger = core.state, core.state.records.logger
    describe_computing(core.plan, state.modules, logger)
    if core.plan.is_global:
        global_batch.describe(core.plan, state, logger)
    if link.attempt().begun or core.hooks.replay is not None:  # The first start has shown the rest.
        return
    for each in token_datasets([feed.source.dataset for feed in state.feeds.built()]):
        if line := each.describe():
            logger.info(line)
    if state.optimization.layout:
        logger.info(f"Parameter groups:\n{state.optimization.layout}")
    logger.info(f"Hooks, by stage and priority:\n{core.hooks.describe()}")


def describe_computing(plan: RunPlan, modules: Modules, logger: logging.Logger) -> None:
    """The device, and the settings that cost or save much memory."""
    device, placement = plan.device, modules.placement
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    logger.info(f"Training on {device}{name}, with {torch.get_num_threads()} thread(s) and torch {torch.__version__}.")
    if _passes_gpu_over(plan):
        logger.info("This machine has NVIDIA's driver, but this torch is a build for the CPU.")
    if placement.recomputed:
        logger.info(f"Activation checkpointing computes {len(placement.recomputed)} layers twice.")
    if placement.is_sharded and plan.autocast_type is not None and placement.casts is None:
        _describe_copy(modules, plan.train.precision, logger)


def _passes_gpu_over(plan: RunPlan) -> bool:
    """Whether the run is on the CPU by default, although the machine seems to have a GPU."""
    has_driver = os.path.exists(_DRIVER) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return plan.device.type == "cpu" and not plan.is_device_chosen and has_driver


def _describe_copy(modules: Modules, precision: str, logger: logging.Logger) -> None:
    wide = sum(each.numel() for each in modules.trained.parameters() if each.dtype is torch.float32)
    if wide:
        size = f"{2 * wide / 1e9:.1f} GB" if wide >= 5e8 else f"{math.ceil(2 * wide / 1e6)} MB"
        logger.info(
            f"Under FSDP in {precision} without train.parallel.param_dtype, autocast keeps a copy of the weights "
            f"between the forward and the backward pass: up to {size} on every rank. "
            f"`param_dtype: {precision}` avoids that, and gives other bits."
        )
