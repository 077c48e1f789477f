"""The shards on a machine that does not see rank 0's folder.

Rank 0 alone has the manifests, and decides what is kept. Another machine has `shards/<run>/<time of the save>/` in its
own `work_dir`. A save's time outlives every renaming of its checkpoints, and a file there counts only if it verifies.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ...storage import disk
from ..format.manifest import FileRecord

SHARDS = "shards"


def _plain(text: str) -> str:
    """A manifest is data, and must not lead out of the folder."""
    return re.sub(r"\W", "", text.removesuffix("+00:00"))


class Shelf(NamedTuple):
    """One run's shards in one `work_dir`."""

    work_dir: Path
    run_id: str

    def folder(self, time: str) -> Path:
        return self.work_dir / SHARDS / _plain(self.run_id) / _plain(time)

    def prefix(self, time: str, name: str) -> Path:
        """To write to."""
        self.folder(time).mkdir(parents=True, exist_ok=True)
        return self.folder(time) / name

    def sync(self, time: str) -> None:
        """Once a save's files are durable, their folders too."""
        for folder in [self.folder(time), *self.folder(time).parents][:4]:
            disk.sync(folder)

    def prefixes(self, time: str, records: Mapping[str, FileRecord]) -> list[Path]:
        """Where the files of these suffixes may be. One save may have made several checkpoints."""
        suffix, folder = next(iter(records)).partition("/")[0], self.folder(time)
        names = sorted(path.name for path in folder.glob("*") if path.name.endswith(suffix))
        return [folder / name.removesuffix(suffix) for name in names]

    def keep(self, times: Collection[str]) -> None:
        """Delete the other saves. Another run's are never touched."""
        kept = set(map(_plain, times))
        for folder in (self.work_dir / SHARDS / _plain(self.run_id)).glob("*"):
            if folder.name not in kept:
                shutil.rmtree(folder, ignore_errors=True)


def has_sizes(prefix: Path, records: Mapping[str, FileRecord]) -> bool:
    """A quick look, before anything is read."""
    try:
        return all(Path(f"{prefix}{suffix}").stat().st_size == record.size for suffix, record in records.items())
    except OSError:
        return False
