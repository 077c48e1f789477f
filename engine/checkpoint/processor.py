"""Captures and restores state, and turns it into files."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from ..storage.checksum import Digest
from ..storage.threads import side_by_side
from .format.encoding import encode
from .format.manifest import MODEL_SUFFIX, STATE_SUFFIX
from .format.pth_reader import read_archive
from .format.pth_writer import write_archive
from .snapshot import Snapshot
from .state import weights
from .state.frozen_base import FrozenBase, check_base


class Checkpointable(Protocol):
    """What a processor sees of a trainer."""

    base: FrozenBase

    @property
    def model(self) -> nn.Module: ...
    @property
    def logger(self) -> logging.Logger: ...
    @property
    def evaluation_weights(self) -> dict[str, torch.Tensor] | None:
        """Parameters that the model file has in place of the live ones, such as a moving average."""

    def state_dict(self) -> dict[str, Any]:
        """Everything but the model. On several ranks this is a collective."""

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns remarks for the log."""


class WrittenFile(str):
    """The path of a file that is on the disk already, with its checksum."""

    digest: Digest


class CheckpointProcessor:
    """Keeps the model's state in one file and the trainer's in another.

    For another layout, override `save_checkpoints` and `load_checkpoints`. The engine still does the
    checksums, the commit and the pruning.
    """

    def save_checkpoints(self, snapshot: Snapshot, prefix: str) -> Sequence[str | os.PathLike[str]]:
        """Write files or folders whose paths start with `prefix`, and return them.

        This may run off the main thread, and the snapshot's memory is reused once it returns.
        """
        jobs = [(snapshot.model, prefix + MODEL_SUFFIX)]
        if snapshot.trainer_state is not None:
            jobs.append((snapshot.trainer_state, prefix + STATE_SUFFIX))
        return side_by_side([partial(self._write, *job) for job in jobs])

    def load_checkpoints(self, prefix: str, load_all_state: bool) -> Snapshot:
        """Read what `save_checkpoints` wrote. The engine has verified the files."""
        untouched = not self.overrides("load_checkpoints")
        state_file = Path(prefix + STATE_SUFFIX)
        model = read_archive(Path(prefix + MODEL_SUFFIX), untouched=untouched)
        state = read_archive(state_file, untouched=untouched) if load_all_state and state_file.exists() else None
        return Snapshot(model, state)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(CheckpointProcessor, method) or method in vars(self)

    def _write(self, content: dict[str, Any], path: str) -> str:
        if self.overrides("save_checkpoints"):
            # The subclass may have added to the content, and may yet change the file.
            write_archive(encode(content), Path(path))
            return path
        file = WrittenFile(path)
        file.digest = write_archive(content, Path(path))
        return file

    def capture(self, subject: Checkpointable, *, trainer_state: bool = True) -> Snapshot:
        """The state at this moment. Its tensors are the live ones, not copies."""
        model = encode(weights.state_of(subject.model), ("model",))
        averages = {key: value for key, value in (subject.evaluation_weights or {}).items() if key in model}
        raw = {key: model[key] for key in averages}
        model.update(averages)
        if not trainer_state:
            return Snapshot(model)
        state = encode(subject.state_dict())
        state["raw_weights"] = raw
        return Snapshot(model, state)

    def check_weights(
        self, subject: Checkpointable, snapshot: Snapshot, source: str, purpose: str, strict: bool | None
    ) -> None:
        """Refuse a snapshot that does not fit, before anything has changed."""
        live = weights.state_of(subject.model)
        base = snapshot.meta.get("base")
        left_out = check_base(live, snapshot.model, base, source) if base else []
        fit = weights.compare(live, snapshot.model, set(left_out), weights.resizable_buffers(subject.model))
        weights.check(fit, source, purpose, strict, subject.logger)

    def restore_weights(self, subject: Checkpointable, snapshot: Snapshot) -> None:
        state = snapshot.trainer_state or {}
        raw = state.get("raw_weights") or {}
        live = copy.copy(snapshot.model)
        live.update(raw)
        weights.load(subject.model, live)
        if subject.evaluation_weights is not None:
            subject.evaluation_weights.clear()
            subject.evaluation_weights.update(
                weights.like_parameters(subject.model, {key: snapshot.model[key] for key in raw})
            )
        subject.base.reset(state.get("trained") or (snapshot.model if snapshot.meta.get("base") else ()))

    def restore_state(self, subject: Checkpointable, snapshot: Snapshot) -> list[str]:
        assert snapshot.trainer_state is not None
        return subject.load_state_dict(snapshot.trainer_state)
