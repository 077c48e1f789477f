"""Takes back an evaluation or an epoch's end that was cut short, so that the state is a boundary's again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from .. import rng
from ..checkpoint.format.encoding import decode, encode
from ..hooks.hook import STAGES
from ..optim.averages import Averages
from ..optim.optimization import Optimization
from ..reporting.log_buffer import LogBuffer
from ..storage.checksum import content_mark
from ..wrappers import local
from .hook_runner import HookRunner
from .requests import Requests
from .state_parts import Stateful

EVALUATION = [stage for stage in STAGES if "_val" in stage]
EPOCH_END = ["after_train_epoch"]

_DURING_EVALUATION = [stage for stage in EVALUATION if stage != "after_val"]
_COPIED_BYTES = 2**20


@dataclass
class Mark:
    """A boundary to come back to."""

    _steps: list[Callable[[], Any]]
    _watched: Callable[[], list[int]]

    def __post_init__(self) -> None:
        self._contents = self._watched()

    def can_go_back(self) -> bool:
        """Not if a hook has changed what is too large to keep a copy of, such as the weights."""
        return self._watched() == self._contents

    def go_back(self) -> None:
        for step in self._steps:
            step()


@dataclass
class Undo:
    """Makes marks. It owns nothing."""

    model: nn.Module
    averages: Averages
    optimization: Optimization
    requests: Requests
    log_buffer: LogBuffer
    hooks: HookRunner
    others: Sequence[Stateful]  # Whose `state_dict` is a value that they don't change in place.

    def mark(self, stages: Sequence[str]) -> Mark:
        """Before hooks are called at `stages`."""
        large: list[torch.Tensor] = []

        def kept(leaf: Any, *, is_copied: bool) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if is_copied or leaf.numel() * leaf.element_size() < _COPIED_BYTES:
                return leaf.clone()
            large.append(leaf)
            return leaf

        steps: list[Callable[[], Any]] = [self.requests.mark(), self.log_buffer.mark(), self.optimization.mark()]
        steps += [partial(owner.load_state_dict, owner.state_dict()) for owner in self.others]
        gatherers = self.hooks.stateful(_DURING_EVALUATION if stages is EVALUATION else ())
        for name, hook in self.hooks.stateful(stages).items():
            state = decode(encode(hook.state_dict(), ("hooks", name)), partial(kept, is_copied=name in gatherers))
            steps.append(partial(hook.load_state_dict, state))
        steps.append(partial(rng.restore, rng.capture()))
        is_exposed = any(map(self.hooks.has_users_stage, stages))

        def watched() -> list[int]:
            averages = (self.averages.evaluation_weights or {}).values()
            live = chain(self.model.parameters(), averages, self.optimization.step_tensors()) if is_exposed else ()
            return [content_mark(local(tensor)) for tensor in chain(large, live) if not nn.parameter.is_lazy(tensor)]

        return Mark(steps, watched)
