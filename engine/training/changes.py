"""What a run was given, and what of that differs when it is resumed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ..config.secrets import storable
from ..hooks import Hook
from ..trees import dotted, leaves
from .hook_runner import is_built_in

# These say where a run lives and how it starts, not what it computes.
_NOT_SETTINGS = ("train.work_dir", "train.resume", "custom_imports", "train.hooks")
_ABSENT = "(not set)"


def hook_settings(hooks: Iterable[Hook], listed: Mapping[int, Any]) -> dict[str, Any]:
    """Each hook's arguments: as the config stores them, since they may be secrets, or else its plain fields."""
    settings = {}
    for hook in hooks:
        fields: Any = dataclasses.fields(hook) if dataclasses.is_dataclass(hook) else ()
        own = {field.name: getattr(hook, field.name) for field in fields if field.init} if is_built_in(hook) else {}
        settings[hook.name] = storable(own, {}) | listed.get(id(hook), {})
    return settings


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = ({dotted(path): value for path, value in leaves(tree)} for tree in (old, new))
    return [
        f"{key}: {before.get(key, _ABSENT)} -> {after.get(key, _ABSENT)}"
        for key in {**before, **after}
        if str(before.get(key)) != str(after.get(key)) and not key.startswith(_NOT_SETTINGS)
    ]


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = differences(old["config"], new["config"])
    changes += [f"{name} was added" for name in new["hooks"] if name not in old["hooks"]]
    changes += [f"{name} was removed" for name in old["hooks"] if name not in new["hooks"]]
    shared = [name for name in new["hooks"] if name in old["hooks"]]
    others = differences(*({name: given["hooks"][name] for name in shared} for given in (old, new)))
    return without_repeats(changes + others + differences(old["limits"], new["limits"]))


def without_repeats(changes: list[str]) -> list[str]:
    """A change in the config shows again in what was built from it."""
    unique: dict[str, str] = {}
    for change in changes:
        key, _, values = change.partition(": ")
        unique.setdefault(f"{key.rpartition('.')[2]}: {values}", change)
    return list(unique.values())


def stop_holds(stop: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """A stop that a hook made final holds until that hook's settings change, or a limit is raised."""
    limits = ((stop["limits"][key], limit) for key, limit in given["limits"].items())
    is_raised = any(before is not None and (after is None or after > before) for before, after in limits)
    return not is_raised and stop["settings"] == given["hooks"].get(stop["by"])
