"""What a trainer carries from one call to the next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import rng
from ..checkpoint.history.catalog import CheckpointRef
from ..checkpoint.history.run_history import Origin
from .start import Held


class Memory:
    """Owns the answer to "may `train()` go on from here?", and the run's random streams between calls."""

    def __init__(self) -> None:
        self.held = Held.NEW
        self.has_weights = False  # Whether any were loaded from a checkpoint.
        self.is_running = False  # From `before_run` to the last save.
        # The trainer state from before any training, which is what a new process would have.
        self.blank: dict[str, Any] | None = None
        # The checkpoint whose whole state was loaded by hand. The next `train()` goes on from there.
        self.loaded: tuple[CheckpointRef | None, Origin] | None = None
        self._streams: dict[str, Any] = {}

    @property
    def is_new(self) -> bool:
        return self.held is Held.NEW

    def keep_streams(self) -> None:
        """The run goes on with the streams as they are now, whatever other code draws until then."""
        self._streams = rng.capture()

    def resume_streams(self) -> None:
        rng.restore(self._streams)

    def note_load(self, *, with_state: bool, by_hand: bool) -> None:
        """A checkpoint is about to be restored: by hand, or else for the loop to go on from."""
        self.has_weights = True
        if by_hand:
            self.held = Held.PAUSED if with_state else Held.NEW if self.is_new else Held.REPLACED

    def pause_at(self, checkpoint: CheckpointRef | None, origin: Origin) -> None:
        """All the state of a checkpoint has been loaded by hand."""
        self.loaded = checkpoint, origin
        self.keep_streams()

    def note_start(self) -> None:
        """The run has taken its folder, which from now on knows where it came from."""
        self.loaded = None

    def tear(self) -> None:
        """The state is about to be no boundary's, until the loop has run."""
        self.held = Held.TORN

    @contextmanager
    def running(self) -> Iterator[None]:
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    @contextmanager
    def training(self, *, is_finished: bool) -> Iterator[None]:
        """Around the loop. A finished run trains nothing, so weights that were not its own still aren't."""
        after = Held.REPLACED if is_finished and self.held is Held.REPLACED else Held.PAUSED
        self.tear()
        yield
        self.held = after
        self.keep_streams()
