"""A `train_step` that calls `update` with one loss for one optimizer, and then for another.

The first call frees the graph and moves weights that it holds, so the second one's gradients must be taken in the
first. But that can't know whether a second will come, and a GAN should not pay for gradients that it never asks for.
So each pair of optimizers is tried until the second is next updated, which shows whether they share their loss. The
gradients are the same either way, so a resume need not know what was found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ... import rng
from ...errors import ConfigError
from ...metrics import counting
from ...model.modules import Modules
from ...optim.optimization import Updater, weight_beside
from ...state.savepoint import Savepoint


@dataclass
class _Ready:
    """What an optimizer's gradients would be if `loss` were added to its window."""

    loss: torch.Tensor
    terms: tuple[Any, ...]  # The numbers that the loss's factor in a window follows from.
    gradients: list[torch.Tensor | None]


class SharedLoss:
    """Takes gradients ahead for the optimizers that may get the current loss next, and learns which pairs share one.

    Args:
        updaters: Those of the run's optimizers.
        backward: Differentiates a loss for an updater, and for the parameters of its guests if those are given too.
        modules: What a backward pass may change, since it may run layers again.
        is_hooked: Whether DDP or FSDP counts the backward passes, so that there can be no extra one.
    """

    def __init__(
        self, updaters: list[Updater], backward: Callable[..., None], modules: Modules, is_hooked: bool
    ) -> None:
        self._updaters = updaters
        self._backward = backward
        self._modules = modules
        self._is_hooked = is_hooked
        self._shares: dict[tuple[Updater, Updater], bool] = {}
        self._tried: dict[Updater, list[Updater]] = {}  # For each, those that have gone before it since its last turn.
        self._served: dict[Updater, torch.Tensor] = {}  # The losses of the current batch.
        self._ready: dict[Updater, list[_Ready]] = {}

    def end_batch(self) -> None:
        """Forget the batch's losses, and the gradients that nobody has asked for."""
        self._served = {}
        self._ready = {}

    def backward(self, updater: Updater, loss: torch.Tensor, terms: tuple[Any, ...], scaled: torch.Tensor) -> None:
        """Give `updater` the gradients of `scaled`, which is `loss` as it counts in the window."""
        for first in self._tried.pop(updater, ()):
            self._shares[first, updater] = self._served.get(first) is loss
        is_again = any(earlier is loss for earlier in self._served.values())
        self._served[updater] = loss
        for ready in self._ready.pop(updater, ()):
            if ready.loss is loss and all(_is_same(*pair, loss) for pair in zip(ready.terms, terms, strict=True)):
                for parameter, gradient in zip(updater.parameters, ready.gradients, strict=True):
                    parameter.grad = gradient
                return
        try:
            self._differentiate(updater, scaled, _Ready(loss, terms, []))
        except RuntimeError as error:
            if not is_again:
                raise
            raise ConfigError(
                f"The loss for {updater.name!r} has served another optimizer already, with another weight or unlike "
                "in earlier batches. Call update(loss) once, without a name, to update all optimizers by it."
            ) from error

    def _differentiate(self, updater: Updater, scaled: torch.Tensor, ready: _Ready) -> None:
        """The guests are the optimizers that may get this loss next. They share the pass if all are known to."""
        guests = [each for each in self._updaters if each not in self._served and self._may_share(updater, each)]
        for guest in guests:
            if updater not in self._tried.setdefault(guest, []):
                self._tried[guest].append(updater)
        wanted = [parameter for guest in guests for parameter in guest.parameters if parameter.requires_grad]
        if self._is_hooked or not wanted or all(self._shares.get((updater, guest)) for guest in guests):
            with self._taking(updater, guests, ready):
                self._backward(updater, scaled, wanted)
            return
        # A pass of its own, which leaves no trace. Under activation checkpointing it would run layers again.
        savepoint = Savepoint(self._modules.by_role)
        with contextlib.suppress(RuntimeError), rng.preserved(), self._taking(updater, guests, ready):
            counting.backward(scaled, wanted, keeps_graph=True)
        savepoint.restore()
        self._backward(updater, scaled)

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
                self._ready.setdefault(guest, []).append(_Ready(ready.loss, ready.terms, taken))


@contextlib.contextmanager
def gradients_kept(parameters: list[nn.Parameter]) -> Iterator[None]:
    """The block finds no gradients on `parameters`, and leaves none of its own."""
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient


def _scale_of(updater: Updater, loss: torch.Tensor) -> Any:
    return 1 if updater.scaler is None else updater.scaler.scale(torch.ones((), device=loss.device))


def _is_same(number: Any, other: Any, loss: torch.Tensor) -> bool:
    if isinstance(number, torch.Tensor) or isinstance(other, torch.Tensor):
        are_both_given = number is not None and other is not None
        return number is other or (are_both_given and bool(weight_beside(loss, number) == weight_beside(loss, other)))
    return bool(number == other)
