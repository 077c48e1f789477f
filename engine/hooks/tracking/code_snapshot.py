"""Keeps the code that a run was trained with."""

from __future__ import annotations

import io
import json
import os
import platform
import re
import tarfile
import time
import zlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from ...builder import HOOKS
from ...errors import ConfigError, first_few
from ...reporting.source_files import git_state, project_root, source_files
from ...storage import disk
from ..core import core_of
from ..hook import Hook

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_ENVIRONMENT = "environment.json"
_EARLIER = "earlier/"
_MAX_FILE_BYTES = 2**20
_MAX_BYTES = 64 * 2**20
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_URL_PASSWORD = re.compile(rb"(://[\w.%+-]*:)[^@\s/{}$'\"\\\[\]()]+@")

Members = dict[str, tuple[bytes, int]]  # By name in the archive: the content and the mode.


@HOOKS.register_module()
@dataclass
class CodeSnapshotHook(Hook):
    """Writes `code.tar.gz`: the project's source, its git commit and the installed versions.

    `root` is by default the git repository of the current folder, or else that folder. `include` and
    `exclude` are glob patterns. If a resume finds a change, the old snapshot moves to `earlier/<n>/` inside.
    """

    root: str | None = None
    include: list[str] | None = None
    exclude: list[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.include, str) or isinstance(self.exclude, str):
            raise ConfigError("include and exclude are lists of patterns, such as ['*.csv'].")

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if not trainer.world.is_main:
            return
        if trainer.run_id is None:
            raise ConfigError("CodeSnapshotHook must run after LoadCheckpointHook. Give it a priority above 30.")
        root = project_root() if self.root is None else Path(self.root).expanduser().resolve()
        if not root.is_dir():
            raise ConfigError(f"CodeSnapshotHook: there is no folder {root}.")
        members = self._collect(trainer, root)
        installed = [each.metadata for each in metadata.distributions()]
        # Of two with one name, the first on the path is the one that is imported.
        packages = {each["Name"]: each["Version"] for each in reversed(installed) if each and "Name" in each}
        environment = {"git": git_state(root), "python": platform.python_version(), "packages": packages}
        members[_ENVIRONMENT] = json.dumps(environment, indent=1, sort_keys=True).encode(), 0o644
        archive = core_of(trainer).checkpointer.work_dir / "code.tar.gz"
        with disk.writing(archive):
            _update(archive, members, trainer)

    def _collect(self, trainer: EpochBasedTrainer, root: Path) -> Members:
        names, withheld = source_files(root, self.include or (), self.exclude or ())
        if withheld:
            trainer.logger.warning(
                f"The code snapshot leaves out what may be secret, going by its path: {first_few(withheld)}. "
                "List a whole path in `include` to keep it, or in `exclude` to silence this."
            )
        files = {f"code/{name}": root / name for name in names}
        for path in (Path(name) for name in trainer.cfg.get("custom_imports") or () if name.endswith(".py")):
            if not path.resolve().is_relative_to(root):
                files[f"imported/{path.parent.name}/{path.name}"] = path.resolve()
        members: Members = {}
        skipped, total = [], 0
        for name, path in files.items():
            if (content := _read(path)) is None:
                skipped.append(name.partition("/")[2])
                continue
            if (total := total + len(content)) > _MAX_BYTES:
                raise ConfigError(
                    f"CodeSnapshotHook: {root} has over 64 MiB of source. Name the project's folder as `root`, "
                    "or leave some out with `exclude`."
                )
            members[name] = _URL_PASSWORD.sub(rb"\1***@", content), 0o755 if os.access(path, os.X_OK) else 0o644
        if skipped:
            trainer.logger.warning(
                f"The code snapshot leaves out {first_few(skipped)}: "
                "a link, unreadable, over 1 MiB, or with a private key."
            )
        return members


def _read(path: Path) -> bytes | None:
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return None
        content = path.read_bytes()
    except OSError:
        return None
    return None if _PRIVATE_KEY.search(content) else content


def _update(archive: Path, members: Members, trainer: EpochBasedTrainer) -> None:
    try:
        old = _unpack(archive) if archive.exists() else {}
    except (tarfile.TarError, EOFError, zlib.error):
        old, aside = {}, archive.rename(archive.with_name(f"code.damaged-{time.time_ns()}.tar.gz"))
        trainer.logger.warning(f"{archive} is damaged. It is now {aside.name}.")
    earlier = {name: member for name, member in old.items() if name.startswith(_EARLIER)}
    last = {name: member for name, member in old.items() if name not in earlier}
    if last == members:
        return
    place = f"{_EARLIER}{len({name.split('/')[1] for name in earlier}) + 1}/"
    disk.replace_file(archive, _pack(members | earlier | {place + name: member for name, member in last.items()}))
    if last:
        changed = sorted(name for name in last.keys() | members.keys() if last.get(name) != members.get(name))
        trainer.logger.warning(
            f"Changed since the run last started: {first_few(changed)}. {archive} has the old state under {place}."
        )
    else:
        trainer.logger.info(f"Saved {len(members) - 1} source files and the installed versions to {archive}.")


def _pack(members: Members) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
        for name, (content, mode) in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode, info.mtime = len(content), mode, int(time.time())
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _unpack(path: Path) -> Members:
    with tarfile.open(path, "r:gz") as archive:
        return {info.name: (file.read(), info.mode) for info in archive if (file := archive.extractfile(info))}
