"""The ordered sum under FSDP, where a layer's gradients are sent as soon as the backward pass has left it.

FSDP still gathers and frees the weights, but finds no gradient to reduce: each is taken as it is made. Its own
reduction leaves out unused parameters, so its messages would differ between ranks.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..errors import ConfigError
from ..trees import leaves
from ..wrappers import is_sharded
from .folds import Gradients, ShardFold, Traffic, buckets
from .ordered_sum import ReplicatedSum
from .world import World

_UNLIKE = (
    "The micro-batches of an iteration have not all {}, and under FSDP every rank must do what the others do. "
    "Use DDP, or name only layers that always run in train.parallel.wrap."
)


@dataclass(eq=False)
class _Unit:
    """A layer that FSDP gathers as one. `slots` has where each of its own parameters is, and the shard."""

    index: int
    module: FSDPModule
    slots: list[tuple[nn.Module, str, nn.Parameter]]
    calls: int = 0  # In the current micro-batch.
    folds: dict[int, list[ShardFold]] = field(default_factory=dict)  # By the optimizer's key.

    @property
    def shards(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(shard for _, _, shard in self.slots))


@dataclass
class _Pass:
    """One backward pass."""

    key: int
    wanted: set[nn.Parameter]
    gradients: Gradients = field(default_factory=dict)
    sent: set[_Unit] = field(default_factory=set)


class ShardedSum(ReplicatedSum):
    """Owns each layer's slices. A parameter that is not sharded, such as a loss's, is left to the base class."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._units = model, list[_Unit]()
        self._is_in_round = False
        self._pass: _Pass | None = None
        self._stage: str | None = None
        super().__init__(world)

    def discard(self) -> None:
        super().discard()
        self._layer_traffic, self._is_in_round = Traffic(), False
        self._reached: set[tuple[int, nn.Parameter]] = set()
        self._courses: list[int] = []  # For each round, a checksum of the layers that ran and were sent.
        for unit in self._units:
            unit.folds = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        modules = [module for module in self._model.modules() if isinstance(module, FSDPModule)]
        self._units = [_Unit(index, module, _slots(module)) for index, module in enumerate(modules)]
        self._hooked: set[nn.Parameter] = set()
        with ExitStack() as self._hooks:
            for module, unit in zip(modules, self._units, strict=True):
                guard = torch.compiler.disable(self._refuse_in_stage)
                self._hooks.enter_context(module.register_forward_pre_hook(guard, prepend=True))
                hook = torch.compiler.disable(partial(self._enter, unit))
                self._hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    @contextmanager
    def outside_train_step(self, stage: str) -> Iterator[None]:
        self._stage = stage
        try:
            yield
        finally:
            self._stage = None

    def _refuse_in_stage(self, module: nn.Module, arguments: Any) -> None:
        if self._stage is not None and self._pass is None:
            raise ConfigError(
                f"A hook calls the model in {self._stage}. Under FSDP all ranks must call it together, and with a "
                "global batch some may have no micro-batch. Call it in train_step."
            )

    def begin_round(self, live: int) -> None:
        super().begin_round(live)
        self._is_in_round = True
        self._courses.append(0)
        for unit in self._units:
            unit.calls = 0

    def _note_course(self, *step: object) -> None:
        self._courses[-1] = zlib.crc32(repr(step).encode(), self._courses[-1])

    def _enter(self, unit: _Unit, module: nn.Module, arguments: Any, keywords: Any) -> None:
        """After FSDP's own hook, so the module has the gathered parameters."""
        if not self._is_in_round:
            return
        if self._pass is None:  # Else it is activation checkpointing that runs the layer again.
            unit.calls += 1
            self._note_course(unit.index)
        for owner, name, shard in unit.slots:
            if (whole := owner._parameters[name]) is not None and whole.requires_grad and whole not in self._hooked:
                self._hooked.add(whole)
                self._hooks.enter_context(whole.register_post_accumulate_grad_hook(partial(self._receive, shard)))
        nodes = (leaf.grad_fn for _, leaf in leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor))
        # FSDP's node for the inputs. Autograd runs later nodes first, so by then the layer's have all run.
        if torch.is_grad_enabled() and (node := next(filter(None, nodes), None)) is not None:
            node.register_hook(partial(self._leave, unit))

    def _receive(self, shard: nn.Parameter, whole: torch.Tensor) -> None:
        if self._pass is None:
            if self._is_in_round:
                raise ConfigError("With a global batch under FSDP, call update(loss) in place of loss.backward().")
            return
        gradient, whole.grad = whole.grad, None
        if gradient is not None and shard in self._pass.wanted:
            gradient, earlier = gradient.to_dense().resolve_conj().to(shard.dtype), self._pass.gradients.get(shard)
            self._pass.gradients[shard] = gradient if earlier is None else earlier.add_(gradient)
            if self._world.rank < self._live:
                self._reached.add((self._pass.key, shard))

    def _leave(self, unit: _Unit, *gradients: Any) -> None:
        if self._pass is not None and unit.calls == 1:  # One that ran more often may get more, and so waits.
            self._send(unit, self._pass)

    def _send(self, unit: _Unit, current: _Pass) -> None:
        if unit in current.sent:
            return
        current.sent.add(unit)
        shards = [each for each in unit.shards if each in current.wanted]
        if current.key not in unit.folds:
            unit.folds[current.key] = [ShardFold(some, self._world) for some in buckets(shards, math.inf)]
        if {each for fold in unit.folds[current.key] for each in fold.parameters} != set(shards):
            raise ConfigError(_UNLIKE.format("had the same parameters frozen"))
        self._note_course(current.key, unit.index)
        for fold in unit.folds[current.key]:
            self._layer_traffic.send(fold, current.gradients, self._live, room=0)

    def take(self, key: int, parameters: Sequence[nn.Parameter], backward: Callable[[], None]) -> None:
        current = self._pass = _Pass(key, {each for each in parameters if is_sharded(each) and each.requires_grad})
        try:
            super().take(key, [each for each in parameters if not is_sharded(each)], backward)
        finally:
            self._pass = None
        for unit in self._units:
            unit.module.reshard()  # See `FSDP.reduce_gradients`.
        if any(each.grad is not None for each in current.wanted):
            raise ConfigError(
                "The loss uses a sharded parameter outside the forward pass of its layer, as a penalty on "
                "model.parameters() does. With a global batch, FSDP can't add that in order. Use DDP, or weight_decay."
            )
        if self._world.rank >= self._live:
            self._held.clear()
        for unit in reversed(self._units):
            if unit.calls:
                self._send(unit, current)
        if current.gradients:
            raise ConfigError(
                "A layer has got a gradient after the backward pass had left it, or without having run in this "
                "micro-batch. With a global batch, FSDP can't add that in order. Use DDP."
            )

    def end_round(self, parameters: Sequence[Sequence[nn.Parameter]]) -> None:
        self._is_in_round = False
        super().end_round([[each for each in some if not is_sharded(each)] for some in parameters])

    def _places(self) -> list[tuple[int, nn.Parameter]]:
        return [
            (key, each)
            for unit in self._units
            for key, folds in sorted(unit.folds.items())
            for fold in folds
            for each in fold.parameters
        ]

    def note(self) -> Any:
        courses, self._courses = self._courses, []
        return courses, bytes(place in self._reached for place in self._places())

    def hear(self, notes: list[Any]) -> None:
        if any(courses != notes[0][0] for courses, _ in notes):
            raise ConfigError(_UNLIKE.format("run the same layers"))
        anywhere = map(any, zip(*(flags for _, flags in notes), strict=True))
        self._reached = {place for place, flag in zip(self._places(), anywhere, strict=True) if flag}

    def finish(self, key: int) -> Gradients:
        self._layer_traffic.settle()
        sums = super().finish(key)
        for fold in [fold for unit in self._units for fold in unit.folds.pop(key, ())]:
            sums |= {each: _like(each, part) for each, part in fold.shards().items() if (key, each) in self._reached}
        self._reached = {place for place in self._reached if place[0] != key}
        return sums


def _slots(unit: Any) -> list[tuple[nn.Module, str, nn.Parameter]]:
    found, waiting = [], [unit]
    while waiting:
        module = waiting.pop()
        found += [(module, name, each) for name, each in module._parameters.items() if is_sharded(each)]
        waiting += [child for child in module.children() if not isinstance(child, FSDPModule)]
    return found


def _like(shard: Any, part: torch.Tensor) -> torch.Tensor:
    return DTensor.from_local(part, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride())
