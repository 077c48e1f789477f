"""Takes back a window that is to train nothing after all."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ... import rng
from ...checkpoint.format.encoding import decode, encode
from ...optim.buffer_copy import BufferCopy
from ...optim.optimization import Optimization
from ...reporting.log_buffer import LogBuffer
from ...reporting.records import RunRecords
from ..attributes import Batch
from ..hook_runner import HookRunner
from ..requests import Requests
from ..step import scalars_of

_STAGES = ("before_train_iter", "before_micro_batch", "after_micro_batch", "after_train_iter")


@dataclass
class WindowMark:
    """All that a window may change before its update. The weights are too large to copy, so they are only watched."""

    _steps: list[Callable[[], Any]]
    _versions: list[tuple[nn.Parameter, int]]

    def has_other_weights(self) -> bool:
        return any(parameter._version != version for parameter, version in self._versions)

    def go_back(self) -> None:
        for step in self._steps:
            step()


@dataclass
class WindowMarks:
    """Makes the marks, without waiting for a device. It owns nothing."""

    modules: Sequence[nn.Module]  # The model, and the loss if that is one.
    batch: Batch
    optimization: Optimization
    requests: Requests
    log_buffer: LogBuffer
    records: RunRecords
    hooks: HookRunner

    def make(self) -> WindowMark:
        """Before the window's first `before_train_iter`."""
        buffers = BufferCopy(*self.modules)
        steps: list[Callable[[], Any]] = [buffers.put_back, self.optimization.mark(), self.requests.mark()]
        steps += [self.log_buffer.mark(), partial(self.records.take_back, self.records.last_rows)]
        steps.append(partial(setattr, self.batch, "train_outputs", scalars_of(self.batch.train_outputs)))
        for module in buffers.modules:
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                steps.append(partial(module.set_extra_state, copy.deepcopy(module.get_extra_state())))
        for name, hook in self.hooks.stateful(_STAGES).items():
            steps.append(partial(hook.load_state_dict, decode(encode(hook.state_dict(), ("hooks", name)), _copied)))
        steps += [self.hooks.tell_loggers_of_rollback, partial(rng.restore, rng.capture())]
        parameters = (each for module in buffers.modules for each in module._parameters.values() if each is not None)
        return WindowMark(steps, [(each, each._version) for each in parameters if not nn.parameter.is_lazy(each)])


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
