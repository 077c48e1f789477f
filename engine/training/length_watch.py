"""Keeps the schedules that read a run's length in step with its limits, which a hook may change at any time."""

from __future__ import annotations

import logging

from ..errors import ConfigError
from .length import RunLength


class LengthWatch:
    """Owns the limits that the schedules were last fitted to."""

    def __init__(self, length: RunLength, logger: logging.Logger) -> None:
        self.schedules = [each for each in length.optimization.schedules.values() if each.reads_length]
        self._length, self._logger = length, logger
        self._limits: dict[str, int | None] = {}

    def fit(self) -> None:
        """Once a state is restored."""
        self._limits = self._length.limits()
        for schedule in self.schedules:
            if remark := schedule.fit_to(self._length.outlook()):
                self._logger.warning(remark)

    def follow(self) -> None:
        """Between two windows. A hook that cuts the run short must not make it fail."""
        if self._length.limits() != self._limits:
            try:
                self.fit()
            except ConfigError as error:
                self._logger.warning(f"The schedule keeps its curve. {error}")
