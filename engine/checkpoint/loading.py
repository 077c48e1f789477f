"""From a checkpoint's name to its verified content."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ..distributed.world import World
from ..errors import CheckpointError
from ..storage.location import Location
from .codecs import reader_for
from .foreign import hugging_face, keys, read_foreign
from .foreign.completion import RunShape as RunShape
from .foreign.completion import complete
from .foreign.layout import is_weights
from .format import shards
from .format.manifest import STATE_SUFFIX, Manifest
from .history import commit
from .history.catalog import CheckpointIdentity, CheckpointRef, locate, was_pruned
from .history.run_history import Origin
from .processor import CheckpointProcessor
from .snapshot import Snapshot
from .state import weights

_ATTEMPTS = 20
CONVERTED = "converted"  # In a manifest's config: what `convert` knows of the file that it read.


@dataclass
class LoadedCheckpoint:
    """A checkpoint that has been read. This is where another trainer's file becomes a snapshot like any other."""

    snapshot: Snapshot
    location: Location
    stored: CheckpointRef | None = None  # None for a file without a manifest.
    scratch: tempfile.TemporaryDirectory[str] | None = None  # Holds a download for as long as it is needed.

    def fit_to(self, model: nn.Module, name: str | None = None) -> None:
        """Give the weights of another trainer's file, converted or not, the keys that `model` has.

        Of several modules in the file it takes the one that fits best, and in a tie the one called `name`.
        """
        snapshot = self.snapshot
        source = snapshot.meta["config"].get(CONVERTED) if self.stored else snapshot.meta
        if source is None:
            return
        own = snapshot.model
        if prefix := source.pop("prefix", ""):  # `convert` took it off without knowing the model.
            own = {prefix + key: value for key, value in own.items()}
        objects = source.pop("modules", None) or (snapshot.trainer_state or {}).get("objects", {})
        modules = {source.get("model_name") or "": own} | {k: each for k, each in objects.items() if is_weights(each)}
        keys.fit(snapshot, live := weights.state_of(model), modules, name)
        if kind := source.get("hugging_face"):
            hugging_face.fit(snapshot, model, live, kind, str(self.location))
        if source["format"] == hugging_face.TRAINER:
            for optimizer in (snapshot.trainer_state or {}).get("optimizers", {}).values():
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
        meta = self.snapshot.meta
        if self.stored is None:
            return f"{self.location} ({meta.get('format', 'no manifest')})"
        return f"{self.location} (saved {meta['time'][:19].replace('T', ' ')} UTC by version {meta['engine_version']})"


def read_named(
    target: Location, processor: CheckpointProcessor, load_all_state: bool, world: World
) -> LoadedCheckpoint:
    """Rank 0 says which checkpoint a name means, and every rank reads that one."""

    located: list[CheckpointRef | Location] = []

    def find() -> tuple[str, CheckpointIdentity | None]:
        located[:] = [found := locate(target)]
        return (found.prefix.path, found.identity) if isinstance(found, CheckpointRef) else (found.path, None)

    attempts = itertools.count()
    while True:
        path, identity = world.on_main(find)
        try:
            location = Location(path, target.scheme, target.fs, target.secrets)
            return read_on_each(location, identity, processor, load_all_state, world)
        except CheckpointError:
            # Where another run is under way, `latest` may mean a newer one by now.
            if next(attempts) == _ATTEMPTS or not world.on_main(lambda: was_pruned(located[0])):
                raise


def read_on_each(
    location: Location,
    identity: CheckpointIdentity | None,
    processor: CheckpointProcessor,
    load_all_state: bool,
    world: World,
) -> LoadedCheckpoint:
    results: list[LoadedCheckpoint] = []

    def read() -> None:
        try:
            found = locate(location)
        except CheckpointError:
            if world.is_main:
                raise
            found = None
        if found is None or (found.identity if isinstance(found, CheckpointRef) else None) != identity:
            raise CheckpointError(
                f"Rank {world.rank} does not see the checkpoint {location} that rank 0 sees. "
                "Use a file system that all machines share, or name the checkpoint by a URL."
            )
        results.append(read_found(found, processor, load_all_state, world.rank, world.size))

    world.on_each(read)
    return results[0]


def read_found(
    found: CheckpointRef | Location, processor: CheckpointProcessor, load_all_state: bool, rank: int = 0, ranks: int = 1
) -> LoadedCheckpoint:
    location = found.prefix if isinstance(found, CheckpointRef) else found
    scratch = tempfile.TemporaryDirectory(prefix="engine-") if location.scheme else None
    local = Path(scratch.name) / location.name if scratch else location.local
    if not isinstance(found, CheckpointRef):
        if scratch:
            _download_relatives(location, local, load_all_state)
        return LoadedCheckpoint(read_foreign(local, load_all_state, shown=str(location)), location, None, scratch)
    manifest = found.manifest()
    records = reader_for(processor).files_to_read(manifest, load_all_state)
    if scratch:
        commit.fetch(location, local, records)
    else:
        # Shards lie on a shared file system, so the ranks divide the work.
        for suffix, record in list(records.items())[rank::ranks] if manifest.shards else records.items():
            commit.verify(Path(f"{local}{suffix}"), record)
    return LoadedCheckpoint(
        open_snapshot(local, manifest, processor, load_all_state, rank, ranks), location, found, scratch
    )


def open_snapshot(
    prefix: Path,
    manifest: Manifest,
    processor: CheckpointProcessor,
    load_all_state: bool,
    rank: int = 0,
    ranks: int = 1,
) -> Snapshot:
    """The content, without verifying it. Tensors are read when they are used."""
    reader, with_state = reader_for(processor), load_all_state and manifest.resumable
    if manifest.shards:
        snapshot = shards.join_parts(
            lambda part: reader.read(f"{prefix}{shards.shard_suffix(part)}", with_state),
            manifest.shards,
            rank,
            is_whole=ranks == 1,
        )
    else:
        snapshot = reader.read(str(prefix), with_state)
    meta = {**snapshot.meta, **manifest.model_dump()}
    if manifest.is_from_newer_engine():
        meta["warnings"] = [f"{manifest.name} is from the newer version {manifest.engine_version}."]
    return Snapshot(snapshot.model, snapshot.trainer_state if with_state else None, meta)


def _download_relatives(source: Location, target: Path, load_all_state: bool) -> None:
    """A file of another trainer, with the files that such formats keep beside it."""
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
        if is_part or name in beside:
            (folder / name).download(into / name)
