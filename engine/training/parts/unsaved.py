"""Notices numbers that change while a run trains and that no checkpoint holds, so that a resume can name them."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...data.feed import Feeds
from ...data.source import has_state
from ...model.modules import Modules
from ...state.attributes import attributes_of
from ...wrappers import named_modules
from ..hook_runner import HookRunner, is_built_in, is_stateful
from ..progress import Progress

_CLOCK = re.compile(r"time|clock|elapsed|second|duration|^_*(t\d|tic|start|started|last)$")
_NUMBERS = (bool, int, float)
_ROWS = (list, tuple, dict, torch.Tensor, np.ndarray)
_MAX_VALUES, _MAX_SHOWN = 1024, 4


@dataclass
class UnsavedNumbers(Part):
    """Compares the numbers and short rows of numbers in the user's objects with those that the run began with.

    It restores nothing: whether such a number matters, only the user knows.
    """

    modules: Modules
    hooks: HookRunner
    feeds: Feeds
    progress: Progress
    _at_start: dict[str, Any] = field(default_factory=dict, init=False)
    _saved: dict[str, Any] = field(default_factory=dict, init=False)

    def capture(self, state: CapturedState) -> None:
        # Inside an epoch a stream is yet to be replayed, and its feed compares the next batch.
        now = self._now(with_stream=not self.progress.in_epoch) if self._at_start else {}
        changed = {key: value for key, value in now.items() if self._at_start.get(key, value) != value}
        state.shared["run"]["unsaved"] = changed

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        self._saved = dict(saved.shared["run"].get("unsaved", {}))

    def begin_run(self) -> list[str]:
        """Once all is restored. Returns the numbers that are not what they were at the checkpoint."""
        now, saved = self._now(with_stream=True), self._saved
        self._saved = {}
        self._at_start = now | {key: self._at_start.get(key, now.get(key)) for key in saved}
        return [f"{key} is {now[key]} and was {value}" for key, value in saved.items() if now.get(key, value) != value]

    def _now(self, *, with_stream: bool) -> dict[str, Any]:
        found = {}
        for owner, holder in self._holders(with_stream):
            for key, value in (_defaults_of(holder.__class__) | attributes_of(holder)).items():
                if type(value) in _NUMBERS:
                    # Clocks differ in every run, and NaN would always differ.
                    if not (type(value) is float and (value != value or _CLOCK.search(key))):
                        found[f"{owner}.{key}"] = value
                elif type(value) in _ROWS and not _CLOCK.search(key) and (row := _row_of(value)):
                    # With the length in its name, a log that grows is never compared.
                    found[f"{owner}.{key}[:{len(row)}]"] = _shown(row)
        return found

    def _holders(self, with_stream: bool) -> Iterator[tuple[str, Any]]:
        for hook in self.hooks.hooks:
            if hook._should_save and not is_stateful(hook) and not is_built_in(hook):
                yield hook.name, hook
        for name, root in (("model", self.modules.trained), ("loss", self.modules.loss)):
            for prefix, module in named_modules(root) if isinstance(root, nn.Module) else [("", root)]:
                if not type(module).__module__.startswith("torch."):
                    yield f"{name}.{prefix}"[:-1], module
        source = self.feeds.train.source if self.feeds.has_built_train else None
        if source and (with_stream or not source.is_stream) and not has_state(source.dataset):
            yield type(source.dataset).__name__, source.dataset


@functools.lru_cache(maxsize=1024)
def _defaults_of(kind: type) -> dict[str, Any]:
    """The numbers in a class's body, which an instance has until it sets its own."""
    bases = [base for base in reversed(kind.__mro__) if not base.__module__.startswith(("torch.", "engine."))]
    return {key: value for base in bases for key, value in vars(base).items() if type(value) in _NUMBERS}


def _row_of(value: Any) -> list[Any]:
    """The numbers of a short list, mapping, array or tensor. Anything else gives none."""
    kind = type(value)
    if kind in (list, tuple, dict) and 0 < len(value) <= _MAX_VALUES:
        row = value.values() if kind is dict else value
        return list(row) if all(type(each) in _NUMBERS for each in row) else []
    is_tensor = kind is torch.Tensor and value.layout is torch.strided and not (value.is_meta or value.is_quantized)
    is_array = kind is np.ndarray and value.dtype.kind in "biuf"
    if (is_tensor and value.numel() <= _MAX_VALUES) or (is_array and value.size <= _MAX_VALUES):
        return list(value.reshape(-1).tolist())
    return []


def _shown(row: list[Any]) -> str:
    return repr(row) if len(row) <= _MAX_SHOWN else f"of checksum {zlib.crc32(repr(row).encode()):08x}"
