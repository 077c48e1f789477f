"""Layers that `torch.nn.utils.prune` has pruned. It replaces `weight` by `weight_orig` and `weight_mask`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils import prune

from ...torch_private import own_parameters, pruned_names
from ...wrappers import is_sharded, named_modules
from .parts import CapturedState, Part, Remarks, SavedState

Layers = dict[str, tuple[nn.Module, str]]  # By a parameter's key without a suffix: its module, and its name there.


class Pruning(Part):
    """Makes the model as pruned as a checkpoint, so that a run which prunes as it goes can resume and roll back.

    A load calls `prune_like`, copies the weights, and calls `apply_masks`. Masks that the file has are added, and those
    that the run has made since are removed. Masks that the program made before training always stay. Sharded parameters
    are left alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found: set[str] | None = None  # What the program itself pruned before training.
        self._loaded: set[str] = set()  # What was pruned to fit a file.
        self._has_begun = False

    def begin(self) -> None:
        """Note, before the first batch, what the program has pruned. Its next start will prune that too."""
        if not self._has_begun:
            self._found = self._pruned().keys() - self._loaded
            self._has_begun = True

    def as_if_pruned(self, live: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """Give the state dict `live` the keys that `prune_like(saved)` would give it. The model is not changed."""
        for key in self._only_in(saved):
            live[f"{key}_orig"] = live.pop(key)
            live[f"{key}_mask"] = saved[f"{key}_mask"]
        for key in self._newer_than(saved):
            live[key] = live.pop(f"{key}_orig")
            del live[f"{key}_mask"]
        return live

    def under_own_masks(self, saved: dict[str, Any]) -> None:
        """Rename those of the dense weights `saved` that belong under a mask which the program has made."""
        for key in (self._pruned().keys() - self._newer_than(saved).keys()) & saved.keys():
            saved[f"{key}_orig"] = saved.pop(key)

    def prune_like(self, saved: Mapping[str, Any]) -> None:
        """Add and remove masks until the model has the keys of `saved`. The parameters stay the same objects."""
        if self._found is None:
            self._found = set(self._pruned())
        for module, name in dict.fromkeys(self._newer_than(saved).values()):
            prune.remove(module, name)
        missing = self._only_in(saved)
        self._loaded.update(missing)
        for module, name in dict.fromkeys(missing.values()):
            prune.identity(module, name)

    def apply_masks(self) -> None:
        """Compute each pruned `weight` from what was loaded. Otherwise it is stale until the next forward pass."""
        for module, name in self._pruned().values():
            parameter = getattr(module, f"{name}_orig")
            setattr(module, name, getattr(module, f"{name}_mask").to(parameter.dtype) * parameter)

    def capture(self, state: CapturedState) -> None:
        """Save each pruned `weight`, by which a further pruning ranks.

        It is that of the last forward pass, so it is one update behind and can't be computed from the model's file.
        """
        if pruned := self._pruned():
            state.shared["pruned"] = {key: getattr(module, name) for key, (module, name) in pruned.items()}

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        weights = saved.take(saved.shared.get("pruned", {}))
        for key, (module, name) in self._pruned().items() if weights else ():
            if key in weights and weights[key].shape == getattr(module, name).shape:
                setattr(module, name, weights[key].to(getattr(module, f"{name}_orig").device))

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        """`restore` leaves nothing behind."""

    def _pruned(self) -> Layers:
        """The parameters that have a mask now."""
        if not prune.is_pruned(self._model):
            return {}
        return {
            prefix + name: (module, name)
            for prefix, module in named_modules(self._model)
            for name in pruned_names(module)
            if not is_sharded(getattr(module, f"{name}_orig"))
        }

    def _newer_than(self, saved: Mapping[str, Any]) -> Layers:
        """The parameters that this run has pruned, and that the file has as they were before."""
        pruned = {} if self._found is None else self._pruned()
        return {key: layer for key, layer in pruned.items() if key in saved and key not in (self._found or ())}

    def _only_in(self, saved: Mapping[str, Any]) -> Layers:
        """The parameters that are pruned in the file, and not yet in the model."""
        keys = {key.removesuffix("_mask") for key in saved if key.endswith("_mask")}
        keys = {key for key in keys if f"{key}_orig" in saved and key not in saved}
        return {
            prefix + name: (module, name)
            for prefix, module in (named_modules(self._model) if keys else [])
            for name, parameter in own_parameters(module).items()
            if prefix + name in keys and parameter is not None and not is_sharded(parameter)
            if parameter.shape == saved[f"{prefix}{name}_mask"].shape
        }
