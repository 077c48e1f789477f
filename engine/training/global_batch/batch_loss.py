"""The step for `batch_loss`: a loss over the rows of a whole global batch, with the activations of one micro-batch.

An iteration with several micro-batches has three parts::

    for each micro-batch: its rows, and nothing else is kept
    on every rank: the loss of all rows, and its gradients for them
    for each micro-batch: its rows again, and the backward pass from those gradients

The last part is an ordinary iteration, whose losses stand in for the real one. So the ordered sum, mixed precision and
FSDP need to know nothing of this. A single micro-batch has all rows, and is trained as any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ...distributed.world import World, in_turn
from ...errors import ConfigError, first_few
from ...metrics.counting import Weight
from ...model.batch_loss import BatchLoss, Rows, rows_in
from ...model.forward import loss_in
from ...optim.optimization import Updater
from ...reporting.log_buffer import log_vars_in
from ...trees import map_tensors
from ...wrappers import is_sharded
from ..step import Step
from .dealer import LOOK_EVERY, GlobalDealer, nodes_behind

# By the key of a trained loss, its gradients for the leaves of its graph.
_Gradients = dict[str, dict[torch.Tensor, torch.Tensor]]


@dataclass
class _Found:
    """What the first pass and the loss have left for the second pass. The lists are by this rank's round."""

    outputs: Mapping[str, Any]  # The loss's, without their graph.
    gradients: _Gradients
    names: dict[torch.Tensor, str]  # Of the leaves that are rows. The others are parameters.
    rows: list[Rows]
    places: list[slice]  # Where those lie in the whole batch.
    samples: int


class BatchLossStep(Step):
    """Gives `batch_loss` what `train_step` returns, and trains its result."""

    def __init__(self, loss: BatchLoss, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loss = loss
        self._found: _Found | None = None
        self._is_in_train_step = False

    def _micro_batches(self) -> None:
        try:
            if self._dealer.batches_in_update() > 1:
                assert isinstance(self._dealer, GlobalDealer)
                self._found = self._first_pass(self._dealer)
            super()._micro_batches()
        finally:
            self._found = None

    def _rows(self) -> Rows:
        """Call `train_step`, whose outputs stay in the batch."""
        self._is_in_train_step = True
        try:
            super()._forward()
        finally:
            self._is_in_train_step = False
        return rows_in(self._batch.train_outputs)

    def _backward(self, updater: Updater, loss: torch.Tensor, weight: Weight) -> None:
        if self._is_in_train_step:
            raise ConfigError("With batch_loss, train_step returns the rows, and does not call update.")
        super()._backward(updater, loss, weight)

    def _forward(self) -> None:
        rows, outputs = self._rows(), self._batch.train_outputs
        self._batch.train_outputs = _joined(outputs, self._loss(rows) if self._found is None else self._stand_in(rows))

    # The first pass

    def _first_pass(self, dealer: GlobalDealer) -> _Found:
        """It has gradients on, so that it takes the second one's kernels, and shows which rows need theirs."""
        own: list[tuple[Rows, int]] = []

        def look() -> None:
            self._batch.data_batch = map_tensors(_copy, self._batch.data_batch)  # The step may change it in place.
            dealer.before_micro_batch()
            rows = map_tensors(_copy, self._rows())
            if dealer.own_turn is not None:
                own.append((rows, self._batch.count_samples()))
            self._batch.train_outputs = {}  # The graph goes before the next is made.
            self._counter.end()

        dealer.rehearse(look)
        world = self._plan.world
        shares = world.gather([({key: _Shape.of(value) for key, value in rows.items()}, size) for rows, size in own])
        shapes, samples = zip(*in_turn(shares), strict=True)
        counts = [next(iter(each.values())).count for each in shapes]
        _check_views(counts, samples)
        whole = _gathered([rows for rows, _ in own], shapes, world, self._plan.device)
        with dealer.for_whole_batch():
            outputs, gradients = self._differentiate(whole)
        names = {each: key for key, each in whole.items() if torch.is_tensor(each)}
        starts = [0, *itertools.accumulate(counts)]
        places = [slice(starts[index], starts[index + 1]) for index in range(world.rank, len(shapes), world.size)]
        return _Found(outputs, gradients, names, [rows for rows, _ in own], places, sum(samples))

    def _differentiate(self, rows: Rows) -> tuple[Mapping[str, Any], _Gradients]:
        """The loss's outputs, and the gradients of those that are trained."""
        outputs = self._loss(map_tensors(torch.Tensor.clone, rows))  # It may change them in place.
        loss = loss_in(outputs, self._hooks.loss_keys)
        if loss.numel() != 1 or not loss.requires_grad:
            raise ConfigError("batch_loss must return one number that depends on a row with a gradient.")
        gradients: _Gradients = {}
        for key in self._hooks.loss_keys:
            leaves = [node.variable for node in nodes_behind([outputs[key]]) if hasattr(node, "variable")]
            if any(map(is_sharded, leaves)):
                raise ConfigError("batch_loss uses a sharded parameter of the model. Keep it in the loss itself.")
            found = torch.autograd.grad(outputs[key], leaves, retain_graph=True, allow_unused=True) if leaves else ()
            gradients[key] = {leaf: each for leaf, each in zip(leaves, found, strict=True) if each is not None}
        return map_tensors(_without_graph, dict(outputs)), gradients

    # The second pass

    def _stand_in(self, rows: Rows) -> Mapping[str, Any]:
        """The loss's outputs, with a graph through this micro-batch. The first has the loss's parameters too.

        Each micro-batch counts by its share of the samples, so its gradients are divided by that.
        """
        found, dealer = self._found, self._dealer
        assert found is not None
        assert isinstance(dealer, GlobalDealer)
        turn, samples = dealer.own_turn, self._batch.count_samples()
        if turn is not None:
            self._compare(rows, found.rows[turn])
        losses = {}
        for key, gradients in found.gradients.items():
            pairs = []
            for leaf, gradient in gradients.items():
                if leaf in found.names:  # A filler goes back through the same layers, and counts for nothing.
                    row = rows[found.names[leaf]]
                    pairs.append((row, torch.zeros_like(row) if turn is None else gradient[found.places[turn]]))
                elif turn == 0 and self._plan.world.is_main:
                    pairs.append((leaf, gradient))
            scaled = [(each, gradient * (found.samples / samples)) for each, gradient in pairs]
            losses[key] = _with_gradients(torch.as_tensor(found.outputs[key]), scaled)
        return {**found.outputs, **losses, "loss_weight": samples}

    def _compare(self, rows: Rows, first: Rows) -> None:
        if self._is_on_gpu and self._progress.iter % LOOK_EVERY:  # Comparing waits for the device.
            return
        tolerance = 1e-3 if self._plan.train.precision == "fp32" else 5e-2
        differing = [key for key in first | rows if not _is_close(rows.get(key), first.get(key), tolerance)]
        if differing:
            raise ConfigError(
                f"The second pass over a micro-batch has not given the {first_few(differing)} of the first, so the "
                "gradients would be wrong. Most likely the step changes weights, as a momentum encoder's update does, "
                "which belongs in a hook's after_optimizer_step. Or it draws from a generator, or counts in an "
                "attribute, that the trainer does not put back: one in `_not_saved`, or a global one."
            )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _without_graph(output: torch.Tensor) -> torch.Tensor:
    """If a hook trains it all the same, that is an error."""

    def refuse(gradient: torch.Tensor) -> None:
        raise ConfigError(
            "A hook trains an output of batch_loss that has no gradient in a micro-batch. Add that term in batch_loss."
        )

    copy = _copy(output)
    if copy.requires_grad:
        copy.register_hook(refuse)
    return copy


def _check_views(counts: list[int], samples: tuple[int, ...]) -> None:
    """Views that each micro-batch has put one after the other would not lie so in the whole batch."""
    views = counts[0] // samples[0]
    if views > 1 and all(count == views * size for count, size in zip(counts, samples, strict=True)):
        raise ConfigError(
            f"batch_loss would get {views} rows for each sample, in an order that depends on the micro-batches. Return "
            "each view under a key of its own, or stack them along the second axis."
        )


def _joined(outputs: Mapping[str, Any], of_loss: Mapping[str, Any]) -> dict[str, Any]:
    log_vars = log_vars_in(outputs) | log_vars_in(of_loss)
    return {**outputs, **of_loss} | ({"log_vars": log_vars} if log_vars else {})


def _is_close(value: Any, other: Any, tolerance: float) -> bool:
    """Values that are not finite are for NonFiniteHook to find."""
    if not (torch.is_tensor(value) and torch.is_tensor(other)):
        return type(value) is type(other) and bool(value == other)
    if value.shape != other.shape or not value.is_floating_point():
        return torch.equal(value, other)
    apart = (value.detach().float() - other.detach().float()).norm()
    return not apart > tolerance * other.detach().float().norm()


@dataclass(frozen=True)
class _Shape:
    """What the other ranks must know of a micro-batch's rows under one key. A list travels whole, as its `items`."""

    count: int
    row: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    has_gradient: bool = False
    items: Any = None

    @staticmethod
    def of(value: Any) -> _Shape:
        if not torch.is_tensor(value):
            return _Shape(len(value), items=value)
        return _Shape(len(value), tuple(value.shape[1:]), value.dtype, value.requires_grad)


def _gathered(own: list[Rows], shapes: tuple[dict[str, _Shape], ...], world: World, device: torch.device) -> Rows:
    """The rows of all micro-batches in their order, on every rank. `shapes` are those of all."""
    whole: Rows = {}
    for key in dict.fromkeys(key for each in shapes for key in each):
        kinds = {(each[key].row, each[key].dtype, each[key].has_gradient) if key in each else None for each in shapes}
        if len(kinds) > 1:
            found = sorted("none" if kind is None else f"{list(kind[0])} in {kind[1]}" for kind in kinds)
            raise ConfigError(f"batch_loss: the micro-batches have unlike rows under {key!r}: {first_few(found)}.")
        first = shapes[0][key]
        if first.dtype is None:
            whole[key] = [item for each in shapes for item in each[key].items]
            continue
        empty = torch.empty(0, *first.row, dtype=first.dtype, device=device)
        mine = torch.cat([empty, *(rows[key].detach().to(device) for rows in own)])
        counts = [each[key].count for each in shapes]
        whole[key] = (mine if world.size == 1 else _from_all_ranks(mine, counts, world)).requires_grad_(
            first.has_gradient
        )
    return whole


def _from_all_ranks(mine: torch.Tensor, counts: list[int], world: World) -> torch.Tensor:
    """The rows travel as bytes, since no backend takes every type. `counts` are those of all micro-batches."""
    shares = [counts[rank :: world.size] for rank in range(world.size)]
    table = mine.new_zeros(world.size, max(map(sum, shares)), *mine.shape[1:])
    table[world.rank, : len(mine)] = mine
    as_bytes = table.flatten(1).view(torch.uint8)
    dist.all_gather(list(as_bytes), as_bytes[world.rank].clone())
    return torch.cat(
        in_turn([rows[: sum(share)].split(share) if share else () for rows, share in zip(table, shares, strict=True)])
    )


class _WithGradients(torch.autograd.Function):
    """A node of the graph that has a given value, and hands given gradients to its inputs."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, gradients: list[torch.Tensor], *tensors: torch.Tensor) -> Any:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *incoming: Any) -> Any:
        return None, None, *(gradient * incoming[0].reshape(()) for gradient in context.gradients)


def _with_gradients(value: torch.Tensor, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """A loss of that value, whose gradient for the first of each pair is the second."""
    apply: Callable[..., torch.Tensor] = _WithGradients.apply
    leaf = value.detach().float().requires_grad_()  # A micro-batch of a frozen model has no pairs.
    return apply(leaf, [gradient for _, gradient in pairs], *(tensor for tensor, _ in pairs))
