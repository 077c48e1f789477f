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

from ...distributed.gradient_slices import Exchanges, Gradients, ShardSlice
from ...distributed.tensors import buckets
from ...errors import ConfigError
from ...model import gathered
from ...model.modules import Modules
from ...optim.optimization import Optimization, Updater
from ...plan import RunPlan
from ...torch_private import own_parameters
from ...trees import leaves
from ...wrappers import is_sharded, unwrap
from .ordered import ReplicatedSum

_UNLIKE = (
    "The micro-batches of an iteration have not all {}, and under FSDP every rank must do what the others do. "
    "Use DDP, or name only layers that always run in train.parallel.wrap."
)


@dataclass(eq=False)
class _Unit:
    """A layer that FSDP gathers as one."""

    index: int
    module: FSDPModule
    slots: list[tuple[nn.Module, str, nn.Parameter]]  # Where each of its own parameters is, and the shard.
    calls: int = 0  # In the current micro-batch.
    slices: dict[Updater, list[ShardSlice]] = field(default_factory=dict)
    narrow: set[torch.Tensor] = field(default_factory=set)  # Its gathered parameters that `param_dtype` has cast.

    @property
    def shards(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(shard for _, _, shard in self.slots))

    def keep_gradients_narrow(self) -> None:
        """Have autograd add the gradients of a weight's several uses in the narrow type, as it does on one process.

        torch 2.16's FSDP asks for fp32 each time that a backward pass has left the layer.
        """
        for whole in self.narrow:
            whole.grad_dtype = None


@dataclass
class _Pass:
    """One backward pass, with the gradients that it has made and that are not sent yet."""

    updater: Updater
    wanted: set[nn.Parameter]
    gradients: Gradients = field(default_factory=dict)
    sent: set[_Unit] = field(default_factory=set)


class ShardedSum(ReplicatedSum):
    """Keeps each layer's slices of the sum. A parameter that is not sharded, such as a loss's, is left to the base.

    All ranks must send the same layers in the same order. Each keeps a checksum of its course through a round, and
    they compare those at the iteration's end.
    """

    is_hooked = True

    def __init__(self, plan: RunPlan, modules: Modules, optimization: Optimization) -> None:
        super().__init__(plan, modules, optimization)
        self._units: list[_Unit] = []
        self._layer_exchanges = Exchanges()
        self._reached: set[tuple[Updater, nn.Parameter]] = set()
        self._courses: list[int] = []  # For each round, a checksum of the layers that ran and were sent.
        self._pass: _Pass | None = None
        self._stage: str | None = None  # The hooks' stage that is running.
        self._hooks = ExitStack()
        self._hooked: set[nn.Parameter] = set()

    def drop_window(self) -> None:
        super().drop_window()
        self._layer_exchanges = Exchanges()
        self._reached = set()
        self._courses = []
        for unit in self._units:
            unit.slices = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        modules = [module for module in unwrap(self._modules.trained).modules() if isinstance(module, FSDPModule)]
        self._units = [_Unit(index, module, _slots(module)) for index, module in enumerate(modules)]
        self._hooked = set()
        with self._hooks:
            for module, unit in zip(modules, self._units, strict=True):
                guard = torch.compiler.disable(self._refuse_in_stage)
                self._hooks.enter_context(module.register_forward_pre_hook(guard, prepend=True))
                hook = torch.compiler.disable(partial(self._enter, unit))
                self._hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            with super().attached():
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
        self._courses.append(0)
        for unit in self._units:
            unit.calls = 0

    def _note_course(self, *step: object) -> None:
        self._courses[-1] = zlib.crc32(repr(step).encode(), self._courses[-1])

    # The hooks on the layers

    def _enter(self, unit: _Unit, module: nn.Module, arguments: Any, keywords: Any) -> None:
        """Before a layer's forward pass. It comes after FSDP's own hook, so the module has the gathered parameters."""
        if self._terms is None:
            return
        if self._pass is None:  # Else it is activation checkpointing that runs the layer again.
            unit.calls += 1
            self._note_course(unit.index)
        for owner, name, shard in unit.slots:
            whole = own_parameters(owner)[name]
            if whole is not None and whole.requires_grad and whole not in self._hooked:
                self._hooked.add(whole)
                if whole.dtype != shard.dtype:
                    unit.narrow.add(whole)
                self._hooks.enter_context(whole.register_post_accumulate_grad_hook(partial(self._receive, shard)))
        # FSDP's node for the inputs. Autograd runs later nodes first, so by then the layer's have all run.
        nodes = (leaf.grad_fn for _, leaf in leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor))
        node = next(filter(None, nodes), None)
        if node is not None and torch.is_grad_enabled():
            node.register_hook(partial(self._leave, unit))

    def _receive(self, shard: nn.Parameter, whole: torch.Tensor) -> None:
        """Take a gathered parameter's gradient as soon as autograd has written it."""
        if self._pass is None:
            if self._terms is not None:
                raise ConfigError("With a global batch under FSDP, call update(loss) in place of loss.backward().")
            return
        gradient = whole.grad
        whole.grad = None
        if gradient is not None and shard in self._pass.wanted:
            gradient = gradient.to_dense().resolve_conj().to(shard.dtype)
            earlier = self._pass.gradients.get(shard)
            self._pass.gradients[shard] = gradient if earlier is None else earlier.add_(gradient)
            if self._world.rank < self._live:
                self._reached.add((self._pass.updater, shard))

    def _leave(self, unit: _Unit, *gradients: Any) -> None:
        """The backward pass has left a layer. One that ran more than once may get more gradients, and so waits."""
        if self._pass is not None and unit.calls == 1:
            self._send_layer(unit, self._pass)
        unit.keep_gradients_narrow()

    def _send_layer(self, unit: _Unit, current: _Pass) -> None:
        """Start sending a layer's gradients, unless this pass has. The last layer's exchange is waited for first."""
        if unit in current.sent:
            return
        current.sent.add(unit)
        shards = [each for each in unit.shards if each in current.wanted]
        if current.updater not in unit.slices:
            unit.slices[current.updater] = [ShardSlice(bucket, self._world) for bucket in buckets(shards, math.inf)]
        slices = unit.slices[current.updater]
        if {parameter for each in slices for parameter in each.parameters} != set(shards):
            raise ConfigError(_UNLIKE.format("had the same parameters frozen"))
        self._note_course(self._optimization.all_updaters.index(current.updater), unit.index)
        for each in slices:
            self._layer_exchanges.send(each, current.gradients, self._live, room=0)

    # The sum

    def _take(self, updater: Updater, parameters: Sequence[nn.Parameter], backward: Callable[[], None]) -> None:
        """The hooks take the gradients during `backward`. Layers that they have not sent by its end are sent then."""
        wanted = {each for each in parameters if is_sharded(each) and each.requires_grad}
        current = self._pass = _Pass(updater, wanted)
        for unit in self._units:
            unit.keep_gradients_narrow()
        try:
            super()._take(updater, self._whole_parameters(updater), backward)
        finally:
            self._pass = None
        self._modules.reshard()  # See `FSDPSum.finish`.
        if any(each.grad is not None for each in wanted):
            raise ConfigError(
                "The loss uses a sharded parameter outside the forward pass of its layer, as a penalty on "
                "model.parameters() does. With a global batch, FSDP can't add that in order. Use DDP, or weight_decay."
            )
        for unit in reversed(self._units):
            if unit.calls:
                self._send_layer(unit, current)
        if current.gradients:
            raise ConfigError(
                "A layer has got a gradient after the backward pass had left it, or without having run in this "
                "micro-batch. With a global batch, FSDP can't add that in order. Use DDP."
            )

    def _whole_parameters(self, updater: Updater) -> list[nn.Parameter]:
        return [each for each in updater.parameters if not is_sharded(each)]

    def _places(self) -> list[tuple[Updater, nn.Parameter]]:
        """Every sum that has slices, in an order that all ranks share."""
        return [
            (updater, parameter)
            for unit in self._units
            for updater in self._optimization.all_updaters
            for each in unit.slices.get(updater, ())
            for parameter in each.parameters
        ]

    def layers_run(self) -> Any:
        courses = self._courses
        self._courses = []
        return courses, bytes(place in self._reached for place in self._places())

    def compare_layers(self, notes: list[Any]) -> None:
        if any(courses != notes[0][0] for courses, _ in notes):
            raise ConfigError(_UNLIKE.format("run the same layers"))
        anywhere = map(any, zip(*(flags for _, flags in notes), strict=True))
        self._reached = {place for place, flag in zip(self._places(), anywhere, strict=True) if flag}

    def _totals_of(self, updater: Updater) -> Gradients:
        gathered.check_hooks(self._modules.trained)
        self._layer_exchanges.settle()
        sums = super()._totals_of(updater)
        for each in [each for unit in self._units for each in unit.slices.pop(updater, ())]:
            for shard, part in each.shards().items():
                if (updater, shard) in self._reached:
                    sums[shard] = _like(shard, part)
        self._reached = {place for place in self._reached if place[0] is not updater}
        return sums


def _slots(unit: Any) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """The sharded parameters of a unit, without those of the units inside it."""
    found = []
    waiting = [unit]
    while waiting:
        module = waiting.pop()
        found += [(module, name, each) for name, each in own_parameters(module).items() if is_sharded(each)]
        waiting += [child for child in module.children() if not isinstance(child, FSDPModule)]
    return found


def _like(shard: Any, part: torch.Tensor) -> torch.Tensor:
    return DTensor.from_local(part, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride())
