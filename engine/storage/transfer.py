"""Uploads one file. It imports nothing of the engine's, since the store's helper process uses it too."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

PART = 2**23
PARTS_AT_ONCE = 16
_MOST_PARTS = 9000  # S3 takes 10,000.
# botocore draws the pauses between its retries from `random`. In a process that trains, that stream is the run's.
NO_RETRIES = {"total_max_attempts": 1}
_RETRIES = {"total_max_attempts": 5, "mode": "standard"}


def is_s3(fs: Any) -> bool:
    return type(fs).__module__.partition(".")[0] == "s3fs"


def part_size(size: int) -> int:
    """The bytes in each part of a multipart upload, for a file of `size` bytes."""
    return max(PART, -(-size // _MOST_PARTS))


def put_in_parts(fs: Any, file: str, path: str, on_progress: Callable[[], None] = lambda: None) -> None:
    """Upload the local `file` to `path` on `fs`, and call `on_progress` as it goes.

    To S3 a large file goes several parts at a time, and the client retries each. That draws from `random`, so this is
    not for a process that trains.
    """
    from fsspec.callbacks import Callback

    options: dict[str, Any] = {"callback": Callback(hooks={"progress": lambda *_, **__: on_progress()})}
    if is_s3(fs) and os.path.getsize(file) >= 2 * PART:
        options |= {"chunksize": part_size(os.path.getsize(file)), "max_concurrency": PARTS_AT_ONCE}
        settings = fs.storage_options.get("config_kwargs", {})
        if NO_RETRIES.items() <= settings.get("retries", {}).items():  # botocore adds its defaults to that dict.
            settings = {"max_pool_connections": PARTS_AT_ONCE, **settings, "retries": _RETRIES}
            fs = type(fs)(*fs.storage_args, **fs.storage_options | {"config_kwargs": settings})  # fsspec keeps it.
    fs.put_file(file, path, **options)
