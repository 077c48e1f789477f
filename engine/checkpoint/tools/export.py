"""Writes the weights of a checkpoint, or the mean of several, as safetensors, and a folder for `from_pretrained`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import CheckpointError, first_few
from ...storage import disk
from ...storage.location import Location
from ..foreign.keys import without_wrappers
from ..format.shards import whole
from ..history.catalog import CheckpointRef, locate
from ..loading import LoadedCheckpoint
from ..processor import CheckpointProcessor
from ..state.frozen_base import check_base
from . import output
from .contents import gathered, is_tensor, memory_of, open_checkpoint
from .pretrained_folder import Additions, additions, beside


def export(
    sources: Sequence[str],
    out: str,
    *,
    force: bool = False,
    raw: bool = False,
    base: str | None = None,
    processor: CheckpointProcessor | None = None,
) -> dict[str, Any]:
    """`raw` takes the trained weights in place of a moving average. `base` completes a `trainable_only` checkpoint."""
    inputs = [open_checkpoint(source, processor, load_all_state=raw) for source in sources]
    bases = [] if base is None else [open_checkpoint(base, processor, load_all_state=False)]
    target, is_folder = _target(out, inputs + bases, force)

    states = [_weights(loaded, raw) for loaded in inputs]
    for loaded, state in zip(inputs[1:], states[1:], strict=True):
        _check_alike(inputs[0], states[0], loaded, state)
    meta, notes = inputs[0].snapshot.meta, []
    frozen = _frozen(inputs[0], states[0], bases[0]) if bases else {}
    lacked = None if bases else meta.get("base")
    if lacked and not (is_folder and "adapters" in (meta.get("pretrained") or {})):
        notes.append(f"It lacks the {lacked['tensors']} frozen tensors of its base. --base CKPT adds them.")
    if others := [key for key, value in states[0].items() if not is_tensor(value)]:
        notes.append(f"safetensors holds only tensors, so it lacks {first_few(others)}.")

    tensors: dict[str, torch.Tensor] = {}
    tied: dict[str, str] = {}
    first_names: dict[Any, str] = {}
    for key in (key for key in {**frozen, **states[0]} if key not in others):
        values = [frozen[key]] if key in frozen else [state[key] for state in states]
        if (first := first_names.setdefault(tuple(map(memory_of, values)), key)) != key:
            tied[key] = first
        else:
            tensors[key] = _mean(values)
    added = additions(meta, {**tensors, **tied}, is_whole=not lacked) if is_folder else Additions()
    added = beside(added, target.parent)
    output.check_targets([target.parent / name for name in added.weights], inputs + bases, force)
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
    """Returns the names that it has written. A config that is there already may be the user's own."""
    for name, keys in added.weights.items():
        own = {new: tensors[key] if key in tensors else tensors[tied[key]].clone() for new, key in keys.items()}
        _write(own, {}, folder / name)
    kept = [name for name in added.texts if not force and (folder / name).is_file()]
    added.notes += [f"{name} was there already, and is kept. --force replaces it." for name in kept]
    for name, text in added.texts.items():
        if name not in kept:
            with disk.writing(folder / name, CheckpointError), output.draft_of(folder / name) as draft:
                draft.write_bytes(text.encode())
    return [name for name in (*added.weights, *added.texts) if name not in kept]


def _target(out: str, inputs: list[LoadedCheckpoint], force: bool) -> tuple[Location, bool]:
    """The file of weights, and whether OUT is its folder.

    If OUT was forgotten, the last checkpoint takes its place, and must not be offered for `--force`.
    """
    named = Location.parse(out)
    target = named / "model.safetensors" if output.names_folder(out, named) else named
    output.check_targets([target], inputs, force=True)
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
    output.check_targets([target], [], force)
    return target, target is not named


def _weights(loaded: LoadedCheckpoint, raw: bool) -> dict[str, Any]:
    snapshot = loaded.snapshot
    if raw and snapshot.trainer_state is None:
        raise CheckpointError(f"{loaded.location} has no trainer state, which is where the raw weights would be.")
    state = {**snapshot.model, **((snapshot.trainer_state or {}).get("raw_weights") or {})}
    return state if loaded.stored else without_wrappers(state)[0]


def _check_alike(
    first: LoadedCheckpoint, expected: dict[str, Any], other: LoadedCheckpoint, state: dict[str, Any]
) -> None:
    start = f"Can't average {first.location} and {other.location}:"
    if keys := sorted(expected.keys() ^ state.keys()):
        raise CheckpointError(f"{start} only one of them has {first_few(keys)}.")
    if keys := [key for key in state if getattr(state[key], "shape", None) != getattr(expected[key], "shape", None)]:
        raise CheckpointError(f"{start} they differ in the shape of {first_few(keys)}.")
    if first.snapshot.meta.get("base") != other.snapshot.meta.get("base"):
        raise CheckpointError(f"{start} they were trained on different frozen bases.")


def _frozen(partial: LoadedCheckpoint, trained: dict[str, Any], base: LoadedCheckpoint) -> dict[str, Any]:
    if not (expected := partial.snapshot.meta.get("base")):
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
    """Always a tensor of its own: safetensors refuses views of one buffer. Counts and masks come from the last."""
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
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with disk.writing(target, CheckpointError), output.draft_of(target) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # What the user's umask gives. safetensors makes the file private.
        try:
            # transformers wants `format`. Other names of tied tensors are noted as `save_model` does.
            with disk.spelled(draft) as name:
                save_file(tensors, name, metadata={**tied, "format": "pt"})
        except (SafetensorError, KeyError) as error:
            raise CheckpointError(f"Can't write {target}: {error}.") from None
        draft.chmod(mode)
