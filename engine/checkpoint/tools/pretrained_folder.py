"""What an exported folder needs so that `from_pretrained` opens it.

It is made from the manifest, in which `PretrainedNote` has left the configs and the keys of the library's files. The
library itself is needed only where it cuts or joins tensors for its file, as it does with a mixture's experts.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...errors import CheckpointError, EngineError, first_few
from ...libraries import FullModel, empty_pretrained, tokenizer_files
from ...storage.location import Location
from ..foreign.hugging_face import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG

WEIGHTS = "model.safetensors"
# The only files that a manifest, which is data from anywhere, can have written for a whole model.
_TEXTS = (CONFIG, GENERATION_CONFIG)
# The weights of a pretrained model that is only a part of the user's.
_INNER_WEIGHTS = "pretrained.safetensors"
_CANT_OPEN = "from_pretrained can't open the folder:"


@dataclass
class FolderFiles:
    """The files that `from_pretrained` reads.

    Attributes:
        texts: The content of config files, by their paths in the folder.
        tokenizer: That of the tokenizer's files, likewise.
        weights: The tensors of files of weights, likewise.
        has_all_weights: Whether those are all that the folder gets. Else `WEIGHTS` is added, with the model's keys.
        notes: What the user should know about the folder.
    """

    texts: dict[str, str] = field(default_factory=dict)
    tokenizer: dict[str, bytes] = field(default_factory=dict)
    weights: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    has_all_weights: bool = False
    notes: list[str] = field(default_factory=list)


def files_for(
    folder: Location,
    meta: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    *,
    is_whole: bool,
    dtype: str | None = None,
) -> FolderFiles:
    """The files that the manifest `meta` asks for in `folder`. `tensors` are all of the model's if `is_whole`.

    `dtype` is the type that they were cast to, if any.

    Raises:
        CheckpointError: If the folder holds what would change the model, or the library is needed and not installed.
    """
    note = meta.get("pretrained")
    if not note:
        kind = str((meta.get("config") or {}).get("model"))
        if re.search(r"'(transformers|peft)\.", kind):  # It is from before manifests had the note.
            return FolderFiles(notes=[f"{_CANT_OPEN} this checkpoint has no {CONFIG}. Copy the model's there."])
        return FolderFiles()
    if "fault" in note:
        return FolderFiles(notes=[f"{_CANT_OPEN} {note['fault'].rstrip('.')}."])
    found = _for_adapters(note["adapters"], tensors) if "adapters" in note else _for_model(note, tensors, is_whole)
    outside = [key for key in tensors if not key.startswith(note["prefix"])]
    if found.texts and outside:
        found.notes.append(f"from_pretrained gives the model's {note['prefix'][:-1]}, without {first_few(outside)}.")
    origin = meta.get("origin")
    if found.texts and "adapters" in note and origin and not origin["load_all_state"]:
        found.notes.append(f"The run loaded {origin['names'][-1]}. If that was the base, open the adapter on it.")
    if ADAPTER_CONFIG in found.texts and note.get("changes"):  # Without the base's name, none opens it on a wrong one.
        found.texts[ADAPTER_CONFIG] = _changed(found.texts[ADAPTER_CONFIG], {"base_model_name_or_path": None})
        found.notes.append(
            f"The run changed {first_few(note['changes'])} in the config of {note['source']}, which an adapter can't "
            "say. Build the base so and open the adapter on it, or use --merge."
        )
    found.has_all_weights = WEIGHTS in found.weights or bool(found.texts and note.get("is_alone"))
    if dtype and CONFIG in found.texts:
        found.texts[CONFIG] = _changed(found.texts[CONFIG], {"dtype": dtype})
    if found.texts and "tokenizer" in note:
        _add_tokenizer(found, note)
    elif found.texts and note["source"]:
        found.notes.append(f"A tokenizer or a processor is not in a checkpoint: take it from {note['source']}.")
    return _beside(found, folder)


def _add_tokenizer(found: FolderFiles, note: Mapping[str, Any]) -> None:
    """Generating must stop at the end tokens of the tokenizer and its template, which a base model's list may lack."""
    try:
        found.tokenizer, ends = tokenizer_files(note["tokenizer"])
    except EngineError as error:
        found.notes.append(f"The folder lacks the tokenizer: {str(error).rstrip('.')}. Save it there yourself.")
        return
    settings = (found.texts | note.get("base_files", {})).get(GENERATION_CONFIG)
    known = json.loads(settings).get("eos_token_id") if settings else ends
    known = known if isinstance(known, list) else [] if known is None else [known]
    ends = [each for each in ends if each not in known]
    if ends and GENERATION_CONFIG in found.texts:
        found.texts[GENERATION_CONFIG] = _changed(found.texts[GENERATION_CONFIG], {"eos_token_id": ends + known})
    elif ends:
        found.notes.append(f"The base does not stop where an answer ends. Pass eos_token_id={ends}, or use --merge.")


def _changed(config: str, changes: dict[str, Any]) -> str:
    return json.dumps(json.loads(config) | changes, indent=2) + "\n"


def as_in_model(note: Mapping[str, Any] | None, saved: dict[str, Any]) -> dict[str, Any] | None:
    """The tensors of the library's file `saved` as the model of `note` held them. None if there is no telling."""
    twin = _twin(note) if note and "files" in note else None
    if note is None or twin is None:
        return None
    weights = twin.fit_weights(saved, twin.module.state_dict())
    for names in _tied_groups(twin.module):  # The file has only one name for each.
        kept = next((name for name in names if name in weights), None)
        weights = (dict.fromkeys(names, weights[kept]) if kept else {}) | weights
    return {note["prefix"] + key: value for key, value in weights.items()}


def _tied_groups(module: torch.nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    groups: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def _twin(note: Mapping[str, Any]) -> FullModel | None:
    """The model of `note` without values. None if the library is not installed, or can't build that model."""
    config = note["files"][CONFIG]
    try:
        class_name = note["layout"]["class"] if note.get("layout") else json.loads(config)["architectures"][0]
        return empty_pretrained(config, class_name)
    except Exception:  # Another version of the library may fail on this config in any way.
        return None


def _for_model(note: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], is_whole: bool) -> FolderFiles:
    """The configs and the weights of a model without adapters."""
    prefix = note["prefix"]
    own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    layout = note.get("layout") or _usual_layout(note)
    # What `trainable_only` has left out may all lie outside this model, as a teacher does.
    if not is_whole and not (layout and own.keys() >= {*layout["keys"].values(), *layout["converted"]} - {None}):
        return FolderFiles(notes=[f"{_CANT_OPEN} it needs those too."])  # With a config it would, with random weights.
    found = FolderFiles({name: text for name, text in note["files"].items() if name in _TEXTS})
    config = json.loads(found.texts[CONFIG])
    weights = _as_saved(note, layout, own) if layout else own
    if weights is own:
        found.notes.append("The weights keep the model's own keys, which may not be those of save_pretrained.")
    if prefix and not note.get("is_alone"):  # `WEIGHTS` keeps the keys of the user's model, which loads it.
        found.weights[_INNER_WEIGHTS] = weights
        found.texts[CONFIG] = _changed(found.texts[CONFIG], {"transformers_weights": _INNER_WEIGHTS})
    else:
        found.weights[WEIGHTS] = weights
    if config.get("auto_map"):
        found.notes.append("The model has code of its own, which no checkpoint holds: copy its .py files there.")
    return found


def _usual_layout(note: Mapping[str, Any]) -> dict[str, Any] | None:
    """For a manifest that has no layout, that of a new model with the same config, if one can be built."""
    twin = None if "quantization_config" in json.loads(note["files"][CONFIG]) else _twin(note)
    return twin.describe(twin.module.state_dict(), ())["layout"] if twin else None


def _as_saved(
    note: Mapping[str, Any], layout: Mapping[str, Any], own: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The model's tensors `own` as the library's file has them."""
    origins: dict[str, str | None] = layout["keys"]
    if not layout["converted"]:
        return {name: own[key] for name, key in origins.items() if key in own}
    if not layout["class"]:  # Only the user's code could convert them, and `from_pretrained` takes them as they are.
        return own
    twin = _twin(note)
    if twin is None:
        raise CheckpointError(
            f"Only transformers can lay out the weights of a {layout['class']} for from_pretrained. Run "
            f"`pip install --upgrade transformers`, or export to a file that ends in .safetensors."
        )
    made = twin.as_saved({key: own[key] for key in [*origins.values(), *layout["converted"]] if key in own})
    # The run's model also knew the prefixes of the file that it came from, so the names are those that it gave.
    is_alike = len(made) == len(origins) and all(
        key is None or value is own.get(key) for key, value in zip(origins.values(), made.values(), strict=True)
    )
    return dict(zip(origins, made.values(), strict=True)) if is_alike else made


def _for_adapters(adapters: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> FolderFiles:
    """The files of each adapter. The active one lies in the folder itself, and any other in a folder of its name."""
    found = FolderFiles()
    for place, (name, adapter) in enumerate(adapters.items()):
        if place and not re.fullmatch(r"\w[\w\- ]*", name):
            raise CheckpointError(f"The adapter {name!r} can't name a folder.")
        lacking = [key for key in adapter["keys"].values() if key not in tensors]
        if lacking:
            found.notes.append(f"The adapter {name!r} is left out, since the checkpoint lacks {first_few(lacking, 2)}.")
            continue
        folder = f"{name}/" if place else ""
        found.texts[folder + ADAPTER_CONFIG] = adapter["config"]
        found.weights[folder + ADAPTER_WEIGHTS] = {new: tensors[key] for new, key in adapter["keys"].items()}
    return found


def _beside(found: FolderFiles, folder: Location) -> FolderFiles:
    """What is left of `found` in a folder whose own files would make `from_pretrained` take other weights."""
    has_config = (folder / CONFIG).is_file()
    if CONFIG in found.texts and (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{folder} has an adapter, which from_pretrained would add to these weights. Choose another folder."
        )
    if _INNER_WEIGHTS in found.weights and has_config and _INNER_WEIGHTS.encode() not in (folder / CONFIG).read():
        return FolderFiles(
            notes=[f"{_CANT_OPEN} its {CONFIG} is of another model. Export to an empty folder for that."]
        )
    if ADAPTER_CONFIG in found.texts and has_config:
        found.notes.append(f"The folder has a {CONFIG}, which misleads transformers' Auto classes. Open it with peft.")
    return found
