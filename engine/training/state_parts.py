"""The parts of a trainer's state that take more than one `state_dict`, and the two plain kinds that don't."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from ..checkpoint.format.encoding import decode
from ..checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ..data.feed import Feeds
from ..distributed.world import World
from ..reporting.log_buffer import is_scalar
from ..trees import leaves
from ..wrappers import is_sharded
from .attributes import Batch, Progress
from .hook_runner import HookRunner
from .progress import EpochPhase, counters_of

# A hook's state above this size is taken to be the same on all ranks, and is saved from rank 0 alone.
_PER_RANK_BYTES = 2**20


class Stateful(Protocol):
    """The owner of a plain part."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass
class Shared(Part):
    """An owner's state that is the same on all ranks. It is stored under `run`."""

    key: str
    owner: Stateful

    def capture(self, state: CapturedState) -> None:
        state.shared["run"][self.key] = self.owner.state_dict()

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if self.key in saved.shared["run"]:
            self.owner.load_state_dict(saved.take(saved.shared["run"][self.key]))


@dataclass
class PerRank(Part):
    """An owner's state that each rank has for itself."""

    key: str
    owner: Stateful

    def capture(self, state: CapturedState) -> None:
        state.own[self.key] = self.owner.state_dict()

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if self.key in saved.own:
            self.owner.load_state_dict(saved.own[self.key])


@dataclass
class ProgressPart(Part):
    """The counters and the epoch's phase, with the outputs that an evaluation or an epoch's end has yet to see."""

    progress: Progress
    phase: EpochPhase
    batch: Batch

    def capture(self, state: CapturedState) -> None:
        state.shared["counters"] = counters_of(self.progress)
        state.shared["run"] = {**vars(self.phase), "batches_left": self.progress.batches_left}
        state.own["outputs"] = {key: value for key, value in self.batch.train_outputs.items() if is_scalar(value)}

    def restore_counters(self, state: Any) -> None:
        for name in counters_of(self.progress):
            setattr(self.progress, name, state["counters"][name])
        self.phase.in_epoch, self.phase.epoch_is_read = state["run"]["in_epoch"], state["run"]["epoch_is_read"]

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        self.restore_counters(saved.shared)
        if "outputs" in saved.own:
            self.batch.train_outputs = saved.own["outputs"]
            self.progress.batches_left = saved.shared["run"]["batches_left"]
            self.phase.groups_at_epoch_start = decode(saved.shared["run"]["groups_at_epoch_start"])


@dataclass
class HooksPart(Part):
    """Each hook's state, by its name. A rank keeps its own where that is small."""

    hooks: HookRunner
    world: World

    def capture(self, state: CapturedState) -> None:
        states = state.shared["hooks"] = {name: hook.state_dict() for name, hook in self.hooks.stateful().items()}
        state.own["hooks"] = {name: each for name, each in states.items() if not self.world.is_main and _is_small(each)}

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        for name, hook in self.hooks.stateful().items():
            if name not in saved.shared.get("hooks", {}):
                remarks.notes.append(f"The checkpoint has no state for the hook {name}, which starts anew.")
                continue
            try:
                hook.load_state_dict(self._state_for(name, saved))
            except (KeyError, TypeError) as error:
                if name not in saved.shared.get("guessed_hooks", ()):
                    raise
                remarks.notes.append(
                    f"The file's state for {name} is not of this hook's kind ({error!r}), so it starts anew."
                )

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        for name, hook in self.hooks.stateful().items():
            is_saved = name in saved.shared["hooks"] and name not in saved.shared.get("guessed_hooks", ())
            if not is_saved and name in blank.shared.get("hooks", {}):
                hook.load_state_dict(self._state_for(name, blank))

    def _state_for(self, name: str, saved: SavedState) -> Any:
        own = saved.own.get("hooks", {}) if saved.ranks == self.world.size else {}
        return own[name] if name in own else saved.take(saved.shared["hooks"][name])


@dataclass
class DataPart(Part):
    """Each rank's position in the training data. Before the first batch there is none, and perhaps no data."""

    feeds: Feeds
    progress: Progress

    def capture(self, state: CapturedState) -> None:
        state.own["data"] = self.feeds.train.state_dict() if self.progress.iter else None

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if saved.own["data"] is not None or self.progress.iter or self.feeds.has_built_train:
            self.feeds.train.load_state_dict(saved.own["data"] or {"epoch": None, "position": 0})

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        self.feeds.train.rewind(saved.own["data"])


def _is_small(state: Any) -> bool:
    arrays = [leaf for _, leaf in leaves(state) if hasattr(leaf, "nbytes")]
    return not any(map(is_sharded, arrays)) and sum(array.nbytes for array in arrays) < _PER_RANK_BYTES
