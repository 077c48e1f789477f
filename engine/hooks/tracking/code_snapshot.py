"""Keeps the code that a run was trained with.

A snapshot gets shared, so what is not known to be source is left out, and so is source that may hold a secret.
`_source_files` chooses by paths, `_read` by content, `_without_secrets` hides those in what is left, and `_update`
packs it.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import platform
import re
import subprocess
import tarfile
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path, PurePosixPath
from subprocess import DEVNULL
from typing import TYPE_CHECKING, Any

from ...builder import HOOKS
from ...config.reader import parse_yaml
from ...config.secrets import secrets_in
from ...errors import ConfigError, first_few
from ...redaction import hide_in_source
from ...storage import disk
from ..core import core_of
from ..hook import Hook
from .dashboard import run_id_for

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_ENVIRONMENT = "environment.json"
_EARLIER = "earlier/"
_MAX_FILE_BYTES = 2**20
_MAX_BYTES = 64 * 2**20

# What a file's path tells.
_CODE = re.compile(r".*\.(py|pyi|pyx|sh|sbatch|slurm|c|cc|cpp|cu|cuh|h|hpp|rs)|Makefile|Dockerfile|CMakeLists\.txt")
_SETTINGS = re.compile(r".*\.(ya?ml|toml|cfg|ini|md|rst|lock)|(requirements|constraints).*\.(txt|in)")
_SECRET = re.compile(r"(^|[\W_])(secrets?|credentials?|passwords?|tokens?|(api)?keys?|service.account)($|[\W_])", re.I)
_KEY_FILE = re.compile(r"\.env($|\.).*|.*\.(env|pem|key|p12|pfx)|\.netrc|id_(rsa|dsa|ecdsa|ed25519).*")
# Left out unless they hold code, or `include` names something in them.
_DATA_FOLDERS = {"data", "dataset", "datasets", "runs", "outputs", "checkpoints", "logs", "build", "dist", "wandb"}
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages", "mlruns"}
# What shows that a folder is a virtual environment, a cache or a run.
_FOREIGN_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".lock", "metrics.jsonl"}
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")

# What its content tells.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_MAY_HAVE_SECRETS = re.compile(r"storage_options|secret|credential|pass|auth|key|token|://", re.IGNORECASE)
# The files in which a value needs no quotes.
_BARE_VALUES = re.compile(r".*\.(ya?ml|cfg|ini|sh|sbatch|slurm)|(.*/)?(Makefile|Dockerfile)")

Members = dict[str, tuple[bytes, int]]  # By name in the archive: the content and the mode.


@HOOKS.register_module()
@dataclass
class CodeSnapshotHook(Hook):
    """Writes `code.tar.gz` when a run starts: the project's source, its git commit and the installed versions.

    If a resume finds a change, it says so, and the old snapshot moves to `earlier/<n>/` inside the archive. A `root`
    that is missing, or that has over 64 MiB of source, is a `ConfigError`.

    Args:
        root: The project's folder. By default the git repository of the current folder, or else that folder.
        include: Glob patterns for files to take besides code and settings.
        exclude: Glob patterns for files and folders to leave out.
    """

    root: str | None = None
    include: list[str] | None = None
    exclude: list[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.include, str) or isinstance(self.exclude, str):
            raise ConfigError("include and exclude are lists of patterns, such as ['*.csv'].")

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Archive the project's files, with the git state and the installed packages."""
        if not trainer.world.is_main:
            return
        run_id_for("CodeSnapshotHook", trainer)  # Until the run has started, the folder may hold another's archive.
        root = _project_root() if self.root is None else Path(self.root).expanduser().resolve()
        if not root.is_dir():
            raise ConfigError(f"CodeSnapshotHook: there is no folder {root}.")
        members = self._collect(trainer, root)
        installed = [each.metadata for each in metadata.distributions()]
        # Of two with one name, the first on the path is the one that is imported.
        packages = {each["Name"]: each["Version"] for each in reversed(installed) if each and "Name" in each}
        environment = {"git": _git_state(root), "python": platform.python_version(), "packages": packages}
        members[_ENVIRONMENT] = json.dumps(environment, indent=1, sort_keys=True).encode(), 0o644
        archive = core_of(trainer).checkpointer.work_dir / "code.tar.gz"
        with disk.writing(archive):
            _update(archive, members, trainer)

    def _collect(self, trainer: EpochBasedTrainer, root: Path) -> Members:
        """Read the source, and the custom imports from outside `root`. Secrets become `***`."""
        names, withheld = _source_files(root, self.include or (), self.exclude or ())
        if withheld:
            trainer.logger.info(
                f"The code snapshot leaves out what may be secret, going by its path: {first_few(withheld)}. "
                "List a whole path in `include` to keep it."
            )
        files = {f"code/{name}": root / name for name in names}
        for path in (Path(name) for name in trainer.cfg.get("custom_imports") or () if name.endswith(".py")):
            if not path.resolve().is_relative_to(root):
                files[f"imported/{path.parent.name}/{path.name}"] = path.resolve()
        members: Members = {}
        skipped = []
        changed = []
        total = 0
        for name, path in files.items():
            content = _read(path)
            if content is None:
                skipped.append(name.partition("/")[2])
                continue
            total += len(content)
            if total > _MAX_BYTES:
                raise ConfigError(
                    f"CodeSnapshotHook: {root} has over 64 MiB of source. Name the project's folder as `root`, "
                    "or leave some out with `exclude`."
                )
            members[name] = _without_secrets(name, content), 0o755 if os.access(path, os.X_OK) else 0o644
            if members[name][0] != content:
                changed.append(name.partition("/")[2])
        if changed:
            trainer.logger.info(f"The code snapshot has *** for the secrets in {first_few(changed)}.")
        if skipped:
            trainer.logger.info(
                f"The code snapshot leaves out {first_few(skipped)}: "
                "a link, unreadable, over 1 MiB, or with a private key."
            )
        return members


def _project_root() -> Path:
    """The git repository that the current folder is part of, or else that folder.

    A repository that is the home folder, or that ignores the current one, is not taken for the project.
    """
    here = Path.cwd()
    top = _git(here, "rev-parse", "--show-toplevel")
    if not top or Path(top) == Path.home() or _git(here, "check-ignore", "."):
        return here
    return Path(top)


def _git_state(root: Path) -> dict[str, Any] | None:
    """The commit, the branch, and whether tracked files differ from it. None without a repository or a commit."""
    commit = _git(root, "rev-parse", "--verify", "HEAD")
    if not commit:
        return None
    changes = _git(root, "status", "--porcelain", "--untracked-files=no")
    return {"commit": commit, "branch": _git(root, "branch", "--show-current") or None, "dirty": bool(changes)}


def _source_files(root: Path, include: Sequence[str], exclude: Sequence[str]) -> tuple[list[str], list[str]]:
    """List the source below `root`.

    Args:
        root: The project's folder.
        include: Glob patterns for more files. They add no key file and nothing that git ignores. A file whose path
            hints at a secret is added only by its whole path.
        exclude: Glob patterns for files and folders to leave out.

    Returns:
        The source, and what was withheld from it only for a word in its path. Both are relative to `root`.
    """
    include, exclude = ([pattern.removeprefix("./") for pattern in each] for each in (include, exclude))
    found: list[str] = []
    withheld: list[str] = []
    tracked = set(_git(root, "ls-files", "-z").split("\0"))
    ignored = set(_git(root, *_LIST_IGNORED).split("\0"))
    # The folders that have tracked code, however deep. Such a `data/` is a package.
    packages = {folder for path in map(PurePosixPath, tracked) if _CODE.fullmatch(path.name) for folder in path.parents}

    def is_left_out(path: PurePosixPath) -> bool:
        return str(path) in ignored or f"{path}/" in ignored or _matches(path, exclude)

    for top, folders, files in os.walk(root):
        folder = PurePosixPath(Path(top).relative_to(root).as_posix())
        is_data = folder.name in _DATA_FOLDERS and folder not in packages and not any(map(_CODE.fullmatch, files))
        is_wanted = any(pattern.startswith(f"{folder}/") for pattern in include)
        if folder.name and ((is_data and not is_wanted) or _FOREIGN_MARKS.intersection(folders + files)):
            folders.clear()
            continue
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name not in _FOREIGN_FOLDERS and not is_left_out(folder / name)
        )
        for path in (folder / name for name in sorted(files)):
            is_tracked = str(path) in tracked
            if is_left_out(path) or _KEY_FILE.fullmatch(path.name):
                continue
            if _is_source(path, is_tracked) or _matches(path, include):
                (withheld if _may_be_secret(path, is_tracked) and str(path) not in include else found).append(str(path))
    return found, withheld


def _is_source(path: PurePosixPath, is_tracked: bool) -> bool:
    """Whether a file is code, or settings outside a data folder. JSON is often data, so it needs more to show."""
    if path.name.startswith("."):
        return False
    if _CODE.fullmatch(path.name):
        return True
    if _DATA_FOLDERS.intersection(path.parts[:1]):
        return False
    return bool(_SETTINGS.fullmatch(path.name)) or (path.suffix == ".json" and (is_tracked or "config" in str(path)))


def _may_be_secret(path: PurePosixPath, is_tracked: bool) -> bool:
    """Whether the path has a word such as "token". Code that git tracks is trusted, such as a `tokens.py`."""
    return bool(_SECRET.search(str(path))) and not (is_tracked and _CODE.fullmatch(path.name))


def _matches(path: PurePosixPath, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the whole path or its last part."""
    return any(fnmatchcase(name, pattern.rstrip("/")) for pattern in patterns for name in (str(path), path.name))


def _git(folder: Path, *arguments: str) -> str:
    """What a git command prints in `folder`. Empty if it fails, or if there is no git."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        output = subprocess.check_output(command, cwd=folder, stdin=DEVNULL, stderr=DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(output).removesuffix("\n")


def _read(path: Path) -> bytes | None:
    """A file's content, or None for one that is a link, unreadable, too large, or has a private key."""
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return None
        content = path.read_bytes()
    except OSError:
        return None
    return None if _PRIVATE_KEY.search(content) else content


def _without_secrets(name: str, content: bytes) -> bytes:
    """A file's content with `***` for its secrets, and else byte for byte as it is.

    YAML and JSON are read as configs too, so that their secrets are found even if this run has not used them.
    """
    encoding: str = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        encoding = "latin-1"
        text = content.decode(encoding)
    own: list[str] = []
    if name.endswith((".yaml", ".yml", ".json")) and _MAY_HAVE_SECRETS.search(text):
        with contextlib.suppress(ValueError, RecursionError):
            own = secrets_in(json.loads(text) if name.endswith(".json") else parse_yaml(text, name))
    hidden = hide_in_source(text, own, has_bare_values=_BARE_VALUES.fullmatch(name) is not None)
    if name.endswith((".yaml", ".yml")) and hidden != text:
        hidden = re.sub(r"(?<=[:,\[-] )\*\*\*(?=\s*($|[,}\]#]))", '"***"', hidden, flags=re.MULTILINE)  # Else an alias.
    return content if hidden == text else hidden.encode(encoding)


def _update(archive: Path, members: Members, trainer: EpochBasedTrainer) -> None:
    """Make `members` the archive's current snapshot, unless they are that already. No earlier one is lost."""
    try:
        old = _unpack(archive) if archive.exists() else {}
    except (tarfile.TarError, EOFError, zlib.error):
        old = {}
        aside = archive.rename(archive.with_name(f"code.damaged-{time.time_ns()}.tar.gz"))
        trainer.logger.warning(f"{archive} is damaged. It is now {aside.name}.")
    stored = old
    if any(members.get(name) != member for name, member in stored.items()):  # A secret may have become known since.
        old = {
            name: (content if name.endswith(_ENVIRONMENT) else _without_secrets(name, content), mode)
            for name, (content, mode) in stored.items()
        }
    earlier = {name: member for name, member in old.items() if name.startswith(_EARLIER)}
    last = {name: member for name, member in old.items() if name not in earlier}
    if last == members:
        if old != stored:
            disk.replace_file(archive, _pack(old))
        return
    place = f"{_EARLIER}{len({name.split('/')[1] for name in earlier}) + 1}/"
    disk.replace_file(archive, _pack(members | earlier | {place + name: member for name, member in last.items()}))
    if last:
        changed = sorted(name for name in last.keys() | members.keys() if last.get(name) != members.get(name))
        trainer.logger.info(
            f"Changed since the run last started: {first_few(changed)}. {archive} has the old state under {place}."
        )
    else:
        trainer.logger.info(f"Saved {len(members) - 1} source files and the installed versions to {archive}.")


def _pack(members: Members) -> bytes:
    """The content of a `.tar.gz` file with these members."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
        for name, (content, mode) in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            info.mode = mode
            info.mtime = int(time.time())
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _unpack(path: Path) -> Members:
    """The files in a `.tar.gz`. Nothing is written to disk."""
    with tarfile.open(path, "r:gz") as archive:
        return {info.name: (file.read(), info.mode) for info in archive if (file := archive.extractfile(info))}
