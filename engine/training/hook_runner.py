"""A trainer's hooks, in order, and the calls to them."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..errors import ConfigError
from ..hooks import Hook, LoadCheckpointHook, OptimizerHook
from ..hooks.checkpoint.saver import SaveHook
from ..hooks.hook import STAGES
from ..hooks.logger import LoggerHook

# What these spend is the step and the start, not a slow hook.
_NEVER_SLOW = (OptimizerHook, LoadCheckpointHook)


class HookRunner:
    def __init__(self, trainer: Any, seconds: dict[str, list[float]]) -> None:
        self.hooks: list[Hook] = []
        self.calls: dict[str, list[tuple[Callable[..., None], list[float]]]] = {stage: [] for stage in STAGES}
        self.arguments: dict[int, dict[str, Any]] = {}  # By id, for the hooks that the config lists.
        self._trainer = trainer
        self._seconds = seconds
        self._defaults: list[Hook] = []

    def add(self, hook: Hook, *, is_default: bool = False) -> None:
        """A hook of a default's class takes its place, unless it has a name of its own."""
        if not isinstance(hook, Hook):
            raise ConfigError(f"A hook must be an instance of a subclass of Hook, found {hook!r}.")
        if any(other is hook for other in self.hooks):
            raise ConfigError(f"This {hook.name} is registered already.")
        replaced = [] if is_default else [default for default in self._defaults if replaces(hook, default)]
        others = [other for other in self.hooks if not any(other is default for default in replaced)]
        for other in others:
            if other.name == hook.name and _needs_own_name(hook) and _needs_own_name(other):
                raise ConfigError(
                    f"Two hooks are named {hook.name!r}, and their state is saved by name. Give one another `name`."
                )
        if is_default:
            self._defaults.append(hook)
        self.hooks = sorted([*others, hook], key=lambda each: each.priority)
        self.refresh()

    def refresh(self) -> None:
        """List for each stage only the hooks that implement it, so that the others cost nothing."""
        self.hooks.sort(key=lambda hook: hook.priority)
        for stage in STAGES:
            self.calls[stage] = [
                (
                    getattr(hook, stage),
                    [0.0] if isinstance(hook, _NEVER_SLOW) else self._seconds.setdefault(hook.name, [0.0]),
                )
                for hook in self.hooks
                if implements(hook, stage) and stage not in hook._idle_stages
            ]

    def invoke(self, stage: str, *arguments: Any) -> None:
        for method, seconds in self.calls[stage]:
            started = perf_counter()
            method(self._trainer, *arguments)
            seconds[0] += perf_counter() - started

    def stateful(self) -> dict[str, Hook]:
        return {hook.name: hook for hook in self.hooks if is_stateful(hook)}

    def describe(self) -> str:
        rows = ((stage, [hook for hook in self.hooks if implements(hook, stage)]) for stage in STAGES[1:])
        return "\n".join(
            f"  {stage:<22}{', '.join(f'{hook.name} ({hook.priority})' for hook in hooks)}"
            for stage, hooks in rows
            if hooks
        )


def implements(hook: Hook, stage: str) -> bool:
    generic = stage.replace("_train_", "_").replace("_val_", "_")
    return any(name in vars(hook) or getattr(type(hook), name) is not getattr(Hook, name) for name in {stage, generic})


def is_built_in(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == __name__.partition(".")[0]


def is_stateful(hook: Hook) -> bool:
    return hook._should_save and implements(hook, "state_dict")


def replaces(hook: Hook, default: Hook) -> bool:
    is_for_same_optimizer = getattr(hook, "optimizer", None) in (None, getattr(default, "optimizer", None))
    return isinstance(hook, type(default)) and "_given_name" not in vars(hook) and is_for_same_optimizer


def _needs_own_name(hook: Hook) -> bool:
    return is_stateful(hook) or isinstance(hook, (SaveHook, LoggerHook))
