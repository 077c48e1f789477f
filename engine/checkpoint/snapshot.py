"""What a checkpoint holds, in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Snapshot:
    """A checkpoint's content, in memory.

    `model` is a state dict. `trainer_state` is None for weights alone. `meta` has counters and metrics.
    """

    model: dict[str, Any]
    trainer_state: dict[str, Any] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
