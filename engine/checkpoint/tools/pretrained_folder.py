"""Which files `export` adds to a folder so that `from_pretrained` opens it. It goes by the manifest alone."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import CheckpointError, first_few
from ...storage.location import Location
from ..foreign.hugging_face import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG

_TEXTS = (CONFIG, "generation_config.json")
_INNER_WEIGHTS = "pretrained.safetensors"
_START = "from_pretrained can't open the folder:"


@dataclass
class Additions:
    """By their paths in the folder: texts, and files of weights with the checkpoint's key for each of theirs."""

    texts: dict[str, str] = field(default_factory=dict)
    weights: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def additions(meta: Mapping[str, Any], keys: Collection[str], *, is_whole: bool) -> Additions:
    """`keys` are those of the exported weights, which are all of the model's if `is_whole`."""
    if not (note := meta.get("pretrained")):
        kind = str((meta.get("config") or {}).get("model"))
        is_old = re.search(r"'(transformers|peft)\.", kind) is not None
        return Additions(notes=[f"{_START} this checkpoint has no {CONFIG}. Copy the model's there."] * is_old)
    if "fault" in note:
        return Additions(notes=[f"{_START} {note['fault'].rstrip('.')}."])
    found = _for_adapters(note["adapters"], keys) if "adapters" in note else _for_model(note, keys, is_whole)
    if found.texts:
        if outside := [key for key in keys if not key.startswith(note["prefix"])]:
            found.notes.append(
                f"from_pretrained gives the model's {note['prefix'][:-1]}, without {first_few(outside)}."
            )
        if note["source"]:
            found.notes.append(f"A tokenizer or a processor is not in a checkpoint: take it from {note['source']}.")
    return found


def beside(found: Additions, folder: Location) -> Additions:
    """What is left of `found` in a folder whose own files would make `from_pretrained` take other weights."""
    has_config = (folder / CONFIG).is_file()
    if CONFIG in found.texts and (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{folder} has an adapter, which from_pretrained would add to these weights. Choose another folder."
        )
    if _INNER_WEIGHTS in found.weights and has_config and _INNER_WEIGHTS.encode() not in (folder / CONFIG).read():
        return Additions(notes=[f"{_START} its {CONFIG} is of another model. Export to an empty folder for that."])
    if ADAPTER_CONFIG in found.texts and has_config:
        found.notes.append(f"The folder has a {CONFIG}, which misleads transformers' Auto classes. Open it with peft.")
    return found


def _for_model(note: Mapping[str, Any], keys: Collection[str], is_whole: bool) -> Additions:
    if not is_whole:  # With a config, it would open, and have random weights in place of the frozen ones.
        return Additions(notes=[f"{_START} it needs those too."])
    found, prefix = Additions({name: text for name, text in note["files"].items() if name in _TEXTS}), note["prefix"]
    config = json.loads(found.texts[CONFIG])
    if prefix:  # `model.safetensors` has the keys of the user's model, which loads it.
        found.weights[_INNER_WEIGHTS] = {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
        found.texts[CONFIG] = json.dumps(config | {"transformers_weights": _INNER_WEIGHTS}, indent=2) + "\n"
    if config.get("auto_map"):
        found.notes.append("The model has code of its own, which no checkpoint holds: copy its .py files there.")
    return found


def _for_adapters(adapters: Mapping[str, Any], keys: Collection[str]) -> Additions:
    """The active adapter lies in the folder itself, and each other one in a folder of its name."""
    found = Additions()
    for place, (name, adapter) in enumerate(adapters.items()):
        if place and not re.fullmatch(r"\w[\w\- ]*", name):
            raise CheckpointError(f"The adapter {name!r} can't name a folder.")
        if lacking := [key for key in adapter["keys"].values() if key not in keys]:
            found.notes.append(f"The adapter {name!r} is left out, since the checkpoint lacks {first_few(lacking, 2)}.")
            continue
        folder = f"{name}/" if place else ""
        found.texts[folder + ADAPTER_CONFIG] = adapter["config"]
        found.weights[folder + ADAPTER_WEIGHTS] = adapter["keys"]
    return found
