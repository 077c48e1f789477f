"""A manager's named objects, laid out as a trainer's state is, so that each can read the other's files."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...distributed.world import World
from ...errors import CheckpointError, ConfigError
from ...optim.scored import ScoredWeights
from ...wrappers import named_parameters
from . import weights
from .checkpointable import Checkpointable
from .conditions import ConditionsPart, conditions
from .model_state import ModelState
from .optimizer_record import capture_optimizer
from .optimizers import name_parameters, restore_optimizer
from .parts import CapturedState, Part, Remarks, RngPart, SavedState

_KINDS = ("optimizers", "schedulers", "scalers", "objects")


class NamedObjects(Checkpointable):
    """The state of a hand-written loop: the first module as the model, the other objects, a position and the RNG."""

    def __init__(self, objects: Mapping[str, Any], world: World, logger: logging.Logger) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise ConfigError(
                    f"CheckpointManager can't save {name}={value!r:.60}: it needs state_dict and load_state_dict."
                )
        if not objects:
            raise ConfigError("CheckpointManager has nothing to save. Pass objects by name, as in model=model.")
        first = next((name for name, value in objects.items() if isinstance(value, nn.Module)), None)
        model = nn.Module() if first is None else objects[first]
        others = {name: value for name, value in objects.items() if name != first}
        self.position = Position()
        modules = {name: value for name, value in others.items() if isinstance(value, nn.Module)}
        model_state = ModelState(model, ScoredWeights(model), logger, modules, first)
        model_state.begin()
        noted = ConditionsPart(lambda: conditions(model_state.device, world.size))
        parts = {
            "position": self.position,
            "conditions": noted,
            "objects": _Others(model, others, world),
            "rng": RngPart(),
        }
        super().__init__(model_state, parts, world)


@dataclass
class Position(Part):
    """The loop's iteration, and the requests that are served there."""

    iteration: int = 0
    served: list[dict[str, Any]] = field(default_factory=list)

    def capture(self, state: CapturedState) -> None:
        state.shared |= {"counters": {"iter": self.iteration}, "served": self.served}

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        counters = saved.shared.get("counters", {})
        self.iteration = counters.get("iter") or counters.get("updates") or 0
        self.served = saved.shared.get("served", [])


class _Others(Part):
    """The objects beside the model, each under the key of its kind."""

    def __init__(self, model: nn.Module, others: Mapping[str, Any], world: World) -> None:
        self._model, self._others, self._world = model, others, world

    def capture(self, state: CapturedState) -> None:
        """Store each object under its kind and its name."""
        state.shared |= {kind: {} for kind in _KINDS}
        state.own["objects"], parameters = {}, self._parameters()
        for name, value in self._others.items():
            if isinstance(value, Optimizer):
                capture_optimizer(state, name, value, parameters)
                continue
            saved = (
                weights.without_lazy(weights.state_of(value)) if isinstance(value, nn.Module) else value.state_dict()
            )
            state.shared[kind := _kind_of(value)][name] = saved
            # A plain object, such as a loader, may be each rank's own.
            if self._world.rank and kind == "objects" and not isinstance(value, nn.Module):
                state.own["objects"][name] = saved

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        """Give each object the saved state that matches it, and note what only one of the two sides has."""
        own = {} if saved.is_new_rank else saved.own.get("objects", {})
        unused = [(kind, name) for kind in _KINDS for name in saved.shared.get(kind, {})]
        parameters, lacking = self._parameters(), []
        for name, value in self._others.items():
            if (match := self._match(name, value, unused)) is None:
                lacking.append(name)
                continue
            unused.remove(match)
            kind, key = match
            state = saved.shared[kind][key]
            if kind == "optimizers":
                name_parameters(saved, key, value, parameters)
                remarks.notes += [f"{name}: {line}." for line in restore_optimizer(saved, key, value, parameters)]
            elif isinstance(value, nn.Module):
                if table := weights.compare(weights.state_of(value), state).table():
                    raise CheckpointError(f"The checkpoint's {key!r} does not fit the module {name!r}:\n{table}")
                weights.load(value, state)
            else:
                value.load_state_dict(own[key] if key in own else saved.take(state))
        if unused:
            remarks.notes.append(f"Only the checkpoint has: {', '.join(dict.fromkeys(name for _, name in unused))}.")
        if lacking:
            remarks.notes.append(f"Only the manager has, and leaves as they are: {', '.join(lacking)}.")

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
        parameters = named_parameters(self._model)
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
