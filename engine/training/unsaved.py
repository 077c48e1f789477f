"""Notices numbers that change while a run trains and that no checkpoint holds, so that a resume can name them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ..data.feed import Feeds
from ..data.sampler_state import numbers_of
from ..data.source import has_state
from ..wrappers import named_modules
from .hook_runner import HookRunner, is_built_in, is_stateful

# Clocks differ in every run, and the mode is restored.
_OF_NO_INTEREST = re.compile(r"time|clock|elapsed|second|duration|^_*(t\d|tic|start|started|last|training)$")


@dataclass
class UnsavedNumbers(Part):
    """Owns the numbers among the attributes of the user's objects, as the run found them.

    It restores nothing: whether such a number matters, only the user knows.
    """

    model: nn.Module
    hooks: HookRunner
    feeds: Feeds
    _at_start: dict[str, Any] = field(default_factory=dict, init=False)
    _saved: dict[str, Any] = field(default_factory=dict, init=False)

    def capture(self, state: CapturedState) -> None:
        now = self._now() if self._at_start else {}
        changed = {key: value for key, value in now.items() if self._at_start.get(key, value) != value}
        state.shared["run"]["unsaved"] = changed

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        self._saved = dict(saved.shared["run"].get("unsaved", {}))

    def begin_run(self) -> list[str]:
        """Once all is restored. Returns the numbers that are not what they were at the checkpoint."""
        now, saved, self._saved = self._now(), self._saved, {}
        self._at_start = now | {key: self._at_start.get(key, now.get(key)) for key in saved}
        return [f"{key} is {now[key]} and was {value}" for key, value in saved.items() if now.get(key, value) != value]

    def _now(self) -> dict[str, Any]:
        return {
            f"{owner}.{key}": value
            for owner, holder in self._holders()
            for key, value in numbers_of(holder).items()
            if not _OF_NO_INTEREST.search(key) and value == value  # NaN would always differ.
        }

    def _holders(self) -> Iterator[tuple[str, Any]]:
        for hook in self.hooks.hooks:
            if hook._should_save and not is_stateful(hook) and not is_built_in(hook):
                yield hook.name, hook
        for prefix, module in named_modules(self.model):
            if not type(module).__module__.startswith("torch."):
                yield f"model.{prefix}"[:-1], module
        source = self.feeds.train.source if self.feeds.has_built_train else None
        if source and not source.is_stream and not has_state(source.dataset):
            yield type(source.dataset).__name__, source.dataset
