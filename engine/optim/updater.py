"""From a loss to an optimizer's step: scaling, backward, accumulation and clipping."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..distributed.parallel import Parallel
from ..distributed.world import World
from ..errors import ConfigError
from . import kinds
from .clipping import GradClip
from .weighting import Weighting, as_tensor

_DIVISIBLE = (torch.strided, torch.sparse_coo)


class Updater:
    """One optimizer's share of the accumulation window."""

    def __init__(
        self, name: str, optimizer: Any, scaler: torch.amp.GradScaler | None, parallel: Parallel, is_alone: bool
    ) -> None:
        self.name = name
        self.names = [name]  # Of the optimizers that its step moves.
        self.optimizer = optimizer
        self.scaler = scaler
        self.clip: GradClip | None = None
        self.own_clip: GradClip | None = None  # From this optimizer's options, where there are several.
        self.has_closure = self.has_own_closure = kinds.needs_closure(optimizer)
        # How rules have grouped the parameters must not change the order in which their norms are added.
        self.clips_in_model_order = False
        self.batches = 0  # Backward passes since the last step.
        self.loss: torch.Tensor | None = None  # The sum of their losses, where `tracks_loss` asks for it.
        self.tracks_loss = False
        self.before_clip: Callable[[Updater], None] | None = None  # For a look at the gradients as they are.
        self.mean_loss: Any = 0  # With a closure: the loss whose gradients `finish_gradients` has left.
        # With a global batch, the gradients come summed over all ranks, and these are what to divide them by.
        self.global_divisors: list[Any] | None = None
        self._parallel = parallel
        self._is_alone = is_alone
        self._weighting = Weighting(parallel)
        self._norm_key = "grad_norm" if is_alone else f"grad_norm/{name}"
        self._groups = 0
        self._others: list[nn.Parameter] = []

    @property
    def parameters(self) -> list[nn.Parameter]:
        return kinds.parameters_of(self.optimizer)

    def keep_groups(self, count: int) -> None:
        """Take the later groups out of the optimizer, with their state."""
        for group in self.optimizer.param_groups[count:]:
            for parameter in group["params"]:
                kinds.states(self.optimizer).pop(parameter, None)
        del self.optimizer.param_groups[count:]
        self._groups = 0

    def add_batch(self, loss: torch.Tensor, weight: Any, window: int) -> torch.Tensor:
        """Count a batch in the window, which is expected to have `window` of them. Returns what to differentiate."""
        if self.tracks_loss:
            self.loss = _value_of(loss, weight) + (0 if self.loss is None else self.loss)
        loss = self._weighting.scale(loss, weight, window)
        self.batches += 1
        if self.has_closure:
            self.mean_loss = self.mean_loss + _value_of(loss, weight)
        return loss if self.scaler is None else self.scaler.scale(loss)

    def backward(self, loss: torch.Tensor, guests: Sequence[nn.Parameter] = (), *, keeps_graph: bool = False) -> None:
        """The gradients reach its own parameters and `guests`, and no others."""
        if self._groups != len(self.optimizer.param_groups):
            self._groups, own = len(self.optimizer.param_groups), set(self.parameters)
            self._others = [parameter for parameter in self._parallel.model.parameters() if parameter not in own]
        others = list(set(self._others).difference(guests)) if guests else self._others
        if not others:
            torch.autograd.backward(loss, retain_graph=keeps_graph)
        elif self._is_alone or self._parallel.hooked:
            with gradients_kept(others):
                loss.backward(retain_graph=keeps_graph)
        else:
            wanted = [parameter for parameter in (*self.parameters, *guests) if parameter.requires_grad]
            loss.backward(inputs=wanted, retain_graph=keeps_graph)

    def own_gradients(self) -> None:
        """Copy the gradients out of memory that the next backward pass will write to."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def finish_gradients(self) -> dict[str, torch.Tensor]:
        """Make the gradients the window's mean, unscaled and clipped. Returns the norms before clipping, to log."""
        if (divisors := self.global_divisors) is None:
            if self._parallel.world.size > 1:
                self._reduce()
            divisors = self._weighting.divisors()
            if self.has_closure:
                self.mean_loss = functools.reduce(torch.div, divisors, self._parallel.mean(self.mean_loss))
        for divisor in divisors:
            for parameter in self.parameters:
                if (gradient := parameter.grad) is not None:
                    (gradient if gradient.layout in _DIVISIBLE else gradient.values()).div_(divisor)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if self.before_clip is not None:
            self.before_clip(self)
        return self._clip() if self.clip is not None or len(self.names) > 1 else {}

    @property
    def exact_among(self) -> World | None:
        return None if self.global_divisors is None else self._parallel.world

    def _reduce(self) -> None:
        keeps_sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        self._parallel.reduce_gradients(self.parameters, keeps_sparse=keeps_sparse)

    def _clip(self, parameters: list[nn.Parameter] | None = None) -> dict[str, torch.Tensor]:
        if self.clip is None:
            return {}
        parameters = self.parameters if parameters is None else parameters
        if self.clips_in_model_order:
            places = {parameter: place for place, parameter in enumerate(self._parallel.model.parameters())}
            parameters.sort(key=lambda parameter: places.get(parameter, len(places)))
        norm = self.clip.apply(parameters, self.exact_among)
        return {} if norm is None else {self._norm_key: norm}

    def step(self, closure: Callable[[], torch.Tensor] | None = None) -> bool:
        """Returns False if the scaler found an overflow and left the weights alone."""
        if closure is not None:
            self.optimizer.step(closure=closure)
            return True
        if self.scaler is None:
            try:
                self.optimizer.step()
            except Exception as error:
                if "closure" in str(error).lower():
                    raise ConfigError(f"{str(error).rstrip('.')}. Give it `options: {{closure: true}}`.") from error
                raise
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

    def forget_scaling(self) -> None:
        """After `finish_gradients`, in place of `close_window`: the scaler is as it was before this window."""
        if self.scaler is not None:
            self.scaler.update(self.scaler.get_scale())

    def discard(self) -> None:
        self.batches, self.loss, self.mean_loss = 0, None, 0
        self._weighting.reset()
        for group in self.optimizer.param_groups:  # `zero_grad()` spends 15 µs on its profiler annotation.
            for parameter in group["params"]:
                parameter.grad = None


class JointUpdater(Updater):
    """Several optimizers on one loss: one backward pass, one scaler, and one update that all make or none.

    Those that have no clipping of their own are clipped by their joint norm.
    """

    def __init__(self, name: str, members: list[Updater], scaler: torch.amp.GradScaler | None, parallel: Parallel):
        super().__init__(name, _Together([each.optimizer for each in members]), scaler, parallel, is_alone=True)
        self.names, self.clips_in_model_order = [each.name for each in members], True
        self._members = members

    def forget_groups(self) -> None:
        self._groups = 0

    def _reduce(self) -> None:
        for member in self._members:
            member._reduce()

    def _clip(self, parameters: list[nn.Parameter] | None = None) -> dict[str, torch.Tensor]:
        norms = {key: norm for each in self._members if each.own_clip for key, norm in each._clip().items()}
        rest = [parameter for each in self._members if not each.own_clip for parameter in each.parameters]
        return norms | (super()._clip(rest) if rest else {})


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


def _value_of(loss: torch.Tensor, weight: Any) -> torch.Tensor:
    """In a batch of weight 0, the loss may be 0/0."""
    return loss.detach() if weight is None else loss.detach().masked_fill(as_tensor(weight, loss) == 0, 0)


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
