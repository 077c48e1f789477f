"""A run's optimizers, the accumulation window that they share, and how each turns its gradients into an update.

The gradients get there by a `GradientSum`, and the `Step` decides when. Both are in the training package.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import ConfigError, suggest
from ..plan import RunPlan
from . import kinds
from .clipping import GradClip
from .groups import check_disjoint
from .schedule import Schedule

DEFAULT = "default"
Number = float | torch.Tensor  # A tensor is on a device, where it stays so that the step waits for nothing.


@dataclass(frozen=True)
class OptimizerEntry:
    """An optimizer, with all that the config or the user has given it."""

    optimizer: Any
    scheduler: Any = None
    group_names: Sequence[str | None] = ()  # Of the groups that rules have made. None is that of the rest.
    clip: GradClip | None = None  # Its own, where a run has several optimizers.
    has_closure: bool = False


@dataclass(slots=True)
class Window:
    """The batches whose gradients make one update. Each window is a new object, also one that is repeated."""

    iters_before: int = 0  # The run's counters when it opened.
    updates_before: int = 0
    length: int = 1  # The batches that it is expected to get. A stream may end sooner.
    filled: int = 0  # The batches that it has, with the current one. 0 once it is closed.
    closes: bool = True  # Whether the current batch is its last.
    is_skipped: bool = False  # True in the `after_train_iter` of an iteration that trains nothing.
    is_late: bool = False  # True for an optimizer step that comes after the last batch's `after_train_iter`.


class Updater:
    """One optimizer's share of the open window, and the way from its gradients to its step.

    An update is `unscale`, `clip_gradients`, `step` and `close_window`, in this order.

    Attributes:
        losses: For each batch that it has had in this window, the loss, and what gives its weight if it may be 0.
        mean_loss: With a closure, the loss whose gradients the parameters have.
        share: With a global batch, the iteration's weight over that of a full one. Else None.
        is_vetoed: A hook sets it in `before_optimizer_step` to drop the window.
        exact_among: The ranks among which a norm must not depend on the sharding, or None where it may.
    """

    def __init__(self, name: str, entry: OptimizerEntry, model: nn.Module, plan: RunPlan, *, is_alone: bool) -> None:
        self.name = name
        self.entry = entry
        self.optimizer = entry.optimizer
        self.is_alone = is_alone
        # A scaler each, since one optimizer's step must not change the scale of another's pending gradients.
        self.scaler = torch.amp.GradScaler(plan.device.type) if plan.autocast_type is torch.float16 else None
        self.exact_among = plan.world if plan.is_global else None
        self.clip = entry.clip
        self.needs_closure = self.has_closure = entry.has_closure or kinds.needs_closure(entry.optimizer)
        self.losses: list[tuple[torch.Tensor, Callable[[], Any]]] = []
        self.mean_loss: Any = 0
        self.share: Any = None
        self.is_vetoed = False
        self._model = model
        self._others: list[nn.Parameter] = []
        self._groups_seen = 0

    @property
    def members(self) -> list[Updater]:
        """The updaters of the optimizers that its step moves."""
        return [self]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def other_parameters(self) -> list[nn.Parameter]:
        """Those of the model that it does not train. They are listed anew when it has gained a group."""
        if self._groups_seen != len(self.optimizer.param_groups):
            self._groups_seen = len(self.optimizer.param_groups)
            own = set(self.parameters)
            self._others = [parameter for parameter in self._model.parameters() if parameter not in own]
        return self._others

    def forget_groups(self) -> None:
        """After groups have been taken out of its optimizer."""
        self._groups_seen = 0

    def loss_sum(self) -> Any:
        """The sum of the window's losses on this rank."""
        return sum(value_of(loss, count()) for loss, count in self.losses)

    def copy_gradients(self) -> None:
        """Move the gradients out of memory that a CUDA graph will write to again."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def unscale(self) -> None:
        """Undo the loss scaling of fp16."""
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)

    def clip_gradients(self) -> dict[str, torch.Tensor]:
        """Returns the norms before clipping, by the keys that they are logged under."""
        return {} if self.clip is None else self._clip(self.parameters, in_model_order=bool(self.entry.group_names))

    def _clip(self, parameters: list[nn.Parameter], *, in_model_order: bool) -> dict[str, torch.Tensor]:
        """How rules have grouped the parameters must not change the order in which their norms are added."""
        if self.clip is None or not parameters:
            return {}
        if in_model_order:
            places = {parameter: place for place, parameter in enumerate(self._model.parameters())}
            parameters.sort(key=lambda parameter: places.get(parameter, len(places)))
        norm = self.clip.apply(parameters, self.exact_among)
        return {} if norm is None else {"grad_norm" if self.is_alone else f"grad_norm/{self.name}": norm}

    def step(self) -> bool:
        """Call the optimizer. Returns False if the scaler has found an overflow, and left the weights alone."""
        if self.scaler is not None:
            return _step_if_finite(self.optimizer, self.scaler)
        try:
            self.optimizer.step()
        except Exception as error:
            if "closure" in str(error).lower():
                raise ConfigError(f"{str(error).rstrip('.')}. Give it `options: {{closure: true}}`.") from error
            raise
        return True

    def close_window(self) -> None:
        """After the step, or in place of one that was vetoed."""
        if self.scaler is not None:
            self.scaler.update()
        self.discard()

    def forget_scaling(self) -> None:
        """After `unscale`, in place of `close_window`: leave the scaler as it was before this window."""
        if self.scaler is not None:
            self.scaler.update(self.scaler.get_scale())

    def discard(self) -> None:
        """Forget the window's losses and gradients."""
        self.losses = []
        self.mean_loss = 0
        self.is_vetoed = False
        for group in self.optimizer.param_groups:  # `zero_grad()` spends 15 µs on its profiler annotation.
            for parameter in group["params"]:
                parameter.grad = None


class JointUpdater(Updater):
    """Several optimizers on one loss: one backward pass, one scaler, and one update that all make or none.

    Those that have no clipping of their own are clipped by their joint norm.
    """

    def __init__(self, members: list[Updater], model: nn.Module, plan: RunPlan) -> None:
        together = _Together([each.optimizer for each in members])
        super().__init__(DEFAULT, OptimizerEntry(together), model, plan, is_alone=True)
        self._members = members

    @property
    def members(self) -> list[Updater]:
        return self._members

    def clip_gradients(self) -> dict[str, torch.Tensor]:
        norms = {key: norm for each in self._members if each.entry.clip for key, norm in each.clip_gradients().items()}
        rest = [parameter for each in self._members if not each.entry.clip for parameter in each.parameters]
        return norms | self._clip(rest, in_model_order=True)


class _Together:
    """What an updater and a scaler need of an optimizer, for several."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()


def _step_if_finite(optimizer: Any, scaler: torch.amp.GradScaler) -> bool:
    """The scaler does not say whether it has stepped, and not every optimizer takes a hook. So `step` is wrapped."""
    has_stepped = False
    own = vars(optimizer).get("step")
    step = optimizer.step

    @functools.wraps(step)
    def noting(*arguments: Any, **keywords: Any) -> Any:
        nonlocal has_stepped
        result = step(*arguments, **keywords)
        has_stepped = not getattr(optimizer, "found_inf", 0)  # A fused one skips inside its kernel.
        return result

    vars(optimizer)["step"] = noting
    try:
        scaler.step(optimizer)
    finally:
        del vars(optimizer)["step"]
        if own is not None:
            vars(optimizer)["step"] = own
    return has_stepped


def as_number(value: Any) -> Number:
    """A copy of a scalar, as a float unless reading it would wait for a device."""
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().reshape(()).to(torch.float32, copy=True)
    return float(value.item() if isinstance(value, torch.Tensor) else value)


def is_one(number: Number) -> bool:
    """Whether it is known to be 1 without waiting for a device."""
    return not isinstance(number, torch.Tensor) and number == 1


def value_of(loss: torch.Tensor, weight: Any) -> torch.Tensor:
    """A batch's loss without its graph. In a batch of weight 0 it may be 0/0, and counts as 0."""
    return loss.detach().masked_fill(weight_beside(loss, weight) == 0, 0)


def weight_beside(loss: torch.Tensor, weight: Any) -> torch.Tensor:
    """A batch's weight, as a tensor on the device of its loss."""
    if not isinstance(weight, torch.Tensor):  # A fill, unlike a copy, does not wait for the device.
        return torch.full((), float(weight), device=loss.device)
    return weight.detach().to(loss.device, torch.float32, non_blocking=loss.is_cuda)


class Optimization:
    """The optimizers of a run, with a schedule and an updater for each, and the open window.

    Args:
        entries: The optimizers by name.
        model: The model that they train.
        plan: Says whether losses are scaled, and whether norms must be exact.
        is_joint: Whether the loss that `train_step` returns is for all of several optimizers.
        layout: A table of the parameter groups that the config has made, for the log.

    Attributes:
        joint: With several optimizers, the updater that steps them all by one loss.
        stepping: The updater whose step the `*_optimizer_step` stages surround.
    """

    def __init__(
        self, entries: Mapping[str, OptimizerEntry], model: nn.Module, plan: RunPlan, *, is_joint: bool, layout: str
    ) -> None:
        self.schedules = {
            name: Schedule(each.optimizer, each.scheduler, each.group_names) for name, each in entries.items()
        }
        self.updaters = {
            name: Updater(name, each, model, plan, is_alone=len(entries) == 1) for name, each in entries.items()
        }
        named = list(self.updaters.values())
        self.joint = JointUpdater(named, model, plan) if len(named) > 1 else None
        self.all_updaters = [*named, self.joint] if self.joint else named
        self.is_joint = is_joint
        self.layout = layout
        self.cumulative_iters = 1
        self.window = Window()
        self.stepping: Updater
        self._model = model
        self._with_scheduler = [each for each in self.schedules.values() if each.scheduler is not None]
        self._is_joint_checked = False
        self._members: tuple[dict[str, int], set[nn.Parameter]] = {}, set()  # Under these `group_counts`.

    @property
    def first(self) -> Schedule | None:
        """The schedule of the only optimizer, or of the first of several."""
        return self.schedules.get(DEFAULT) or next(iter(self.schedules.values()), None)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: schedule.optimizer for name, schedule in self.schedules.items()}

    @property
    def has_closures(self) -> bool:
        return any(updater.has_closure for updater in self.all_updaters)

    def trains(self, parameter: nn.Parameter) -> bool:
        """Whether an optimizer has this parameter."""
        counts = self.group_counts()
        if counts != self._members[0]:
            self._members = counts, {each for updater in self.updaters.values() for each in updater.parameters}
        return parameter in self._members[1]

    def configure(self, cumulative_iters: int, clip: GradClip | None, closure: bool) -> None:
        """Take the settings of OptimizerHook. `clip` is for the optimizers that have none of their own."""
        self.cumulative_iters = cumulative_iters
        for updater in self.all_updaters:
            updater.clip = updater.entry.clip or clip
        for updater in self.updaters.values():
            updater.has_closure = updater.needs_closure or closure

    def add_batch(self, iters: int, updates: int, left: int | None) -> None:
        """Count a batch in the window, or open one for it. At most `left` batches follow before the epoch's end."""
        window = self.window
        if not window.filled:
            length = self.cumulative_iters if left is None else min(self.cumulative_iters, left + 1)
            window = self.window = Window(iters, updates, length)
            for schedule in self._with_scheduler:
                schedule.follow_groups()
        window.filled += 1
        window.closes = window.filled >= window.length or left == 0

    def discard(self) -> None:
        """Close the window without an update."""
        self.window.filled = 0
        self.window.is_late = False
        for updater in self.all_updaters:
            updater.discard()

    def updater(self, name: str) -> Updater:
        """The updater that `trainer.update` means. The default name means all optimizers, unless one has it."""
        if name == DEFAULT and self.joint is not None and (self.is_joint or name not in self.updaters):
            return self.joint
        if name in self.updaters:
            return self.updaters[name]
        if name == DEFAULT and len(self.updaters) == 1:
            return self.all_updaters[0]
        raise ConfigError(f"There is no optimizer {name!r}.{suggest(name, self.updaters)}")

    def check_use(self, updater: Updater) -> None:
        """Before `updater`, which is one of several, is given a loss."""
        if any(each.losses for each in self.all_updaters if (each is self.joint) != (updater is self.joint)):
            raise ConfigError("In one window, call update either without a name, for all optimizers, or with names.")
        if updater is self.joint and not self._is_joint_checked:
            self.check_joint(self.has_closures)

    def check_joint(self, has_closures: bool) -> None:
        """Refuse optimizers that can't share a loss."""
        if has_closures:
            raise ConfigError(
                "An optimizer with a closure can't share its loss with others, whose gradients the closure would "
                "replace. Override train_step, and call update(loss, name) for each."
            )
        check_disjoint({name: each.parameters for name, each in self.updaters.items()}, self._model)
        self._is_joint_checked = True

    def step_tensors(self) -> list[torch.Tensor]:
        """The optimizers' state, which changes in their step alone."""
        return [tensor for updater in self.updaters.values() for tensor in kinds.state_tensors(updater.optimizer)]

    # Taking changes back

    def group_counts(self) -> dict[str, int]:
        """How many parameter groups each optimizer has."""
        return {name: len(optimizer.param_groups) for name, optimizer in self.optimizers.items()}

    def drop_later_groups(self, counts: Mapping[str, int]) -> None:
        """Take out the parameter groups that were added since `group_counts` gave `counts`, with their state."""
        for name in self.updaters.keys() & counts.keys():
            optimizer = self.updaters[name].optimizer
            for group in optimizer.param_groups[counts[name] :]:
                for parameter in group["params"]:
                    kinds.states(optimizer).pop(parameter, None)
            del optimizer.param_groups[counts[name] :]
        for updater in self.all_updaters:
            updater.forget_groups()

    def remember(self) -> Callable[[], None]:
        """Returns what puts the groups, their settings and the schedules back as they are now, for a savepoint."""
        counts = self.group_counts()
        schedules = [schedule.remember() for schedule in self.schedules.values()]

        def undo() -> None:
            self.drop_later_groups(counts)
            for undo_schedule in schedules:
                undo_schedule()

        return undo

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around `before_run`, so that each schedule can note what hooks change there."""
        with contextlib.ExitStack() as stack:
            for schedule in self.schedules.values():
                stack.enter_context(schedule.starting())
            yield
