"""Gives another trainer's weights the names that they have in our model.

Other trainers often save a wrapped model, so that keys have parts such as `module.` or `_orig_mod.` in them. With a
model at hand, the renaming that matches most of its keys is taken. The commands on checkpoints have none, and guess.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..snapshot import Snapshot

# What `torch.compile`, Lightning, FSDP and activation checkpointing put into keys. DDP's `module` is apart from these,
# since it is also a name that people give to a child.
_ONLY_WRAPPERS = ("_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPERS = ("module", *_ONLY_WRAPPERS)
_HOLDER = "model."  # A LightningModule usually holds the network under this name.


def align_keys(saved: dict[str, Any], live_keys: Collection[str]) -> dict[str, Any]:
    """`saved` without the prefixes of wrappers that the model does not have. A real child keeps its name."""
    return _renamed(saved, _new_names(saved, set(live_keys)))


def without_wrappers(saved: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """`saved` without wrappers' prefixes, as far as can be guessed without a model.

    Also returns the leading `module.` that it took off, since that may turn out to be a real child.
    """
    names = {key: ".".join(part for part in key.split(".") if part not in _ONLY_WRAPPERS) for key in saved}
    prefix = list(_outer_prefixes(names.values()))[-1]
    return _renamed(saved, {key: name.removeprefix(prefix) for key, name in names.items()}), prefix


def fit(snapshot: Snapshot, live: Mapping[str, Any], modules: dict[str, Any], wanted: str | None) -> None:
    """Make `snapshot.model` what fits `live` best: one of the file's `modules`, or all as the model's children.

    The first of `modules` is the one that `snapshot.model` is now. In a tie it stays, unless another is `wanted`.
    """
    state = snapshot.trainer_state or {}

    def score(weights: dict[str, Any]) -> int:
        shared = [key for key in weights if key in live]
        return sum(getattr(weights[key], "shape", None) == getattr(live[key], "shape", None) for key in shared)

    options: dict[str | None, dict[str, Any]] = {name: align_keys(each, live) for name, each in modules.items()}
    children = {name: each for name, each in modules.items() if any(key.startswith(f"{name}.") for key in live)}
    if len(children) > 1:
        joined = {f"{name}.{key}": value for name, each in children.items() for key, value in each.items()}
        options[None] = align_keys(joined, live)
    chosen = max(options, key=lambda name: (score(options[name]), name is not None and name == wanted))
    first = next(iter(modules))
    snapshot.meta["spare"] = [] if chosen is None else _of_holder(modules[chosen], live)
    if chosen is not None and state:
        state["key_order"] = list(options[chosen])
    # Whatever else names the weights must follow. The trained weights behind an average are those of the first module.
    if state.get("raw_weights") and chosen != first:
        raw = state.pop("raw_weights")
        modules = modules | {first: modules[first] | raw}
        if chosen is None and first in children:
            state["raw_weights"] = {f"{first}.{key}": value for key, value in raw.items()}
    if state.get("raw_weights"):
        state["raw_weights"] = align_keys(state["raw_weights"], live)
    if state.get("averages"):
        state["averages"] = {name: align_keys(each, live) for name, each in state["averages"].items()}
    for optimizer in state.get("optimizers", {}).values():
        for group in optimizer["param_groups"]:
            if group.get("param_names"):
                group["param_names"] = list(_new_names(group["param_names"], set(live)).values())
    if "objects" in state:
        used = children if chosen is None else [chosen]
        state["objects"] = {name: each for name, each in (state["objects"] | modules).items() if name not in used}
    snapshot.model = options[chosen]


def _of_holder(saved: Collection[str], live: Collection[str]) -> list[str]:
    """If `saved` are the keys of a module that holds the model, those of its other children, such as its loss."""
    names = _new_names(saved, set(live))
    held = _HOLDER.rstrip(".")
    is_held = any(key.split(".").count(held) > name.split(".").count(held) for key, name in names.items())
    return [key for key, name in names.items() if key == name and key not in live] if is_held else []


def _new_names(saved: Collection[str], live: set[str]) -> dict[str, str]:
    """The model's name for each of the keys `saved`.

    Inside a key, a wrapper's name is dropped unless the model has a child at that path. In front, each possible prefix
    is tried. Only if nothing matches is the file taken for that of a module which holds the model.
    """
    paths = {key[:end] for key in live for end, letter in enumerate(key) if letter == "."}

    def name_of(key: str) -> str:
        *parents, leaf = key.split(".")
        path = ""
        for part in parents:
            if part not in _WRAPPERS or path + part in paths:
                path += f"{part}."
        return path + leaf

    def best(prefixes: list[str]) -> dict[str, str]:
        options = [
            {key: name_of(key.removeprefix(prefix)) if key.startswith(prefix) else key for key in saved}
            for prefix in prefixes
        ]
        return max(options, key=lambda names: len(live.intersection(names.values())))

    outer = list(_outer_prefixes(saved))
    names = best(outer)
    if live.isdisjoint(names.values()):
        held = f"{outer[-1]}{_HOLDER}"
        inner = _outer_prefixes([key.removeprefix(held) for key in saved if key.startswith(held)])
        names = best([*outer, *(held + prefix for prefix in inner)])
    return names


def _outer_prefixes(keys: Collection[str]) -> Iterator[str]:
    """The empty prefix, and then ever longer runs of wrappers' names that all keys start with."""
    prefix: str | None = ""
    while prefix is not None:
        yield prefix
        longer = [f"{prefix}{wrapper}." for wrapper in _WRAPPERS]
        prefix = next((each for each in longer if keys and all(key.startswith(each) for key in keys)), None)


def _renamed(saved: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """`saved` under its new `names`. It stays the same object if none is new, or if two keys would get one name."""
    if all(key == name for key, name in names.items()) or len(set(names.values())) < len(names):
        return saved
    return {names[key]: value for key, value in saved.items()}
