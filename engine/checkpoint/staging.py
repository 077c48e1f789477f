"""Copies a snapshot out of the live tensors, into buffers that the next save uses again."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..trees import dotted, leaves, map_tensors
from .archive import identity
from .snapshot import Snapshot

_OWN_MAP_FROM = 2**21
_MADV_WIPEONFORK = 18

Pair = tuple[torch.Tensor, torch.Tensor]
Kind = tuple[torch.dtype, torch.Size, bool]


class Copy:
    """A copy under way. Late tensors are copied while training goes on, and must hold still until `settle`."""

    def __init__(self, snapshots: list[Snapshot], late: list[Pair], live: list[Snapshot]) -> None:
        self.snapshots = snapshots
        self._live = live
        self._late = late
        self._versions = [source._version for _, source in late]
        self._events: list[tuple[torch.cuda.Event, torch.device]] = []
        self._copied, self._settled = threading.Event(), threading.Event()
        self._torn: str | None = None
        if not late:
            self._settled.set()

    def start(self, early: list[Pair], streams: dict[torch.device, torch.cuda.Stream]) -> None:
        """On the main thread. A GPU's copies are only queued; its next kernels wait for the early ones."""
        for target, source in early:
            if not source.is_cuda:
                target.copy_(source)
        for device in {source.device for _, source in early + self._late if source.is_cuda}:
            current = torch.cuda.current_stream(device)
            if device not in streams:
                streams[device] = torch.cuda.Stream(device)
            streams[device].wait_stream(current)
            for pairs in (early, self._late):
                with torch.cuda.stream(streams[device]):
                    for target, source in pairs:
                        if source.device == device:
                            target.copy_(source, non_blocking=True)
                event = streams[device].record_event()
                if pairs is early:
                    current.wait_event(event)
            self._events.append((event, device))

    def finish(self) -> None:
        """On the writer's thread: returns once the buffers are whole."""
        try:
            for target, source in self._late:
                if not source.is_cuda:
                    target.copy_(source)
        finally:
            self._copied.set()
        for event, _ in self._events:
            event.synchronize()

    def settle(self) -> None:
        """On the main thread, before anything writes to the late tensors."""
        if self._settled.is_set():
            return
        self._copied.wait()
        for event, device in self._events:
            torch.cuda.current_stream(device).wait_event(event)
        for (_, source), version in zip(self._late, self._versions, strict=True):
            if source._version != version:
                trees = [(snapshot.model, snapshot.trainer_state) for snapshot in self._live]
                self._torn = next(dotted(path[2:]) for path, leaf in leaves(trees) if leaf is source)
                break
        self._settled.set()

    def confirm(self) -> None:
        """On the writer's thread, before the commit."""
        self._settled.wait()
        if self._torn:
            raise CheckpointError(
                f"{self._torn} was changed outside the optimizer's step while it was being saved, so the "
                "checkpoint was not committed. This job is not safe for `async_save: overlap`; use `true`."
            )


class Stager:
    def __init__(self) -> None:
        self._buffers: dict[Kind, list[torch.Tensor]] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def stage(self, snapshots: list[Snapshot], still: Collection[int]) -> Copy | None:
        """Start a copy, or return None if memory is too short. `still`: addresses that may be copied late."""
        spare = {kind: list(buffers) for kind, buffers in self._buffers.items()}
        self._buffers = {}
        targets: dict[Any, torch.Tensor] = {}
        early: list[Pair] = []
        late: list[Pair] = []
        fresh = 0

        def buffer_for(source: torch.Tensor) -> torch.Tensor:
            nonlocal fresh
            if type(source) is not torch.Tensor or source.layout is not torch.strided or source.is_quantized:
                return source.to("cpu", copy=True)
            key = identity(source)
            if key not in targets:
                kind = source.dtype, source.shape, source.is_cuda
                if spare.get(kind):
                    targets[key] = spare[kind].pop()
                else:
                    fresh += source.nbytes
                    if fresh > _OWN_MAP_FROM and fresh > allowance():
                        raise MemoryError
                    targets[key] = _allocate(source)
                self._buffers.setdefault(kind, []).append(targets[key])
                is_late = key[0] in still and source.device.type in ("cpu", "cuda")
                (late if is_late else early).append((targets[key], source))
            return targets[key]

        limit: list[float] = []

        def allowance() -> float:
            if not limit:
                limit.append(0.8 * available_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            return limit[0]

        try:
            copies = [
                Snapshot(map_tensors(buffer_for, each.model), map_tensors(buffer_for, each.trainer_state), each.meta)
                for each in snapshots
            ]
        except MemoryError:
            self.release()
            return None
        copy = Copy(copies, late, snapshots)
        copy.start(early, self._streams)
        return copy

    def release(self) -> None:
        self._buffers = {}


def _allocate(like: torch.Tensor) -> torch.Tensor:
    if like.is_cuda or like.nbytes < _OWN_MAP_FROM or sys.platform != "linux":
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    try:
        memory = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    # If forked loader workers shared these pages, the next save would have to fault in each one again.
    for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def available_memory() -> float:
    """Bytes that this process can still take, under its container's limit too. Infinite if unknown."""
    limits = [float("inf")]
    with contextlib.suppress(OSError, KeyError, ValueError):
        limits.append(_numbers(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                root = Path("/sys/fs/cgroup", controllers)
                group = root / path.lstrip("/")
                limits += [_left_in(folder) for folder in (group, *group.parents) if folder.is_relative_to(root)]
    return min(limits)


def _left_in(group: Path) -> float:
    for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
        with contextlib.suppress(OSError, KeyError, ValueError):
            statistics = _numbers(group / "memory.stat")
            cache = statistics["inactive_file"] + statistics["active_file"]
            return int((group / limit).read_text()) - int((group / used).read_text()) + cache
    return float("inf")


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
