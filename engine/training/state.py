"""A trainer's whole state, as one thing that can be captured and restored at any boundary."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..checkpoint.format.forms import KEY as FORMS
from ..checkpoint.state.checkpointable import Checkpointable
from ..checkpoint.state.model_state import ModelState
from ..checkpoint.state.parts import Part, SavedState
from ..distributed.world import World
from ..optim.optimization import Optimization
from ..trees import map_tensors
from ..wrappers import local
from .requests import Requests
from .state_parts import ProgressPart, mark_of

# With a global batch, rank 0's stand for all.
_FIRST_RANKS = ("rng", "log_buffer", FORMS)


class TrainState(Checkpointable):
    """The weights, the progress, the requests and the other named parts. `setup/assembly.py` lists them all."""

    def __init__(
        self,
        weights: ModelState,
        progress: ProgressPart,
        requests: Requests,
        others: Mapping[str, Part],
        optimization: Optimization,
        world: World,
        is_global: bool,
    ) -> None:
        self._is_global = is_global
        # The progress comes first, since the other parts go by the counters.
        super().__init__(weights, {"progress": progress, "requests": requests, **others}, world)
        self.progress, self.phase, self.requests = progress.progress, progress.phase, requests
        self._progress_part, self._optimization = progress, optimization

    def _of_all_ranks(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """With a global batch the ranks have the same, unless the user's code has made them differ."""
        if self._is_global and self._world.size > 1:
            mark = mark_of({key: value for key, value in own.items() if key not in _FIRST_RANKS})
            if len(set(self._world.gather(mark))) == 1:
                return [own]
        return super()._of_all_ranks(own)

    def _saved(self, state: Mapping[str, Any]) -> SavedState:
        if self._is_global and len(state.get("ranks") or ()) != self._world.size:
            return SavedState(state, 0, self.weights.device)
        return super()._saved(state)

    def restore_counters(self, state: Mapping[str, Any]) -> None:
        """The first of a trainer state that hooks get to see."""
        self._progress_part.restore_counters(state)

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a trainer state that a part can't take. Nothing changes."""
        saved = self._saved(state)
        for part in self._parts.values():
            part.check(saved)

    def rewind(self, blank: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Before `state` is restored in mid-run: undo what the run has done and `state` would not overwrite."""
        saved = self._saved(state)
        for part in self._parts.values():
            part.rewind(self._saved(blank), saved)

    def undo_epoch_start(self) -> None:
        """Before `before_train_epoch` is replayed: drop the parameter groups that it is going to add again."""
        self._optimization.drop_later_groups(self.phase.groups_at_epoch_start)

    def stable_tensors(self) -> Collection[int]:
        return self.weights.stable_tensors() | {local(each).data_ptr() for each in self._optimization.step_tensors()}

    def check_can_be_saved(self, only: str | None = None) -> None:
        self._capture_parts(without=self._parts.keys() - {only} if only else ())

    def private_copy(self, without: Collection[str] = ()) -> dict[str, Any]:
        """A trainer state that shares no tensor, for this rank to restore in this process."""
        state = self._capture_parts(without)
        shared, own = map_tensors(torch.Tensor.clone, (state.shared, state.own))
        return {**shared, "ranks": [own] * self._world.size}

    def blank(self, without: Collection[str] = ()) -> dict[str, Any]:
        """The state of a run that has not trained yet, although a checkpoint's counters may be loaded already."""
        state = self.private_copy(without)
        state["run"] |= {"in_epoch": False, "epoch_is_read": False}
        return {**state, "counters": dict.fromkeys(state["counters"], 0)}
