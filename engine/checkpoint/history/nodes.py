"""Which ranks share a disk and a link, as a run with a sharded model needs to know."""

from __future__ import annotations

import os
import re
import shutil
import socket
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...distributed.world import World
from ...errors import CheckpointError
from ...storage import disk
from ..format.manifest import FileRecord
from .commit import STAGING

SHARDS = "shards"


def node_name() -> tuple[str, ...]:
    """Equal for the ranks that one launcher has started on one host."""
    return socket.gethostname(), os.environ.get("GROUP_RANK", ""), os.environ.get("SLURM_NODEID", "")


@dataclass(frozen=True)
class Nodes:
    """As one rank sees them. By default it is alone."""

    has_separate_disks: bool = False  # Some rank does not see the folder of rank 0.
    sees_main_folder: bool = True
    owns_folder: bool = True  # It is the first of the ranks that see its folder.
    uploaders: tuple[int, ...] = (0,)  # The first rank of each node.
    token: str = ""  # New for each `find`.

    @classmethod
    def find(cls, work_dir: Path, world: World, *, allow_separate_disks: bool) -> Nodes:
        """A collective, once rank 0 holds its folder."""
        token = world.broadcast(uuid.uuid4().hex)
        world.on_main((work_dir / STAGING / token).touch)
        seen = world.gather((work_dir / STAGING / token).exists())
        if not all(seen) and not allow_separate_disks:
            raise CheckpointError(
                f"Rank {seen.index(False)} does not see the folder {work_dir} that rank 0 writes. A sharded model "
                "needs a work_dir on a file system that all machines share, or else train.checkpoint.mirror."
            )
        keeper = 0 if all(seen) else _first_beside(work_dir, token, world, is_asked=not seen[world.rank])
        places = world.gather((keeper, node_name()))
        return cls(
            not all(seen),
            seen[world.rank],
            keeper == world.rank,
            tuple(map(places.index, dict.fromkeys(places))),
            token,
        )


def _first_beside(work_dir: Path, token: str, world: World, *, is_asked: bool) -> int:
    """The first rank whose mark this one finds in its own folder."""
    mark = work_dir / SHARDS / f".{token}-{world.rank}"

    def leave_mark() -> None:
        if is_asked:
            with disk.writing(work_dir, CheckpointError, verb="write to"):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    world.on_each(leave_mark)
    first = min((int(path.name.rpartition("-")[2]) for path in mark.parent.glob(f".{token}-*")), default=0)
    world.gather(None)
    mark.unlink(missing_ok=True)
    return first if is_asked else 0


def _plain(text: str) -> str:
    """A manifest is data, and must not lead out of the folder."""
    return re.sub(r"\W", "", text.removesuffix("+00:00"))


class LocalShards(NamedTuple):
    """One run's shards in one `work_dir`."""

    work_dir: Path
    run_id: str

    def folder(self, time: str) -> Path:
        return self.work_dir / SHARDS / _plain(self.run_id) / _plain(time)

    def prefix(self, time: str, name: str) -> Path:
        """To write to."""
        self.folder(time).mkdir(parents=True, exist_ok=True)
        return self.folder(time) / name

    def sync(self, time: str) -> None:
        """Once a save's files are durable, their folders too."""
        for folder in [self.folder(time), *self.folder(time).parents][:4]:
            disk.sync(folder)

    def prefixes(self, time: str, records: Mapping[str, FileRecord]) -> list[Path]:
        """Where the files of these suffixes may be. One save may have made several checkpoints."""
        suffix, folder = next(iter(records)).partition("/")[0], self.folder(time)
        names = sorted(path.name for path in folder.glob("*") if path.name.endswith(suffix))
        return [folder / name.removesuffix(suffix) for name in names]

    def keep(self, times: Collection[str]) -> None:
        """Delete the other saves. Another run's are never touched."""
        kept = set(map(_plain, times))
        for folder in (self.work_dir / SHARDS / _plain(self.run_id)).glob("*"):
            if folder.name not in kept:
                shutil.rmtree(folder, ignore_errors=True)


def has_sizes(prefix: Path, records: Mapping[str, FileRecord]) -> bool:
    """A quick look, before anything is read."""
    try:
        return all(Path(f"{prefix}{suffix}").stat().st_size == record.size for suffix, record in records.items())
    except OSError:
        return False
