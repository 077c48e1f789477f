"""A `train_step` that calls `update` with one loss for one optimizer, and then for another.

The first call frees the graph and moves weights that it holds, so the second one's gradients must be taken in the
first. But that can't know whether a second will come, and a GAN should not pay for gradients that it never asks for.
So each pair of optimizers is tried until the second is next updated, which shows whether they share their loss. The
gradients are the same either way, so a resume need not know what was found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import rng
from ..distributed.parallel import Parallel
from ..errors import ConfigError
from .buffer_copy import BufferCopy
from .updater import Updater, gradients_kept
from .weighting import Tokens, as_tensor


@dataclass
class _Ready:
    """What an optimizer's gradients would be if `loss` were added to its window."""

    loss: torch.Tensor
    weight: Any
    gradients: list[torch.Tensor | None]


class SharedLoss:
    """Owns the gradients that were taken ahead for the current batch, and what is known of each pair."""

    def __init__(self, updaters: list[Updater], parallel: Parallel) -> None:
        self._updaters, self._parallel = updaters, parallel
        self._shares: dict[tuple[Updater, Updater], bool] = {}
        self._tried: dict[Updater, list[Updater]] = {}  # For each, those that have gone before it since its last turn.
        self._served: dict[Updater, torch.Tensor] = {}  # The losses of the current batch.
        self._ready: dict[Updater, list[_Ready]] = {}

    def end_batch(self) -> None:
        self._served, self._ready = {}, {}

    def backward(self, updater: Updater, loss: torch.Tensor, weight: Any, window: int) -> None:
        for first in self._tried.pop(updater, ()):
            self._shares[first, updater] = self._served.get(first) is loss
        is_again = any(earlier is loss for earlier in self._served.values())
        self._served[updater] = loss
        scaled = updater.add_batch(loss, weight, window)
        for ready in self._ready.pop(updater, ()):
            if ready.loss is loss and _is_same(ready.weight, weight, loss):
                for parameter, gradient in zip(updater.parameters, ready.gradients, strict=True):
                    parameter.grad = gradient
                return
        try:
            self._differentiate(updater, scaled, _Ready(loss, weight, []))
        except RuntimeError as error:
            if not is_again:
                raise
            raise ConfigError(
                f"The loss for {updater.name!r} has served another optimizer already, with another weight or unlike "
                "in earlier batches. Call update(loss) once, without a name, to update all optimizers by it."
            ) from error

    def _differentiate(self, updater: Updater, scaled: torch.Tensor, ready: _Ready) -> None:
        guests = [each for each in self._updaters if each not in self._served and self._may_share(updater, each)]
        for guest in guests:
            if updater not in self._tried.setdefault(guest, []):
                self._tried[guest].append(updater)
        wanted = [parameter for guest in guests for parameter in guest.parameters if parameter.requires_grad]
        if self._parallel.hooked or not wanted or all(self._shares.get((updater, guest)) for guest in guests):
            with self._taking(updater, guests, ready):
                updater.backward(scaled, wanted)
            return
        # A pass of its own, which leaves no trace. Under activation checkpointing it would run layers again.
        buffers = BufferCopy(self._parallel.model)
        with contextlib.suppress(RuntimeError), rng.preserved(), self._taking(updater, guests, ready):
            scaled.backward(inputs=wanted, retain_graph=True)
        buffers.put_back()
        updater.backward(scaled)

    def _may_share(self, first: Updater, second: Updater) -> bool:
        if (first, second) not in self._shares and not set(first.parameters).isdisjoint(second.parameters):
            self._shares[first, second] = False
        return self._shares.get((first, second), True)

    @contextlib.contextmanager
    def _taking(self, updater: Updater, guests: list[Updater], ready: _Ready) -> Iterator[None]:
        """The block adds to copies of the guests' gradients, under the scale of `updater`."""
        if not guests:
            yield
            return
        found = {guest: [parameter.grad for parameter in guest.parameters] for guest in guests}
        ratios = {guest: _scale_of(updater, ready.loss) / _scale_of(guest, ready.loss) for guest in guests}
        every: list[nn.Parameter] = [parameter for guest in guests for parameter in guest.parameters]
        with gradients_kept(every):
            for guest in guests:
                for parameter, gradient in zip(guest.parameters, found[guest], strict=True):
                    parameter.grad = None if gradient is None else gradient * ratios[guest]
            yield
            for guest in guests:
                taken = [parameter.grad for parameter in guest.parameters]
                if guest.scaler is not None:
                    taken = [None if each is None else each / ratios[guest] for each in taken]
                if not isinstance(ready.weight, Tokens) or guest.batches + 1 == updater.batches:
                    self._ready.setdefault(guest, []).append(_Ready(ready.loss, ready.weight, taken))


def _scale_of(updater: Updater, loss: torch.Tensor) -> Any:
    return 1 if updater.scaler is None else updater.scaler.scale(torch.ones((), device=loss.device))


def _is_same(weight: Any, other: Any, loss: torch.Tensor) -> bool:
    if weight is other or weight is None or other is None:
        return weight is other
    is_same_kind = isinstance(weight, Tokens) == isinstance(other, Tokens)
    return is_same_kind and bool(as_tensor(weight, loss) == as_tensor(other, loss))
