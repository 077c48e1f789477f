"""Gets each rank the files that it needs of a checkpoint: from its own disk, from another rank, or from a URL."""

from __future__ import annotations

import contextlib
import dataclasses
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
    """A temporary folder that the ranks of one node share, so that the node fetches each file once.

    Making one is a collective. The node's first rank owns the folder, which goes when that rank drops this object.
    """

    def __init__(self, world: World) -> None:
        nodes = world.gather((node_name(), os.getuid() if hasattr(os, "getuid") else 0, tempfile.gettempdir()))
        first = nodes.index(nodes[world.rank])
        self._own = tempfile.TemporaryDirectory(prefix="engine-") if first == world.rank else None
        name: Any = world.gather(self._own and self._own.name)[first]
        if not os.path.isdir(name):  # Containers may have one host's name, and each its own files.
            first = world.rank
            self._own = tempfile.TemporaryDirectory(prefix="engine-")
        self.path = Path(self._own.name if self._own else name)
        self.owners = world.gather(first)  # For each rank, the one that owns its folder.

    def first_of_each(self, ranks: Collection[int]) -> list[int]:
        """The lowest of `ranks` for each folder."""
        return sorted({self.owners[rank]: rank for rank in sorted(ranks, reverse=True)}.values())


@dataclasses.dataclass
class FileCollector:
    """Finds or fetches one checkpoint's files for this rank, which verifies every file that it is going to read.

    A part is the files that are read together: all of them, or those that one rank of a sharded model has written.

    Attributes:
        name: The checkpoint's name.
        parts: The files of each part.
        places: Gives the prefixes at which this node may have a part.
        remote: Gives the checkpoint's prefix at a URL, if it has one.
        world: The ranks that collect together.
    """

    name: str
    parts: Mapping[int, Records]
    places: Callable[[Records], list[Path]]
    remote: Callable[[], Location] | None
    world: World

    def __post_init__(self) -> None:
        self.temp_dir: NodeTempDir | None = None
        self._solo: FileCollector | None = None  # Fetches parts for this rank alone.
        self._found: dict[int, Path] = {}  # The prefix of each part that this rank has verified.
        self._faults: dict[int, str] = {}
        self._local_error: str | None = None  # A failure of this node's disk, which is no damage to the checkpoint.

    @property
    def fetched(self) -> Path:
        """The prefix of the files that have come from elsewhere."""
        assert self.temp_dir is not None
        return self.temp_dir.path / self.name

    def prefix_of(self, part: int) -> Path:
        """The prefix of a part's verified files. One that was not gathered is fetched now, without the other ranks."""
        if part in self._found:
            return self._found[part]
        self._solo = self._solo or dataclasses.replace(self, world=World())
        self._solo.gather([part])
        return self._solo.prefix_of(part)

    def gather(self, wanted: Collection[int]) -> None:
        """Get this rank the `wanted` parts, from the nearest place that has them whole. A collective.

        1. Each rank looks on its own disk.
        2. A rank that has a part sends it to one rank of each node that lacks it.
        3. What is still missing is downloaded, once for each node.

        If a part is nowhere whole, `DamagedCheckpointError` is raised on all ranks.
        """
        world = self.world
        needs = self._lacking(wanted, lambda part: self.places(self.parts[part]))
        if not needs:
            return
        self.temp_dir = self.temp_dir or NodeTempDir(world)
        held = {part: self._offer(part, wanted) for part in needs}
        offers = world.gather({part: part in self._found for part in needs if held[part]})
        for part, ranks in needs.items():
            holders = [rank for rank, offer in enumerate(offers) if part in offer]
            if holders:
                source = max(holders, key=lambda rank: offers[rank][part])  # One that has verified it, if any has.
                self._relay(part, held[part], [source, *self.temp_dir.first_of_each(ranks)])
        errors = [error for error in world.gather(self._local_error) if error]
        if errors:
            raise CheckpointError(errors[0])
        needs = self._lacking(wanted, lambda _: [self.fetched])
        if needs and self.remote is not None:
            own = [part for part, ranks in needs.items() if world.rank in self.temp_dir.first_of_each(ranks)]
            world.on_each(lambda: self._download(own))
            needs = self._lacking(wanted, lambda _: [self.fetched])
        if needs:
            faults = [fault for found in world.gather(self._faults) for part, fault in found.items() if part in needs]
            raise DamagedCheckpointError(next(iter(faults), f"No machine has the part {min(needs)} of {self.name}."))

    def _lacking(self, wanted: Collection[int], places: Callable[[int], list[Path]]) -> dict[int, list[int]]:
        """Look for the parts that this rank lacks. Returns for each part the ranks that still do."""

        def look() -> list[int]:
            for part in set(wanted) - self._found.keys():
                for prefix in places(part):
                    fault = self._fault_at(prefix, part)
                    if fault is None:
                        self._found[part] = prefix
                        break
                    if self.temp_dir is None or prefix != self.fetched:
                        self._faults.setdefault(part, fault)
            return [part for part in wanted if part not in self._found]

        ranks = self.world.on_each(look)
        parts = sorted({part for some in ranks for part in some})
        return {part: [rank for rank, some in enumerate(ranks) if part in some] for part in parts}

    def _fault_at(self, prefix: Path, part: int) -> str | None:
        """What is wrong with the files of a part at `prefix`, or None if all are sound."""
        faults = (commit.fault_of(Path(f"{prefix}{suffix}"), record) for suffix, record in self.parts[part].items())
        return next(map(str, filter(None, faults)), None)

    def _offer(self, part: int, wanted: Collection[int]) -> Path | None:
        """Where this rank has a part to send. One that it does not want itself is judged by its sizes alone."""
        if part in self._found or part in wanted:
            return self._found.get(part)
        return next((each for each in self.places(self.parts[part]) if has_sizes(each, self.parts[part])), None)

    def _relay(self, part: int, source: Path | None, chain: list[int]) -> None:
        """Send a part in chunks from the first rank of `chain`, which has it at `source`, along the others.

        A failure to read or to write does not break the chain, which would leave ranks waiting. It shows afterwards.
        """
        if self.world.rank not in chain:
            return
        turn = chain.index(self.world.rank)
        for suffix, record in self.parts[part].items():
            path = Path(f"{self.fetched if turn else source}{suffix}")
            for start in range(0, max(record.size, 1), _CHUNK):
                chunk = torch.zeros(min(_CHUNK, record.size - start), dtype=torch.uint8, device="cpu")
                if not turn:
                    with contextlib.suppress(OSError), path.open("rb") as file:
                        file.seek(start)
                        file.readinto(chunk.numpy().data)
                self.world.pass_on(chunk, chain)
                if turn:
                    self._write_chunk(path, start, chunk)

    def _write_chunk(self, path: Path, start: int, chunk: torch.Tensor) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if start else "wb") as file:
                file.write(chunk.numpy().data)
        except OSError as error:
            self._local_error = f"Can't write {path}: {error.strerror}. Set TMPDIR to a folder with more room."

    def _download(self, parts: list[int]) -> None:
        """Fetch parts from the URL, and note the damage of those that fail verification."""
        assert self.remote is not None
        for part in parts:
            try:
                commit.fetch(self.remote(), self.fetched, self.parts[part])
            except DamagedCheckpointError as error:
                self._faults[part] = " ".join(filter(None, [self._faults.get(part), str(error)]))
            else:
                self._found[part] = self.fetched
