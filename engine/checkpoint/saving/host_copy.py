"""Copies a snapshot out of the live tensors, into buffers that the next save uses again."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError
from ...storage.durable_file import own_pages
from ...torch_private import free_unused_pinned_memory
from ...trees import dotted, leaves, map_tensors
from ..format.pth_writer import identity
from ..format.shards import version_of
from ..snapshot import Snapshot

_OWN_MAP_FROM = 2**21
# Under `ulimit -v`, each of the writer's threads needs room for its stack, its heap and its block.
_WRITERS_ADDRESSES = 2**29

Pair = tuple[torch.Tensor, torch.Tensor]  # A buffer, and the live tensor to copy into it.
Kind = tuple[torch.dtype, torch.Size, bool]  # Buffers of one kind are interchangeable. The flag says if it is pinned.


class HostCopy:
    """One copy of the state to host memory, which may still be under way. `snapshots` hold the buffers.

    Early tensors are copied before training goes on. Late ones are copied while it does, and must hold still meanwhile.
    The calls come in this order:

    1. `start`, on the training thread.
    2. `finish` on the save's thread, and `wait_for_copy` on the training thread before the next optimizer step.
    3. `confirm`, on the save's thread, which refuses the commit if a late tensor did not hold still.
    """

    def __init__(self, snapshots: list[Snapshot], late: list[Pair], live: list[Snapshot]) -> None:
        self.snapshots = snapshots
        self._live = live
        self._late = late
        self._versions = [version_of(source) for _, source in late]
        self._events: list[tuple[torch.cuda.Event, torch.device]] = []
        self._copied = threading.Event()  # The late tensors on the CPU have been copied.
        self.released = threading.Event()  # Training has checked the late tensors, and may change them again.
        self._torn: str | None = None  # The name of a late tensor that was changed too early.
        if not late:
            self.released.set()

    def start(self, early: list[Pair], streams: dict[torch.device, torch.cuda.Stream]) -> None:
        """Copy the early tensors, and queue the late ones of each GPU on its side stream."""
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
                    event.synchronize()  # The GPU could not go on before it anyway, and so the pause is measured.
            self._events.append((event, device))

    def finish(self) -> None:
        """Copy the late tensors that are on the CPU, and wait until all buffers are whole."""
        try:
            for target, source in self._late:
                if not source.is_cuda:
                    target.copy_(source)
        finally:
            self._copied.set()
        self.finish_on_devices()

    def finish_on_devices(self) -> None:
        """Wait until the GPUs have made their copies."""
        for event, device in self._events:
            with torch.cuda.device(device):  # A new thread starts on the first GPU.
                event.synchronize()

    def wait_for_copy(self) -> None:
        """Hold training until the late tensors are copied, and note if one of them was written to before that.

        For a GPU it is the stream that waits, not this thread.
        """
        if self.released.is_set():
            return
        self._copied.wait()
        for event, device in self._events:
            torch.cuda.current_stream(device).wait_event(event)
        for (_, source), version in zip(self._late, self._versions, strict=True):
            if version_of(source) != version:
                trees = [(snapshot.model, snapshot.trainer_state) for snapshot in self._live]
                path = next(path for path, leaf in leaves(trees) if leaf is source)
                self._torn = dotted(path[2:]).removesuffix(".data")
                break
        self.released.set()

    def confirm(self) -> None:
        """Wait for the check in `wait_for_copy`, and raise `CheckpointError` if the copy may be inconsistent."""
        self.released.wait()
        if self._torn:
            raise CheckpointError(
                f"{self._torn} was changed outside the optimizer's step while it was being saved, so the "
                "checkpoint was not committed. This job is not safe for `async_save: overlap`; use `true`."
            )


class HostBuffers:
    """Owns the host memory that snapshots are copied into, and a side stream for each GPU."""

    def __init__(self) -> None:
        self._buffers: dict[Kind, list[torch.Tensor]] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._has_pinned = False

    def stage(self, snapshots: list[Snapshot], stable_tensors: Collection[int], sharers: int = 1) -> HostCopy | None:
        """Start a copy of the snapshots, or return None if memory is too short. Tied tensors share a buffer.

        Args:
            snapshots: They hold the live tensors.
            stable_tensors: The addresses of those that may be copied late.
            sharers: How many ranks on this node make a copy, and so share its free memory.
        """
        sources = {identity(each): each for each in _tensors_in(snapshots) if _is_plain(each)}
        try:
            targets = self._buffers_for(sources, sharers)
        except MemoryError:
            targets = None
        if targets is None:  # Outside the handler, whose traceback holds the buffers.
            self.release()
            return None
        early: list[Pair] = []
        late: list[Pair] = []
        for key, source in sources.items():
            is_late = key[0] in stable_tensors and source.device.type in ("cpu", "cuda")
            (late if is_late else early).append((targets[key], source))

        def buffer_for(source: torch.Tensor) -> torch.Tensor:
            return targets[identity(source)] if _is_plain(source) else source.to("cpu", copy=True)

        copies = [
            Snapshot(map_tensors(buffer_for, each.model), map_tensors(buffer_for, each.trainer_state), each.meta)
            for each in snapshots
        ]
        copy = HostCopy(copies, late, snapshots)
        copy.start(early, self._streams)
        return copy

    def _buffers_for(self, sources: dict[Any, torch.Tensor], sharers: int) -> dict[Any, torch.Tensor]:
        """A buffer for each source: the last save's, or else a new one.

        Raises `MemoryError` before it allocates any if they would not all fit, since torch keeps pinned memory.
        """
        spare, self._buffers = self._buffers, {}
        is_first = not spare
        targets = {key: spare[_kind(each)].pop() for key, each in sources.items() if spare.get(_kind(each))}
        new = {key: each for key, each in sources.items() if key not in targets}
        # torch rounds a pinned block up to a power of two.
        size = sum(1 << (each.nbytes - 1).bit_length() if each.is_cuda else each.nbytes for each in new.values())
        if (size > _OWN_MAP_FROM or is_first) and size > 0.8 * available_memory() / sharers:  # Asking is slow.
            raise MemoryError
        for key, source in new.items():
            self._has_pinned |= source.is_cuda
            targets[key] = _allocate(source)
        for key, source in sources.items():
            self._buffers.setdefault(_kind(source), []).append(targets[key])
        return targets

    def release(self) -> None:
        """Give the memory back. A copy that is under way keeps its own buffers."""
        self._buffers = {}
        if self._has_pinned:
            self._has_pinned = False
            free_unused_pinned_memory()


def _tensors_in(snapshots: list[Snapshot]) -> list[torch.Tensor]:
    """The tensors that `map_tensors` reaches in them."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, [(each.model, each.trainer_state) for each in snapshots])
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it can be copied into a buffer."""
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized


def _kind(tensor: torch.Tensor) -> Kind:
    return tensor.dtype, tensor.shape, tensor.is_cuda


def _allocate(like: torch.Tensor) -> torch.Tensor:
    """A buffer for `like`: pinned for a GPU's tensor, and out of the reach of forked workers for a large CPU one."""
    try:
        if like.is_cuda or like.nbytes < _OWN_MAP_FROM:
            return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        return torch.frombuffer(own_pages(like.nbytes), dtype=like.dtype).view(like.shape)
    except (OSError, RuntimeError):
        raise MemoryError from None


def available_memory() -> float:
    """Bytes that this process can still take, under its own and its container's limits too. Infinite if unknown."""
    limits = [float("inf")]
    with contextlib.suppress(OSError, KeyError, ValueError):
        limits.append(_numbers(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    with contextlib.suppress(ImportError, OSError):
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            limits.append(limit - mapped - _WRITERS_ADDRESSES)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                root = Path("/sys/fs/cgroup", controllers)
                group = root / path.lstrip("/")
                limits += [_left_in(folder) for folder in (group, *group.parents) if folder.is_relative_to(root)]
    return min(limits)


def _left_in(group: Path) -> float:
    """The bytes left under one cgroup's limit, version 2 or 1. Its page cache counts as free."""
    for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
        with contextlib.suppress(OSError, KeyError, ValueError):
            statistics = _numbers(group / "memory.stat")
            cache = statistics["inactive_file"] + statistics["active_file"]
            return int((group / limit).read_text()) - int((group / used).read_text()) + cache
    return float("inf")


def _numbers(path: Path) -> dict[str, int]:
    """Parse a file that has a name and a number on each line."""
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
