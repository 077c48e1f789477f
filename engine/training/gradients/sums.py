"""How gradients are added up: the interface, the ways of a run without a global batch, and the choice among all.

To add a way, subclass `GradientSum`, and have `choose_sum` return it. One for a global batch subclasses `OrderedSum`
in `ordered.py`, whose further methods `GlobalDealer` calls.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...distributed import ddp
from ...distributed.tensors import average_in_place
from ...errors import ConfigError
from ...metrics.counting import Weight, backward
from ...model import gathered
from ...model.modules import Modules
from ...optim.optimization import Number, Optimization, Updater, is_one, value_of
from ...plan import RunPlan
from ...wrappers import users_ddp
from .shared_loss import SharedLoss, gradients_kept
from .weighting import Weighting, silence_if_void

_DIVISIBLE = (torch.strided, torch.sparse_coo)


def choose_sum(plan: RunPlan, modules: Modules, optimization: Optimization) -> GradientSum:
    """The way that fits a run. The model is on its device, and already sharded if it is to be."""
    kind: type[GradientSum]
    is_sharded = modules.placement.is_sharded
    if plan.is_global and is_sharded:
        from .sharded import ShardedSum  # Importing FSDP takes a second.

        kind = ShardedSum
    elif plan.is_global:
        from .ordered import OrderedSum, ReplicatedSum

        kind = OrderedSum if plan.world.size == 1 else ReplicatedSum
    elif is_sharded:
        kind = FSDPSum
    elif plan.world.size == 1:
        kind = GradientSum
    else:
        kind = DDPSum if _fits_wrapper(plan, modules.trained) else AllReduceSum
    return kind(plan, modules, optimization)


def _fits_wrapper(plan: RunPlan, model: nn.Module) -> bool:
    """Whether torch's DDP wrapper can average the gradients. One that the user has applied must."""
    is_sparse_on_gpu = plan.device.type == "cuda" and ddp.has_sparse_gradients(model)
    wrapper = users_ddp(model)
    if wrapper is None:
        return not plan.has_own_step and not is_sparse_on_gpu
    if is_sparse_on_gpu and "nccl" in torch.distributed.get_backend_config(wrapper.process_group):
        raise ConfigError(
            "The model is wrapped for DDP and has an embedding with sparse gradients, which NCCL can't add. "
            "Pass the plain model: the trainer then sends them dense."
        )
    return True


class GradientSum:
    """Turns the losses of a window into their mean's gradients. This class does so on one process, in `.grad`.

    For each batch the step calls `begin_batch`, `add` for each loss, and `end_batch`. It calls `finish` just before an
    optimizer's update. A subclass says how the ranks' gradients meet.

    Attributes:
        model: What `train_step` is given. It may be wrapped or compiled.
        evaluation_model: What `evaluation_step` calls. No rank waits for another in it, unless it is sharded.
    """

    # Whether hooks of torch's reduce the gradients, and so need a backward pass through the whole model.
    is_hooked = False
    # Whether each rank's gradients stay its own until `finish` has divided them.
    is_local = False

    def __init__(self, plan: RunPlan, modules: Modules, optimization: Optimization) -> None:
        self.model = self.evaluation_model = modules.compiled
        self._plan = plan
        self._world = plan.world
        self._modules = modules
        self._optimization = optimization
        self._weightings: dict[Updater, Weighting | None] = {}
        self._shared_loss = None
        if optimization.joint is not None:
            self._shared_loss = SharedLoss(optimization.joint.members, self._backward, modules, self.is_hooked)

    def attached(self) -> AbstractContextManager[Any]:
        """Around the training loop."""
        self.end_batch()  # An error may have left one open.
        return nullcontext()

    def aligned(self) -> AbstractContextManager[Any]:
        """Around a pass over validation data: what makes the model compute the same with and without FSDP."""
        return nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around calls of the model that no backward pass follows. It is left as a training step would leave it."""
        try:
            yield
        finally:
            self._modules.reshard()

    def begin_batch(self, *, opens: bool, closes: bool) -> None:
        """Make `model` ready for a batch, which may open its window and may close it."""
        if opens and self._world.size > 1:
            self._modules.share_buffers()

    def add(self, updater: Updater, loss: torch.Tensor, weight: Weight, *, may_share: bool = True) -> bool:
        """Add the gradients of a batch's loss to the window of `updater`.

        Args:
            updater: The optimizer that gets them. The parameters of others are left as they are.
            loss: A mean over the batch.
            weight: The batch's share in the window's mean.
            may_share: Whether the loss may be given to another optimizer next.

        Returns:
            Whether `updater` now has all its gradients, and so can step at once.
        """
        closes = self._optimization.window.closes
        weighted = self._weigh(updater, loss, weight)
        scaled = weighted if updater.scaler is None else updater.scaler.scale(weighted)
        if self._shared_loss is not None and may_share and updater is not self._optimization.joint:
            weighting = self._weightings[updater]
            terms = () if weighting is None else (weight.count(), weighting.first)
            self._shared_loss.backward(updater, loss, terms, scaled)
        else:
            self._backward(updater, scaled)
        if len(updater.losses) == 1 and (updater.has_closure or not closes) and self._plan.has_cuda_graphs:
            updater.copy_gradients()
        return closes

    def _weigh(self, updater: Updater, loss: torch.Tensor, weight: Weight) -> torch.Tensor:
        """Count a batch in the window, and return its part of the window's mean."""
        length, world = self._optimization.window.length, self._world
        if not updater.losses:
            is_only_batch = length == 1 and world.size == 1
            self._weightings[updater] = (
                None
                if is_only_batch
                else Weighting(world, self._plan.device, length, is_local=self.is_local, is_fp16=bool(updater.scaler))
            )
        updater.losses.append((loss if length == 1 else loss.detach().clone(), weight.count))
        weighting = self._weightings[updater]
        weighted = loss if weighting is None else weighting.scale(loss, weight)
        if weight.may_divide_by_zero:
            silence_if_void(loss, weight.count())
        if updater.has_closure:
            updater.mean_loss = updater.mean_loss + value_of(weighted, weight.count())
        return weighted

    def _backward(
        self, updater: Updater, loss: torch.Tensor, guests: Sequence[nn.Parameter] = (), *, keeps_graph: bool = False
    ) -> None:
        """A backward pass whose gradients reach the parameters of `updater`, and `guests`, and no others."""
        others = updater.other_parameters()
        if guests:
            others = list(set(others).difference(guests))
        if not others:
            self._backward_to_all(loss, keeps_graph)
        elif updater.is_alone or self.is_hooked:
            with gradients_kept(others):
                self._backward_to_all(loss, keeps_graph)
        else:
            wanted = [parameter for parameter in (*updater.parameters, *guests) if parameter.requires_grad]
            backward(loss, wanted, keeps_graph=keeps_graph)

    def _backward_to_all(self, loss: torch.Tensor, keeps_graph: bool) -> None:
        backward(loss, keeps_graph=keeps_graph)

    def end_batch(self) -> None:
        """After the batch's `after_train_iter`."""
        if self._shared_loss is not None:
            self._shared_loss.end_batch()

    def finish(self, updater: Updater) -> None:
        """Give the parameters of `updater` the gradients of the window's mean loss. On several ranks, a collective."""
        weighting = self._weightings.pop(updater, None)
        if weighting is None:
            return
        divisor = weighting.divisor()
        if updater.has_closure:
            updater.mean_loss = self._world.mean(updater.mean_loss / divisor)
        divide_gradients(updater, divisor)

    def _average(self, parameters: list[nn.Parameter], *, keeps_sparse: bool) -> None:
        """Average gradients over the ranks. A parameter that only some have reached gets zeros on the others."""
        found = [parameter.grad for parameter in parameters]
        flags = [each is not None for each in found] + [each is not None and each.is_sparse for each in found]
        flags = self._world.any_each(flags)
        gradients = {
            parameter: torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            for parameter, gradient, is_reached in zip(parameters, found, flags, strict=False)
            if is_reached
        }
        average_in_place(gradients.values(), self._world)
        for parameter, is_sparse in zip(parameters, flags[len(found) :], strict=True):
            if parameter in gradients:
                mean = gradients[parameter]
                parameter.grad = mean.to_sparse(1) if is_sparse and keeps_sparse else mean

    def _average_beside_model(self, updater: Updater) -> None:
        """For a sum whose hooks reduce the model's gradients alone."""
        own = set(updater.parameters) if self._modules.loss_parameters else set()
        parameters = [each for each in self._modules.loss_parameters if each in own]
        if parameters:
            self._average(parameters, keeps_sparse=False)

    def drop_window(self) -> None:
        """Be as between two windows, although the last has not closed."""
        self.end_batch()


def divide_gradients(updater: Updater, divisor: Number) -> None:
    """In place, also those that are sparse."""
    for parameter in () if is_one(divisor) else updater.parameters:
        gradient = parameter.grad
        if gradient is not None:
            (gradient if gradient.layout in _DIVISIBLE else gradient.values()).div_(divisor)


class AllReduceSum(GradientSum):
    """Averages the gradients over the ranks just before each update.

    It is for a custom `train_step`, which may call parts of the model and update several optimizers, as DDP's wrapper
    does not allow. It also serves sparse gradients on GPUs, which it sends dense.
    """

    is_local = True

    def finish(self, updater: Updater) -> None:
        super().finish(updater)
        for member in updater.members:
            self._average(member.parameters, keeps_sparse=isinstance(member.optimizer, torch.optim.SparseAdam))


class DDPSum(GradientSum):
    """torch's DDP wrapper averages the gradients during the backward pass. It is ours, or the user's."""

    is_hooked = True

    def __init__(self, plan: RunPlan, modules: Modules, optimization: Optimization) -> None:
        super().__init__(plan, modules, optimization)
        self._wrapper = users_ddp(modules.trained)
        self._is_ours = self._wrapper is None
        # A wrapper of the user's sends the buffers once more, and then finds the same shapes on all ranks.
        self._shares_buffers = self._wrapper is None or ddp.sends_all_buffers(self._wrapper)
        self._parameters = list(modules.trained.parameters())
        self._trainable: list[bool] | None = None
        if self._wrapper is not None:
            self.evaluation_model = modules.placement.compile(self._wrapper.module)
        else:
            ddp.silence_unused_parameters_hint(plan.device)

    def begin_batch(self, *, opens: bool, closes: bool) -> None:
        if self._is_ours and opens:
            self._wrap_if_changed()
        if opens and self._shares_buffers:
            self._modules.share_buffers()
        if self._wrapper is not None:
            self._wrapper.require_backward_grad_sync = closes  # What `no_sync()` sets.

    def _backward_to_all(self, loss: torch.Tensor, keeps_graph: bool) -> None:
        wrapper = self._wrapper
        assert wrapper is not None
        goes_by_graph = wrapper.find_unused_parameters and not wrapper.static_graph
        is_nested = goes_by_graph and wrapper.require_backward_grad_sync and ddp.may_nest_backward(loss, wrapper)
        with ddp.reducing_afterwards(wrapper) if is_nested else nullcontext():
            backward(loss, keeps_graph=keeps_graph)

    def finish(self, updater: Updater) -> None:
        self._average_beside_model(updater)
        super().finish(updater)

    def _wrap_if_changed(self) -> None:
        """DDP reduces only what was trainable when it was built, so unfreezing needs a new wrapper."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:
            self._trainable = trainable
            # Without `find_unused_parameters`, DDP regroups gradients after its first step. The order of the
            # sums then depends on when the process started, and a resume on three ranks is not exact.
            self._wrapper = DistributedDataParallel(self._modules.trained, find_unused_parameters=True, init_sync=False)
            self._wrapper.broadcast_buffers = False  # Its way needs the same shapes on all ranks.
            self.model = self._modules.placement.compile(self._wrapper)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A custom step may call the wrapper, whose own broadcast of the buffers would miss a rank without data."""
        wrapper = self._wrapper
        if wrapper is None:
            yield
            return
        was_due = wrapper.require_forward_param_sync
        wrapper.require_forward_param_sync = False
        try:
            yield
        finally:
            wrapper.require_forward_param_sync = was_due

    def drop_window(self) -> None:
        super().drop_window()
        if self._wrapper is not None:
            self._wrapper.require_forward_param_sync = True


class FSDPSum(GradientSum):
    """FSDP reduces each layer's gradients to the shards during the backward pass."""

    is_hooked = True

    def finish(self, updater: Updater) -> None:
        """A layer that ran twice under reentrant checkpointing stays gathered, and would miss the update."""
        self._modules.reshard()
        gathered.check_hooks(self._modules.trained)
        self._average_beside_model(updater)
        super().finish(updater)
