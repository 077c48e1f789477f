"""Tells the kinds of weight files apart by their content: torch's, safetensors, and indexes of shards."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import CheckpointError, DamagedCheckpointError, first_few
from ...storage import disk
from .layout import is_weights
from .unpickling import unpickle

_INDEX = ".index.json"
_USUAL = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_ENDINGS = (".safetensors", ".bin", ".pth", ".pt", ".ckpt")


@dataclass
class ForeignFiles:
    """Opens the files of one checkpoint. `folder` is their folder as messages show it, so perhaps a URL."""

    folder: str
    verify: bool
    opened: list[Path] = field(default_factory=list)
    kind: str = "state dict"

    def shown(self, path: Path) -> str:
        return self.folder + path.name

    def open(self, path: Path, *, is_shard: bool = False) -> Any:
        shown = self.shown(path)
        self.opened.append(path)
        try:
            with path.open("rb") as file:
                head = file.read(9)
            # A safetensors file starts with the length of its header, which is JSON.
            if head[8:] == b"{" and head[4:8] == bytes(4) and not head.startswith(b"PK\3\4"):
                self.kind = "safetensors"
                return _read_safetensors(path, shown)
            if head.startswith((b"PK", b"\x80")):
                return unpickle(path, shown, verify=self.verify)
            if path.name.endswith(_INDEX) and not is_shard:
                return self._join_shards(path)
        except FileNotFoundError:
            raise CheckpointError(f"{shown} is missing.") from None
        except OSError as error:
            raise CheckpointError(f"Can't read {shown}: {error.strerror or error}.") from None
        if head == b"version h":
            raise CheckpointError(f"{shown} is not a checkpoint: it is a Git LFS pointer. Run git lfs pull.")
        cause = "torch.save did not write it, and it is no safetensors file" if head else "it is empty"
        raise CheckpointError(f"{shown} is not a checkpoint: {cause}.")

    def _join_shards(self, index: Path) -> dict[str, Any]:
        try:
            places = dict(json.loads(index.read_bytes())["weight_map"])
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"{self.shown(index)} is not an index of shards: it has no weight_map.") from None
        shards: dict[str, Any] = {}
        for key, name in places.items():
            if not isinstance(name, str) or Path(name).name != name or name in ("", ".."):
                raise CheckpointError(f"{self.shown(index)} points outside its folder, to {name!r}.")
            if name not in shards:
                shard = self.open(index.with_name(name), is_shard=True)
                shards[name] = shard if is_weights(shard) else {}
            if key not in shards[name]:
                raise DamagedCheckpointError(f"{self.folder}{name} lacks {key}, which {index.name} places there.")
        self.kind = f"{self.kind} in {len(shards)} shards"
        return {key: shards[name][key] for key, name in places.items()}


def weights_in(folder: Path, shown: str) -> Path:
    """The file that a model's folder means."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"{shown} is a checkpoint of torch.distributed.checkpoint, whose metadata can't be read without running "
            "its code. If you trust it, make one file of it with torch.distributed.checkpoint.format_utils."
            "dcp_to_torch_save(FOLDER, FILE), and pass that."
        )
    if usual := [name for name in _USUAL if name in names]:
        return folder / usual[0]
    for ending in (_INDEX, ".safetensors"):
        if len(found := [name for name in names if name.endswith(ending)]) == 1:
            return folder / found[0]
    if adapters := [name for name in _ADAPTERS if name in names]:
        return folder / adapters[0]
    others = [name for name in names if name.endswith(_ENDINGS)]
    hint = f" To open a file without a manifest, name it: {first_few(others)}." if others else ""
    raise CheckpointError(f"{shown} has no checkpoints.{hint}")


def _read_safetensors(path: Path, shown: str) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with disk.spelled(path) as name, safe_open(name, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
            notes = file.metadata() or {}
    except SafetensorError as error:
        raise DamagedCheckpointError(f"{shown} is damaged ({error}).") from None
    # A tied tensor is stored once. `safetensors.torch.save_model` and `export` note its other names.
    return tensors | {alias: tensors[key] for alias, key in notes.items() if key in tensors and alias not in tensors}
