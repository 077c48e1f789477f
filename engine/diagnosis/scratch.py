"""Keeps a trial of the user's job from touching what the real run would: its folders, its mirror and its dashboards."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..builder.imports import import_custom
from ..checkpoint.history.request import local_folder
from ..config.loading import load_config
from ..config.tree import Config
from ..errors import missing_extra
from ..plan import make_plan
from ..storage import disk
from ..trainer import EpochBasedTrainer


@contextmanager
def scratch_folder(arguments: Mapping[str, Any]) -> Iterator[tuple[Path, Path]]:
    """A temporary folder that all ranks share, on the disk of the real `work_dir`. It gives both.

    `arguments` are those that would build the trainer. This joins the other ranks.
    """
    given = {"train.work_dir": arguments.get("work_dir")}
    config = load_config(arguments["cfg_file"], None, arguments["cfg_options"], None, given)
    train = config.settings.train
    import_custom(config.settings.custom_imports, config.place / "custom_imports")
    world = make_plan(config, arguments.get("device")).world
    work_dir = Path(local_folder(train.work_dir, "work_dir")).absolute()

    def make() -> str:
        above = next(folder for folder in work_dir.parents if folder.exists())
        home = work_dir if work_dir.is_dir() and (work_dir.is_mount() or not os.access(above, os.W_OK)) else above
        with disk.writing(home, verb="write to"):
            return tempfile.mkdtemp(prefix=".engine-scratch-", dir=home)

    folder = Path(world.on_main(make))
    try:
        yield folder, work_dir
        world.gather(None)  # No rank reads it any more.
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def section(parent: Config, key: str) -> Config:
    """A mapping to change, also where the config has none or a shorthand."""
    if not isinstance(parent.get(key), dict):
        parent[key] = {"period": False} if key == "checkpoint" and parent.get(key) is False else {}
    found: Config = parent[key]
    return found


def confine_config(cfg: Config) -> None:
    """Take out the mirror, and the clocks that would end a trial."""
    section(cfg, "train").max_minutes = cfg.train.stall_minutes = None
    section(cfg.train, "checkpoint").mirror = None


def confine_hooks(trainer: EpochBasedTrainer, *, checks_extras: bool = True) -> list[str]:
    """Point every `save_dir` into the work folder, and take out the loggers that write elsewhere. Returns those."""
    left_out = []
    for index, hook in enumerate(trainer.hooks):
        traits = hook._engine_traits()
        if traits.save_dir is not None:
            setattr(hook, "save_dir", str(Path(trainer.work_dir, f"save_dir_{index}")))  # noqa: B010 (only some have it)
        if checks_extras and traits.service is not None and find_spec(traits.service) is None:
            raise missing_extra(traits.service, traits.service)
        if traits.service is not None:
            trainer._engine_core.hooks.remove(hook)
            left_out.append(hook.name)
    return left_out
