"""What a `Checkpointer` saves, for a trainer and a manager alike."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...distributed.world import World
from ...trees import map_tensors
from ..format import forms
from ..format.encoding import encode
from ..snapshot import Snapshot
from .model_state import ModelState
from .parts import CapturedState, Part, Remarks, SavedState


class Checkpointable:
    """A model and named parts, which are restored in their order. It owns none of their values."""

    def __init__(self, weights: ModelState, parts: Mapping[str, Part], world: World) -> None:
        self.weights = weights
        # The buffers come before the modules that other parts load.
        self._parts, self._world = {"buffers": weights.buffers, "pruning": weights.pruning, **parts}, world

    def capture(self, *, with_state: bool = True) -> Snapshot:
        """The state at this moment. Its tensors are the live ones. With the trainer state, this is a collective."""
        model, raw = self.weights.capture()
        if not with_state:
            return Snapshot(model)
        state = self._capture_parts()
        own = state.own if self._world.size == 1 else map_tensors(torch.Tensor.cpu, state.own)
        return Snapshot(model, {**state.shared, "ranks": self._of_all_ranks(own), "raw_weights": raw})

    def restore(self, snapshot: Snapshot) -> Remarks:
        """Restore the weights and the trainer state, as far as `snapshot` has them."""
        if snapshot.model:
            self.weights.restore(snapshot)
        return self.restore_parts(snapshot.trainer_state or {})

    def restore_parts(self, state: Mapping[str, Any]) -> Remarks:
        saved, remarks = self._saved(state), Remarks()
        for part in self._parts.values():
            part.restore(saved, remarks)
        return remarks

    def stable_tensors(self) -> Collection[int]:
        """The addresses of the tensors that hold still until the next update, and so may be copied late."""
        return ()

    def _of_all_ranks(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        return self._world.gather_on_main(own)

    def _capture_parts(self, without: Collection[str] = ()) -> CapturedState:
        state = CapturedState()
        for name, part in self._parts.items():
            if name not in without:
                part.capture(state)
        trees, home = (encode(state.shared), encode(state.own)), self.weights.device
        return CapturedState(*({**tree, forms.KEY: forms.describe(tree, home)} for tree in trees))

    def _saved(self, state: Mapping[str, Any]) -> SavedState:
        return SavedState(state, self._world.rank, self.weights.device)
