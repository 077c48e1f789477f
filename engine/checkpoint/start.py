"""Where a run starts in its folder, and what becomes of the checkpoints that are there. Called on all ranks."""

from __future__ import annotations

from typing import Any

from ..errors import CheckpointError, DamagedCheckpointError
from ..storage.location import Location
from .checkpointer import Checkpointer
from .history import catalog, retention
from .history.catalog import CheckpointRef
from .loading import LoadedCheckpoint, read_on_each

# A run's id, the serial of its last save, and its origin.
Run = tuple[str, int, dict[str, Any] | None]


def origin_of(name: Location, loaded: LoadedCheckpoint, load_all_state: bool) -> dict[str, Any]:
    """How a run remembers the checkpoint that it was started from."""
    names = [str(name), str(name.parent.absolute() / name.name), str(loaded.location.absolute())]
    return {"names": names, "load_all_state": load_all_state}


def was_started_from(store: Checkpointer, name: Location, load_all_state: bool) -> bool:
    """Whether the folder's run has made progress of its own since it was started from `name`."""

    def on_main() -> bool:
        for entry in _candidates(store):
            try:
                origin = entry.manifest().origin
            except DamagedCheckpointError:
                continue
            if origin is None or origin["load_all_state"] != load_all_state:
                return False
            # As it was typed too, since the next machine may mount the folders elsewhere.
            if {str(name), str(name.parent.absolute() / name.name)} & set(origin["names"]):
                return True
            found = catalog.locate(name)
            return str((found.prefix if isinstance(found, CheckpointRef) else found).absolute()) in origin["names"]
        return False

    return store.world.on_main(on_main)


def read_furthest(store: Checkpointer) -> LoadedCheckpoint | None:
    """The furthest whole checkpoint of the folder or its mirror; None only if there never was one."""
    world, logger = store.world, store.logger
    waiting = _candidates(store) if world.is_main else []
    listings = [store.history.listing, *([store.mirror.listing] if store.mirror else [])] if world.is_main else []
    faults = [str(error) for listing in listings for error in listing.broken.values()]
    furthest = waiting[0].summary.iter if waiting else 0
    trying: list[CheckpointRef] = []

    def next_candidate() -> tuple[str, tuple[str, int, str]] | None:
        while waiting:
            entry = waiting.pop(0)
            try:
                trying[:] = [_download(store, entry) if entry.folder.scheme else entry]
            except DamagedCheckpointError as error:
                faults.append(str(error))
                continue
            return trying[0].prefix.path, trying[0].identity
        _refuse_if_lost(store, faults)
        return None

    while candidate := world.on_main(next_candidate):
        try:
            loaded = read_on_each(Location(candidate[0]), candidate[1], store.processor, True, world)
        except DamagedCheckpointError as error:
            faults.append(str(error))
            if world.is_main:
                store.history.damaged += trying
            continue
        if faults:
            repeated = furthest - loaded.snapshot.meta["iter"]
            cost = f"; {repeated} iterations will be repeated" if repeated > 0 else ""
            logger.warning(f"{' '.join(faults)} Resuming from {loaded.location.name}{cost}.")
        return loaded
    _refuse_if_elsewhere(store)
    return None


def _refuse_if_elsewhere(store: Checkpointer) -> None:
    """After a restart, rank 0 may be on another machine than the one that has the run's folder."""
    folder = Location(str(store.work_dir))
    stored = [] if store.world.is_main else catalog.scan_run(folder).stored
    if any(seen := store.world.gather(any(entry.resumable for entry in stored))):
        raise CheckpointError(
            f"Rank {seen.index(True)} sees checkpoints in {folder}, and rank 0 sees none. "
            "Use a file system that all machines share, or copy that folder to each."
        )


def _candidates(store: Checkpointer) -> list[CheckpointRef]:
    """The resumable checkpoints, furthest first. Of a local one and its mirrored copy, the local one."""
    local = [entry for entry in store.history.listing.stored if entry.resumable]
    remote = [entry for entry in store.mirror.listing.stored if entry.resumable] if store.mirror else []
    here, there = catalog.latest(local), catalog.latest(remote)
    if here and there and here.summary.time > there.summary.time:
        remote = _leading_to(here, remote)
    elif here and there:
        local = _leading_to(there, local)
    return sorted(local + remote, key=lambda entry: entry.progress, reverse=True)


def _leading_to(newest: CheckpointRef, others: list[CheckpointRef]) -> list[CheckpointRef]:
    """Without what the place with the newest save has left behind: another run, or the part after a step back."""
    return [
        entry
        for entry in others
        if entry.summary.run_id == newest.summary.run_id
        and (entry.serial < newest.serial or entry.summary.time == newest.summary.time)
    ]


def _download(store: Checkpointer, entry: CheckpointRef) -> CheckpointRef:
    """Fetch a checkpoint from the mirror, with the ranked best and the logs."""
    history, mirror = store.history, store.mirror
    assert mirror is not None
    has_other_run = any(other.summary.run_id != entry.summary.run_id for other in history.listing.stored)
    if has_other_run or history.damaged or history.listing.broken:
        # What is here is damaged or belongs to an older run, and has the names that we need.
        history.clear_for(entry.summary.run_id)
    mirror.fetch_records()  # First, so that a run that is killed here does not find a checkpoint without them.
    present = {other.identity for other in history.listing.stored} | {entry.identity}
    for other in [
        *(best for best in _ranked_with(entry, mirror.listing.stored) if best.identity not in present),
        entry,
    ]:
        try:
            copy = history.copy_in(other, as_own=False)
        except DamagedCheckpointError as error:
            mirror.forget(other)
            if other is entry:
                raise
            store.logger.warning(f"Could not copy {other}: {error}")
    return copy


def _refuse_if_lost(store: Checkpointer, faults: list[str]) -> None:
    listing = store.history.listing
    if not faults and listing.orphans:
        faults = [f"{listing.orphans[0]} has no manifest. If another trainer wrote it, name it as the checkpoint."]
    if faults:
        raise CheckpointError(
            f"{' '.join(faults)} {store.work_dir} has no whole checkpoint to resume from. "
            "To start from zero, use fresh (--fresh), which keeps these files."
        )
    if listing.stored:
        store.logger.warning(
            f"{store.work_dir} has weights alone, and no checkpoint to resume from. Starting from zero."
        )


def begin(
    store: Checkpointer,
    stored: CheckpointRef | None,
    origin: dict[str, Any] | None,
    *,
    supersede: bool,
    advice: str,
    own_run: Run | None = None,
) -> bool:
    """Start a run in the folder, at `stored` or at zero. Returns whether it goes on in its own folder.

    `own_run` is one that has only saved under chosen names so far, which is not in the way.
    """

    def on_main() -> bool:
        history = store.history
        store.started()
        if (
            stored
            and not stored.folder.scheme
            and any(path.samefile(stored.folder.path) for path in history.folders.paths)
        ):
            history.continue_run(stored, origin or stored.manifest().origin)
            return True
        if stored and store.mirror and store.mirror.holds(stored.folder):
            if not supersede and any(entry.summary.run_id != stored.summary.run_id for entry in history.listing.stored):
                raise CheckpointError(f"{store.work_dir} already has checkpoints. {advice}")
            here = (entry for entry in history.listing.stored if entry.identity == stored.identity)
            history.continue_run(next(here, None) or _download(store, stored), origin)
            return True
        if own_run and history.listing.stored and not _holder_of_others(store, own_run[0]):
            history.keep_going(own_run[0], own_run[1], origin)
            return False
        if not supersede and (place := _holder_of_others(store, None)):
            raise CheckpointError(f"{place} already has checkpoints. {advice}")
        history.start_run(origin, stored.serial if stored else 0)
        history.abandon_all()
        if stored:
            history.inherited = _ranked_with(stored, catalog.scan_run(root_of(stored)).stored)
        return False

    return store.world.on_main(on_main)


def keep_going(store: Checkpointer, run: Run | None, advice: str | None) -> None:
    """Go on with a run that is in memory. With `advice`, refuse if another run has taken the folder since."""

    def on_main() -> None:
        run_id, serial, origin = run or (store.history.run_id, 0, None)
        later = any(entry.serial > serial and entry.summary.run_id == run_id for entry in store.history.listing.stored)
        others = [entry for entry in store.history.listing.stored if entry.summary.run_id != run_id]
        if advice and (later or (others and len(others) == len(store.history.listing.stored))):
            raise CheckpointError(f"Another run has saved checkpoints in {store.work_dir} since. {advice}")
        store.history.keep_going(run_id, serial, origin)

    store.world.on_main(on_main)


def _holder_of_others(store: Checkpointer, run_id: str | None) -> object:
    """The folder or the mirror, if it has checkpoints that are not of `run_id`."""
    places = [
        (store.work_dir, store.history.listing),
        *([(store.mirror.root, store.mirror.listing)] if store.mirror else []),
    ]
    for place, listing in places:
        if listing.broken or any(entry.summary.run_id != run_id for entry in listing.stored):
            return place
    return None


def root_of(stored: CheckpointRef) -> Location:
    """The work folder of the run that saved a checkpoint."""
    return stored.folder if stored.folder.scheme else stored.folder / stored.manifest().root


def _ranked_with(start: CheckpointRef, others: list[CheckpointRef]) -> list[CheckpointRef]:
    """The best checkpoints that the run had when it saved `start`."""
    earlier = [
        entry for entry in others if entry.summary.run_id == start.summary.run_id and entry.serial <= start.serial
    ]
    scored = [entry for entry in earlier if entry.policy.score is not None]
    dropped = retention.surplus(scored)
    return [entry for entry in scored if entry not in dropped]
