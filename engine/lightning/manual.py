"""Lightning's manual optimization, in which `training_step` makes the backward passes and the steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import ConfigError
from .job import has_global_batch

if TYPE_CHECKING:
    from .hook import LightningHook
    from .trainer import LightningTrainer


class ManualOptimization:
    """Lets `training_step` make gradients as in plain torch, and hands them to the trainer at each `step`.

    With a global batch the optimizers step after the last micro-batch. Clipping and schedulers then wait for that too.

    Attributes:
        kept: The gradients that a batch has left, by name. The trainer has none between batches, so they are kept here.
    """

    def __init__(self, trainer: LightningTrainer, hook: LightningHook) -> None:
        self.kept: dict[str, torch.Tensor] = {}
        self._trainer = trainer
        self._hook = hook
        self._logs = hook.logs
        self._proxies: list[_Optimizer] = []
        self._is_stepping = False
        self._weights = _StaleWeights()
        self.waiting_steps = 0  # Those that the current micro-batch has asked for.
        self._loss: torch.Tensor | None = None  # Of the last backward pass, until a step has had it.
        self._made: dict[nn.Parameter, Any] = {}  # With a global batch, the gradients as that pass has left them.

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Takes the place of the module's `optimizers`. The trainer must know of each step, so none is plain."""
        if not self._proxies:
            named = self._trainer.optimizers.items()
            self._proxies = [
                _Optimizer(each, functools.partial(self._step, name), self._trainer.module) for name, each in named
            ]
        return self._proxies[0] if len(self._proxies) == 1 else list(self._proxies)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around `training_step`."""
        module, is_global = self._trainer.module, has_global_batch(self._trainer)
        if self._is_stepping:
            raise ConfigError("An optimizer that calls its closure again, as LBFGS does, needs automatic optimization.")
        parameters = dict(module.named_parameters())
        for name, gradient in self.kept.items():
            parameters[name].grad = gradient.to(parameters[name].device, copy=True)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_stepping", False)
            stack.callback(module.zero_grad)
            self._is_stepping, self._loss = True, None
            for index, each in enumerate(self._hook.schedules if is_global else ()):
                stack.callback(vars(each.scheduler).pop, "step")
                vars(each.scheduler)["step"] = functools.partial(self._put_off, "scheduler", index)
            stack.callback(setattr, self, "waiting_steps", 0)
            self._weights = _StaleWeights()
            with self._weights if is_global else contextlib.nullcontext():
                yield
            self._made = {}
            if not is_global:
                self.kept = {name: each.grad for name, each in parameters.items() if each.grad is not None}
            elif self._loss is not None:
                raise ConfigError(
                    "training_step has called manual_backward with no step after it. With a global batch the trainer "
                    "accumulates: step in each batch, and raise global_batch_size."
                )

    def backward(self, loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
        """The module's `manual_backward`. As under DDP, the gradients are then those of all ranks."""
        trainer, module = self._trainer, self._trainer.module
        if not self._is_stepping:
            raise ConfigError("manual_backward is for training_step, with `automatic_optimization = False`.")
        module.on_before_backward(loss)
        with torch.autocast(trainer.device.type, enabled=False):
            loss.backward(*arguments, **options)
        self._loss = loss.detach().mean()
        if has_global_batch(trainer):
            self._made = {each: _mark_of(each.grad) for each in module.parameters()}
        elif trainer.world.size > 1:
            self._average(list(module.parameters()))
        module.on_after_backward()

    def _average(self, parameters: list[nn.Parameter]) -> None:
        world = self._trainer.world
        reached = world.gather([each.grad is not None for each in parameters])
        parameters = [each for each, flags in zip(parameters, zip(*reached, strict=True), strict=True) if any(flags)]
        own = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters]
        if own:
            means = world.mean(torch.cat([each.flatten() for each in own])).split([each.numel() for each in own])
            for parameter, mean in zip(parameters, means, strict=True):
                parameter.grad = mean.view(parameter.shape).to(parameter.dtype, copy=True)

    def _step(self, name: str) -> None:
        """Hand the trainer a loss whose gradients are those that the optimizer's parameters have."""
        trainer = self._trainer
        if not self._is_stepping:
            raise ConfigError("An optimizer's step is for training_step, with `automatic_optimization = False`.")
        optimizer = trainer.optimizers[name]
        gradients: dict[Any, Any] = {each: each.grad for each in with_gradients(optimizer)}
        if has_global_batch(trainer) and any(_mark_of(now) != self._made.get(each) for each, now in gradients.items()):
            raise ConfigError(
                "training_step has changed gradients between manual_backward and step, where they are those of one "
                "micro-batch. Call self.clip_gradients, or change them in on_before_optimizer_step."
            )
        value, self._loss = self._loss, None
        if not gradients:
            return
        frozen = [each for each in gradients if not each.requires_grad]
        for each in gradients:
            each.requires_grad, each.grad = True, None
        with torch.enable_grad():
            value = torch.zeros((), device=trainer.device) if value is None else value
            loss = _WithGradients.apply(value, list(gradients.values()), *gradients)  # type: ignore[no-untyped-call]
        stale, self._weights.stale = self._weights.stale, set()
        trainer.update(loss, name, weight=None if has_global_batch(trainer) else 1)
        if has_global_batch(trainer):
            self._weights.stale = stale | set(map(id, gradients))
            self.waiting_steps += 1
        for each, gradient in gradients.items():  # As in torch, they stay until `zero_grad`.
            each.grad = gradient
        for each in frozen:
            each.requires_grad = False

    # Clipping and schedulers

    def _put_off(self, kind: str, index: int, /, *arguments: Any, **options: Any) -> None:
        assert self._logs.record is not None
        self._logs.record.shared.requests.append((kind, index, arguments, options))

    def clip(self, optimizer: Any, limit: float, algorithm: str) -> None:
        plain = optimizer.optimizer if type(optimizer) is _Optimizer else optimizer
        if self._is_stepping and has_global_batch(self._trainer):
            self._put_off("clip", list(self._trainer.optimizers.values()).index(plain), limit, algorithm)
        elif algorithm == "norm":
            nn.utils.clip_grad_norm_(with_gradients(plain), limit)
        else:
            nn.utils.clip_grad_value_(with_gradients(plain), limit)

    def clip_as_asked(self, optimizer: Any) -> None:
        for kind, index, arguments, _ in self._logs.requests:
            if kind == "clip" and list(self._trainer.optimizers.values())[index] is optimizer:
                self.clip(optimizer, *arguments)

    def step_schedulers_as_asked(self) -> None:
        """One that was told a micro-batch's metric gets that of the first."""
        for kind, index, arguments, options in self._logs.requests:
            if kind == "scheduler":
                self._hook.schedules[index].scheduler.step(*arguments, **options)


def with_gradients(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


def _mark_of(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    """It differs once the gradient is replaced or written to."""
    return None if gradient is None else (id(gradient), gradient._version)  # noqa: SLF001


class _WithGradients(torch.autograd.Function):
    """A loss with a given value, and given gradients for some parameters."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, gradients: list[torch.Tensor], *parameters: Any) -> torch.Tensor:
        context.gradients = gradients
        return value.float().clone()

    @staticmethod
    def backward(context: Any, *factors: Any) -> Any:
        return None, None, *(each * factors[0] for each in context.gradients)


class _Optimizer:
    """What `self.optimizers()` gives: the optimizer, but for its `step`."""

    def __init__(self, optimizer: Any, step: Callable[[], None], module: Any) -> None:
        self.optimizer = optimizer
        self._module = module
        self._step = torch.compiler.disable(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for the optimizer."""
        return type(self.optimizer)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.optimizer

    def __hash__(self) -> int:
        return hash(self.optimizer)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            result = None if closure is None else closure()
        self._step()
        return result

    @contextlib.contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """In the block, only its parameters have gradients on."""
        self._module.toggle_optimizer(self)
        yield
        self._module.untoggle_optimizer(self)


class _StaleWeights(TorchFunctionMode):
    """With a global batch, refuses the use of weights whose step was asked for and is still to come."""

    _HARMLESS = frozenset(
        {"grad", "requires_grad", "requires_grad_", "__hash__", "device", "dtype", "shape", "size", "numel", "is_leaf"}
    )

    def __init__(self) -> None:
        super().__init__()
        self.stale: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if self.stale and name not in self._HARMLESS:
            given = [*args, *(kwargs or {}).values()]
            given += [item for each in given if isinstance(each, (list, tuple)) for item in each]
            if not self.stale.isdisjoint(map(id, given)):
                raise ConfigError(
                    "training_step uses weights after their optimizer's step. With a global batch the step comes after "
                    "the last micro-batch, so they would still be the old ones. Compute all losses before the first "
                    "step, and move what follows a step to on_train_batch_end. Or train without global_batch_size."
                )
        return func(*args, **(kwargs or {}))
