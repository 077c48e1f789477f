"""Takes the images and texts that users log to the loggers that can show them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from .. import rng
from ..errors import ConfigError
from ..redaction import escape, hide, safe_name
from ..reporting.images import as_pixels
from .hook_runner import HookRunner
from .state import TrainState

Kind = Literal["image", "text"]


@dataclass
class Media:
    """Checks and converts what `log_image` and `log_text` are given, and hands it to the loggers with its step.

    During a start the step is not known yet, so it holds back what `before_run` logs.
    """

    state: TrainState
    hooks: HookRunner
    is_main: bool
    logger: logging.Logger
    _held: list[tuple[Kind, str, Any]] | None = field(default=None, init=False)
    _step: int = field(default=0, init=False)
    _names: set[tuple[Kind, str]] = field(default_factory=set, init=False)
    _unshown: set[Kind] = field(default_factory=set, init=False)

    def log(self, kind: Kind, name: str, content: Any, *, is_training: bool) -> None:
        """Write an image or a text. Nothing is written outside a run, or again when an epoch's start is replayed."""
        if not isinstance(name, str) or not name:
            raise ConfigError(f"log_{kind} takes a name first, found {name!r:.60}.")
        if kind == "text" and not isinstance(content, str):
            raise ConfigError(f"log_text takes a str, found {type(content).__name__}.")
        if not is_training or self.state.progress.replaying or not self.is_main:
            return
        with rng.preserved():
            content = as_pixels(content) if kind == "image" else hide(content).encode(errors="replace").decode()
        name = safe_name(escape(name))
        if self._held is None:
            self._send(kind, name, content)
        else:
            self._held.append((kind, name, content))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around a start or a rollback, after which the step is known and the loggers have their state."""
        held = self._held = []
        self._names = set()
        try:
            yield
        finally:
            self._held = None
        for each in held:
            self._send(*each)

    def _send(self, kind: Kind, name: str, content: Any) -> None:
        """A step is the count of batches, with the one in hand once its `train_step` has begun.

        Loggers keep one for each name and step, so a second gets the name `<name>/2`.
        """
        step = self.state.progress.iter + self.state.length.is_in_batch
        if step != self._step:
            self._step, self._names = step, set()
        if (kind, name) in self._names:
            numbered = (f"{name}/{number}" for number in itertools.count(2))
            name = next(each for each in numbered if (kind, each) not in self._names)
        self._names.add((kind, name))
        with rng.preserved():
            is_shown = self.hooks.show(f"write_{kind}", name, step, content)
        if not is_shown and kind not in self._unshown:
            self._unshown.add(kind)
            self.logger.info(f"No logger shows the {kind} {name!r}. TextLoggerHook or a dashboard's hook would.")
