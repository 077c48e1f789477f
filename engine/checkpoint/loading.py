"""Reads a checkpoint: from its name to a verified snapshot, on every rank.

Nothing here restores anything. The tensors of the result are mapped from the files, and are read when the caller copies
them into the model and the optimizers.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config.schema import MirrorSettings
from ..distributed.world import World
from ..errors import CheckpointError
from ..libraries import AdaptedModel, pretrained_in
from ..storage.location import Location
from .foreign import hugging_face, keys, read_foreign
from .foreign.layout import complete, is_weights
from .foreign.position import RunShape as RunShape
from .format import shards
from .format.manifest import STATE_SUFFIX, FileRecord, Manifest
from .gathering import FileCollector, NodeTempDir, Records
from .history.catalog import ATTEMPTS, CheckpointRef, locate, was_pruned
from .history.mirror import Mirror
from .history.nodes import LocalShards
from .history.run_history import Origin
from .processor import CheckpointProcessor, Codec
from .snapshot import Snapshot
from .state import weights

CONVERTED = "converted"  # In a manifest's config: what `convert` knows of the file that it read.


@dataclass
class LoadedCheckpoint:
    """A checkpoint that has been read. This is where another trainer's file becomes a snapshot like any other."""

    snapshot: Snapshot
    location: Location
    stored: CheckpointRef | None = None  # None for a file without a manifest.
    temp_dir: NodeTempDir | None = None  # Holds a download for as long as it is needed.

    def fit_to(self, model: nn.Module, name: str | None = None) -> None:
        """Give the weights the keys that `model` has, if they are another trainer's or those of a model's base.

        Of several modules in the file it takes the one that fits best, and in a tie the one called `name`.
        """
        snapshot = self.snapshot
        source = snapshot.meta["config"].get(CONVERTED) if self.stored else snapshot.meta
        if source is not None:
            self._fit_foreign(source, model, name)
        state = snapshot.trainer_state
        if state is not None:
            trained = snapshot.model | (state.get("raw_weights") or {})
            state["narrow_weights"] = {key: each.dtype for key, each in trained.items() if weights.is_narrow(each)}
        elif not (snapshot.meta.get("base") or snapshot.meta.get("left_out")):
            self._fit_under_adapters(model)
        if source is not None and (source.get("hugging_face") or {}).get("is_tied"):
            hugging_face.fill_tied_head(snapshot, model)

    def _fit_under_adapters(self, model: nn.Module) -> None:
        """For the weights of `model` as it was before it got adapters, if it has any. Those are noted as `new`."""
        snapshot, inner = self.snapshot, pretrained_in(model)
        if isinstance(inner, AdaptedModel):
            live = weights.state_of(model)
            if live.keys() != snapshot.model.keys():
                snapshot.model, snapshot.meta["new"] = inner.fit_base(snapshot.model, live, str(self.location))

    def _fit_foreign(self, source: dict[str, Any], model: nn.Module, name: str | None) -> None:
        """`source` is what was noted of the file when it was read."""
        snapshot = self.snapshot
        prefix = source.pop("prefix", "")  # `convert` took it off without knowing the model.
        own = {prefix + key: value for key, value in snapshot.model.items()} if prefix else snapshot.model
        objects = source.pop("modules", None) or (snapshot.trainer_state or {}).get("objects", {})
        modules = {source.get("model_name") or "": own} | {k: each for k, each in objects.items() if is_weights(each)}
        live = weights.state_of(model)
        keys.fit(snapshot, live, modules, name)
        if source.get("hugging_face"):
            hugging_face.fit(snapshot, model, live, source["hugging_face"], str(self.location))
        if source["format"] == hugging_face.TRAINER and snapshot.trainer_state is not None:
            snapshot.trainer_state.pop("key_order", None)  # A safetensors file has its keys sorted.
            for optimizer in snapshot.trainer_state.get("optimizers", {}).values():
                hugging_face.name_parameters(optimizer, model)

    def for_trainer(self, shape: Callable[[], RunShape]) -> Snapshot:
        """The snapshot, with a trainer's layout even if a manager or another trainer has saved it."""
        state = self.snapshot.trainer_state
        if state is None or "run" in state:
            return self.snapshot
        return Snapshot(self.snapshot.model, complete(state, shape()), self.snapshot.meta)

    def as_origin(self, name: Location, load_all_state: bool) -> Origin:
        """How a run remembers that it was started from this checkpoint, which the user called `name`."""
        names = [str(name), str(name.parent.absolute() / name.name), str(self.location.absolute())]
        return {"names": names, "load_all_state": load_all_state}

    def describe(self) -> str:
        """For the log: where the checkpoint is, and when and by what it was saved."""
        meta = self.snapshot.meta
        if self.stored is None:
            return f"{self.location} ({meta.get('format', 'no manifest')})"
        return f"{self.location} (saved {meta['time'][:19].replace('T', ' ')} UTC by version {meta['engine_version']})"


@dataclass
class Reader:
    """Reads checkpoints on all ranks. Rank 0 says which one a name means, and each rank gets what it needs of that.

    Attributes:
        processor: Turns the files into a snapshot.
        world: The ranks that read together. By default this process alone.
        share: Which of how many shards of the model this rank has. With None it gets all.
        work_dir: Where this node may have shards of its own.
        mirror_settings: Where to look for the shards of a node that is gone.
        mirror: On rank 0, the open mirror, which may have a checkpoint under another name than the folder.
    """

    processor: CheckpointProcessor
    world: World = field(default_factory=World)
    share: tuple[int, int] | None = None
    work_dir: Path | None = None
    mirror_settings: MirrorSettings | None = None
    mirror: Mirror | None = None

    def read_named(self, target: Location, load_all_state: bool) -> LoadedCheckpoint:
        """Find the checkpoint that `target` names, and read it."""
        found: CheckpointRef | Location | None = None

        def find() -> None:
            nonlocal found
            found = locate(target)

        attempts = itertools.count()
        while True:
            self.world.on_main(find)
            try:
                return self.read(found, load_all_state, like=target)
            except CheckpointError:
                # Where another run is under way, `latest` may mean a newer one by now.
                if next(attempts) == ATTEMPTS or not self.world.on_main(lambda: was_pruned(found)):
                    raise

    def read(
        self, found: CheckpointRef | Location | None, load_all_state: bool, like: Location | None = None
    ) -> LoadedCheckpoint:
        """Read what `catalog.locate` has found. Only rank 0 has `found`; the others reach it as they would `like`."""

        def describe() -> tuple[str, str | None, Manifest | None, str]:
            if not isinstance(found, CheckpointRef):
                assert found is not None
                return found.path, None, None, ""
            name_in_mirror = self.mirror.store.names.get(found.version, found.name) if self.mirror else found.name
            return found.prefix.path, str(found), found.manifest(), name_in_mirror

        path, shown, manifest, name_in_mirror = self.world.on_main(describe)
        own = found.prefix if isinstance(found, CheckpointRef) else found
        is_url = like is not None and like.scheme
        location = own or replace(like or Location(""), path=path if is_url else shown or path)
        if manifest is None:
            return self._read_foreign(location, load_all_state)
        stored = found if isinstance(found, CheckpointRef) else CheckpointRef(location.parent, location.name, manifest)
        files = self._collector(location, manifest, load_all_state, name_in_mirror)
        snapshot = self._open(files, manifest, load_all_state and manifest.resumable)
        return LoadedCheckpoint(_with_meta(snapshot, manifest, load_all_state), location, stored, files.temp_dir)

    def _collector(
        self, location: Location, manifest: Manifest, with_state: bool, name_in_mirror: str
    ) -> FileCollector:
        """Group a checkpoint's files into parts, and say where this rank may find them."""
        parts: dict[int, dict[str, FileRecord]] = {}
        for suffix, record in Codec(self.processor).files_to_read(manifest, with_state).items():
            parts.setdefault(shards.part_of(suffix) if manifest.shards else 0, {})[suffix] = record
        homes = [] if location.scheme else [(location.parent / manifest.root).local]
        homes += [self.work_dir] if self.work_dir else []

        def places(records: Records) -> list[Path]:
            stores = [LocalShards(home, manifest.run_id) for home in homes if manifest.shards]
            found = [] if location.scheme else [location.local]
            return found + [prefix for store in stores for prefix in store.prefixes(manifest.time, records)]

        def remote() -> Location:
            if location.scheme or self.mirror_settings is None:
                return location
            settings = self.mirror_settings
            return Location.parse(settings.url, settings.storage_options, settings.timeout) / name_in_mirror

        has_remote = location.scheme or (self.mirror_settings is not None and manifest.shards)
        return FileCollector(location.name, parts or {0: {}}, places, cache(remote) if has_remote else None, self.world)

    def _open(self, files: FileCollector, manifest: Manifest, with_state: bool) -> Snapshot:
        """Fetch, verify and open the parts that this rank needs.

        Of a sharded checkpoint, rank 0 opens the first part and sends the others its tree without the shards' values.
        From that each rank works out which parts have its own rows.
        """
        world = self.world
        codec = Codec(self.processor)

        @cache
        def read(part: int) -> Snapshot:
            suffix = shards.shard_suffix(part) if manifest.shards else ""
            return codec.read(f"{files.prefix_of(part)}{suffix}", with_state)

        def open_all(parts: list[int]) -> None:
            """Open the parts now, since a run may prune them, and the first rank of a node owns its downloads."""
            files.gather(parts)
            world.on_each(lambda: len([read(part) for part in parts]))

        if not manifest.shards:
            open_all([0])
            return read(0)
        open_all([0] if world.is_main else [])
        packed = world.on_main(lambda: _packed(shards.without_values(read(0))) if world.size > 1 else b"")
        tree = read(0) if world.is_main else torch.load(io.BytesIO(packed), weights_only=False)
        needed = shards.parts_for(tree, manifest.shards, self.share)
        open_all(needed)
        return shards.join_parts(tree, read, list(dict.fromkeys([*needed, *range(manifest.shards)])))

    def _read_foreign(self, location: Location, load_all_state: bool) -> LoadedCheckpoint:
        """Read a file or a folder without a manifest. One at a URL is first downloaded, once for each node."""
        world = self.world
        temp_dir = NodeTempDir(world) if location.scheme else None
        local = temp_dir.path / location.name if temp_dir else location.local
        results: list[Snapshot] = []  # Not returned through `on_each`, which would send them to all ranks.
        if temp_dir is not None:
            is_first = world.rank in temp_dir.owners
            world.on_each(lambda: _download_relatives(location, local, load_all_state) if is_first else None)

        def read() -> None:
            if not (world.is_main or temp_dir or local.exists()):
                raise CheckpointError(
                    f"Rank {world.rank} does not see the checkpoint {location} that rank 0 sees. "
                    "Use a file system that all machines share, or name the checkpoint by a URL."
                )
            results.append(read_foreign(local, load_all_state, shown=str(location)))

        world.on_each(read)
        return LoadedCheckpoint(results[0], location, None, temp_dir)


def open_unverified(prefix: Path, manifest: Manifest, processor: CheckpointProcessor, load_all_state: bool) -> Snapshot:
    """Open a local checkpoint on one process without checking its checksums, to look at it quickly."""
    codec = Codec(processor)
    with_state = load_all_state and manifest.resumable
    parts = [codec.read(f"{prefix}{shards.shard_suffix(part)}", with_state) for part in range(manifest.shards)]
    if not parts:
        return _with_meta(codec.read(str(prefix), with_state), manifest, load_all_state)
    return _with_meta(shards.join_parts(parts[0], parts.__getitem__, [*range(len(parts))]), manifest, load_all_state)


def _with_meta(snapshot: Snapshot, manifest: Manifest, load_all_state: bool) -> Snapshot:
    """The snapshot with the manifest's fields as its `meta`, and without trainer state unless that is wanted."""
    meta = {**snapshot.meta, **manifest.model_dump()}
    if manifest.is_from_newer_engine():
        meta["warnings"] = [f"{manifest.name} is from the newer version {manifest.engine_version}."]
    return Snapshot(snapshot.model, snapshot.trainer_state if load_all_state and manifest.resumable else None, meta)


def _packed(snapshot: Snapshot) -> bytes:
    """Serialize a snapshot for other ranks. Unlike a plain pickle, this keeps tensors that share memory so."""
    stream = io.BytesIO()
    torch.save(snapshot, stream)
    return stream.getvalue()


def _download_relatives(source: Location, target: Path, load_all_state: bool) -> None:
    """Download another trainer's file or folder, with the files that such formats keep beside the weights."""
    is_folder = source.is_dir()
    folder, into = (source, target) if is_folder else (source.parent, target.parent)
    stem = source.name.rpartition(".")[0].removesuffix("_trainer_state")
    is_model = is_folder or source.name.endswith(".index.json")
    beside = [] if is_folder else [source.name, f"{stem}.pth", f"{stem}{STATE_SUFFIX}"]
    if is_model or source.name.endswith((".safetensors", ".bin")):
        beside += [*hugging_face.BESIDE_WEIGHTS, *(hugging_face.TRAINERS_FILES if is_folder and load_all_state else ())]
    # A web server may not list its folders.
    for name in {*(folder.names() if is_model else ()), *(name for name in beside if (folder / name).is_file())}:
        is_part = is_model and name.endswith((".safetensors", ".bin", ".index.json"))
        if is_part or name in beside or (load_all_state and fnmatchcase(name, hugging_face.RNG_FILES)):
            (folder / name).download(into / name)
