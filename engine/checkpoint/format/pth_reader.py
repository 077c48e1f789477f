"""Reads a `.pth` as a memory map, and copies out of mapped files without keeping their pages.

A page that has been read counts towards the process's memory until the file is closed, so a plain load would need room
for the state twice. `copy_out` gives each page back after use. That would lose anything written to it, so it is done
only for storages that are marked as untouched.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError
from ...storage import disk

_CHUNK = 2**24
_MARK = "_engine_untouched_map"
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def read_archive(path: Path, *, untouched: bool = False) -> Any:
    """Open a file without running any code of it. `untouched` promises that nobody writes to its tensors."""

    def keep_on_cpu(storage: Any, location: str) -> Any:
        if untouched and sys.byteorder == "little":
            setattr(storage, _MARK, True)
        return storage

    try:
        with disk.spelled(path) as name, _garbage_collector_paused():
            return torch.load(name, map_location=keep_on_cpu, weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} holds objects that can only be loaded by running its code.") from error
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Was it saved by another CheckpointProcessor?") from None
    except RuntimeError as error:
        if not path.exists():  # torch opens it a second time, to map it.
            raise CheckpointError(f"{path} is missing.") from None
        raise CheckpointError(f"{path} is not a PyTorch archive: {str(error).splitlines()[0]}") from error


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """For unpickling, which keeps all that it makes. Python would search the whole heap as that grows, in vain."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def note_untouched(values: Iterable[Any], files: Iterable[Path]) -> None:
    """Promise that nobody writes to these tensors. It counts for those that a library has mapped from the `files`."""
    names = {os.fsencode(os.path.realpath(file)) for file in files}
    spans = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            fields = line.split(maxsplit=5)
            if fields[-1] in names:
                spans.append(range(*(int(address, 16) for address in fields[0].split(b"-"))))
    for value in values if sys.byteorder == "little" else ():
        if type(value) is torch.Tensor and value.layout is torch.strided:
            storage = value.untyped_storage()
            setattr(storage, _MARK, any(storage.data_ptr() in span for span in spans))


def copy_out(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)`. A mapped source's pages are given back as it goes, so memory stays flat."""
    is_mapped = source.layout is torch.strided and getattr(source.untyped_storage(), _MARK, False)
    if _madvise is None or not is_mapped or not source.numel() or not source.is_contiguous():
        target.copy_(source)
    elif source.nbytes <= _CHUNK:
        target.copy_(source)
        start = source.data_ptr() - source.data_ptr() % mmap.PAGESIZE
        length = source.data_ptr() + source.nbytes - start
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
    elif len(source) == 1:
        copy_out(target[0], source[0])
    else:
        rows = max(1, len(source) * _CHUNK // source.nbytes)
        for part, piece in zip(target.split(rows), source.split(rows), strict=True):
            copy_out(part, piece)
