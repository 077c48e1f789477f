"""From a loss to an optimizer's step: scaling, backward, accumulation and clipping."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from ..distributed.parallel import Parallel
from ..errors import ConfigError
from . import kinds
from .weighting import Weighting, as_tensor

_DIVISIBLE = (torch.strided, torch.sparse_coo)


@dataclass(frozen=True)
class GradClip:
    """How gradients are clipped: by their norm, or each by its value."""

    max_norm: float | None = None
    norm_type: float | Literal["inf"] = 2.0
    clip_value: float | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.max_norm, self.clip_value) if limit is not None]
        if len(limits) != 1 or not limits[0] > 0:
            raise ConfigError("give either max_norm or clip_value, above 0.")


class Updater:
    """One optimizer's share of the accumulation window."""

    def __init__(
        self, name: str, optimizer: Optimizer, scaler: torch.amp.GradScaler | None, parallel: Parallel, is_alone: bool
    ) -> None:
        self.name = name
        self.optimizer = optimizer
        self.scaler = scaler
        self.clip: GradClip | None = None
        self.own_clip: GradClip | None = None  # From this optimizer's options, where there are several.
        self.batches = 0  # Backward passes since the last step.
        self.loss: torch.Tensor | None = None  # The sum of their losses, where `tracks_loss` asks for it.
        self.tracks_loss = False
        self._parallel = parallel
        self._is_alone = is_alone
        self._weighting = Weighting(parallel)
        self._groups = 0
        self._others: list[nn.Parameter] = []

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def keep_groups(self, count: int) -> None:
        """Take the later groups out of the optimizer, with their state."""
        for group in self.optimizer.param_groups[count:]:
            for parameter in group["params"]:
                kinds.states(self.optimizer).pop(parameter, None)
        del self.optimizer.param_groups[count:]
        self._groups = 0

    def backward(self, loss: torch.Tensor, weight: Any, window: int) -> None:
        """Add a batch to the window, which is expected to have `window` of them."""
        if self.tracks_loss:
            value = loss.detach() if weight is None else loss.detach().masked_fill(as_tensor(weight, loss) == 0, 0)
            self.loss = value.clone() if self.loss is None else self.loss + value
        loss = self._weighting.scale(loss, weight, window)
        self.batches += 1
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        if self._groups != len(self.optimizer.param_groups):
            self._groups, own = len(self.optimizer.param_groups), set(self.parameters)
            self._others = [parameter for parameter in self._parallel.model.parameters() if parameter not in own]
        if not self._others:
            torch.autograd.backward(loss)
        elif self._is_alone or self._parallel.hooked:
            with _gradients_kept(self._others):
                loss.backward()
        else:
            loss.backward(inputs=[parameter for parameter in self.parameters if parameter.requires_grad])

    def own_gradients(self) -> None:
        """Copy the gradients out of memory that the next backward pass will write to."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def finish_gradients(self) -> torch.Tensor | None:
        """Make the gradients the window's mean, unscaled and clipped. Returns the norm before clipping."""
        if self._parallel.world.size > 1:
            keeps_sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
            self._parallel.reduce_gradients(self.parameters, keeps_sparse=keeps_sparse)
        for divisor in self._weighting.divisors():
            for parameter in self.parameters:
                if (gradient := parameter.grad) is not None:
                    (gradient if gradient.layout in _DIVISIBLE else gradient.values()).div_(divisor)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if self.clip is None:
            return None
        holders = [_with_dense_gradient(parameter) for parameter in self.parameters]
        if self.clip.clip_value is not None:
            nn.utils.clip_grad_value_(map(_with_real_gradient, holders), self.clip.clip_value)
            return None
        assert self.clip.max_norm is not None
        norm: Any = nn.utils.clip_grad_norm_(holders, self.clip.max_norm, float(self.clip.norm_type))
        return norm.full_tensor() if self._parallel.sharded else norm  # type: ignore[no-any-return]

    def step(self) -> bool:
        """Returns False if the scaler found an overflow and left the weights alone."""
        if self.scaler is None:
            self.optimizer.step()
            return True
        # The scaler does not say whether it has stepped, and not every optimizer takes a hook.
        optimizer, stepped = self.optimizer, [False]
        own, step = vars(optimizer).get("step"), optimizer.step

        @functools.wraps(step)
        def noting(*arguments: Any, **keywords: Any) -> Any:
            result = step(*arguments, **keywords)
            stepped[0] = not getattr(optimizer, "found_inf", 0)  # A fused one skips inside its kernel.
            return result

        vars(optimizer)["step"] = noting
        try:
            self.scaler.step(optimizer)
        finally:
            del vars(optimizer)["step"]
            if own is not None:
                vars(optimizer)["step"] = own
        return stepped[0]

    def close_window(self) -> None:
        if self.scaler is not None:
            self.scaler.update()
        self.discard()

    def discard(self) -> None:
        self.batches, self.loss = 0, None
        self._weighting.reset()
        for group in self.optimizer.param_groups:  # `zero_grad()` spends 15 µs on its profiler annotation.
            for parameter in group["params"]:
                parameter.grad = None


def _with_dense_gradient(parameter: nn.Parameter) -> Any:
    """What torch's clipping takes in place of a parameter whose gradient is sparse: the stored values."""
    if (gradient := parameter.grad) is None or gradient.layout is torch.strided:
        return parameter
    if gradient.is_sparse:  # An index may occur several times.
        gradient = parameter.grad = gradient.coalesce()
    return SimpleNamespace(grad=gradient.values())


def _with_real_gradient(holder: Any) -> Any:
    """Complex numbers have no order, so their two parts are clipped."""
    if holder.grad is None or not holder.grad.is_complex():
        return holder
    holder.grad = holder.grad.resolve_conj()
    return SimpleNamespace(grad=torch.view_as_real(holder.grad))


@contextlib.contextmanager
def _gradients_kept(parameters: list[nn.Parameter]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
