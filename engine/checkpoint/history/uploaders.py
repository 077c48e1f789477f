"""Gets a checkpoint's files to the mirror, each from a node that has it."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...config.schema import MirrorSettings
from ...distributed.board import Board
from ...distributed.world import World
from ...errors import CheckpointError, DamagedCheckpointError
from ...process.threads import give_way
from ...storage import store_process
from ...storage.location import Location, SilenceError
from ..format.manifest import FileRecord, Manifest
from . import commit
from .folders import FolderLock
from .mirror_store import open_root
from .nodes import LocalShards, Nodes, has_sizes

_QUICK, _SLOW, _PULSE, _SILENCE = 0.01, 0.1, 0.5, 15.0  # Seconds.

# What rank 0 tells the nodes. Without `senders`, each answers which of the `files` it has.
Order = dict[str, Any]


class Uploaders:
    """One node's end. Rank 0's mirror gives the orders, and on each other node a thread of this follows them.

    They talk through the ranks' store, since an upload keeps no step with training or with saves.
    """

    def __init__(self, root: Location, work_dir: Path, nodes: Nodes, world: World) -> None:
        self.root, self._work_dir, self._rank, self._others = root, work_dir, world.rank, nodes.uploaders[1:]
        self._board = Board(world, f"uploads/{nodes.token}")
        self.is_busy: Callable[[], bool] = lambda: False  # On rank 0: whether more orders are about to come.
        self.has_separate_disks, self._orders, self._finishes = nodes.has_separate_disks, 0, 0
        self._failure: str | None = None  # Of the last upload.
        self._is_leaving = False  # The training thread waits for rank 0, which may be gone.
        self._is_closed, self._has_left = threading.Event(), threading.Event()
        self._main: dict[str, Any] = {"finishes": 0, "is_busy": False}  # What was last heard of rank 0.
        if self._others:
            target = self._follow if self._rank else self._beat
            threading.Thread(target=target, name="engine-uploads", daemon=True).start()

    # Rank 0

    def send(self, prefix: Path, manifest: Manifest, name: str) -> None:
        """Upload the files at `prefix`, or on the nodes' shelves, under `name`. Each is verified first."""
        files = {suffix: record.model_dump() for suffix, record in manifest.suffixes().items()}
        place = prefix.relative_to(self._work_dir) if prefix.is_relative_to(self._work_dir) else prefix
        order = {"prefix": str(place), "run_id": manifest.run_id, "time": manifest.time, "name": name, "files": files}
        holdings, loads = self._ask(order), dict.fromkeys([0, *self._others], 0)
        senders = {}
        for suffix in sorted(files, key=lambda suffix: -files[suffix]["size"]):
            if not (holders := [rank for rank in loads if suffix in holdings[rank]]):
                raise DamagedCheckpointError(f"No machine has all of {files[suffix]['name']}.")
            senders[suffix] = min(holders, key=loads.__getitem__)
            loads[senders[suffix]] += files[suffix]["size"]
        self._ask(order | {"senders": senders})

    def _ask(self, order: Order) -> dict[int, Any]:
        self._orders += 1
        if self._others:
            self._board.post("order", [self._orders, order])
        answers = {0: self._answer(order), **{rank: self._await(rank) for rank in self._others}}
        for rank, (fault, result) in answers.items():
            whose = f"On the machine of rank {rank}: " if rank else ""
            if fault is not None:
                raise (
                    DamagedCheckpointError(whose + result) if fault == "damage" else SilenceError(whose + result, fault)
                )
        return {rank: result for rank, (_, result) in answers.items()}

    def _await(self, rank: int) -> Any:
        last, heard_at = None, time.monotonic()
        while not self._is_closed.is_set() and time.monotonic() - heard_at < _SILENCE:
            [state] = self._board.read([f"state/{rank}"])
            if state and state["order"] == self._orders and state["answer"]:
                return state["answer"]
            if state and state["has_left"]:
                break
            last, heard_at = state, time.monotonic() if state != last else heard_at
            time.sleep(_QUICK)
        return time.monotonic() - heard_at, "it does not answer"

    def _beat(self) -> None:
        while not self._is_closed.wait(_PULSE):
            self._tell()

    def _tell(self) -> None:
        state = {"finishes": self._finishes, "is_busy": self.is_busy(), "is_closed": self._is_closed.is_set()}
        self._board.post("main", state | {"failure": self._failure, "pulse": time.monotonic_ns()})

    # Every node

    def _answer(self, order: Order) -> tuple[Any, Any]:
        """None and the result; or "damage", or else the seconds for which the store was silent, and the error."""
        records = {suffix: FileRecord(**record) for suffix, record in order["files"].items()}
        try:
            if "senders" not in order:
                return None, [suffix for suffix, record in records.items() if self._files(order, suffix, record)]
            for suffix in (suffix for suffix in records if order["senders"][suffix] == self._rank):
                self._upload(order, suffix, records[suffix])
        except DamagedCheckpointError as error:
            return "damage", str(error)
        except (CheckpointError, OSError) as error:
            return error.args[1] if isinstance(error, SilenceError) else 0, str(error)
        return None, None

    def _files(self, order: Order, suffix: str, record: FileRecord) -> list[Path]:
        shelved = LocalShards(self._work_dir, order["run_id"]).prefixes(order["time"], {suffix: record})
        prefixes = [self._work_dir / order["prefix"], *shelved]
        return [Path(f"{prefix}{suffix}") for prefix in prefixes if has_sizes(prefix, {suffix: record})]

    def _upload(self, order: Order, suffix: str, record: FileRecord) -> None:
        sound = (each for each in self._files(order, suffix, record) if commit.fault_of(each, record) is None)
        if (file := next(sound, None)) is None:
            raise DamagedCheckpointError(f"{record.name} is damaged (checksum mismatch).")
        (self.root / (order["name"] + suffix)).write(file)

    def finish(self, failure: str | None) -> None:
        """Rank 0 calls this when the last upload is over, and another node waits here, and fails with it."""
        self._finishes, self._failure = self._finishes + 1, failure
        if self._rank:
            self._wait_while(lambda: self._main["finishes"] < self._finishes)
            if self._main["finishes"] == self._finishes and self._main["failure"]:
                raise CheckpointError(self._main["failure"])
        elif self._others:
            self._tell()

    def close(self, *, wait: bool) -> None:
        """After an error, rank 0 may be waiting for this one to end. So it stays only while there is work."""
        if self._rank and wait and not self._finishes:
            self._has_left.wait(2 * _PULSE)
            self._wait_while(lambda: self._main["is_busy"])
        self._is_closed.set()
        if self._rank:
            self._has_left.wait(_SILENCE)
        elif self._others:
            self._tell()

    # The other nodes

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        self._is_leaving = True
        while condition() and not self._has_left.wait(_QUICK):
            pass

    def _follow(self) -> None:
        give_way()
        state: dict[str, Any] = {"order": 0, "answer": None, "has_left": False}
        posted, heard_at, ordered_at = dict(state), time.monotonic(), 0.0
        while not self._is_closed.wait(_QUICK if time.monotonic() - ordered_at < _PULSE else _SLOW):
            order, main = self._board.read(["order", "main"])
            if main and main != self._main:
                self._main, heard_at = main, time.monotonic()
            if self._main.get("is_closed") or (self._is_leaving and time.monotonic() - heard_at > _SILENCE):
                break
            if order and order[0] != state["order"]:
                state, ordered_at = {"order": order[0], "answer": None, "has_left": False}, time.monotonic()
                threading.Thread(target=self._work, args=(state, order[1]), name="engine-upload", daemon=True).start()
            if state != posted or (state["order"] and not state["answer"]):
                self._board.post(f"state/{self._rank}", (posted := dict(state)) | {"pulse": time.monotonic_ns()})
        if not self._main.get("is_closed"):
            self._board.post(f"state/{self._rank}", state | {"has_left": True})
        self._has_left.set()

    def _work(self, state: dict[str, Any], order: Order) -> None:
        state["answer"] = self._answer(order)


class NodeSession:
    """Owns the lock of a folder that is not rank 0's, and the node's way to the mirror. Most ranks have neither."""

    def __init__(self, work_dir: Path, nodes: Nodes, world: World, logger: logging.Logger) -> None:
        self.nodes, self._work_dir, self._world, self._logger = nodes, work_dir, world, logger
        self._uploaders: Uploaders | None = None
        self._held = contextlib.ExitStack()

    @property
    def uploaders(self) -> Uploaders:
        assert self._uploaders is not None
        return self._uploaders

    def open(self, mirror: MirrorSettings | None) -> None:
        if self.nodes.owns_folder and not self.nodes.sees_main_folder:
            self._held.callback(FolderLock(self._work_dir, self._logger).release)
        if mirror is not None and self._world.rank in self.nodes.uploaders:
            self._held.callback(store_process.close, root := open_root(mirror, self._work_dir))
            self._uploaders = Uploaders(root, self._work_dir, self.nodes, self._world)

    def finish(self, failure: str | None = None) -> None:
        if self._uploaders is not None:
            self._uploaders.finish(failure)

    def close(self, *, wait: bool) -> None:
        with self._held:
            if self._uploaders is not None:
                self._uploaders.close(wait=wait)
