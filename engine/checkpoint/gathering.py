"""Gets each rank the files that it needs of a checkpoint: from its own disk, from another rank, or from a URL."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from ..distributed.world import World
from ..errors import CheckpointError, DamagedCheckpointError
from ..storage.location import Location
from .format.manifest import FileRecord
from .history import commit
from .history.nodes import has_sizes, node_name

Records = Mapping[str, FileRecord]  # By suffix.

_CHUNK = 2**24


class NodeTempDir:
    """A temporary folder that the ranks of one node share, so that it fetches a file once. The first owns it."""

    def __init__(self, world: World) -> None:
        """A collective."""
        nodes = world.gather((node_name(), os.getuid() if hasattr(os, "getuid") else 0, tempfile.gettempdir()))
        first = nodes.index(nodes[world.rank])
        self._own = tempfile.TemporaryDirectory(prefix="engine-") if first == world.rank else None
        name: Any = world.gather(self._own and self._own.name)[first]
        if not os.path.isdir(name):  # Containers may have one host's name, and each its own files.
            first, self._own = world.rank, tempfile.TemporaryDirectory(prefix="engine-")
        self.path, self.owners = Path(self._own.name if self._own else name), world.gather(first)

    def first_of_each(self, ranks: Collection[int]) -> list[int]:
        """One of `ranks` for each folder."""
        return sorted({self.owners[rank]: rank for rank in sorted(ranks, reverse=True)}.values())


class FileCollector:
    """Owns what one rank has found and fetched. Each rank verifies every file that it is going to read.

    A part is the files that are read together. `places` gives the prefixes at which this node may have one, and
    `remote` the prefix at a URL, if there is any.
    """

    def __init__(
        self,
        name: str,
        parts: Mapping[int, Records],
        places: Callable[[Records], list[Path]],
        remote: Callable[[], Location] | None,
        world: World,
    ) -> None:
        self._name, self._parts, self._places, self._remote, self._world = name, parts, places, remote, world
        self.scratch: NodeTempDir | None = None
        self._alone: FileCollector | None = None
        self._found: dict[int, Path] = {}
        self._faults: dict[int, str] = {}
        self._trouble: str | None = None  # Of this node's, and not the checkpoint's.

    @property
    def fetched(self) -> Path:
        """The prefix of the files that have come from elsewhere."""
        assert self.scratch is not None
        return self.scratch.path / self._name

    def prefix_of(self, part: int) -> Path:
        """One that was not gathered is fetched now, without the other ranks."""
        if part in self._found:
            return self._found[part]
        self._alone = self._alone or FileCollector(self._name, self._parts, self._places, self._remote, World())
        self._alone.gather([part])
        return self._alone.prefix_of(part)

    def gather(self, wanted: Collection[int]) -> None:
        """A collective. If a part is nowhere whole, it raises on all ranks."""
        world, self._wanted = self._world, wanted
        if not (needs := self._lacking(wanted, lambda part: self._places(self._parts[part]))):
            return
        self.scratch = self.scratch or NodeTempDir(world)
        offers = world.gather({part: part in self._found for part in needs if self._offer(part)})
        for part, ranks in needs.items():
            if holders := [rank for rank, offer in enumerate(offers) if part in offer]:
                source = max(holders, key=lambda rank: offers[rank][part])  # One that has verified it, if any has.
                self._relay(part, [source, *self.scratch.first_of_each(ranks)])
        if trouble := next(filter(None, world.gather(self._trouble)), None):
            raise CheckpointError(trouble)
        if (needs := self._lacking(wanted, lambda _: [self.fetched])) and self._remote is not None:
            own = [part for part, ranks in needs.items() if world.rank in self.scratch.first_of_each(ranks)]
            world.on_each(lambda: self._download(own))
            needs = self._lacking(wanted, lambda _: [self.fetched])
        if needs:
            faults = [fault for found in world.gather(self._faults) for part, fault in found.items() if part in needs]
            raise DamagedCheckpointError(next(iter(faults), f"No machine has the part {min(needs)} of {self._name}."))

    def _lacking(self, wanted: Collection[int], places: Callable[[int], list[Path]]) -> dict[int, list[int]]:
        """Look for the parts that this rank lacks. Returns for each part the ranks that still do."""

        def look() -> list[int]:
            for part in set(wanted) - self._found.keys():
                for prefix in places(part):
                    if (fault := self._fault_at(prefix, part)) is None:
                        self._found[part] = prefix
                        break
                    if self.scratch is None or prefix != self.fetched:
                        self._faults.setdefault(part, fault)
            return [part for part in wanted if part not in self._found]

        ranks = self._world.on_each(look)
        parts = sorted({part for some in ranks for part in some})
        return {part: [rank for rank, some in enumerate(ranks) if part in some] for part in parts}

    def _fault_at(self, prefix: Path, part: int) -> str | None:
        faults = (commit.fault_of(Path(f"{prefix}{suffix}"), record) for suffix, record in self._parts[part].items())
        return next(map(str, filter(None, faults)), None)

    def _offer(self, part: int) -> Path | None:
        """Where this rank has a part, as far as it knows. Whoever gets it verifies it."""
        if part in self._found or part in self._wanted:
            return self._found.get(part)
        return next((each for each in self._places(self._parts[part]) if has_sizes(each, self._parts[part])), None)

    def _relay(self, part: int, chain: list[int]) -> None:
        """From the first rank of `chain` along the others. A file that fails on the way is damaged at the end."""
        if self._world.rank not in chain:
            return
        turn = chain.index(self._world.rank)
        for suffix, record in self._parts[part].items():
            path = Path(f"{self.fetched if turn else self._offer(part)}{suffix}")
            for start in range(0, max(record.size, 1), _CHUNK):
                chunk = torch.zeros(min(_CHUNK, record.size - start), dtype=torch.uint8, device="cpu")
                if not turn:
                    with contextlib.suppress(OSError), path.open("rb") as file:
                        file.seek(start)
                        file.readinto(chunk.numpy().data)
                self._world.pass_on(chunk, chain)
                if turn:
                    self._keep(path, start, chunk)

    def _keep(self, path: Path, start: int, chunk: torch.Tensor) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if start else "wb") as file:
                file.write(chunk.numpy().data)
        except OSError as error:
            self._trouble = f"Can't write {path}: {error.strerror}. Set TMPDIR to a folder with more room."

    def _download(self, parts: list[int]) -> None:
        assert self._remote is not None
        for part in parts:
            try:
                commit.fetch(self._remote(), self.fetched, self._parts[part])
            except DamagedCheckpointError as error:
                self._faults[part] = " ".join(filter(None, [self._faults.get(part), str(error)]))
            else:
                self._found[part] = self.fetched
