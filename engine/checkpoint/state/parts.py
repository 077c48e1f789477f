"""The layout of a trainer state: named parts, each with values that all ranks share and values of each rank's own."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import rng
from ...errors import CheckpointError
from ..format.encoding import decode
from ..format.forms import KEY as FORMS
from ..format.forms import Forms

SHARES = "shares"


@dataclass
class CapturedState:
    """What the parts fill in. A checkpoint has rank 0's `shared`, and under `ranks` every rank's `own`."""

    shared: dict[str, Any] = field(default_factory=dict)
    own: dict[str, Any] = field(default_factory=dict)

    def add_share(self, key: str, values: dict[str, Any]) -> None:
        """This rank's part of values that are dealt out by name. After a resume they may be dealt otherwise."""
        self.own.setdefault(SHARES, {})[key] = values
        self.need_format(2)

    def need_format(self, version: int) -> None:
        """Say that an engine which knows only earlier formats would misread this state."""
        self.shared["format"] = max(version, self.shared.get("format", 1))


class SavedState:
    """A checkpoint's trainer state, as one rank sees it, whose model is on the device `home`.

    `shared` is still encoded, and its tensors are the file's: `take` makes a piece of it the reader's. `own` is the
    reader's already. A rank that the saved run did not have borrows another's.
    """

    def __init__(self, state: Mapping[str, Any], rank: int, home: torch.device) -> None:
        self._ranks, self._home = state.get("ranks") or [{}], home
        self.shared, self.ranks = state, len(self._ranks)
        self.is_new_rank = rank >= self.ranks
        self.forms = Forms(state, home)
        own = self._ranks[rank % self.ranks]
        self.own: dict[str, Any] = decode(
            {key: value for key, value in own.items() if key not in (SHARES, FORMS)}, Forms(own, home).revive
        )

    def take(self, value: Any) -> Any:
        """A piece of `shared`, decoded, with each tensor as it was and apart from the file."""
        return decode(value, self.forms.revive)

    def of_each_rank(self, key: str) -> list[Any]:
        """A plain value of the ranks' own, from each that has it."""
        return [own[key] for own in self._ranks if key in own]

    def shares(self, key: str) -> dict[str, tuple[Any, Forms]]:
        """What all ranks gave to `add_share`, by name. Each value is still encoded, and comes with its forms."""
        found: dict[str, tuple[Any, Forms]] = {}
        for own in self._ranks:
            if values := own.get(SHARES, {}).get(key):
                forms = Forms(own, self._home)
                found |= {name: (value, forms) for name, value in values.items()}
        return found


@dataclass
class Remarks:
    """What a restore has to say in the log. It follows from the user's own changes, and so is no warning.

    The exception is other bits for a cause that the user has not chosen, such as another processor.
    """

    notes: list[str] = field(default_factory=list)  # Whole sentences.
    changed: list[str] = field(default_factory=list)  # Settings that differ from the checkpoint's.
    inexact: list[str] = field(default_factory=list)  # Why the run can't go on with the same bits.
    is_unforeseen: bool = False  # One of those causes is the exception.

    def log(self, logger: logging.Logger) -> None:
        unique: dict[str, str] = {}
        for change in self.changed:  # A change in the config shows again in what was built from it.
            key, _, values = change.partition(": ")
            unique.setdefault(f"{key.rpartition('.')[2]}: {values}", change)
        for note in self.notes:
            logger.info(note)
        if unique:
            logger.info("\n  ".join(["Changed since the checkpoint, and now in force:", *unique.values()]))
        if self.inexact:
            level = logging.WARNING if self.is_unforeseen else logging.INFO
            logger.log(level, f"The resume is not exact: {'; '.join(self.inexact)}.")


class Part(ABC):
    """One piece of the state beside the model. Its keys are stored, so they never change."""

    @abstractmethod
    def capture(self, state: CapturedState) -> None:
        """Add the live values, not copies."""

    @abstractmethod
    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        """Take back what `saved` has of this part, and leave the rest as it is."""

    def remember(self) -> Callable[[], object] | None:
        """For a savepoint: what puts this part back as it is now. None if no batch and no stage can change it."""
        return None

    def check(self, saved: SavedState) -> None:  # noqa: B027
        """Before a rollback changes anything: refuse a state that `restore` is known to refuse."""

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        """Before `saved` is restored into a run that has trained on: undo whatever that would not overwrite.

        `blank` is the state from before any training, which is what a new process would have.
        """
        self.restore(blank, Remarks())


class RngPart(Part):
    """Each rank's random streams. It comes last, since restoring the other parts may draw numbers."""

    def __init__(self, start_new_rank: Callable[[], None] = lambda: None) -> None:
        self._start_new_rank = start_new_rank

    def capture(self, state: CapturedState) -> None:
        state.own["rng"] = rng.capture()

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if "rng" not in saved.own:
            return
        if saved.is_new_rank:  # It must not repeat another rank's stream.
            self._start_new_rank()
            return
        try:
            remarks.notes += filter(None, [rng.restore(saved.own["rng"])])
        except (RuntimeError, ValueError, TypeError) as error:
            raise CheckpointError(f"The checkpoint's RNG state does not fit this machine: {error}") from None
