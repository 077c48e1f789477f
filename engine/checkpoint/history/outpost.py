"""What a rank holds for its machine while a run is open."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path

from ...config.schema import MirrorSettings
from ...distributed.world import World
from ...storage import courier
from .lock import FolderLock
from .machines import Machines
from .mirror_store import open_root
from .uploaders import Uploaders


class Outpost:
    """Owns the lock of a folder that is not rank 0's, and the machine's way to the mirror. Most ranks have neither."""

    def __init__(self, work_dir: Path, machines: Machines, world: World, logger: logging.Logger) -> None:
        self.machines, self._work_dir, self._world, self._logger = machines, work_dir, world, logger
        self._uploaders: Uploaders | None = None
        self._held = contextlib.ExitStack()

    @property
    def uploaders(self) -> Uploaders:
        assert self._uploaders is not None
        return self._uploaders

    def open(self, mirror: MirrorSettings | None) -> None:
        if self.machines.is_keeper and not self.machines.sees_main_folder:
            self._held.callback(FolderLock(self._work_dir, self._logger).release)
        if mirror is not None and self._world.rank in self.machines.uploaders:
            self._held.callback(courier.close, root := open_root(mirror, self._work_dir))
            self._uploaders = Uploaders(root, self._work_dir, self.machines, self._world)

    def finish(self, failure: str | None = None) -> None:
        if self._uploaders is not None:
            self._uploaders.finish(failure)

    def close(self, *, wait: bool) -> None:
        with self._held:
            if self._uploaders is not None:
                self._uploaders.close(wait=wait)
