"""What the hooks for TensorBoard, MLflow and W&B have in common."""

from __future__ import annotations

import re
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from ...errors import ConfigError
from ...redaction import escape, safe_name
from ...reporting.images import Pixels, as_png
from ...reporting.outbox import Point
from ..logger import LoggerHook
from ..traits import Traits

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer


class OutboxHook(LoggerHook):
    """The base of the loggers for a service, whose points pass through an `Outbox`.

    It turns rows, images and texts into points. A subclass opens its outbox in `before_run`, and gets them in `_add`.
    """

    _SERVICE: ClassVar[str]  # The name of the service's package, and of our extra that installs it.

    @abstractmethod
    def _add(self, trainer: EpochBasedTrainer, points: list[Point]) -> None:
        """Put the points of one write in the outbox, and send what is due. They have one step and one kind."""

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        points = [Point(iteration, key, "number", value, _now()) for key, value in scalars(mode, values).items()]
        if points:
            self._add(trainer, points)

    def write_image(self, trainer: EpochBasedTrainer, name: str, iteration: int, image: Pixels) -> None:
        self._add(trainer, [Point(iteration, name, "image", as_png(image), _now())])

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        self._add(trainer, [Point(iteration, name, "text", text, _now())])

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), service=self._SERVICE)

    @property
    def _file_name(self) -> str:
        """The hook's name as a part of a file's, so that two hooks for one service have an outbox each."""
        return re.sub(r"[^A-Za-z0-9]", "_", self.name)


def run_id_for(hook: str, trainer: EpochBasedTrainer) -> str:
    """The run's id, for a hook's `before_run`. It is a `ConfigError` if that comes before the run has started."""
    if trainer.run_id is None:
        raise ConfigError(f"{hook} must run after LoadCheckpointHook. Give it a priority above 30.")
    return trainer.run_id


def scalars(prefix: str, values: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in `values`, by names such as `val/accuracy`. Text and lists can't be drawn, and are left out."""
    found = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            found.update(scalars(f"{prefix}/{key}", value))
        elif isinstance(value, (int, float)):
            found[safe_name(escape(f"{prefix}/{key}"))] = float(value)
    return found


def _now() -> int:
    """The time of a `Point`."""
    return int(time.time() * 1000)
