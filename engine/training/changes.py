"""What a run was given, and what of that differs when it is resumed."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..checkpoint.state.conditions import conditions, differences
from ..checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ..config.loading import LoadedConfig
from ..config.secrets import storable
from ..data.feed import GLOBAL_BATCH, Feeds
from ..distributed.parallel import Parallel
from ..errors import first_few
from ..hooks import Hook
from ..trees import dotted, leaves
from .attributes import Progress
from .hook_runner import HookRunner, is_built_in
from .length import RunLength

# These say where a run lives and how it starts, not what it computes.
_NOT_SETTINGS = ("train.work_dir", "train.resume", "custom_imports", "train.hooks")
_ABSENT = "(not set)"


@dataclasses.dataclass
class GivenSettings(Part):
    """The config, the hooks' arguments, the limits and the conditions. A restore only compares them."""

    config: LoadedConfig
    progress: Progress
    length: RunLength
    hooks: HookRunner
    feeds: Feeds
    parallel: Parallel
    device: torch.device
    threads: int | None
    unmentioned: tuple[str, ...] = ()  # The keys and hooks that a replay changes itself.

    def capture(self, state: CapturedState) -> None:
        state.shared["run"]["given"] = self._given()

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if "given" in saved.shared["run"]:
            old, new = saved.take(saved.shared["run"]["given"]), self._given()
            old["hooks"] = {name: self._with_new_fields(name, settings) for name, settings in old["hooks"].items()}
            remarks.changed += [each for each in _changed_settings(old, new) if not each.startswith(self.unmentioned)]
            for each in (old["conditions"], new["conditions"]):
                if "batch size" in each:
                    each.setdefault(GLOBAL_BATCH, "none")
            remarks.inexact += differences(old["conditions"], new["conditions"])
        remarks.inexact += saved.shared.get("inexact", [])
        remarks.inexact += filter(None, [self.parallel.why_inexact()])
        if ignored := saved.shared.get("ignored"):
            remarks.notes.append(f"The file also holds, and the run does not use: {first_few(ignored, 12)}.")
        if self.device.type == "cuda" and (mode := self.config.settings.train.deterministic) is not True:
            remarks.inexact.append(
                f"train.deterministic is {mode or 'off'}, and some GPU kernels differ from call to call"
            )

    def stop_terms(self, hook: Hook) -> dict[str, Any]:
        """What a stop that `hook` makes final depends on."""
        return {"by": hook.name, "limits": self.length.limits(), "settings": self._hook_settings().get(hook.name)}

    def stop_holds(self, stop: Mapping[str, Any]) -> bool:
        """Such a stop holds until that hook's settings change, or a limit is raised."""
        limits = ((stop["limits"].get(key), limit) for key, limit in self.length.limits().items())
        is_raised = any(before is not None and (after is None or after > before) for before, after in limits)
        before = None if stop["settings"] is None else self._with_new_fields(stop["by"], stop["settings"])
        return not is_raised and before == self._hook_settings().get(stop["by"])

    def _given(self) -> dict[str, Any]:
        found = {**conditions(self.device, self.parallel.world.size), "seed": self.config.settings.seed}
        found["threads"] = self.threads or found["threads"]
        if self.config.settings.train.dataloader.global_batch_size:
            del found["ranks"]
        return {
            "config": self.config.stored,
            "hooks": self._hook_settings(),
            "limits": self.length.limits(),
            "conditions": found | (self.feeds.train.settings() if self.progress.iter else {}),
        }

    def _hook_settings(self) -> dict[str, dict[str, Any]]:
        """Each hook's arguments: as the config stores them, since they may be secrets, or else its plain fields."""
        return {
            hook.name: {**storable(_fields(hook), {}), **self.hooks.arguments_of(hook)} for hook in self.hooks.hooks
        }

    def _with_new_fields(self, name: str, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A hook's saved settings, with the default for each that they lack. It is what the hook did back then."""
        hook = next((hook for hook in reversed(self.hooks.hooks) if hook.name == name), None)
        added = {*_fields(hook), *self.hooks.arguments_of(hook)} - saved.keys() if hook is not None else set()
        defaults = _defaults(type(hook)) if added else {}
        return {**{key: storable(defaults[key], {}) for key in added if key in defaults}, **saved}


def _fields(hook: Hook) -> dict[str, Any]:
    fields: Any = dataclasses.fields(hook) if dataclasses.is_dataclass(hook) and is_built_in(hook) else ()
    return {field.name: getattr(hook, field.name) for field in fields if field.init}


def _defaults(kind: type) -> dict[str, Any]:
    arguments = inspect.signature(kind).parameters.values()
    made = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {each.name: each.default for each in arguments if each.default is not each.empty} | {
        field.name: field.default_factory() for field in made if field.default_factory is not dataclasses.MISSING
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = ({dotted(path): value for path, value in leaves(tree)} for tree in (old, new))
    return [
        f"{key}: {before.get(key, _ABSENT)} -> {after.get(key, _ABSENT)}"
        for key in {**before, **after}
        if str(before.get(key)) != str(after.get(key)) and not key.startswith(_NOT_SETTINGS)
    ]


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = _differences(old["config"], new["config"])
    changes += [f"{name} was added" for name in new["hooks"] if name not in old["hooks"]]
    changes += [f"{name} was removed" for name in old["hooks"] if name not in new["hooks"]]
    shared = [name for name in new["hooks"] if name in old["hooks"]]
    others = _differences(*({name: given["hooks"][name] for name in shared} for given in (old, new)))
    return changes + others + _differences(old["limits"], new["limits"])
