"""Which ranks share a disk and a link, as a run with a sharded model needs to know."""

from __future__ import annotations

import os
import socket
import uuid
from dataclasses import dataclass
from pathlib import Path

from ...distributed.world import World
from ...errors import CheckpointError
from ...storage import disk
from .commit import STAGING
from .shelf import SHARDS


def node_name() -> tuple[str, ...]:
    """Equal for the ranks that one launcher has started on one host."""
    return socket.gethostname(), os.environ.get("GROUP_RANK", ""), os.environ.get("SLURM_NODEID", "")


@dataclass(frozen=True)
class Machines:
    """As one rank sees them. By default it is alone."""

    are_apart: bool = False  # Some rank does not see the folder of rank 0.
    sees_main_folder: bool = True
    is_keeper: bool = True  # It is the first of the ranks that see its folder.
    uploaders: tuple[int, ...] = (0,)  # The first rank of each machine.
    token: str = ""  # New for each `find`.

    @classmethod
    def find(cls, work_dir: Path, world: World, *, may_be_apart: bool) -> Machines:
        """A collective, once rank 0 holds its folder."""
        token = world.broadcast(uuid.uuid4().hex)
        world.on_main((work_dir / STAGING / token).touch)
        seen = world.gather((work_dir / STAGING / token).exists())
        if not all(seen) and not may_be_apart:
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
