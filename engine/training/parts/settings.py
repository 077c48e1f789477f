"""What a run was given, and what of that differs when it is resumed."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from ...checkpoint.state.conditions import compare, conditions, note_threads, threads_to_take
from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...config.secrets import storable
from ...data.feed import GLOBAL_BATCH, Feeds
from ...errors import first_few
from ...hooks import Hook
from ...model.modules import Modules
from ...plan import RunPlan
from ...trees import dotted, leaves
from ...wrappers import users_ddp
from ..hook_runner import HookRunner, is_built_in
from ..progress import Progress

# These say where a run lives and how it starts, not what it computes.
_NOT_SETTINGS = ("train.work_dir", "train.resume", "custom_imports", "train.hooks")
_ABSENT = "(not set)"


@dataclasses.dataclass
class GivenSettings(Part):
    """The config, the hooks' arguments, the limits, and the conditions that the bits depend on.

    A restore takes the saved threads, and only compares the rest. What the user has changed stays in force, and the
    log says what it is.
    """

    plan: RunPlan
    progress: Progress
    modules: Modules
    hooks: HookRunner
    feeds: Feeds

    def capture(self, state: CapturedState) -> None:
        state.shared["run"]["given"] = self._given()
        if self.plan.world.size > 1 and not self.plan.is_global:
            state.own["threads"] = self.modules.threads.count

    def take_threads(self, state: Mapping[str, Any]) -> str | None:
        """Go on with the threads of a trainer state, unless the config sets some. Returns a line if that is news."""
        threads, rank = self.modules.threads, self.plan.world.rank
        old = state["run"].get("given", {}).get("conditions", {})
        ranks = state.get("ranks") or [{}]
        count = threads_to_take(old, self._conditions(), ranks[rank % len(ranks)])
        default = threads.count
        if self.plan.train.threads is not None or count in (None, default):
            return None
        threads.take(count)
        return f"{note_threads(count, default)} train.threads sets another number."

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        """Restore nothing, but remark on the settings that have changed, and on why the resume may not be exact."""
        if "given" in saved.shared["run"]:
            old, new = saved.take(saved.shared["run"]["given"]), self._given()
            old["hooks"] = {name: self._with_new_fields(name, settings) for name, settings in old["hooks"].items()}
            known = () if self.hooks.replay is None else self.hooks.replay.own_changes
            remarks.changed += [each for each in _changed_settings(old, new) if not each.startswith(known)]
            for each in (old["conditions"], new["conditions"]):
                if "batch size" in each:
                    each.setdefault(GLOBAL_BATCH, "none")
            if "threads" in saved.own:
                old["conditions"]["threads"] = saved.own["threads"]
            compare(old["conditions"], new["conditions"], remarks)
        remarks.inexact += saved.shared.get("inexact", [])
        causes = list(self._causes_in_any_resume())
        remarks.inexact += [*causes, *self._chosen_causes()]
        remarks.is_unforeseen |= bool(causes)
        if saved.shared.get("ignored"):
            unused = first_few(saved.shared["ignored"], 12)
            remarks.notes.append(f"The file also holds, and the run does not use: {unused}.")

    def _causes_in_any_resume(self) -> Iterator[str]:
        """What makes a resumed run differ from an unbroken one, although nothing has changed."""
        wrapper = users_ddp(self.modules.trained) if self.plan.world.size > 2 else None
        if wrapper is not None and (wrapper.static_graph or not wrapper.find_unused_parameters):
            yield "the model's own DDP wrapper regroups its gradients, unless it has find_unused_parameters=True"

    def _chosen_causes(self) -> Iterator[str]:
        """Why a resume may not be exact, where the config itself has chosen that."""
        if self.plan.device.type == "cuda" and not self.plan.deterministic:
            yield "train.deterministic is off, and some GPU kernels differ from call to call"
        if (self.plan.compile_options or {}).get("dynamic"):
            yield "train.compile has `dynamic: true`, and tunes its kernels to the first shapes that a process sees"

    def stop_terms(self, hook: Hook) -> dict[str, Any]:
        """What a stop that `hook` makes final depends on."""
        return {"by": hook.name, "limits": self.progress.limits(), "settings": self._hook_settings().get(hook.name)}

    def stop_holds(self, stop: Mapping[str, Any]) -> bool:
        """Such a stop holds until that hook's settings change, or a limit is raised."""
        limits = ((stop["limits"].get(key), limit) for key, limit in self.progress.limits().items())
        is_raised = any(before is not None and (after is None or after > before) for before, after in limits)
        before = None if stop["settings"] is None else self._with_new_fields(stop["by"], stop["settings"])
        return not is_raised and before == self._hook_settings().get(stop["by"])

    def _conditions(self) -> dict[str, Any]:
        found = {**conditions(self.plan.device, self.plan.world.size), "seed": self.plan.seed}
        found["threads"] = self.modules.threads.count
        if self.plan.is_global:
            del found["ranks"]
        return found

    def _given(self) -> dict[str, Any]:
        return {
            "config": self.plan.config.stored,
            "hooks": self._hook_settings(),
            "limits": self.progress.limits(),
            "conditions": self._conditions() | (self.feeds.train.settings() if self.progress.iter else {}),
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
        return {**{key: storable(defaults[key], {}) for key in added if key in defaults}, **storable(saved, {})}


def _fields(hook: Hook) -> dict[str, Any]:
    """The arguments of a built-in hook. Those of a user's hook can't be told from its state."""
    fields: Any = dataclasses.fields(hook) if dataclasses.is_dataclass(hook) and is_built_in(hook) else ()
    return {field.name: getattr(hook, field.name) for field in fields if field.init}


def _defaults(kind: type) -> dict[str, Any]:
    """The defaults of a hook's arguments."""
    arguments = inspect.signature(kind).parameters.values()
    made = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {each.name: each.default for each in arguments if each.default is not each.empty} | {
        field.name: field.default_factory() for field in made if field.default_factory is not dataclasses.MISSING
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line for each leaf that is not the same in the two trees."""
    before, after = ({dotted(path): value for path, value in leaves(tree)} for tree in (old, new))
    return [
        f"{key}: {before.get(key, _ABSENT)} -> {after.get(key, _ABSENT)}"
        for key in {**before, **after}
        if str(before.get(key)) != str(after.get(key)) and not key.startswith(_NOT_SETTINGS)
    ]


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = _differences(storable(old["config"], {}), new["config"])  # An earlier release hid less.
    changes += [f"{name} was added" for name in new["hooks"] if name not in old["hooks"]]
    changes += [f"{name} was removed" for name in old["hooks"] if name not in new["hooks"]]
    shared = [name for name in new["hooks"] if name in old["hooks"]]
    others = _differences(*({name: given["hooks"][name] for name in shared} for given in (old, new)))
    return changes + others + _differences(old["limits"], new["limits"])
