"""Which files of a project are its source. What is not known to be source is left out."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

_CODE = re.compile(r".*\.(py|pyi|pyx|sh|sbatch|slurm|c|cc|cpp|cu|cuh|h|hpp|rs)|Makefile|Dockerfile|CMakeLists\.txt")
_SETTINGS = re.compile(r".*\.(ya?ml|toml|cfg|ini|md|rst|lock)|(requirements|constraints).*\.(txt|in)")
_SECRET = re.compile(r"(^|[\W_])(secrets?|credentials?|passwords?|tokens?|(api)?keys?|service.account)($|[\W_])", re.I)
_KEY_FILE = re.compile(r"\.env($|\.).*|.*\.(env|pem|key|p12|pfx)|\.netrc|id_(rsa|dsa|ecdsa|ed25519).*")
_DATA_FOLDERS = {"data", "dataset", "datasets", "runs", "outputs", "checkpoints", "logs", "build", "dist", "wandb"}
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages", "mlruns"}
# What shows that a folder is a virtual environment, a cache or a run.
_FOREIGN_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".lock", "metrics.jsonl"}


def project_root() -> Path:
    """The git repository that the current folder is part of, or else that folder."""
    here = Path.cwd()
    top = _git(here, "rev-parse", "--show-toplevel")
    if not top or Path(top) == Path.home() or _git(here, "check-ignore", "."):
        return here
    return Path(top)


def git_state(root: Path) -> dict[str, Any] | None:
    if not (commit := _git(root, "rev-parse", "--verify", "HEAD")):
        return None
    changes = _git(root, "status", "--porcelain", "--untracked-files=no")
    return {"commit": commit, "branch": _git(root, "branch", "--show-current") or None, "dirty": bool(changes)}


def source_files(root: Path, include: Sequence[str], exclude: Sequence[str]) -> tuple[list[str], list[str]]:
    """The source, and what was withheld from it only for a word in its path. Both are relative to `root`.

    `include` adds kinds of files, but nothing that git ignores, and a withheld file only by its whole path.
    """
    include, exclude = ([pattern.removeprefix("./") for pattern in each] for each in (include, exclude))
    found: list[str] = []
    withheld: list[str] = []
    tracked = set(_git(root, "ls-files", "-z").split("\0"))
    ignored = set(
        _git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory").split("\0")
    )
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
    if path.name.startswith("."):
        return False
    if _CODE.fullmatch(path.name):
        return True
    if _DATA_FOLDERS.intersection(path.parts[:1]):
        return False
    return bool(_SETTINGS.fullmatch(path.name)) or (path.suffix == ".json" and (is_tracked or "config" in str(path)))


def _may_be_secret(path: PurePosixPath, is_tracked: bool) -> bool:
    """Code that is in git is trusted whatever its name, such as a `tokens.py`."""
    return bool(_SECRET.search(str(path))) and not (is_tracked and _CODE.fullmatch(path.name))


def _matches(path: PurePosixPath, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern.rstrip("/")) for pattern in patterns for name in (str(path), path.name))


def _git(folder: Path, *arguments: str) -> str:
    """What git prints; nothing if there is no git or no repository."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(done.stdout).removesuffix("\n")
