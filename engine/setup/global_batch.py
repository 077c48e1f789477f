"""Whether a job can have a global batch, and what about it would still depend on the number of ranks."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import torch
from torch import nn

from ..config.loading import LoadedConfig
from ..config.paths import ConfigPath
from ..data.batch_plan import is_split
from ..data.source import DataSource
from ..distributed import fsdp
from ..errors import first_few
from ..hooks import OptimizerHook
from ..optim import kinds
from ..optim.exact_norm import NORM_TYPES
from ..plan import RunPlan
from ..state.attributes import has_state
from ..training.hook_runner import HookRunner
from ..training.state import TrainState
from ..wrappers import named_modules, named_parameters, users_ddp

# The tests hold each of these to one process's bits on shards of any size.
ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD")


def _place(plan: RunPlan) -> ConfigPath:
    return plan.place / "train" / "dataloader" / "global_batch_size"


def divide(source: DataSource, plan: RunPlan) -> None:
    """Tell the training data how many of its batches make a global one, if the run has that."""
    size, ranks, place = plan.global_batch_size, plan.world.size, _place(plan)
    if size is None:
        return
    if is_split(source.own_sampler):
        raise place.error(
            f"the sampler {type(source.own_sampler).__name__} gives each rank its own share, but a global batch must "
            "not depend on the ranks. Leave it out, or use one that gives all samples: the trainer deals them out."
        )
    micro = source.batch_size
    if source.has_ready_batches:
        micro = source.stated_batch_size or plan.train.dataloader.batch_size_per_gpu
    if not isinstance(micro, int):
        raise place.error(
            "the data comes in batches already, and nothing says how many of them make a global one. "
            "Set batch_size_per_gpu to their usual size."
        )
    if size % micro:
        below, above = size - size % micro, size + -size % micro
        choices = f"{below} or {above}" if below else str(above)
        raise place.error(f"{size} is no multiple of a micro-batch, which has {micro} samples. Make it {choices}.")
    count = size // micro
    _check_ranks(size, micro, ranks, place)
    source.global_batch_size, source.micro_batches = size, count
    if source.workers:  # A rank takes all its micro-batches at once, so that many must be ready.
        ahead = -(-count // (ranks * source.workers)) + 1
        source.worker_options["prefetch_factor"] = max(source.worker_options.get("prefetch_factor") or 2, ahead)


def _check_ranks(size: int, micro: int, ranks: int, place: ConfigPath) -> None:
    count = size // micro
    if ranks > count:
        raise place.error(
            f"{size} is {count} micro-batch(es) of {micro}, too few for {ranks} ranks. Start {count} at most. "
            "A smaller batch_size_per_gpu allows more, but gives other bits."
        )


def check_launch(config: LoadedConfig, most_ranks: int, *, is_elastic: bool) -> None:
    """Refuse, from the config alone, a job that can't run on all the numbers of ranks that it may get."""
    loader, place = config.settings.train.dataloader, config.place / "train" / "dataloader" / "global_batch_size"
    size, micro = loader.global_batch_size, loader.batch_size_per_gpu
    if size is None and is_elastic:
        raise place.error(
            "with a range of nodes, each change would give the run another batch size. Set this key, or give --nnodes "
            "one number."
        )
    if size is not None and isinstance(micro, int) and not size % micro:
        _check_ranks(size, micro, most_ranks, place)


def check_model(model: nn.Module, plan: RunPlan) -> None:
    """Refuse a model whose bits would depend on the ranks, before it is placed."""
    place = _place(plan)
    if fsdp.is_sharded_model(model) or users_ddp(model) is not None:
        raise place.error(
            "the model is wrapped for DDP or sharded already, and would add its gradients in an order that depends on "
            "the ranks. Pass the plain model, and choose with train.parallel.type."
        )
    synced = [name[:-1] for name, module in named_modules(model) if isinstance(module, nn.SyncBatchNorm)]
    if synced:
        raise place.error(
            f"{first_few(synced)} is a SyncBatchNorm, whose statistics depend on the number of ranks. "
            "Use plain batch norm, which then goes by a micro-batch, or GroupNorm."
        )
    capped = [name[:-1] for name, module in named_modules(model) if _renormalizes(module)]
    if capped and plan.world.size > 1:
        raise place.error(
            f"{first_few(capped)} has a max_norm, and so changes its weights in each rank's own micro-batches. "
            "Take that out, and call weight.data.renorm_ in a hook's after_optimizer_step."
        )
    lazy = [name for name, each in named_parameters(model).items() if nn.parameter.is_lazy(each)]
    if lazy:
        raise place.error(
            f"{first_few(lazy)} would get its values in a first micro-batch, which is another on each rank. "
            "Call the model once before you pass it."
        )


def check_hooks(plan: RunPlan, state: TrainState, hooks: HookRunner) -> None:
    """Refuse accumulation, state that follows a rank's own micro-batches, and a norm that can't be exact."""
    source = state.feeds.train.source
    if plan.world.size > 1 and not source.is_stream and has_state(source.dataset):
        raise _place(plan).error(
            f"{type(source.dataset).__name__} has a state, and each rank's copy would give only its own micro-batches. "
            "Derive its samples from their index, set_epoch and the global RNG, and take out its state_dict."
        )
    if hooks.longest_window() > 1:
        raise _place(plan).error(
            "an iteration is one update already, so there is nothing to accumulate. Take out cumulative_iters or "
            "GradientAccumulationHook, and raise global_batch_size instead."
        )
    clips = [hook.clip for hook in hooks.hooks if isinstance(hook, OptimizerHook)]
    for clip in filter(None, [*clips, *(each.entry.clip for each in state.optimization.all_updaters)]):
        if clip.max_norm is not None and float(clip.norm_type) not in NORM_TYPES:
            raise _place(plan).error(f"a norm of type {clip.norm_type} would depend on the sharding. Use 1, 2 or inf.")


def describe(plan: RunPlan, state: TrainState, logger: logging.Logger) -> None:
    """Log how a global batch is dealt, and warn of each of the `causes`."""
    size, count, ranks = plan.global_batch_size, state.feeds.train.source.micro_batches, plan.world.size
    assert size is not None
    assert count is not None
    idle = f" In the last, {-count % ranks} of them wait(s)." if count % ranks else ""
    logger.info(
        f"A global batch of {size} is {count} micro-batch(es) of {size // count}, "
        f"in {-(-count // ranks)} round(s) on {ranks} rank(s).{idle}"
    )
    if plan.train.threads is None and plan.device.type == "cpu":
        logger.info("The bits depend on the threads, so a global batch uses 1. train.threads sets another number.")
    for cause in causes(plan, state):
        logger.warning(f"The bits depend on the number of ranks: {cause}.")


def causes(plan: RunPlan, state: TrainState) -> Iterator[str]:
    """The arithmetic that makes the last bits of this job depend on the number of ranks after all."""
    if plan.train.parallel.type == "fsdp":
        yield from _causes_under_fsdp(plan, state)
    if plan.compile_options is not None and plan.compile_options.get("dynamic"):
        yield "train.compile picks kernels by the shapes that a rank has seen. Give it `dynamic: false`"
    for feed in state.feeds.validation.values():
        sampler = feed.source.own_sampler
        if is_split(sampler) and type(sampler) is not torch.utils.data.DistributedSampler:
            yield f"the validation sampler {type(sampler).__name__} gives each rank its own share"


def _causes_under_fsdp(plan: RunPlan, state: TrainState) -> Iterator[str]:
    """An update has the same bits on any shards only if it treats each element on its own, in float32."""
    for optimizer in state.optimization.optimizers.values():
        name = type(optimizer).__name__
        if not kinds.is_torchs(optimizer) or type(optimizer).step.__qualname__.partition(".")[0] not in ELEMENTWISE:
            yield f"under FSDP {name} may round by the shards. These don't: torch's {', '.join(ELEMENTWISE)}"
        elif any(group.get("fused") for group in optimizer.param_groups):
            yield f"under FSDP a fused {name} rounds by the shards. Take out `fused`"
    parameters = named_parameters(state.modules.trained).items()
    wide = (torch.float32, torch.float64)
    narrow = [name for name, each in parameters if each.requires_grad and each.dtype not in wide]
    if narrow:
        yield f"under FSDP the steps of {first_few(narrow)} round by the shards. Keep trained weights in float32"
    if plan.compile_options is not None:
        yield "train.compile makes other kernels under FSDP than on one process"


def _renormalizes(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
