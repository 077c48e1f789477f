"""Files without a manifest: bare weights, and other trainers' checkpoints. None of their code runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...errors import CheckpointError, first_few
from ..format.encoding import encode
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX
from ..format.pth_reader import note_untouched
from ..snapshot import Snapshot
from . import hugging_face, lightning, mmengine, modelscope, named, research
from .files import ForeignFiles, weights_in
from .keys import align_keys
from .layout import ForeignCheckpoint, is_weights

__all__ = ["align_keys", "read_foreign"]

_READERS = (lightning.read, mmengine.read, modelscope.read, research.read_pytorchocr, research.read_packnet, named.read)


def read_foreign(path: Path, load_all_state: bool, shown: str, *, verify: bool = True) -> Snapshot:
    """`shown` is the path as messages give it. Without `verify`, tensors are not read until they are used."""
    is_trainers = load_all_state and hugging_face.is_trainers_folder(path)
    if path.is_dir():
        files, path = ForeignFiles(f"{shown}/", verify), weights_in(path, shown)
    else:
        files = ForeignFiles(shown.removesuffix(path.name), verify)
    if path.name.endswith(STATE_SUFFIX):
        path = path.with_name(path.name.removesuffix(STATE_SUFFIX) + MODEL_SUFFIX)
    content = files.open(path)
    state_file = path.with_name(path.name.removesuffix(MODEL_SUFFIX) + STATE_SUFFIX)
    if is_weights(content) and load_all_state and state_file.is_file():
        state = files.open(state_file)
        # Our own state file has no `meta`. Without its manifest, nothing says that it belongs to these weights.
        if isinstance(state, dict) and "meta" in state:
            content = {**state, "state_dict": content, "is_pair": True}
    found = (
        ForeignCheckpoint(files.kind, content)
        if is_weights(content)
        else _recognize(content, path.name, files.shown(path))
    )
    if is_trainers:
        found = hugging_face.read(path.parent, found.model, files)
    if empty := [key for key, value in found.model.items() if getattr(value, "is_meta", False)]:
        raise CheckpointError(
            f"{files.shown(path)} has no values for {first_few(empty)}: it was saved from the meta device."
        )
    note_untouched(found.model.values(), files.opened)
    meta = {
        "format": found.format,
        **found.counters(),
        "metrics": found.metrics,
        "warnings": found.warnings,
        "paths": [str(file) for file in files.opened],
        "model_name": found.model_name,
        "hugging_face": hugging_face.kind_of(path, files) if is_weights(content) else None,
        "modules": encode({name: value for name, value in found.objects.items() if is_weights(value)}),
    }
    return Snapshot(encode(found.model), encode(found.trainer_state()) if load_all_state else None, meta)


def _recognize(content: Any, name: str, shown: str) -> ForeignCheckpoint:
    if not isinstance(content, dict):
        kind = type(content).__name__
        raise CheckpointError(f"{shown} is not a checkpoint: it holds a value of type {kind}, and no state dict.")
    try:
        found = next(filter(None, (read(content, name) for read in _READERS)), None)
        if found is not None:
            found.counters()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(f"{shown} looks like another trainer's checkpoint, but can't be read: {cause}.") from None
    if found is None or not is_weights(found.model):
        keys = f" Its keys are {first_few(map(repr, content), 8)}." if content else ""
        raise CheckpointError(f"{shown} is not a checkpoint: it holds no state dict of a model.{keys}")
    return found
