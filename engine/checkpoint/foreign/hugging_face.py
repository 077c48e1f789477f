"""The `checkpoint-N` folder of Hugging Face's Trainer, which has a file for each object."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ...errors import CheckpointError
from .files import ForeignFiles
from .layout import ForeignCheckpoint, optimizers_in, pair_schedulers

_STATE, _OPTIMIZER = "trainer_state.json", "optimizer.pt"


def is_trainers_folder(folder: Path) -> bool:
    return (folder / _STATE).is_file() and (folder / _OPTIMIZER).is_file()


def read(folder: Path, weights: dict[str, Any], files: ForeignFiles) -> ForeignCheckpoint:
    found = ForeignCheckpoint(
        "Hugging Face Trainer", weights, optimizers=optimizers_in(files.open(folder / _OPTIMIZER))
    )
    found.windows_end_with_epochs = True
    try:
        found.updates = int(json.loads((folder / _STATE).read_bytes())["global_step"])
    except (OSError, ValueError, KeyError, TypeError):
        raise CheckpointError(f"{files.shown(folder / _STATE)} is damaged: it gives no global_step.") from None
    if (folder / "scheduler.pt").is_file():
        pair_schedulers(found, [files.open(folder / "scheduler.pt")])
    if (folder / "scaler.pt").is_file():
        found.scalers = dict.fromkeys(found.optimizers, files.open(folder / "scaler.pt"))
    found.ignored = sorted(path.name for path in folder.glob("rng_state*.pth"))
    return found
