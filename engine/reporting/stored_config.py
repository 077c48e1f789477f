"""A run's `config.yaml`: the config of its last start, under a header that tells it from a file of the user's."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint.history.folders import CONFIG, CONFIG_HEADER, own_records
from ..checkpoint.history.run_history import Origin
from ..config.reader import to_yaml
from ..errors import EngineError
from ..storage import disk
from ..storage.location import Location

_ORIGIN = b"\n# The run began from: "  # The header's second line, for a replay before the first checkpoint.


def store_config(work_dir: Path, config: Mapping[str, Any], origin: Origin | None) -> None:
    """Store the config, and the checkpoint that this start has named. A file of the user's is left alone."""
    if CONFIG in own_records(work_dir):
        header = CONFIG_HEADER + b". Each start rewrites it."
        if origin:
            header += _ORIGIN + json.dumps(origin).encode()
        disk.replace_file(work_dir / CONFIG, header + b"\n" + to_yaml(config).encode(errors="backslashreplace"))


def read_stored_config(folder: Location) -> tuple[dict[str, Any], Origin | None]:
    """What `store_config` has written, if anything. The user's own file lacks what the command line has set."""
    file = folder / CONFIG
    content = file.read() if file.is_file() else b""
    if not content.startswith(CONFIG_HEADER):
        return {}, None
    with contextlib.suppress(yaml.YAMLError, ValueError):
        origin = json.loads(content.partition(_ORIGIN)[2].partition(b"\n")[0] or "null")
        config = yaml.safe_load(content)  # A config from Python need not be within the limits of `parse_yaml`.
        match origin:
            case None | {"names": [*_, str()], "load_all_state": _}:
                if isinstance(config, dict) and isinstance(config.get("train", {}), dict):
                    return config, origin
    raise EngineError(
        f"{file} is damaged. Start the run again, which rewrites it. Or mend it: it has one or two lines of comments, "
        "and below them the config that the run was last started with."
    )
