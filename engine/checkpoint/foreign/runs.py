"""Notices the folder of another trainer's run, in which a resume must not start from zero.

Such a folder has no manifests, so it would look empty. Nothing is unpickled here: files are known by their names, and
by whether their pickle mentions an optimizer's groups.
"""

from __future__ import annotations

import contextlib
import zipfile
from pathlib import Path

from ..format.manifest import STATE_SUFFIX
from .hugging_face import is_trainers_folder

_LIGHTNING = ("*.ckpt", "checkpoints/*.ckpt", "*/checkpoints/*.ckpt", "*/*/checkpoints/*.ckpt")


def last_of_other_trainer(folder: Path) -> Path | None:
    """The newest checkpoint in `folder` that a known trainer could resume from, if any.

    Weights alone, such as pretrained ones, don't count.
    """
    steps = [path for path in folder.glob("checkpoint-*") if is_trainers_folder(path)]
    if steps:
        return max(steps, key=lambda path: (len(path.name), path.name))
    found = [path for pattern in _LIGHTNING for path in folder.glob(pattern)]
    found += folder.glob("last.pth.tar")  # timm's.
    if (folder / "last_checkpoint").is_file():  # MMEngine's.
        found += [*folder.glob("epoch_*.pth"), *folder.glob("iter_*.pth")]
    return _newest_with_optimizer(found)


def last_of_own_loop(folder: Path) -> Path | None:
    """The newest file of any name in `folder` that holds an optimizer, as a hand-written loop saves it."""
    found = [path for ending in ("pt", "pth", "tar") for path in folder.glob(f"*.{ending}")]
    return _newest_with_optimizer([path for path in found if not path.name.endswith(STATE_SUFFIX)])


def _newest_with_optimizer(paths: list[Path]) -> Path | None:
    files = sorted(filter(Path.is_file, paths), key=lambda path: path.stat().st_mtime, reverse=True)
    return next(filter(_has_optimizer, files), None)


def _has_optimizer(path: Path) -> bool:
    """Whether the file is a torch archive whose pickle has an optimizer's `param_groups`."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(b"param_groups" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    return False
