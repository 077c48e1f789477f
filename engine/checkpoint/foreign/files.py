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
    """Opens the files of one checkpoint, and remembers which they were.

    Attributes:
        folder: Their folder as messages show it, so perhaps a URL.
        verify: Whether to check the checksums in torch's archives.
        opened: The files so far, which `convert` and `export` must not overwrite.
        kind: What to call the format if the files hold weights alone.
    """

    folder: str
    verify: bool
    opened: list[Path] = field(default_factory=list)
    kind: str = "state dict"

    def shown(self, path: Path) -> str:
        """What messages call a file of this checkpoint."""
        return self.folder + path.name

    def open(self, path: Path, *, is_shard: bool = False) -> Any:
        """The content of a file, whose kind is told by its first bytes. An index gives the joined shards.

        A shard is never taken for a further index. Raises CheckpointError for a file that is missing or of no known
        kind.
        """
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
        """One state dict from the files in which Hugging Face's `index` places its keys."""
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
    """The file that a model's folder means. Raises CheckpointError if that is not plain.

    It is one with a usual name, or else the only index, the only safetensors file, or an adapter's.
    """
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"{shown} is a checkpoint of torch.distributed.checkpoint, whose metadata can't be read without running "
            "its code. If you trust it, make one file of it with torch.distributed.checkpoint.format_utils."
            "dcp_to_torch_save(FOLDER, FILE), and pass that."
        )
    by_ending = [[name for name in names if name.endswith(ending)] for ending in (_INDEX, ".safetensors")]
    only_ones = [found[0] for found in by_ending if len(found) == 1]
    for name in (*_USUAL, *only_ones, *_ADAPTERS):
        if name in names:
            return folder / name
    others = [name for name in names if name.endswith(_ENDINGS)]
    hint = f" To open a file without a manifest, name it: {first_few(others)}." if others else ""
    raise CheckpointError(f"{shown} has no checkpoints.{hint}")


def _read_safetensors(path: Path, shown: str) -> dict[str, Any]:
    """The state dict in a safetensors file, with tied tensors under all their names."""
    from safetensors import SafetensorError, safe_open

    try:
        with disk.spelled(path) as name, safe_open(name, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
            notes = file.metadata() or {}
    except SafetensorError as error:
        raise DamagedCheckpointError(f"{shown} is damaged ({error}).") from None
    # A tied tensor is stored once. `safetensors.torch.save_model` and `export` note its other names.
    return tensors | {alias: tensors[key] for alias, key in notes.items() if key in tensors and alias not in tensors}
