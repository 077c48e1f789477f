"""The weights that stand in for the trained ones in an evaluation and in the model file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import EngineError
from ..wrappers import local, named_parameters
from . import kinds
from .averages import Averages, follow_names


class ScoredWeights:
    """They are a hook's moving average, or else what an optimizer's `eval()` makes of the weights.

    Such an optimizer's `train()` gets back to the trained weights only to rounding error. So those are copied first,
    and how often a run evaluates or saves does not change its bits.
    """

    def __init__(self, model: nn.Module, averages: Averages, optimizers: Iterable[Any] = ()) -> None:
        self.averages = averages
        self.optimizers = list(filter(kinds.has_modes, optimizers))
        # False for weights that were loaded alone: the optimizers' state says nothing of them.
        self.are_trained = False
        self._model = model
        self._aside: Mapping[str, torch.Tensor] | None = None  # The trained weights, while the others are in place.

    def begin_window(self) -> None:
        self.are_trained = True
        for optimizer in self.optimizers:
            optimizer.train()

    @property
    def are_in_place(self) -> bool:
        return self._aside is not None

    def for_file(self) -> Mapping[str, torch.Tensor]:
        """By every name of their parameters. The model stays as it is."""
        if self.are_in_place and self._aside:
            raise EngineError(
                "A checkpoint can't be saved inside scored_weights(), which has set the trained ones aside."
            )
        if self.averages.evaluation_weights is not None or not self.optimizers:
            follow_names(self.averages, self._model)
            return self.averages.evaluation_weights or {}
        with self.in_place():
            return self._copies() if self._aside else {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model has these weights for the length of the block. Blocks may be nested."""
        if self.are_in_place:
            yield
            return
        has_average = self.averages.evaluation_weights is not None
        torch.clear_autocast_cache()  # Inside a step, it has casts of the other weights.
        try:
            with self._swapping_average() if has_average else self._switching_optimizers():
                yield
        finally:
            self._aside = None
            torch.clear_autocast_cache()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Inside `in_place`: the model has the trained weights for the length of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @contextmanager
    def _swapping_average(self) -> Iterator[None]:
        self._aside = self.averages.evaluation_weights
        with self.set_aside():
            yield

    @contextmanager
    def _switching_optimizers(self) -> Iterator[None]:
        self._aside = kept = self._copies() if self.are_trained and self.optimizers else {}
        switched, named = [], named_parameters(self._model)
        changed = {name: named[name] for name in kept if name in named}
        # The values come back as they were, so a graph that has yet to be differentiated may keep them.
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(changed.values())):
            is_users = False
            try:
                for optimizer in self.optimizers if kept else ():
                    flags = _flags_of(optimizer)
                    optimizer.eval()
                    if not flags or _flags_of(optimizer) != flags:  # Else the user's own hook has switched it already.
                        switched.append(optimizer)
                with _noting_eval(switched) as calls:
                    yield
                is_users = bool(calls)
            finally:
                for optimizer in () if is_users else switched:
                    optimizer.train()
                for name, parameter in changed.items() if switched and not is_users else ():
                    local(parameter).data.copy_(local(kept[name]))

    def _copies(self) -> dict[str, torch.Tensor]:
        """Of the parameters that the optimizers may have trained."""
        states = [kinds.states(layer) for optimizer in self.optimizers for layer in kinds.layers(optimizer)]
        copies = {
            parameter: parameter.detach().clone()
            for optimizer in self.optimizers
            for parameter in kinds.parameters_of(optimizer)
            if not nn.parameter.is_lazy(parameter)
            and (parameter.requires_grad or any(state.get(parameter) for state in states))
        }
        named = named_parameters(self._model, aliases=True)
        return {name: copies[parameter] for name, parameter in named.items() if parameter in copies}

    def _swap(self) -> None:
        """Through `.data`, so that a hook may do this between a forward pass and its backward pass."""
        if not self._aside:
            return
        follow_names(self.averages, self._model)
        for name, parameter in named_parameters(self._model).items():
            if name in self._aside:
                live, other = local(parameter).data, local(self._aside[name]).data
                kept = live.clone()
                live.copy_(other)
                other.copy_(kept)


@contextmanager
def _noting_eval(optimizers: list[Any]) -> Iterator[list[Any]]:
    """Gives those whose `eval` the block calls. A program that switches them itself also switches them back."""
    calls: list[Any] = []

    def note(optimizer: Any, original: Callable[[], Any]) -> Any:
        calls.append(optimizer)
        return original()

    plain = [optimizer for optimizer in optimizers if "eval" not in vars(optimizer)]
    for optimizer in plain:
        vars(optimizer)["eval"] = partial(note, optimizer, optimizer.eval)
    try:
        yield calls
    finally:
        for optimizer in plain:
            del vars(optimizer)["eval"]


def _flags_of(optimizer: Any) -> list[bool]:
    """Its switches, among which is its mode."""
    holders = [*optimizer.param_groups, *map(vars, kinds.layers(optimizer))]
    named = ((str(key), value) for holder in holders for key, value in holder.items())
    return [value for key, value in named if isinstance(value, bool) and ("train" in key or "eval" in key)]
