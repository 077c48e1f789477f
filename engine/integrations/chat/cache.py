"""Keeps tables of tokens as Arrow files, beside the other caches of `datasets`.

A file's name is a hash of all that its content follows from. It appears whole or not at all, and of the processes that
want it at once, one writes it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...errors import ConfigError, import_extra
from ...storage import disk

_ADVICE = "Set HF_DATASETS_CACHE to a folder that has room and can be written to."


def cached(terms: Any, make_batches: Callable[[], Iterator[Any]]) -> Path:
    """The file of the table that follows from `terms`, which are JSON data. If there is none, it is written."""
    arrow = import_extra("pyarrow", "lora")
    folder = Path(import_extra("datasets", "lora").config.HF_DATASETS_CACHE).expanduser().absolute() / "trainer-engine"
    path = folder / f"{hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()[:32]}.arrow"
    if path.is_file():
        return path
    with disk.writing(folder, ConfigError, verb="write tokens to", advice=_ADVICE):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if path.is_file():
                return path
            batches = make_batches()
            first = next(batches)
            with (
                disk.replacing(path, is_locked=True) as draft,
                draft.open("wb") as file,
                arrow.ipc.new_stream(file, first.schema) as writer,
            ):
                writer.write_batch(first)
                for batch in batches:
                    writer.write_batch(batch)
    return path


def read_batches(path: Path) -> Iterator[Any]:
    """A table's batches. Each is read when its turn comes, so that the file never takes memory as a whole."""
    with path.open("rb") as file:
        yield from import_extra("pyarrow", "lora").ipc.open_stream(file)


def open_table(path: Path) -> Any:
    """A table as a `datasets.Dataset`, which maps the file, and does so again in a worker."""
    try:
        return import_extra("datasets", "lora").Dataset.from_file(str(path))
    except (OSError, ValueError) as error:
        raise ConfigError(f"the cache {path} is damaged ({error}). Delete it, and it is made anew.") from None
