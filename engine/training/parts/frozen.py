"""What a checkpoint holds of the frozen models: a fingerprint of each, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...checkpoint.state.weights import state_of
from ...errors import CheckpointError, ConfigError, first_few
from ...model.casts import write_marks
from ...model.modules import FrozenModel
from ...wrappers import named_modules

_KEY = "frozen_models"


class FrozenModels(Part):
    """Sees to it that the frozen models are the same throughout a run, and in its resumes."""

    def __init__(self, models: Mapping[str, FrozenModel]) -> None:
        self._models = models
        self._marks = {by_content: self._marks_now(by_content) for by_content in (False, True)}
        self._has_compared_content = False
        self._updates = 0

    def capture(self, state: CapturedState) -> None:
        if self._models:
            state.shared["run"][_KEY] = {name: each.fingerprint for name, each in self._models.items()}

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        remarks.inexact += [f"the frozen model {name} has other weights" for name in self._differing(saved.shared)]

    def check_same_as(self, state: Mapping[str, Any], source: str) -> None:
        """Refuse to resume from a trainer state whose run had other weights under one of the names."""
        differing = self._differing(state)
        if differing:
            raise CheckpointError(
                f"{source} was trained with another frozen model under the name {first_few(differing)}. Build it from "
                "the same weights. To go on with this one, pass strict=False, or add {type: LoadCheckpointHook, "
                "strict: false} to train.hooks."
            )

    def _differing(self, state: Mapping[str, Any]) -> list[str]:
        saved = state.get("run", {}).get(_KEY, {})
        return [name for name, each in self._models.items() if saved.get(name, each.fingerprint) != each.fingerprint]

    def before_update(self) -> None:
        """By a process's second update, all stages of an iteration have run. A save looks again."""
        self._updates += 1
        if self._updates == 2:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        """After training: refuse a change, which no resume would get back.

        The first call compares checksums, which show a write through `.data` too. Later ones go by torch's counts.
        """
        by_content = not self._has_compared_content
        self._has_compared_content = True
        changed = [
            name for name, mark in self._marks_now(by_content).items() if mark != self._marks[by_content].get(name)
        ]
        if changed:
            raise ConfigError(
                f"The run has changed {first_few(changed, 2)}. A frozen model is never saved, so it must stay as it "
                "is, in eval mode. Keep a model that changes, such as a moving average, in a hook of yours."
            )

    def _marks_now(self, by_content: bool) -> dict[str, Any]:
        marks: dict[str, Any] = {}
        for name, each in self._models.items():
            tensors = {key: value for key, value in state_of(each.module).items() if isinstance(value, torch.Tensor)}
            found = write_marks(tensors.values(), by_content=by_content)
            marks |= {f"{_KEY}.{name}.{key}": mark for key, mark in zip(tensors, found, strict=True)}
            marks[f"the mode of {_KEY}.{name}"] = [module.training for _, module in named_modules(each.module)]
        return marks
