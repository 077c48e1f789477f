"""How the ranks share one model: what to call for a step, and how its gradients meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..wrappers import is_sharded, local, offset_of, unwrap
from . import fsdp
from .world import World

_SCATTERED = 2**23  # Bytes at a time.


class Parallel:
    """One process, and the interface of the other ways."""

    sharded = False
    # Whether torch's own hooks reduce the gradients, and so need a backward pass through the whole model.
    hooked = False

    def __init__(self, model: nn.Module, world: World, compile: Callable[[Any], Any]) -> None:
        self.world = world
        self._given = model
        self.compile = compile
        self.model: nn.Module = compile(model)
        self.evaluation_model = self.model
        self.seams: list[nn.Module] = []  # Under a global batch: see `seams.py`.

    def before_step(self, opens_window: bool, closes_window: bool) -> None:
        """Make `model` ready for a training step."""

    def reduce_gradients(self, parameters: list[nn.Parameter], *, keeps_sparse: bool) -> None:
        """Average over ranks whatever the backward pass has not. A sparse gradient may become dense, or not."""

    def drop_window(self) -> None:
        """Be as at a boundary, although the window has not closed."""

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the ones that are saved."""
        if self.world.size > 1:
            share_buffers(self._given.modules())

    def before_evaluation(self) -> None:
        """Let a rank call the model on its own, as far as that can be."""

    def after_evaluation(self) -> None:
        """Leave the model as a training step would."""

    def why_inexact(self) -> str | None:
        """What would make a resumed run add its gradients in another order."""
        return None

    def show_shards(self) -> None:
        """Have the model's parameters be this rank's own part again, where a forward pass has gathered them."""

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, on the value's device."""
        if self.world.size > 1:
            dist.all_reduce(value := value.clone())
        return value

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        """The mean over ranks, on the value's device."""
        if self.world.size > 1:
            value = value / self.world.size
            dist.all_reduce(value)
        return value


class Replicated(Parallel):
    """For a custom `train_step`, which may call parts of the model and update several optimizers."""

    def before_step(self, opens_window: bool, closes_window: bool) -> None:
        if opens_window:
            self.share_buffers()

    def reduce_gradients(self, parameters: list[nn.Parameter], *, keeps_sparse: bool) -> None:
        found = [parameter.grad for parameter in parameters]
        flags = [each is not None for each in found] + [each is not None and each.is_sparse for each in found]
        flags = self.world.any_each(flags)
        gradients = {
            parameter: torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            for parameter, gradient, anywhere in zip(parameters, found, flags, strict=False)
            if anywhere
        }
        _in_buckets(gradients.values(), lambda flat: dist.all_reduce(flat.div_(self.world.size)))
        for parameter, is_sparse in zip(parameters, flags[len(found) :], strict=True):
            if parameter in gradients:
                parameter.grad = (
                    gradients[parameter].to_sparse(1) if is_sparse and keeps_sparse else gradients[parameter]
                )


class DDP(Parallel):
    """Every rank has the whole model, and torch's wrapper averages the gradients. It owns that wrapper."""

    hooked = True

    def __init__(self, model: nn.Module, world: World, compile: Callable[[Any], Any]) -> None:
        super().__init__(model, world, compile)
        self._wrapper = users_wrapper(model)
        self._is_ours = self._wrapper is None
        self._parameters = list(model.parameters())
        self._trainable: list[bool] | None = None
        self._buffers_due = True
        if self._wrapper is not None:
            self.evaluation_model = compile(self._wrapper.module)

    def before_step(self, opens_window: bool, closes_window: bool) -> None:
        if self._is_ours and opens_window:
            trainable = [parameter.requires_grad for parameter in self._parameters]
            if trainable != self._trainable:
                self._wrap(trainable)
        if self._wrapper is not None:
            self._wrapper.require_backward_grad_sync = closes_window  # What `no_sync()` sets.

    def drop_window(self) -> None:
        if self._wrapper is not None:
            self._wrapper.require_forward_param_sync = True

    def before_evaluation(self) -> None:
        """Its step may call the wrapper, whose own broadcast would miss a rank without data."""
        if self._wrapper is not None:
            self._buffers_due = self._wrapper.require_forward_param_sync
            self._wrapper.require_forward_param_sync = False

    def after_evaluation(self) -> None:
        if self._wrapper is not None:
            self._wrapper.require_forward_param_sync = self._buffers_due

    def why_inexact(self) -> str | None:
        wrapper = self._wrapper
        if wrapper is None or self.world.size < 3 or (wrapper.find_unused_parameters and not wrapper.static_graph):
            return None
        return "the model's own DDP wrapper regroups its gradients, unless it has find_unused_parameters=True"

    def _wrap(self, trainable: list[bool]) -> None:
        """DDP reduces only what was trainable when it was built, so unfreezing needs a new one."""
        self._trainable = trainable
        # Without `find_unused_parameters`, DDP regroups gradients after its first step. The order of the
        # sums then depends on when the process started, and a resume on three ranks is not exact.
        self._wrapper = DistributedDataParallel(self._given, find_unused_parameters=True, init_sync=False)
        self.model = self.compile(self._wrapper)


class FSDP(Parallel):
    """Every rank has a shard of each parameter."""

    sharded = True
    hooked = True

    def __init__(self, model: nn.Module, world: World, compile: Callable[[Any], Any]) -> None:
        super().__init__(model, world, compile)
        if next(model.parameters()).device.type == "cpu":
            fsdp.release_freed_memory()

    def before_step(self, opens_window: bool, closes_window: bool) -> None:
        if opens_window:
            self.share_buffers()

    def reduce_gradients(self, parameters: list[nn.Parameter], *, keeps_sparse: bool) -> None:
        """A layer that ran twice under reentrant checkpointing stays gathered, and would miss the update."""
        fsdp.reshard(self._given)

    def after_evaluation(self) -> None:
        fsdp.reshard(self._given)

    show_shards = after_evaluation


def parallelize(
    model: nn.Module, world: World, compile: Callable[[Any], Any], custom_step: bool, is_global: bool
) -> Parallel:
    """The way that fits `model`, which is on its device, and already sharded if it is to be."""
    if fsdp.is_sharded_model(unwrap(model)):
        return FSDP(model, world, compile)
    if world.size == 1 or is_global:  # A global batch's step adds the gradients itself.
        return Parallel(model, world, compile)
    if custom_step and users_wrapper(model) is None:
        return Replicated(model, world, compile)
    return DDP(model, world, compile)


def share_parameters(model: nn.Module) -> None:
    """Start every rank from the weights of rank 0, however they were seeded."""
    for parameter in model.parameters():
        shared = parameter.detach().to(_wire_for(parameter)).contiguous()
        dist.broadcast(shared, src=0)
        parameter.detach().copy_(shared)


def scatter(target: torch.Tensor, source: torch.Tensor | None, world: World) -> None:
    """Fill this rank's part of `target` from rank 0's `source`, a few rows at a time. A collective."""
    if world.size == 1 or not target.numel():
        local(target).detach().copy_(local(target) if source is None else source)
        return
    part, shape = torch.atleast_1d(local(target).detach()), target.shape or (1,)
    start, step = [*offset_of(target), 0][0], max(1, _SCATTERED // (math.prod(shape[1:]) * part.element_size()))
    for first in range(0, shape[0], step):
        rows = torch.empty(min(step, shape[0] - first), *shape[1:], dtype=part.dtype, device=_wire_for(part))
        if source is not None:
            rows.copy_(torch.atleast_1d(source)[first : first + step])
        dist.broadcast(rows.view(-1).view(torch.uint8), src=0)
        if (low := max(first, start)) < (high := min(first + len(rows), start + len(part))):
            part[low - start : high - start] = rows[low - first : high - first]


def _wire_for(tensor: torch.Tensor) -> str:
    return "cuda" if tensor.is_cuda or "gloo" not in dist.get_backend_config() else "cpu"


def share_buffers(modules: Iterable[nn.Module]) -> None:
    """Give every rank the values of rank 0. Two names may be one tensor on some ranks alone, so each is sent."""
    found = (each for module in modules for each in module._buffers.values())
    whole = [each for each in found if each is not None and not is_sharded(each)]
    _in_buckets(whole, lambda flat: dist.broadcast(flat, src=0))


def users_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)
    return model if isinstance(model, DistributedDataParallel) else None


def _in_buckets(tensors: Iterable[torch.Tensor], collective: Callable[[torch.Tensor], Any]) -> None:
    """Apply an in-place collective to many tensors, a few megabytes at a time."""
    buckets: dict[Any, list[list[torch.Tensor]]] = {}
    filled: dict[Any, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if kind not in filled or filled[kind] + tensor.nbytes > 2**25:
            buckets.setdefault(kind, []).append([])
            filled[kind] = 0
        buckets[kind][-1].append(tensor.detach())
        filled[kind] += tensor.nbytes
    for bucket in (bucket for same_type in buckets.values() for bucket in same_type):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))
