"""A run's local folders: what they hold besides checkpoints, their locks, and `superseded/`.

A run has one work folder, and may save to further ones, its `save_dirs`. A start that abandons checkpoints (a fresh
run, or a resume from an earlier point) deletes nothing: they move to `superseded/<n>/` with the logs of their run.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import shutil
import socket
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from ...errors import CheckpointError, EngineError, FolderInUseError
from ...storage import disk
from ...storage.location import Location
from . import commit
from .catalog import RUN_FILE, read_run_file, scan

SUPERSEDED = "superseded"
CONFIG = "config.yaml"
LOG = "train.log"
METRICS = "metrics.jsonl"
INCIDENTS = "incidents.jsonl"
IMAGES = "logged_images"
CONFIG_HEADER = b"# Written by trainer-engine"
# Logs and other records that belong to one run.
RECORDS = (CONFIG, LOG, METRICS, INCIDENTS, IMAGES, "code.tar.gz", "tensorboard")
OUTBOX = ".outbox"  # Has hard links to the checkpoints that wait for their upload.
_INCIDENT_START = b'{"kind":"'
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_PENDING = ".pending"
_PLAN = ".plan.json"


def own_records(work_dir: Path) -> list[str]:
    """The `RECORDS` that the run may write or move. A `config.yaml` or `incidents.jsonl` of the user's is left out."""
    names = list(RECORDS)
    with contextlib.suppress(FileNotFoundError), (work_dir / CONFIG).open("rb") as file:
        if not file.readline().startswith(CONFIG_HEADER):
            names.remove(CONFIG)
    with contextlib.suppress(FileNotFoundError), (work_dir / INCIDENTS).open("rb") as file:
        if not any(line.startswith(_INCIDENT_START) for line in file):
            names.remove(INCIDENTS)
    return names


def has_been_saved_to(work_dir: Path, save_dir: str) -> bool:
    """Whether a run has used the folder that `save_dir` names as such, and left a checkpoint there.

    This tells a save hook of the user's from one that keeps other files in its `save_dir`. Another run's work folder
    does not count. A damaged manifest does, so that a resume does not overlook it.
    """
    if "://" in save_dir or "\0" in save_dir:
        return False
    folder = work_dir / os.path.expanduser(save_dir)
    if not os.access(folder, os.R_OK):
        return False
    listing = scan([Location(str(folder))])
    return bool(listing.broken) or any(entry.summary.save_dir != "." for entry in listing.stored)


class RunFolders:
    """Holds the locks of the work folder and of each `save_dir`, and moves abandoned files out of them.

    Superseding has two steps, so that a start which fails early leaves the old run as it was:

    1. `set_records_aside` moves the old logs to `superseded/.pending/`, since the new run needs their names. If it ends
       or dies before its first save, they come back.
    2. At that save, `supersede` writes a plan there and then moves the checkpoints. A plan that a crash has interrupted
       is carried out at the next start.
    """

    def __init__(self, home: Location, save_dirs: Iterable[str], logger: logging.Logger) -> None:
        """Lock the work folder, the folders that `run.json` lists and `save_dirs`, and clear up after a crash."""
        self.home = home  # `work_dir`, as messages show it.
        self.work_dir = home.local
        self.paths: list[Path] = []
        self._logger = logger
        self._locks: list[FolderLock] = []
        self._pending = self.work_dir / SUPERSEDED / _PENDING
        try:
            self._lock(self.work_dir)
            self._run_file = read_run_file(self.home)
            for name in self._run_file["save_dirs"]:
                # A folder outside that the run no longer names may be another run's by now.
                if (self.work_dir / name).is_dir() and not os.path.isabs(name):
                    self._lock(self.work_dir / name)
            for name in save_dirs:
                self.resolve(name)
            with disk.writing(self.work_dir, verb="write to"):
                self._settle_pending()
        except BaseException:
            self.close(clear_up=False)
            raise

    def resolve(self, save_dir: str | None) -> Path:
        """The folder that a `save_dir` names. A relative one lies in the work folder.

        At its first use it is locked, and entered in `run.json` so that a resume looks there too.
        """
        folder = self.work_dir / os.path.expanduser(save_dir or "")
        known = next((path for path in self.paths if path == folder or path.resolve() == folder.resolve()), None)
        if known is None:
            self._lock(folder)
        name = self.name_of(folder)
        if (known or folder) != self.work_dir and name not in self._run_file["save_dirs"]:
            self._run_file["save_dirs"].append(name)
            self._write_run_file()
        return known or folder

    def holds(self, folder: Location) -> bool:
        """Whether `folder` is one of the run's, however it is spelled."""
        return not folder.scheme and any(path.samefile(folder.path) for path in self.paths)

    def name_of(self, folder: Path) -> str:
        """A path as the run stores it: relative to the work folder if it lies inside, and else absolute."""
        inner, outer = folder.resolve(), self.work_dir.resolve()
        return inner.relative_to(outer).as_posix() if inner.is_relative_to(outer) else str(inner)

    def note_start(self, iteration: int | None) -> None:
        """Record in `run.json` a resume at `iteration`, and forget later ones. None is a new run, with no resumes."""
        resumes = []
        if iteration is not None:
            resumes = sorted({at for at in self._run_file["resumes"] if at < iteration} | {iteration})
        if resumes != self._run_file["resumes"]:
            self._run_file["resumes"] = resumes
            self._write_run_file()

    def _write_run_file(self) -> None:
        with disk.writing(self.work_dir / RUN_FILE):
            disk.replace_file(self.work_dir / RUN_FILE, json.dumps(self._run_file).encode())

    def _lock(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._locks.append(FolderLock(folder, self._logger))
            self.paths.append(folder)
            commit.clear_leftovers(folder)
            shutil.rmtree(folder / OUTBOX, ignore_errors=True)
            commit.staging_prefix(folder, "")  # Shows now whether the folder can be written.
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise EngineError(f"Can't write to the folder {folder}: {cause}.") from None

    def check_held(self) -> None:
        """Raise `TakenOverError` if a later start has one of the folders. Call it before changing anything there."""
        for lock in self._locks:
            lock.check()

    def close(self, *, clear_up: bool = True) -> None:
        """Release the locks. With `clear_up`, first bring back logs that were set aside in vain, and remove drafts."""
        # What fails here is done at the next start.
        with contextlib.ExitStack() as locks, contextlib.suppress(OSError, EngineError):
            for lock in self._locks:
                locks.callback(lock.release)
            if clear_up:
                self.check_held()
                self._settle_pending()
                for folder in self.paths:
                    commit.clear_leftovers(folder)
                    shutil.rmtree(folder / OUTBOX, ignore_errors=True)

    def set_records_aside(self, *, keep_copy: bool) -> None:
        """Move the run's logs to `superseded/.pending/`.

        A run that rolls back to an earlier checkpoint passes `keep_copy`, to continue its logs from there.
        """
        for name in own_records(self.work_dir):
            record, aside = self.work_dir / name, self._pending / name
            if record.exists() and not aside.exists():
                disk.move(record, aside)
                if keep_copy:
                    (shutil.copytree if aside.is_dir() else shutil.copyfile)(aside, record)
                # An event file has its writer's process in its name. The user's own goes on, and must find it.
                for events in list(aside.rglob(f"events.out.tfevents.*.{os.getpid()}.*")) if aside.is_dir() else ():
                    disk.move(events, record / events.relative_to(aside))
                    if keep_copy:
                        shutil.copyfile(record / events.relative_to(aside), events)

    def supersede(self, files: list[tuple[Path, str]]) -> None:
        """Move these files, each given by its folder and name, to `superseded/<n>/` in that folder."""
        if not files and not self._pending.exists():
            return
        self._pending.mkdir(parents=True, exist_ok=True)
        plan = {"number": self._free_number(), "files": [[self.name_of(folder), name] for folder, name in files]}
        disk.replace_file(self._pending / _PLAN, json.dumps(plan).encode())
        self._settle_pending()

    def _settle_pending(self) -> None:
        """Empty `superseded/.pending/`: carry out its plan, or without one bring the old logs back.

        In that case the logs of the start that never saved are the ones that are superseded.
        """
        if not self._pending.exists():
            return
        if (self._pending / _PLAN).exists():
            self._carry_out(self._read_plan())
            return
        target = self._pending.with_name(self._free_number())
        for name in RECORDS:
            if (self._pending / name).exists():
                if (self.work_dir / name).exists():
                    disk.move(self.work_dir / name, target / name)
                disk.move(self._pending / name, self.work_dir / name)
        shutil.rmtree(self._pending)

    def _read_plan(self) -> dict[str, Any]:
        file = self._pending / _PLAN
        with contextlib.suppress(ValueError, KeyError, TypeError):
            plan = json.loads(file.read_bytes())
            return {"number": str(int(plan["number"])), "files": [(str(at), str(name)) for at, name in plan["files"]]}
        raise EngineError(
            f"{file} is damaged. It listed the checkpoints of an abandoned run that were being moved to {SUPERSEDED}/. "
            "Delete it to go on with those that are still in the folder."
        )

    def _carry_out(self, plan: dict[str, Any]) -> None:
        """Move the files that a plan lists, and the logs that were set aside. It is safe to repeat."""
        for save_dir, name in plan["files"]:
            folder = self.work_dir / save_dir
            if os.path.lexists(folder / name):
                disk.move(folder / name, folder / SUPERSEDED / plan["number"] / name)
                disk.remove(folder, name)
        target = self._pending.with_name(plan["number"])
        for name in RECORDS:
            if (self._pending / name).exists():
                disk.move(self._pending / name, target / name)
        for folder in self.paths:
            disk.sync(folder)
        shutil.rmtree(self._pending)
        self._logger.info(f"Moved the abandoned checkpoints and logs to {self.home / str(target)}.")

    def _free_number(self) -> str:
        """The next `<n>` that is free in the `superseded/` of every folder."""
        names = [name for folder in self.paths for name in Location(str(folder / SUPERSEDED)).names()]
        return str(1 + max((int(name) for name in names if name.isdecimal()), default=0))


class TakenOverError(CheckpointError):
    """A later start has the folder now, so this run must not touch it again."""


class FolderLock:
    """Keeps a second run out of a folder, from its creation to `release`.

    It takes the system's lock, which ends with its process. Where there is none, as on some Lustre and NFS mounts, a
    file names the owner. Nothing can tell whether an owner on another node still lives, so there the newest start takes
    over, and the older one finds out at its next `check`.
    """

    def __init__(self, folder: Path, logger: logging.Logger) -> None:
        self._folder = folder
        self._file = folder / ".owner"
        self._lock = filelock.FileLock(folder / ".lock", thread_local=False, fallback_to_soft=False)
        self._claim: dict[str, Any] | None = None  # What we wrote to that file, where there are no locks.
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
        """Write this process into the owner file, unless that names a living process on this node."""
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "started": _start_of(os.getpid())}
        owner = self._owner()
        is_here = owner.get("host") == claim["host"] and type(owner.get("pid")) is int
        if is_here and owner.get("started") is not None and _start_of(owner["pid"]) == owner["started"]:
            raise self._in_use(f"process {owner['pid']} on this machine has it")
        self._claim = {**claim, "token": uuid.uuid4().hex}
        with disk.replacing(self._file) as draft:
            draft.write_text(json.dumps(self._claim))

    def _in_use(self, cause: str) -> EngineError:
        return FolderInUseError(f"{self._folder} is in use: {cause}. Stop that run, or choose another folder.")

    def _owner(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._file.read_bytes()))
        return {}

    def check(self) -> None:
        """Raise `TakenOverError` if the owner file no longer names this run."""
        if self._claim is not None and self._owner() != self._claim:
            host = self._owner().get("host", "another machine")
            raise TakenOverError(f"A later start on {host} has taken over {self._folder}, so this run stops.")

    def release(self) -> None:
        """Let go of the folder. An owner file that names a later start stays."""
        self._lock.release()
        with contextlib.suppress(OSError):
            if self._claim is not None and self._owner() == self._claim:
                self._file.unlink()


def _start_of(pid: int) -> str | None:
    """The boot and the start time of a living process, which tell it from another of its number. Linux only."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] != b"Z":
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {int(fields[19])}"
    return None
