"""The weights that stand in for the trained ones in an evaluation and in the model file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import EngineError
from ..torch_private import uncounted_writes
from ..wrappers import local, named_parameters
from . import kinds


class ScoredWeights:
    """A hook's moving average of the weights, or else what a schedule-free optimizer's `eval()` makes of them.

    Such an optimizer's `train()` gets back to the trained weights only to rounding error. So those are copied first,
    and how often a run evaluates or saves does not change its bits.

    Attributes:
        averages: By the names of their parameters. None unless a hook, such as EMAHook, keeps them up to date.
        names: The names that each parameter had at the last `follow_names`.
        optimizers: Those of the run that have modes.
        are_trained: False for weights that were loaded alone, of which the optimizers' state says nothing.
    """

    def __init__(self, model: nn.Module, optimizers: Iterable[Any] = ()) -> None:
        self.averages: dict[str, torch.Tensor] | None = None
        self.names: dict[torch.Tensor, list[str]] = {}
        self.optimizers = list(filter(kinds.has_modes, optimizers))
        self.are_trained = False
        self._model = model
        self._aside: Mapping[str, torch.Tensor] | None = None  # The trained weights, while the others are in place.
        self._unrounded: dict[str, torch.Tensor] = {}  # The averages that are in place in 16-bit weights.

    def follow_names(self) -> None:
        """Move each average to the names that its parameter has now. Pruning, for one, renames a parameter."""
        if self.averages is None:
            return
        names: dict[torch.Tensor, list[str]] = {}
        for name, parameter in named_parameters(self._model, aliases=True).items():
            names.setdefault(parameter, []).append(name)
        moved: dict[str, torch.Tensor] = {}
        for tensor, old in self.names.items():
            if old[0] in self.averages and names.get(tensor, old) != old:
                moved |= dict.fromkeys(names[tensor], self.averages[old[0]])
                for name in old:
                    self.averages.pop(name, None)
        self.averages |= moved
        self.names = names

    def begin_window(self) -> None:
        """Put the optimizers that have modes in train mode."""
        self.are_trained = True
        for optimizer in self.optimizers:
            optimizer.train()

    @property
    def are_in_place(self) -> bool:
        return self._aside is not None

    def for_file(self) -> Mapping[str, torch.Tensor]:
        """These weights, by every name of their parameters. The model stays as it is."""
        if self.are_in_place and self._aside:
            raise EngineError(
                "A checkpoint can't be saved inside scored_weights(), which has set the trained ones aside."
            )
        if self.averages is not None or not self.optimizers:
            self.follow_names()
            return self.averages or {}
        with self.in_place():
            return self._copies() if self._aside else {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model has these weights for the length of the block. Blocks may be nested."""
        if self.are_in_place:
            yield
            return
        torch.clear_autocast_cache()  # Inside a step, it has casts of the other weights.
        try:
            self._aside = self.averages
            with self._switching_optimizers() if self.averages is None else self.swapped():
                yield
        finally:
            self._aside = None
            torch.clear_autocast_cache()

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Exchange the model's weights with those that are aside. Inside `in_place`, this gives the trained ones."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @contextmanager
    def _switching_optimizers(self) -> Iterator[None]:
        """Call `eval()` on the optimizers, and afterwards `train()`. Then the weights get their exact values back."""
        self._aside = kept = self._copies() if self.are_trained and self.optimizers else {}
        named = named_parameters(self._model)
        changed = {name: named[name] for name in kept if name in named}
        switched = []
        # The values come back as they were, so a graph that has yet to be differentiated may keep them.
        with uncounted_writes(changed.values()):
            try:
                for optimizer in self.optimizers if kept else ():
                    flags = _flags_of(optimizer)
                    optimizer.eval()
                    if not flags or _flags_of(optimizer) != flags:  # Else the user's own hook has switched it already.
                        switched.append(optimizer)
                yield
            finally:
                for optimizer in switched:
                    optimizer.train()
                for name, parameter in changed.items() if switched else ():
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
        self.follow_names()
        for name, parameter in named_parameters(self._model).items():
            if name in self._aside:
                live, other = local(parameter).data, local(self._aside[name]).data
                kept = live.clone()
                live.copy_(other)
                exact = self._unrounded.pop(name, None)
                if exact is None and other.dtype != live.dtype:
                    self._unrounded[name] = other.clone()
                other.copy_(kept if exact is None else exact)


def _flags_of(optimizer: Any) -> list[bool]:
    """Its switches, among which is its mode."""
    holders = [*optimizer.param_groups, *map(vars, kinds.layers(optimizer))]
    named = ((str(key), value) for holder in holders for key, value in holder.items())
    return [value for key, value in named if isinstance(value, bool) and ("train" in key or "eval" in key)]
