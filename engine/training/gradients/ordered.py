"""Adds the gradients of a global batch in the order of its micro-batches, whichever ranks have computed them.

The micro-batches are trained in rounds, one on each rank. After a round, an all-to-all hands each rank its slice of all
their gradients, and it adds those in turn. So each element goes through the very additions that one process makes.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed import fsdp
from ...distributed.gradient_slices import Exchanges, Gradients, WholeSlice
from ...distributed.tensors import buckets
from ...errors import ConfigError
from ...metrics.counting import Weight
from ...model.modules import Modules
from ...optim.optimization import Number, Optimization, Updater, as_number
from ...plan import RunPlan
from ...wrappers import unwrap, with_copied_views
from .sums import GradientSum, divide_gradients
from .weighting import silence_if_void

_LEAST_BUCKET = 2**20
_MOST_BUCKET = 2**25


class Term(NamedTuple):
    """A micro-batch's loss for one optimizer."""

    loss: Number
    weight: Number
    is_given: bool


class OrderedSum(GradientSum):
    """The ordered sum on one process, and the interface that `GlobalDealer` drives.

    The dealer calls `begin_round` and `end_round` around each micro-batch. After the last, it hands every rank's
    `layers_run` to `compare_layers`, and each optimizer's mean loss to `set_mean`. No optimizer steps until then, so
    `add` always returns False.

    A micro-batch's gradient is whole before it is added, even if several backward passes have made it.
    """

    def __init__(self, plan: RunPlan, modules: Modules, optimization: Optimization) -> None:
        super().__init__(plan, modules, optimization)
        assert plan.global_batch_size is not None
        self._size = plan.global_batch_size
        self._layers = _layers_to_align(modules.trained, plan)
        self._live = 0  # The first so many ranks have a micro-batch in the current round.
        self._terms: dict[int, Term] | None = None  # The current round's, by the index of their updater.
        self._totals: dict[Updater, Gradients] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.drop_window()
        with self.aligned():
            yield

    def aligned(self) -> AbstractContextManager[Any]:
        return _layer_edges(self._layers)

    def outside_train_step(self, stage: str) -> AbstractContextManager[Any]:
        """Around a micro-batch's stage, which a rank without a micro-batch does not have."""
        return nullcontext()

    def drop_window(self) -> None:
        self._terms = None
        self._totals = {}

    def begin_round(self, live: int) -> None:
        """The first `live` ranks have a micro-batch in this round."""
        self._live = live
        self._terms = {}

    def add(self, updater: Updater, loss: torch.Tensor, weight: Weight, *, may_share: bool = True) -> bool:
        """Differentiate one micro-batch's loss, weighted by its count. Returns False: the update comes later."""
        optimization, terms = self._optimization, self._terms
        index = optimization.all_updaters.index(updater)
        if terms is None:
            raise ConfigError("With a global batch, call update in train_step or in after_micro_batch.")
        if index in terms:
            raise ConfigError(
                f"update was called twice for {updater.name!r} in one micro-batch, but with a global batch an "
                "optimizer steps once in an iteration. Add the losses."
            )
        count = as_number(weight.count())
        if weight.may_divide_by_zero:
            silence_if_void(loss, count)
        if isinstance(count, float) and count < 0:
            raise ConfigError(f"loss_weight must be 0 or more, found {count:g}.")
        terms[index] = Term(as_number(loss), count, weight.is_given)
        updater.losses = [(loss.detach(), lambda: count)]  # Until `set_mean`, it only shows that it is in use.
        weighted = loss * (count / self._size)
        scaled = weighted if updater.scaler is None else updater.scaler.scale(weighted)
        # No weight moves until the last micro-batch is done, so another optimizer can use the same graph.
        has_more = updater is not optimization.joint and len(terms) < len(optimization.updaters)
        self._take(updater, updater.parameters, partial(self._differentiate, updater, scaled, has_more))
        return False

    def _differentiate(self, updater: Updater, loss: torch.Tensor, keeps_graph: bool) -> None:
        self._backward(updater, loss, keeps_graph=keeps_graph)
        if self._plan.has_cuda_graphs:
            updater.copy_gradients()

    def _take(self, updater: Updater, parameters: Sequence[nn.Parameter], backward: Callable[[], None]) -> None:
        """Add what `backward` gives `parameters` to the sum of `updater`, and leave them without gradients."""
        backward()
        totals = self._totals.setdefault(updater, {})
        for parameter, gradient in _taken_from(parameters).items():
            if parameter not in totals:
                totals[parameter] = gradient
            elif gradient.is_complex():  # As the ranks add them.
                torch.view_as_real(totals[parameter]).add_(torch.view_as_real(gradient))
            else:
                totals[parameter].add_(gradient)

    def end_round(self) -> dict[int, Term]:
        """Returns the losses that this rank has had in it, by the index of their updater. A collective."""
        terms = self._terms or {}
        self._terms = None
        return terms

    def layers_run(self) -> Any:
        """After the last round: which layers this rank has run and reached, where the ranks must agree on that."""

    def compare_layers(self, notes: list[Any]) -> None:
        """Take what `layers_run` has returned on each rank, and refuse ranks that have gone different ways."""

    def set_mean(self, updater: Updater, loss: torch.Tensor, weight: Number) -> None:
        """The mean of the losses that `updater` has had on all ranks, and the sum of their weights."""
        updater.losses = [(loss, lambda: weight)]
        updater.mean_loss = loss
        share = weight / self._size
        updater.share = share.clamp(min=1e-30) if isinstance(share, torch.Tensor) else share or 1

    def finish(self, updater: Updater) -> None:
        sparse = [member for member in updater.members if isinstance(member.optimizer, torch.optim.SparseAdam)]
        kept_sparse = {parameter for member in sparse for parameter in member.parameters}
        for parameter, gradient in self._totals_of(updater).items():
            parameter.grad = gradient.to_sparse(1) if parameter in kept_sparse else gradient
        if updater.scaler is not None:  # It starts with its first loss, and this rank may have had none yet.
            updater.scaler.scale(torch.zeros((), device=self._plan.device))
        if updater.losses:
            divide_gradients(updater, updater.share)

    def _totals_of(self, updater: Updater) -> Gradients:
        """The sums for the parameters that any micro-batch has reached. A collective."""
        return self._totals.pop(updater, {})


class ReplicatedSum(OrderedSum):
    """For parameters that every rank has whole. A round is sent when it ends, during the next forward pass."""

    def __init__(self, plan: RunPlan, modules: Modules, optimization: Optimization) -> None:
        super().__init__(plan, modules, optimization)
        self._exchanges = Exchanges()
        self._held: dict[Updater, Gradients] = {}  # The current round's, until it ends.
        self._slices: dict[Updater, list[WholeSlice]] = {}

    def drop_window(self) -> None:
        super().drop_window()
        self._exchanges = Exchanges()
        self._held = {}
        self._slices = {}

    def _take(self, updater: Updater, parameters: Sequence[nn.Parameter], backward: Callable[[], None]) -> None:
        self._exchanges.settle()
        for each in self._slices.get(updater, ()):
            each.message = None  # The new gradients take its room.
        backward()
        gradients = _taken_from(parameters)
        self._held[updater] = gradients if self._world.rank < self._live else {}  # A filler's count for nothing.

    def end_round(self) -> dict[int, Term]:
        """The ranks first agree on the parameters that any of them has reached, so that their messages match."""
        wholes = {updater: self._whole_parameters(updater) for updater in self._optimization.all_updaters}
        flags = [each in self._held.get(updater, ()) for updater, parameters in wholes.items() for each in parameters]
        is_reached = iter(self._world.any_each(flags) if flags else ())
        for updater, parameters in wholes.items():
            self._send_round(updater, [each for each in parameters if next(is_reached)])
        return super().end_round()

    def _whole_parameters(self, updater: Updater) -> list[nn.Parameter]:
        return updater.parameters

    def _send_round(self, updater: Updater, reached: list[nn.Parameter]) -> None:
        """Start sending this round's gradients. A parameter joins a slice in the first round that reaches it."""
        slices = self._slices.setdefault(updater, [])
        known = {parameter for each in slices for parameter in each.parameters}
        new = [parameter for parameter in dict.fromkeys(reached) if parameter not in known]
        limit = min(max(sum(parameter.nbytes for parameter in new) // 4, _LEAST_BUCKET), _MOST_BUCKET)
        slices += [WholeSlice(bucket, self._world) for bucket in buckets(new, limit)]
        # The slices take half the gradients' size at most, and what arrives gets the other half.
        room = sum(each.size for each in slices) // 2
        held = self._held.pop(updater, {})
        wanted = set(reached)
        for each in slices:
            if not wanted.isdisjoint(each.parameters):
                self._exchanges.send(each, held, self._live, room)

    def _totals_of(self, updater: Updater) -> Gradients:
        self._exchanges.settle()
        slices = self._slices.pop(updater, ())
        return {parameter: whole for each in slices for parameter, whole in each.wholes().items()}


def _taken_from(parameters: Sequence[nn.Parameter]) -> Gradients:
    """The gradients that `parameters` have, dense. They have none afterwards."""
    taken = {}
    for parameter in parameters:
        if parameter.grad is not None:
            taken[parameter] = parameter.grad.to_dense().resolve_conj()
            parameter.grad = None
    return taken


# The edges of layers
#
# Within one backward pass, autograd must add in one order too. FSDP passes a layer's inputs through a node of its own.
# A tensor that is used inside and outside the layer, such as an encoder's output, then gets (a + b) + (c + d) where it
# would get ((a + b) + c) + d. So every ordered sum has such a node, at the layers that FSDP would shard.

_Loan = tuple[Any, Any, Any]  # A container, what it has been given, and what that stands for.


def _layers_to_align(model: nn.Module, plan: RunPlan) -> list[nn.Module]:
    """The layers that FSDP would shard. A compiled model has none, since its kernels differ under FSDP anyway."""
    if plan.compile_options is not None:
        return []
    layers = fsdp.units(unwrap(model), plan.train.parallel.wrap, plan.param_type)
    return [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]


@contextmanager
def _layer_edges(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Give `layers` such a node for the length of the block. A model that kept the hooks could not be scripted."""
    with ExitStack() as stack:
        if layers:  # In eval mode, torch's transformer layers have other kernels unless they are sharded.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        for layer in layers:
            edge = _LayerEdge()
            stack.enter_context(layer.register_forward_pre_hook(edge.before, prepend=True, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(edge.after, always_call=True))
        yield


class _LayerEdge:
    """The hooks of one layer, which hand it views of its inputs.

    A list, a dict or a dataclass among them stays the caller's own, as the layer may add to it. It is lent the views.
    """

    def __init__(self) -> None:
        self._calls: list[list[_Loan]] = []

    def before(self, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        loans: list[_Loan] = []
        self._calls.append(loans)
        return _through_node((arguments, dict(keywords)), loans, set()) if torch.is_grad_enabled() else None

    def after(self, layer: nn.Module, arguments: Any, output: Any) -> Any:
        """Under FSDP a view is copied, which closes its gaps, and a kernel may go by the strides."""
        for holder, view, value in reversed(self._calls.pop() if self._calls else ()):
            for key in [key for key, each in _items(holder) if each is view]:
                holder[key] = value
        return with_copied_views(output, only_with_gaps=True)


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _through_node(value: Any, loans: list[_Loan], seen: set[int]) -> Any:
    """`value` with a view in place of each tensor that has a gradient. Containers are changed in place."""
    if isinstance(value, torch.Tensor):
        is_plain = value.layout is torch.strided and not value.is_nested
        return value.view_as(value) if is_plain and value.requires_grad else value
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_through_node(each, loans, seen) for each in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, (dict, type, nn.Module))
    holder = getattr(value, "__dict__", None) if is_record else value
    if isinstance(holder, (list, dict)) and id(holder) not in seen:
        seen.add(id(holder))
        for key, each in _items(holder):
            view = _through_node(each, loans, seen)
            if view is not each:
                holder[key] = view
                loans.append((holder, view, each))
    return value
