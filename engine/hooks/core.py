"""How the built-in hooks reach the core, beyond the trainer's documented attributes. A user's hook needs no more."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..setup.core import Core
    from ..trainer import EpochBasedTrainer

core_of: Callable[[EpochBasedTrainer], Core] = attrgetter("_engine_core")
