"""From a loss to an optimizer's step: scaling, backward, accumulation and clipping."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from ..distributed.parallel import Parallel
from ..errors import ConfigError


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
        self._is_weighted = False
        self._total: Any = 0  # The sum of the factors on the window's losses.
        self._stepped = False
        self._groups = 0
        self._others: list[nn.Parameter] = []
        if scaler is not None:
            # A fused optimizer is always called, and skips an overflow inside its kernel.
            optimizer.register_step_post_hook(
                lambda *_: setattr(self, "_stepped", not getattr(optimizer, "found_inf", 0))
            )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def keep_groups(self, count: int) -> None:
        """Take the later groups out of the optimizer, with their state."""
        for group in self.optimizer.param_groups[count:]:
            for parameter in group["params"]:
                self.optimizer.state.pop(parameter, None)
        del self.optimizer.param_groups[count:]
        self._groups = 0

    def backward(self, loss: torch.Tensor, weight: Any, window: int) -> None:
        """Add a batch to the window, which is expected to have `window` of them."""
        is_weighted = weight is not None and (window > 1 or self._parallel.world.size > 1)
        if self.batches and is_weighted != self._is_weighted:
            raise ConfigError("Either every batch of a window has a loss_weight, or none.")
        self._is_weighted = is_weighted
        self.batches += 1
        if self.tracks_loss:
            self.loss = loss.detach().clone() if self.loss is None else self.loss + loss.detach()
        if is_weighted:
            if not isinstance(weight, torch.Tensor):  # A fill, unlike a copy, does not wait for the device.
                weight = torch.full((), float(weight), device=loss.device)
            weight = weight.detach().to(loss.device, torch.float32, non_blocking=loss.is_cuda)
            loss = loss * weight
            self._total = self._total + weight
        else:
            loss = loss if window == 1 else loss / window
            self._total = self.batches / window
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

    def finish_gradients(self) -> torch.Tensor | None:
        """Make the gradients the window's mean, unscaled and clipped. Returns the norm before clipping."""
        if self._parallel.world.size > 1:
            self._parallel.reduce_gradients(self.parameters)
        if self._is_weighted or self._total != 1:
            total = self._parallel.mean(self._total).clamp(min=1e-30) if self._is_weighted else self._total
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(total)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if self.clip is None:
            return None
        if self.clip.clip_value is not None:
            nn.utils.clip_grad_value_(self.parameters, self.clip.clip_value)
            return None
        assert self.clip.max_norm is not None
        norm: Any = nn.utils.clip_grad_norm_(self.parameters, self.clip.max_norm, float(self.clip.norm_type))
        return norm.full_tensor() if self._parallel.sharded else norm  # type: ignore[no-any-return]

    def step(self) -> bool:
        """Returns False if the scaler found an overflow and left the weights alone."""
        if self.scaler is None:
            self.optimizer.step()
            return True
        self._stepped = False
        self.scaler.step(self.optimizer)
        return self._stepped

    def close_window(self) -> None:
        if self.scaler is not None:
            self.scaler.update()
        self.discard()

    def discard(self) -> None:
        self.batches, self._total, self.loss = 0, 0, None
        for group in self.optimizer.param_groups:  # `zero_grad()` spends 15 µs on its profiler annotation.
            for parameter in group["params"]:
                parameter.grad = None


@contextlib.contextmanager
def _gradients_kept(parameters: list[nn.Parameter]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
