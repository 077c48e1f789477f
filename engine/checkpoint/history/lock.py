"""Keeps two runs out of one folder, as far as its file system allows."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import socket
import uuid
from pathlib import Path
from typing import Any

import filelock

from ...errors import CheckpointError, EngineError
from ...storage import disk

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class TakenOverError(CheckpointError):
    """A later start has the folder now, so this run must not touch it again."""


class FolderLock:
    """Owns one folder's lock from its creation to `release`.

    The system's lock ends with its process. Where there is none, as on some Lustre and NFS mounts, a file names the
    owner. Nothing can tell whether an owner on another machine still lives, so there the newest start takes over.
    """

    def __init__(self, folder: Path, logger: logging.Logger) -> None:
        self._folder, self._file = folder, folder / ".owner"
        self._lock = filelock.FileLock(folder / ".lock", thread_local=False, fallback_to_soft=False)
        self._claim: dict[str, Any] | None = None
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise self._in_use(f"another run holds {folder / '.lock'}") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            self._claim_by_file()
            logger.warning(
                f"The file system of {folder} has no locks ({error.strerror}). A second run on this machine is "
                "refused. One on another machine takes the folder over, and this one then stops at its next save."
            )

    def _claim_by_file(self) -> None:
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "started": _start_of(os.getpid())}
        owner = self._owner()
        is_here = owner.get("host") == claim["host"] and type(owner.get("pid")) is int
        if is_here and owner.get("started") is not None and _start_of(owner["pid"]) == owner["started"]:
            raise self._in_use(f"process {owner['pid']} on this machine has it")
        self._claim = {**claim, "token": uuid.uuid4().hex}
        with disk.replacing(self._file) as draft:
            draft.write_text(json.dumps(self._claim))

    def _in_use(self, cause: str) -> EngineError:
        return EngineError(f"{self._folder} is in use: {cause}. Stop that run, or choose another folder.")

    def _owner(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._file.read_bytes()))
        return {}

    @property
    def is_held(self) -> bool:
        return self._claim is None or self._owner() == self._claim

    def check(self) -> None:
        if not self.is_held:
            host = self._owner().get("host", "another machine")
            raise TakenOverError(f"A later start on {host} has taken over {self._folder}, so this run stops.")

    def release(self) -> None:
        if self._claim is None:
            self._lock.release()
        else:
            with contextlib.suppress(OSError):
                if self.is_held:
                    self._file.unlink()


def _start_of(pid: int) -> str | None:
    """What tells a living process from an earlier one of its number, also across a reboot. Known on Linux."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] != b"Z":
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {int(fields[19])}"
    return None
