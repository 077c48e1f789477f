"""Writes the weights of a checkpoint, or the mean of several, as safetensors, and a folder for `from_pretrained`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...errors import CheckpointError, first_few
from ...libraries import merge_adapter
from ...storage import disk
from ...storage.location import Location
from ..foreign.hugging_face import CONFIG
from ..foreign.keys import without_wrappers
from ..format.shards import whole
from ..history.catalog import CheckpointRef, locate
from ..loading import LoadedCheckpoint
from ..processor import CheckpointProcessor
from ..state.frozen_base import check_base, fingerprint
from .contents import check_targets, draft_of, gathered, is_tensor, memory_of, names_folder, open_checkpoint, tied_names
from .pretrained_folder import WEIGHTS, FolderFiles, as_in_model, files_for

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    sources: Sequence[str],
    out: str,
    *,
    force: bool = False,
    raw: bool = False,
    base: str | None = None,
    merge: bool = False,
    dtype: str | None = None,
    processor: CheckpointProcessor | None = None,
) -> dict[str, Any]:
    """Write the weights of `sources` to `out`. Several checkpoints are averaged.

    Args:
        sources: Paths or URLs of checkpoints, ours or another trainer's.
        out: A `.safetensors` file, or a folder, which also gets what `from_pretrained` needs.
        force: Whether to replace files that exist. An input is never replaced.
        raw: Whether to take the trained weights in place of a moving average.
        base: A checkpoint with the frozen weights that `trainable_only` has left out. With `merge`, also a folder.
        merge: Whether to add an adapter into the weights of its base, which makes a plain model.
        dtype: A key of `TYPES`, to cast the floating-point tensors to.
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
    frozen = _frozen(inputs[0], states[0], bases[0]) if bases and not merge else {}
    lacked = None if bases or merge else meta.get("base")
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
    if merge:
        with _as_folder(base, bases, processor) as folder:
            meta, tensors, tied = _merged(inputs[0], {key: tensors[tied.get(key, key)] for key in values}, folder, base)
    if dtype is not None:
        tensors = {key: _cast(key, value, TYPES[dtype]) for key, value in tensors.items()}
    every = {key: tensors[tied.get(key, key)] for key in [*tensors, *tied]}
    name = None if dtype is None else str(TYPES[dtype]).removeprefix("torch.")
    files = files_for(target.parent, meta, every, is_whole=not lacked, dtype=name) if is_folder else FolderFiles()
    if files.has_all_weights:
        first = next(iter(files.weights))
        target, tensors = target.parent / first, files.weights.pop(first)
        tied = {key: first for key, first in tied.items() if key not in tensors and first in tensors}
    check_targets([target, *(target.parent / name for name in files.weights)], inputs + bases, force)
    _write(tensors, tied, target)
    written = _add(files, target.parent, force)
    return {
        "file": str(target),
        "sources": [str(loaded.location) for loaded in inputs],
        "tensors": len(tensors),
        "tied": tied,
        "notes": notes + files.notes,
        "added": written,
    }


@contextlib.contextmanager
def _as_folder(
    base: str | None, opened: list[LoadedCheckpoint], processor: CheckpointProcessor | None
) -> Iterator[str | None]:
    """`base` as `from_pretrained` takes it. A checkpoint of ours is exported for that."""
    if base is None or not opened[0].stored:
        yield base
        return
    with tempfile.TemporaryDirectory(prefix="engine-") as folder:
        export([base], f"{folder}/", processor=processor)
        yield folder


def _merged(
    loaded: LoadedCheckpoint, saved: dict[str, torch.Tensor], folder: str | None, base: str | None
) -> tuple[dict[str, Any], dict[str, torch.Tensor], dict[str, str]]:
    """The manifest, the tensors and the tied names that a checkpoint of the merged model would have.

    `folder` has the weights of `base`, if the user has named one.
    """
    meta = loaded.snapshot.meta
    note = meta.get("pretrained") or {}
    if "adapters" not in note:
        raise CheckpointError(f"{loaded.location} has no adapter to merge. Drop --merge.")
    if "base_files" not in note or not (base or "base" in note):
        raise CheckpointError(
            f"{loaded.location} does not say what its adapter's base is. Export it without --merge, and call peft's "
            "merge_and_unload."
        )
    source = folder or note["base"]["source"]
    origin = meta.get("origin")
    hint = f" The run loaded {origin['names'][-1]}." if origin and not origin["load_all_state"] else ""

    def fill(live: dict[str, Any]) -> dict[str, torch.Tensor]:
        try:
            check_base(live, saved, meta.get("base") or fingerprint(live, []), str(loaded.location))
        except CheckpointError:
            raise CheckpointError(
                f"{base or source} is not the base that {loaded.location} was trained on.{hint} --base names another."
            ) from None
        return saved

    model = merge_adapter({"base": {"source": None}, **note}, source, fill)
    state = model.module.state_dict()
    plain = {"prefix": "", "source": note["source"], **model.describe(state, state)}
    plain["files"] |= {name: text for name, text in note["base_files"].items() if name != CONFIG}
    if "tokenizer" in note:
        has_moved = base and base == folder and note["tokenizer"]["source"] == note.get("base", {}).get("source")
        plain["tokenizer"] = note["tokenizer"] | ({"source": base, "revision": None} if has_moved else {})
    tied = tied_names({key: memory_of(value) for key, value in state.items()})
    return {**meta, "pretrained": plain}, {key: value for key, value in state.items() if key not in tied}, tied


def _cast(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    cast = tensor.to(dtype)
    if not torch.equal(cast.isfinite(), tensor.isfinite()):
        raise CheckpointError(f"{key} has values that are too large for {dtype}. Choose bf16 or fp32.")
    return cast


def _add(files: FolderFiles, folder: Location, force: bool) -> list[str]:
    """Write `files` into `folder`, and return the names of those written.

    A config that is there already may be the user's own, so without `force` it stays, and `files` gets a note. A
    tokenizer stays as a whole.
    """
    for name, tensors in files.weights.items():
        _write(tensors, {}, folder / name)
    contents = {name: text.encode() for name, text in files.texts.items()} | files.tokenizer
    present = [name for name in contents if not force and (folder / name).is_file()]
    files.notes += [f"{name} was there already, and is kept. --force replaces it." for name in present]
    kept = {*present, *(files.tokenizer if files.tokenizer.keys() & present else ())}
    for name, content in contents.items():
        if name not in kept:
            with disk.writing(folder / name, CheckpointError), draft_of(folder / name) as draft:
                draft.write_bytes(content)
    return [name for name in (*files.weights, *contents) if name not in kept]


def _target(out: str, inputs: list[LoadedCheckpoint], force: bool) -> tuple[Location, bool]:
    """The file of weights, and whether OUT is its folder.

    If OUT was forgotten, the last checkpoint takes its place, and must not be offered for `--force`.
    """
    named = Location.parse(out)
    target = named / WEIGHTS if names_folder(out, named) else named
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
    for state in _readings(gathered(_weights(base, raw=False)), partial.snapshot.meta.get("pretrained")):
        with contextlib.suppress(CheckpointError):
            return {key: state[key] for key in check_base(state, trained, expected, str(partial.location))}
    raise CheckpointError(
        f"{base.location} is not the base of {partial.location}: it does not hold the same "
        f"{expected['tensors']} frozen tensors under the same names."
    )


def _readings(saved: dict[str, Any], note: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """What a run may have held of the file `saved`: the file itself, or else what its library makes of it."""
    yield saved
    loaded = as_in_model(note, saved)
    if loaded is not None:
        yield loaded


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

    # safetensors refuses a tensor that has gaps, or that the file has under another name too.
    repeated = tied_names({key: id(value) for key, value in tensors.items()})
    tensors = {key: value.clone() if key in repeated else value.contiguous() for key, value in tensors.items()}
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
