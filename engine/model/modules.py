"""The modules of a run with their roles, and the one function that places a model."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import libraries, rng
from ..distributed import fsdp
from ..distributed.buffers import SharedBuffers
from ..distributed.tensors import scatter, share_parameters
from ..plan import RunPlan
from ..wrappers import named_parameters, unwrap
from . import gathered, precision
from .casts import Casts
from .compiling import StaticGraphs
from .deferred import MissingWeights, give_memory, tensors_of
from .recompute import layers_to_recompute, recomputing
from .widening import Widening


class Placement:
    """What `place_model` has made of a model, and what must be in force while it computes."""

    def __init__(self, plan: RunPlan, casts: Casts | None, recomputed: list[nn.Module], is_sharded: bool) -> None:
        self.casts = casts
        self.recomputed = recomputed
        self.is_sharded = is_sharded
        self._compile_options = plan.compile_options

    def compile(self, module: Any) -> Any:
        """`torch.compile` with the run's options, or else the module as it is."""
        return module if self._compile_options is None else torch.compile(module, **self._compile_options)


def place_model(model: nn.Module, plan: RunPlan, missing: set[str]) -> Placement:
    """Put a model on this rank's device, with the weights of rank 0. A collective.

    From the inside of a layer outwards, a call then goes through:

    1. casts, which give it narrow copies of its weights;
    2. recomputation, which runs it again in the backward pass, casts included;
    3. compiling, of each recomputed layer on its own and of the model around them;
    4. sharding, which gathers the layer's weights before all that and frees them afterwards.

    Only sharding changes the model for good. The first two are attached by `Modules.computing`, so that between the
    trainer's calls the user has a plain model, which can be scripted or pickled.

    Args:
        model: On any device, or on the meta device.
        plan: Says which of the four the run has.
        missing: The names of the tensors that have no values yet. They get memory, and nothing is sent for them.
    """
    is_given_sharded = fsdp.is_sharded_model(model)
    is_sharded = is_given_sharded or (plan.world.size > 1 and plan.train.parallel.type == "fsdp")
    casts = None if plan.param_type is None else Casts(plan.param_type, swaps=not is_sharded)
    placement = Placement(plan, casts, layers_to_recompute(unwrap(model), plan.train), is_sharded)
    if is_sharded:
        gathered.check_hooks(model)
    if is_sharded and plan.device.type == "cpu":
        fsdp.release_freed_memory()
    if is_given_sharded:
        _take_sharded(model, plan, is_empty=bool(missing))
    elif is_sharded:
        _shard(model, plan, missing)
    else:
        _replicate(model, plan)
    return placement


def _replicate(model: nn.Module, plan: RunPlan) -> None:
    if any(tensor.is_meta for tensor in tensors_of(model).values()):
        give_memory(model, plan.device)
    model.to(plan.device)
    if plan.world.size > 1:
        share_parameters(model)
        if plan.is_global:
            SharedBuffers(model, plan.world, plan.device).share()


def _shard(model: nn.Module, plan: RunPlan, missing: set[str]) -> None:
    """Shard layer by layer, and then fill the shards from rank 0, which alone may have the whole weights."""
    whole = {name: each.detach() for name, each in named_parameters(model).items()} if plan.world.is_main else {}
    prepare = functools.partial(give_memory, device=plan.device)
    mesh = plan.mesh.for_torch(plan.device, plan.train.parallel.timeout)
    fsdp.shard(unwrap(model), plan.train.parallel.wrap, mesh, plan.param_type, prepare)
    for name, parameter in named_parameters(model).items():
        if name not in missing:
            scatter(parameter, whole.pop(name, None), plan.world)
    SharedBuffers(model, plan.world, plan.device).share()


def _take_sharded(model: nn.Module, plan: RunPlan, *, is_empty: bool) -> None:
    """For a model that the user has sharded. One from the meta device gets memory, and keeps its real buffers."""
    fsdp.check_is_data_parallel(model, plan.world.size)
    if plan.train.parallel.replicas > 1 or plan.param_type is not None:
        raise (plan.place / "train" / "parallel").error(
            "the model is sharded already, so `replicas` and `param_dtype` can't apply. Pass the plain model, "
            "which may be on the meta device."
        )
    if is_empty:
        buffers = {name: each for name, each in model.named_buffers(remove_duplicate=False) if not each.is_meta}
        model.to_empty(device=plan.device)
        for name, buffer in buffers.items():
            model.get_buffer(name).data = buffer.to(plan.device)


@dataclass
class FrozenModel:
    """A placed model that is never trained or saved.

    Attributes:
        module: The plain one.
        compiled: The same, inside `torch.compile` if the run has that.
        fingerprint: Of its weights' values, however they are sharded. A checkpoint has this in their place.
    """

    module: nn.Module
    compiled: nn.Module
    placement: Placement
    fingerprint: dict[str, Any]


class Modules:
    """The modules of a run, by their roles.

    Attributes:
        trained: The model as the user gave it or the config built it. Optimizers train it, and the model file has it.
        compiled: The same, inside `torch.compile` if the run has that.
        loss: The config's loss, which may be a function or None. A module's state is part of the trainer state.
        frozen: The frozen models by name. They have no state, and so no role in `by_role`.
        has_adapter: Whether checkpoints leave out the weights that were never trained, unless they are told not to.
        by_role: Those that are modules, by the name of their role. A savepoint takes this.
        placement: What `place_model` has returned for the trained one.
        missing: Its weights that have no values yet.
        widening: Keeps those that are trained in fp32.
        threads: The number of threads with which they compute.
        without_cache: A context for steps, in which a library's model keeps no cache for generating.
    """

    def __init__(
        self,
        plan: RunPlan,
        trained: nn.Module,
        loss: Any,
        frozen: Mapping[str, FrozenModel],
        placement: Placement,
        missing: MissingWeights,
        widening: Widening,
        logger: logging.Logger,
    ) -> None:
        self.threads = precision.Threads(plan)
        self.widening = widening
        self.without_cache = libraries.without_cache(
            nn.ModuleList([trained, *(each.module for each in frozen.values())])
        )
        self.frozen = frozen
        self.has_adapter = any(each.has_adapter for each in libraries.wrappers_in(trained))
        self.trained = trained
        self.compiled: nn.Module = placement.compile(trained)
        self.loss = loss
        self.beside_model = {"loss": loss} if isinstance(loss, nn.Module) else {}
        self.by_role = {"model": trained, **self.beside_model}
        self.placement = placement
        self.missing = missing
        self.loss_parameters = [parameter for _, parameter in self.named_loss_parameters()]
        self._plan = plan
        self._is_computing = False
        self._static_graphs = StaticGraphs(logger)
        self._buffers = SharedBuffers(trained, plan.world, plan.device) if plan.world.size > 1 else None
        repeated = self.by_role.values() if plan.deterministic else placement.recomputed
        layers = [each for root in repeated for each in root.modules() if isinstance(each, nn.RNNBase)]
        self._cudnn_layers = layers if plan.device.type == "cuda" else []

    def named_loss_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """Those that are the loss's own. Every rank has them whole, and neither DDP nor FSDP knows of them."""
        named = list(self.loss.named_parameters()) if isinstance(self.loss, nn.Module) else []
        of_model = set(self.trained.parameters()) if named else set()
        return [(name, each) for name, each in named if each not in of_model]

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Around each call of the trainer: the run's threads and kernels, its casts and its recomputation.

        Blocks may be nested, as when an evaluation comes inside training.
        """
        placement = self.placement
        with contextlib.ExitStack() as stack:
            if not self._is_computing:
                self._is_computing = True
                stack.callback(setattr, self, "_is_computing", False)
                stack.enter_context(self.threads.in_force())
                stack.enter_context(precision.kernels(self._plan))
                stack.enter_context(self._static_graphs.in_force())
                for layer in self._cudnn_layers:
                    stack.enter_context(layer.register_forward_pre_hook(_before_recurrent_layer))
                stack.enter_context(recomputing(placement.recomputed, placement.casts, placement.compile))
                if placement.casts is not None:
                    stack.enter_context(placement.casts.attached(unwrap(self.trained)))
                for frozen in self.frozen.values():
                    if frozen.placement.casts is not None:
                        stack.enter_context(frozen.placement.casts.attached(unwrap(frozen.module)))
                if placement.is_sharded:
                    stack.enter_context(gathered.watching_writes(self.trained))
            yield

    def prepare_gpu_step(self) -> None:
        """Before each training forward pass on a GPU."""
        if any(layer.dropout and layer.training for layer in self._cudnn_layers):  # A direct `forward` has no hooks.
            rng.reseed_cudnn(self._plan.device)
        if self._plan.has_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def share_buffers(self) -> None:
        """Give every rank the model's buffers of rank 0, which are the ones that are saved. A collective."""
        if self._buffers is not None:
            self._buffers.share()

    def reshard(self) -> None:
        """Have a sharded model's parameters be this rank's own part again, where a forward pass has gathered them."""
        if self.placement.is_sharded:
            fsdp.reshard(self.trained)


def _before_recurrent_layer(layer: Any, inputs: Any) -> None:
    """Make this call's dropout a function of the GPU's stream.

    cuDNN has a generator of its own for it, which neither a checkpoint nor a recomputation can put back. It is seeded
    anew whenever the stream is set, so a layer that is computed again would get other masks than it first had.
    """
    if layer.dropout and layer.training:
        torch.compiler.disable(rng.reseed_cudnn)(torch.device("cuda"))
