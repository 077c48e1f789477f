"""What a checkpoint holds, in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Snapshot:
    """A checkpoint's content in memory, as a `CheckpointProcessor` gets and returns it.

    Attributes:
        model: The model's state dict.
        trainer_state: All else that a resume needs, as plain data and tensors. None for weights alone.
        meta: The fields of the manifest, such as `epoch`, `iter`, `metrics` and `config`.
    """

    model: dict[str, Any]
    trainer_state: dict[str, Any] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
