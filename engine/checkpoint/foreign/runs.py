"""Notices the folder of another trainer's run, in which a resume must not start from zero."""

from __future__ import annotations

import contextlib
import zipfile
from pathlib import Path

from .hugging_face import is_trainers_folder

_LIGHTNING = ("*.ckpt", "checkpoints/*.ckpt", "*/checkpoints/*.ckpt", "*/*/checkpoints/*.ckpt")


def last_of_other_trainer(folder: Path) -> Path | None:
    """The newest checkpoint there that could be resumed. Weights alone, such as pretrained ones, don't count."""
    steps = [path for path in folder.glob("checkpoint-*") if is_trainers_folder(path)]
    if steps:
        return max(steps, key=lambda path: (len(path.name), path.name))
    found = [path for pattern in _LIGHTNING for path in folder.glob(pattern)]
    found += folder.glob("last.pth.tar")  # timm's.
    if (folder / "last_checkpoint").is_file():  # MMEngine's.
        found += [*folder.glob("epoch_*.pth"), *folder.glob("iter_*.pth")]
    files = sorted(filter(Path.is_file, found), key=lambda path: path.stat().st_mtime, reverse=True)
    return next(filter(_has_optimizer, files), None)


def _has_optimizer(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(b"param_groups" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    return False
