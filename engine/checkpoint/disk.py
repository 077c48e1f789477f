"""File operations that hold through a power cut."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from pathlib import Path
from types import TracebackType
from typing import Any

_STRIDE = 2**23


class DurableFile:
    """A new file that is on the disk once the `with` block ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("wb", buffering=2**18)
        self._written = self._handed_on = 0

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _STRIDE):
            self._written += self._file.write(view[start : start + _STRIDE])
            if self._written - self._handed_on >= _STRIDE and hasattr(os, "posix_fadvise"):
                # Starts the write-back now, so that the disk works while we do and fsync has little left.
                os.posix_fadvise(self._file.fileno(), self._handed_on, 0, os.POSIX_FADV_DONTNEED)
                self._handed_on = self._written

    def __enter__(self) -> DurableFile:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            with self._file:
                if error is not None:
                    raise error
                self._file.flush()
                os.fsync(self._file.fileno())
        except OSError as failure:
            failure.filename = failure.filename or str(self._path)
            raise


def write_file(path: Path, data: bytes) -> None:
    with DurableFile(path) as file:
        file.write(data)


def replace_file(path: Path, data: bytes) -> None:
    """Readers find the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.draft")
    write_file(draft, data)
    os.replace(draft, path)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems can't sync folders.
            raise
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.rename(source, target)


def remove(folder: Path, name: str) -> None:
    """Delete a file, and the folders below `folder` that this leaves empty."""
    (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for parent in list(Path(name).parents)[:-1]:
            (folder / parent).rmdir()
