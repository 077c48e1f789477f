"""Writes the weights of a checkpoint, or the mean of several, as safetensors, and a folder for `from_pretrained`.

The folder is made from the manifest alone, in which `PretrainedNote` has left the configs and the adapters' keys. So an
export needs neither the model's code nor its library.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...errors import CheckpointError, first_few
from ...storage import disk
from ...storage.location import Location
from ..foreign.hugging_face import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from ..foreign.keys import without_wrappers
from ..format.shards import whole
from ..history.catalog import CheckpointRef, locate
from ..loading import LoadedCheckpoint
from ..processor import CheckpointProcessor
from ..state.frozen_base import check_base
from .contents import check_targets, draft_of, gathered, is_tensor, memory_of, names_folder, open_checkpoint, tied_names

# The only files that a manifest, which is data from anywhere, can have written for a whole model.
_TEXTS = (CONFIG, "generation_config.json")
# The weights of a pretrained model that is only a part of the user's, under its own keys.
_INNER_WEIGHTS = "pretrained.safetensors"
_CANT_OPEN = "from_pretrained can't open the folder:"


def export(
    sources: Sequence[str],
    out: str,
    *,
    force: bool = False,
    raw: bool = False,
    base: str | None = None,
    processor: CheckpointProcessor | None = None,
) -> dict[str, Any]:
    """Write the weights of `sources` to `out`. Several checkpoints are averaged.

    Args:
        sources: Paths or URLs of checkpoints, ours or another trainer's.
        out: A `.safetensors` file, or a folder, which also gets what `from_pretrained` needs.
        force: Whether to replace files that exist. An input is never replaced.
        raw: Whether to take the trained weights in place of a moving average.
        base: A checkpoint with the frozen weights that `trainable_only` has left out.
        processor: The user's processor, if one saved the checkpoints.

    Returns:
        A report with the `file`, its count of `tensors`, the `tied` names, the files `added` beside it, and `notes`.

    Raises:
        CheckpointError: If a source can't be read, the sources don't match, or the output can't be written.
    """
    inputs = [open_checkpoint(source, processor, load_all_state=raw) for source in sources]
    bases = [] if base is None else [open_checkpoint(base, processor, load_all_state=False)]
    target, is_folder = _target(out, inputs + bases, force)

    states = [_weights(loaded, raw) for loaded in inputs]
    for loaded, state in zip(inputs[1:], states[1:], strict=True):
        _check_alike(inputs[0], states[0], loaded, state)
    meta = inputs[0].snapshot.meta
    notes = []
    frozen = _frozen(inputs[0], states[0], bases[0]) if bases else {}
    lacked = None if bases else meta.get("base")
    if lacked and not (is_folder and "adapters" in (meta.get("pretrained") or {})):
        notes.append(f"It lacks the {lacked['tensors']} frozen tensors of its base. --base CKPT adds them.")
    others = [key for key, value in states[0].items() if not is_tensor(value)]
    if others:
        notes.append(f"safetensors holds only tensors, so it lacks {first_few(others)}.")

    # Each key's values in all checkpoints. Two keys are tied only if they are so in every one.
    values = {key: [value] for key, value in frozen.items()}
    values |= {key: [state[key] for state in states] for key in states[0] if key not in others}
    tied = tied_names({key: tuple(map(memory_of, each)) for key, each in values.items()})
    tensors = {key: _mean(each) for key, each in values.items() if key not in tied}
    added = _additions(meta, {**tensors, **tied}, is_whole=not lacked) if is_folder else Additions()
    added = _beside(added, target.parent)
    check_targets([target.parent / name for name in added.weights], inputs + bases, force)
    _write(tensors, tied, target)
    written = _add(added, tensors, tied, target.parent, force)
    return {
        "file": str(target),
        "sources": [str(loaded.location) for loaded in inputs],
        "tensors": len(tensors),
        "tied": tied,
        "notes": notes + added.notes,
        "added": written,
    }


def _add(
    added: Additions, tensors: dict[str, torch.Tensor], tied: dict[str, str], folder: Location, force: bool
) -> list[str]:
    """Write the `added` files into `folder`, and return the names of those written.

    A config that is there already may be the user's own, so without `force` it stays, and `added` gets a note.
    """
    for name, keys in added.weights.items():
        own = {new: tensors[key] if key in tensors else tensors[tied[key]].clone() for new, key in keys.items()}
        _write(own, {}, folder / name)
    kept = [name for name in added.texts if not force and (folder / name).is_file()]
    added.notes += [f"{name} was there already, and is kept. --force replaces it." for name in kept]
    for name, text in added.texts.items():
        if name not in kept:
            with disk.writing(folder / name, CheckpointError), draft_of(folder / name) as draft:
                draft.write_bytes(text.encode())
    return [name for name in (*added.weights, *added.texts) if name not in kept]


def _target(out: str, inputs: list[LoadedCheckpoint], force: bool) -> tuple[Location, bool]:
    """The file of weights, and whether OUT is its folder.

    If OUT was forgotten, the last checkpoint takes its place, and must not be offered for `--force`.
    """
    named = Location.parse(out)
    target = named / "model.safetensors" if names_folder(out, named) else named
    check_targets([target], inputs, force=True)
    found = None
    with contextlib.suppress(CheckpointError):
        found = locate(named)
    if isinstance(found, CheckpointRef):
        raise CheckpointError(
            f"The output {named} names the checkpoint {found}. End with a file to write, such as model.safetensors."
        )
    if not target.name.endswith(".safetensors"):
        raise CheckpointError(
            f"The last argument, {named}, is the output. End it in .safetensors, or in / for a folder."
        )
    check_targets([target], [], force)
    return target, target is not named


def _weights(loaded: LoadedCheckpoint, raw: bool) -> dict[str, Any]:
    """A checkpoint's weights under the plain model's keys. With `raw`, the trained ones replace their averages."""
    snapshot = loaded.snapshot
    if raw and snapshot.trainer_state is None:
        raise CheckpointError(f"{loaded.location} has no trainer state, which is where the raw weights would be.")
    state = {**snapshot.model, **((snapshot.trainer_state or {}).get("raw_weights") or {})}
    return state if loaded.stored else without_wrappers(state)[0]


def _check_alike(
    first: LoadedCheckpoint, expected: dict[str, Any], other: LoadedCheckpoint, state: dict[str, Any]
) -> None:
    """Raise CheckpointError unless two checkpoints have the same keys, shapes and frozen base."""
    start = f"Can't average {first.location} and {other.location}:"
    if expected.keys() != state.keys():
        raise CheckpointError(f"{start} only one of them has {first_few(sorted(expected.keys() ^ state.keys()))}.")
    reshaped = [key for key in state if getattr(state[key], "shape", None) != getattr(expected[key], "shape", None)]
    if reshaped:
        raise CheckpointError(f"{start} they differ in the shape of {first_few(reshaped)}.")
    if first.snapshot.meta.get("base") != other.snapshot.meta.get("base"):
        raise CheckpointError(f"{start} they were trained on different frozen bases.")


def _frozen(partial: LoadedCheckpoint, trained: dict[str, Any], base: LoadedCheckpoint) -> dict[str, Any]:
    """The tensors of `base` that the `trainable_only` checkpoint `partial` has left out, once they prove the same."""
    expected = partial.snapshot.meta.get("base")
    if not expected:
        raise CheckpointError(f"{partial.location} has all its weights, so it takes no --base.")
    state = gathered(_weights(base, raw=False))
    try:
        return {key: state[key] for key in check_base(state, trained, expected, str(partial.location))}
    except CheckpointError:
        raise CheckpointError(
            f"{base.location} is not the base of {partial.location}: it does not hold the same "
            f"{expected['tensors']} frozen tensors under the same names."
        ) from None


def _mean(values: list[Any]) -> torch.Tensor:
    """The mean of a key's `values`, summed in double precision. Counts and masks come from the last.

    The result is always a tensor of its own, since safetensors refuses views of one buffer.
    """
    last: torch.Tensor = whole(values[-1])
    if last.layout is not torch.strided or last.is_quantized:
        raise CheckpointError("safetensors can't hold sparse or quantized tensors. Use engine convert instead.")
    if len(values) == 1 or not (last.is_floating_point() or last.is_complex()):
        return last.clone(memory_format=torch.contiguous_format)
    total = torch.zeros(last.shape, dtype=torch.complex128 if last.is_complex() else torch.float64)
    for value in values:
        total += whole(value).to(total.dtype)
    return total.div_(len(values)).to(last.dtype)


def _write(tensors: dict[str, torch.Tensor], tied: dict[str, str], target: Location) -> None:
    """Write one safetensors file, which appears whole or not at all."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with disk.writing(target, CheckpointError), draft_of(target) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # What the user's umask gives. safetensors makes the file private.
        try:
            # transformers wants `format`. Other names of tied tensors are noted as `save_model` does.
            with disk.spelled(draft) as name:
                save_file(tensors, name, metadata={**tied, "format": "pt"})
        except (SafetensorError, KeyError) as error:
            raise CheckpointError(f"Can't write {target}: {error}.") from None
        draft.chmod(mode)


# What a folder needs so that `from_pretrained` opens it


@dataclass
class Additions:
    """What `export` adds to a folder beside `model.safetensors`.

    Attributes:
        texts: The content of config files, by their paths in the folder.
        weights: For each further file of weights, the checkpoint's key for each of that file's.
        notes: What the user should know about the folder.
    """

    texts: dict[str, str] = field(default_factory=dict)
    weights: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _additions(meta: Mapping[str, Any], keys: Collection[str], *, is_whole: bool) -> Additions:
    """What the manifest `meta` asks for. `keys` are those exported, which are all of the model's if `is_whole`."""
    note = meta.get("pretrained")
    if not note:
        kind = str((meta.get("config") or {}).get("model"))
        if re.search(r"'(transformers|peft)\.", kind):  # It is from before manifests had the note.
            return Additions(notes=[f"{_CANT_OPEN} this checkpoint has no {CONFIG}. Copy the model's there."])
        return Additions()
    if "fault" in note:
        return Additions(notes=[f"{_CANT_OPEN} {note['fault'].rstrip('.')}."])
    found = _for_adapters(note["adapters"], keys) if "adapters" in note else _for_model(note, keys, is_whole)
    outside = [key for key in keys if not key.startswith(note["prefix"])]
    if found.texts and outside:
        found.notes.append(f"from_pretrained gives the model's {note['prefix'][:-1]}, without {first_few(outside)}.")
    if found.texts and note["source"]:
        found.notes.append(f"A tokenizer or a processor is not in a checkpoint: take it from {note['source']}.")
    return found


def _beside(found: Additions, folder: Location) -> Additions:
    """What is left of `found` in a folder whose own files would make `from_pretrained` take other weights."""
    has_config = (folder / CONFIG).is_file()
    if CONFIG in found.texts and (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{folder} has an adapter, which from_pretrained would add to these weights. Choose another folder."
        )
    if _INNER_WEIGHTS in found.weights and has_config and _INNER_WEIGHTS.encode() not in (folder / CONFIG).read():
        return Additions(notes=[f"{_CANT_OPEN} its {CONFIG} is of another model. Export to an empty folder for that."])
    if ADAPTER_CONFIG in found.texts and has_config:
        found.notes.append(f"The folder has a {CONFIG}, which misleads transformers' Auto classes. Open it with peft.")
    return found


def _for_model(note: Mapping[str, Any], keys: Collection[str], is_whole: bool) -> Additions:
    """The configs of a model without adapters, and its own weights if it is only a part of the user's model."""
    if not is_whole:  # With a config, it would open, and have random weights in place of the frozen ones.
        return Additions(notes=[f"{_CANT_OPEN} it needs those too."])
    found = Additions({name: text for name, text in note["files"].items() if name in _TEXTS})
    prefix = note["prefix"]
    config = json.loads(found.texts[CONFIG])
    if prefix:  # `model.safetensors` has the keys of the user's model, which loads it.
        found.weights[_INNER_WEIGHTS] = {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
        found.texts[CONFIG] = json.dumps(config | {"transformers_weights": _INNER_WEIGHTS}, indent=2) + "\n"
    if config.get("auto_map"):
        found.notes.append("The model has code of its own, which no checkpoint holds: copy its .py files there.")
    return found


def _for_adapters(adapters: Mapping[str, Any], keys: Collection[str]) -> Additions:
    """The files of each adapter. The active one lies in the folder itself, and any other in a folder of its name."""
    found = Additions()
    for place, (name, adapter) in enumerate(adapters.items()):
        if place and not re.fullmatch(r"\w[\w\- ]*", name):
            raise CheckpointError(f"The adapter {name!r} can't name a folder.")
        lacking = [key for key in adapter["keys"].values() if key not in keys]
        if lacking:
            found.notes.append(f"The adapter {name!r} is left out, since the checkpoint lacks {first_few(lacking, 2)}.")
            continue
        folder = f"{name}/" if place else ""
        found.texts[folder + ADAPTER_CONFIG] = adapter["config"]
        found.weights[folder + ADAPTER_WEIGHTS] = adapter["keys"]
    return found
