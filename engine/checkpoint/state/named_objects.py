"""A manager's named objects, laid out as a trainer's state is, so that each can read the other's files."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ... import rng
from ...distributed.world import World
from ...errors import CheckpointError, ConfigError
from ...wrappers import named_parameters
from ..format.encoding import decode, encode
from ..format.shards import owned
from . import weights
from .frozen_base import FrozenBase
from .optimizers import load_optimizer_state, optimizer_state

_KINDS = ("optimizers", "schedulers", "scalers", "objects")


class NamedObjects:
    evaluation_weights = None

    def __init__(self, objects: Mapping[str, Any], world: World, logger: logging.Logger) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise ConfigError(
                    f"CheckpointManager can't save {name}={value!r:.60}: it needs state_dict and load_state_dict."
                )
        if not objects:
            raise ConfigError("CheckpointManager has nothing to save. Pass objects by name, as in model=model.")
        first = next((name for name, value in objects.items() if isinstance(value, nn.Module)), None)
        self.model_name = first
        self.model: nn.Module = nn.Module() if first is None else objects[first]
        self.base = FrozenBase(self.model)
        self.logger = logger
        self.iteration = 0
        self.serving: list[dict[str, Any]] = []  # The requests of the save that is being captured.
        self._world = world
        self._others = {name: value for name, value in objects.items() if name != first}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {kind: {} for kind in _KINDS}
        parameters = self._parameters()
        for name, value in self._others.items():
            if isinstance(value, Optimizer):
                saved = optimizer_state(value, parameters)
            else:
                saved = weights.state_of(value) if isinstance(value, nn.Module) else value.state_dict()
            state[_kind_of(value)][name] = saved
        # A plain object, such as a loader, may be each rank's own.
        plain = [name for name in state["objects"] if not isinstance(self._others[name], nn.Module)]
        own = {"rng": rng.capture(), "objects": {name: state["objects"][name] for name in plain if self._world.rank}}
        state["served"] = self.serving
        return {**state, "counters": {"iter": self.iteration}, "ranks": self._world.gather_on_main(encode(own))}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        ranks = state.get("ranks") or [{}]
        own = decode(ranks[self._world.rank], owned) if self._world.rank < len(ranks) else {}
        unused = [(kind, name) for kind in _KINDS for name in state.get(kind, {})]
        parameters, remarks, lacking = self._parameters(), [], []
        for name, value in self._others.items():
            if (match := self._match(name, value, unused)) is None:
                lacking.append(name)
                continue
            unused.remove(match)
            kind, key = match
            saved = state[kind][key]
            if isinstance(value, Optimizer):
                remarks += [f"{name}: {line}." for line in load_optimizer_state(value, saved, parameters)]
            elif isinstance(value, nn.Module):
                if table := weights.compare(weights.state_of(value), saved).table():
                    raise CheckpointError(f"The checkpoint's {key!r} does not fit the module {name!r}:\n{table}")
                weights.load(value, saved)
            else:
                value.load_state_dict(own["objects"][key] if key in own.get("objects", {}) else decode(saved, owned))
        if unused:
            remarks.append(f"Only the checkpoint has: {', '.join(dict.fromkeys(name for _, name in unused))}.")
        if lacking:
            remarks.append(f"Only the manager has, and leaves as they are: {', '.join(lacking)}.")
        counters = state.get("counters", {})
        self.iteration = counters.get("iter") or counters.get("updates") or 0
        return remarks + list(filter(None, [rng.restore(own["rng"]) if "rng" in own else None]))

    def _match(self, name: str, value: Any, unused: list[tuple[str, str]]) -> tuple[str, str] | None:
        """Where each side has one optimizer, scheduler or scaler, its name does not matter."""
        kind = _kind_of(value)
        ours = [other for other in self._others.values() if _kind_of(other) == kind]
        theirs = [entry for entry in unused if entry[0] == kind]
        if (kind, name) in unused:
            return kind, name
        if kind != "objects" and len(ours) == len(theirs) == 1:
            return theirs[0]
        return ("objects", name) if ("objects", name) in unused else None

    def _parameters(self) -> dict[str, nn.Parameter]:
        parameters = named_parameters(self.model)
        known = set(parameters.values())
        for prefix, value in self._others.items():
            if isinstance(value, nn.Module):
                parameters |= {
                    f"{prefix}/{name}": each for name, each in named_parameters(value).items() if each not in known
                }
        return parameters


def _kind_of(value: Any) -> str:
    if isinstance(value, Optimizer):
        return "optimizers"
    if isinstance(value, LRScheduler) or isinstance(getattr(value, "optimizer", None), Optimizer):
        return "schedulers"
    return "scalers" if type(value).__name__.endswith("GradScaler") else "objects"
