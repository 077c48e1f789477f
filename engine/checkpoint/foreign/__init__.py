"""Reads files without a manifest: bare weights, and other trainers' checkpoints. None of their code runs.

`read_foreign` is the way in. A file passes through these modules, in this order:

- `files` tells the kinds of files apart, and `unpickling` opens those of `torch.save` safely.
- `readers` and `hugging_face` know each trainer's layout, and fill in a `layout.ForeignCheckpoint`.
- Once there is a model, `keys` gives the weights its names, and `position` says where the run goes on.

`runs` notices another trainer's checkpoints in a run's folder.
"""

from __future__ import annotations

from pathlib import Path

from ...errors import CheckpointError, first_few
from ..format.encoding import encode
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX
from ..format.pth_reader import note_untouched
from ..snapshot import Snapshot
from . import hugging_face
from .files import ForeignFiles, weights_in
from .layout import ForeignCheckpoint, is_weights
from .readers import recognize


def read_foreign(path: Path, load_all_state: bool, shown: str, *, verify: bool = True) -> Snapshot:
    """Read a local file or folder that has no manifest.

    Args:
        path: A file of weights, another trainer's checkpoint, an index of shards, or a model's folder.
        load_all_state: Whether to read more than the weights.
        shown: The path as messages give it, which is a URL if `path` is a download.
        verify: Whether to check the checksums in torch's archives. If not, tensors are read when they are used.

    Returns:
        A snapshot with the file's own keys and a partial trainer state. Its `meta` stands in for a manifest.

    Raises:
        CheckpointError: If it is no checkpoint, is damaged, or can't be read without running its code.
    """
    is_trainers = load_all_state and hugging_face.is_trainers_folder(path)
    files = ForeignFiles(f"{shown}/" if path.is_dir() else shown.removesuffix(path.name), verify)
    if path.is_dir():
        path = weights_in(path, shown)
    # ModelScope saves a pair of files with the same endings as ours, and the user may name either.
    if path.name.endswith(STATE_SUFFIX):
        path = path.with_name(path.name.removesuffix(STATE_SUFFIX) + MODEL_SUFFIX)
    content = files.open(path)
    state_file = path.with_name(path.name.removesuffix(MODEL_SUFFIX) + STATE_SUFFIX)
    if is_weights(content) and load_all_state and state_file.is_file():
        state = files.open(state_file)
        # Our own state file has no `meta`. Without its manifest, nothing says that it belongs to these weights.
        if isinstance(state, dict) and "meta" in state:
            content = {**state, "state_dict": content, "is_pair": True}
    is_bare = is_weights(content)
    found = ForeignCheckpoint(files.kind, content) if is_bare else recognize(content, path.name, files.shown(path))
    if is_trainers:
        found = hugging_face.read(path.parent, found.model, files)
    empty = [key for key, value in found.model.items() if getattr(value, "is_meta", False)]
    if empty:
        raise CheckpointError(
            f"{files.shown(path)} has no values for {first_few(empty)}: it was saved from the meta device."
        )
    note_untouched(found.model.values(), files.opened)
    meta = {
        "format": found.format,
        **found.counters(),
        "metrics": found.metrics,
        "warnings": found.notes,
        "paths": [str(file) for file in files.opened],
        "model_name": found.model_name,
        "hugging_face": hugging_face.kind_of(path, files) if is_bare else None,
        "modules": encode({name: value for name, value in found.objects.items() if is_weights(value)}),
    }
    return Snapshot(encode(found.model), encode(found.trainer_state()) if load_all_state else None, meta)
