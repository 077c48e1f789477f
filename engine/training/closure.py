"""The step for optimizers such as LBFGS and SAM, which have a window's loss computed again at other weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import rng
from ..errors import ConfigError
from ..metrics.counting import Weight
from ..optim.optimization import Updater
from ..state.savepoint import Savepoint
from ..storage.checksum import content_mark
from ..trees import map_tensors
from .step import Step


class ClosureStep(Step):
    """Keeps each micro-batch of the open window, with a savepoint from just before its `train_step`.

    The closure runs `train_step` on each of them again, from its savepoint and without any hook. Afterwards all is as
    the first pass has left it, so only the weights show how often the optimizer has called the closure.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kept: list[tuple[Any, int | None, Savepoint]] = []
        self._changed_loss: Callable[[], str | None] | None = None  # None until `train_step` has returned.
        self._repeating: Updater | None = None  # The one whose closure is running.

    def train(self) -> None:
        if self._optimization.window.filled == 1:
            self._kept = []
        super().train()

    def _forward(self) -> None:
        """Keep the micro-batch before it is trained: as a copy, since `train_step` may change it."""
        savepoint = Savepoint(self._state.computing, [rng.remember()])
        self._kept.append((_copy_of(self._batch.data_batch), self._batch.samples, savepoint))
        self._changed_loss = None
        super()._forward()
        self._changed_loss = self._batch.watch_outputs(self._hooks.loss_keys)

    def _backward(self, updater: Updater, loss: torch.Tensor, weight: Weight) -> None:
        """Inside a closure, the losses of other optimizers are ignored."""
        if updater is self._repeating:
            self._add_gradients(updater, loss, weight, may_share=False)
        elif self._repeating is None:
            key = self._changed_loss() if updater.has_closure and self._changed_loss else None
            if key is not None:
                raise ConfigError(
                    f"A hook has changed {key!r}, but the optimizer's closure runs train_step alone. Change it there."
                )
            super()._backward(updater, loss, weight)

    def _before_clip(self, updater: Updater) -> None:
        self._invoke_without_changes("before_grad_clip", updater)

    def _step_optimizer(self, updater: Updater) -> bool:
        if not updater.has_closure:
            return super()._step_optimizer(updater)
        self._invoke_without_changes("before_optimizer_step", updater)
        if updater.is_vetoed:
            return False
        updater.optimizer.step(closure=partial(self._closure, updater))
        return True

    def _invoke_without_changes(self, stage: str, updater: Updater) -> None:
        is_watched = updater.has_closure and self._hooks.has_users_stage(stage)
        before = _gradient_marks(updater) if is_watched else None
        self._hooks.invoke(stage)
        if is_watched and _gradient_marks(updater) != before:
            raise ConfigError(
                f"A hook has changed the gradients in {stage}, but the optimizer's closure computes them "
                "anew without it. Use grad_clip, or change them in a function given to the parameter's register_hook."
            )

    def _closure(self, updater: Updater) -> Any:
        """Compute the window's gradients at the weights that the model has now, and return its mean loss."""
        now = self._state.before_repeat(self._state.computing)
        calls = self._counter.calls
        self._repeating = updater
        updater.discard()
        torch.clear_autocast_cache()  # Its casts are of the weights as they were.
        try:
            with now.restoring(), rng.preserved(), torch.enable_grad():
                self._dealer.repeat_window(updater, self._repeat_micro_batch)
        finally:
            self._repeating = None
            self._counter.calls = calls
        self._sums.finish(updater)
        updater.clip_gradients()
        return updater.mean_loss

    def _repeat_micro_batch(self, index: int) -> None:
        batch = self._batch
        data, batch.samples, savepoint = self._kept[index]
        savepoint.restore()
        batch.data_batch = _copy_of(data)
        batch.is_loss_added = False
        super()._forward()
        if not batch.is_loss_added and self._hooks.loss_keys[0] in batch.train_outputs:
            self._add_loss_of_outputs()


def _gradient_marks(updater: Updater) -> list[int | None]:
    return [None if each.grad is None else content_mark(each.grad.to_dense()) for each in updater.parameters]


def _copy_of(data: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), data)
