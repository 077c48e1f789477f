"""From a batch to an update. Nothing here reads or writes a file."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..checkpoint.state.frozen_base import FrozenBase
from ..distributed.parallel import Parallel
from ..errors import ConfigError
from ..metrics.task import Task
from ..optim.optimization import Optimization
from ..optim.updater import Updater
from ..optim.weighting import Tokens
from ..reporting.log_buffer import LogBuffer
from ..trees import map_tensors
from .attributes import Batch, Progress
from .forward import as_outputs
from .hook_runner import HookRunner
from .precision import Precision


@dataclass
class Step:
    """Owns a window: its forward and backward passes, the sum of their gradients, and the update."""

    progress: Progress
    batch: Batch
    optimization: Optimization
    parallel: Parallel
    precision: Precision
    hooks: HookRunner
    log_buffer: LogBuffer
    task: Task
    base: FrozenBase
    logger: logging.Logger
    before_update: Callable[[], None] | None  # For a save that needs the weights to hold still until then.
    _weight: Any = field(default=None, init=False)  # The current batch's.
    _has_warned: bool = field(default=False, init=False)

    def run(self, data: Any) -> bool:
        """Train on one batch, with the iteration's stages. Returns whether that has closed the window."""
        progress, batch, optimization, hooks = self.progress, self.batch, self.optimization, self.hooks
        batch.data_batch = data
        self.log_buffer.iteration = progress.iter + 1
        hooks.invoke("before_train_iter")
        left = progress.batches_left
        if progress.iter_limit is not None and (left is None or left >= progress.iter_limit - progress.iter):
            left = progress.iter_limit - progress.iter - 1
        optimization.next_batch(left)
        self.parallel.before_step(optimization.filled == 1, optimization.closes)
        batch.train_outputs, self._weight = {}, None
        if self.precision.reseeds or self.precision.has_graphs:
            self.precision.before_step()
        if self.precision.is_mixed:
            with hooks.autocast():
                outputs = hooks.train_step(self.parallel.model, batch.data_batch)
        else:
            outputs = hooks.train_step(self.parallel.model, batch.data_batch)
        outputs = batch.train_outputs = as_outputs(batch.train_outputs if outputs is None else outputs)
        weight = outputs.get("loss_weight", self._weight)
        if weight is None and self.task.counts_tokens:
            weight = self.task.scored_tokens(outputs, batch.data_batch)
        self.log_buffer.add_outputs(outputs, self._zero_if_void if weight is None else weight)
        hooks.invoke("after_train_iter")
        if self.precision.has_graphs:  # A checkpoint reads them, perhaps after an evaluation.
            batch.train_outputs = map_tensors(_own_if_scalar, dict(batch.train_outputs))
        if optimization.closes:
            for updater in optimization.updaters.values():
                if updater.batches:  # A custom step gave it gradients earlier in the window, but not now.
                    self._update(updater)
            optimization.close_window()
        return optimization.closes

    def _zero_if_void(self) -> Any:
        return self.task.zero_if_void(self.batch.train_outputs.get("loss"), self.batch.data_batch)

    def add_loss(self, loss: torch.Tensor, name: str, weight: Any) -> None:
        """Add the gradients of `loss` to the window, for the optimizer `name`, and update if the window closes."""
        updater = self.optimization.updater(name)
        if loss.numel() != 1:
            raise ConfigError(f"The loss must be one number with a gradient, but it has the shape {list(loss.shape)}.")
        if not loss.requires_grad:
            raise ConfigError(
                "The loss must be one number with a gradient, but it does not depend on a trainable parameter."
            )
        self.optimization.was_updated, self._weight = True, weight
        if weight is None and self.task.counts_tokens and loss is (outputs := self.batch.train_outputs).get("loss"):
            tokens = self.task.scored_tokens(outputs, self.batch.data_batch)
            weight = None if tokens is None else Tokens(tokens)
            if tokens is None and self.optimization.window * self.parallel.world.size > 1:
                self._warn_if_unweighted()
        if self.precision.is_mixed:
            with self.precision.suspended():
                self._backward(updater, loss, weight)
        else:
            self._backward(updater, loss, weight)

    def _warn_if_unweighted(self) -> None:
        if not self._has_warned and self.task.may_score_tokens(self.batch.train_outputs, self.batch.data_batch):
            self._has_warned = True
            self.logger.warning(
                "Each batch of an update counts the same, however many tokens it scores, since the loss is not in a "
                "transformers model's own outputs. Return those, or add the count of scored tokens as loss_weight."
            )

    def _backward(self, updater: Updater, loss: torch.Tensor, weight: Any) -> None:
        updater.backward(loss, weight, self.optimization.window)
        if self.optimization.closes:
            self._update(updater)
        elif self.precision.has_graphs and updater.batches == 1:
            updater.own_gradients()

    def _update(self, updater: Updater) -> None:
        optimization = self.optimization
        if (norm := updater.finish_gradients()) is not None:
            self.log_buffer.add("grad_norm" if len(optimization.updaters) == 1 else f"grad_norm/{updater.name}", norm)
        self.base.note_gradients()
        if self.before_update is not None:
            self.before_update()
        optimization.stepping, optimization.skips_step = updater.name, False
        self.hooks.invoke("before_optimizer_step")
        if not optimization.skips_step and updater.step():
            self.progress.updates += 1
            self.hooks.invoke("after_optimizer_step")
        updater.close_window()


def _own_if_scalar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensor.numel() == 1 else tensor
