"""From a batch to an update. Nothing here reads or writes a file."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch

from ..checkpoint.state.frozen_base import FrozenBase
from ..distributed.parallel import Parallel
from ..errors import ConfigError, EngineError
from ..metrics.task import Task
from ..optim.optimization import DEFAULT, Optimization
from ..optim.scored import ScoredWeights
from ..optim.updater import Updater
from ..optim.weighting import Tokens
from ..reporting.log_buffer import LogBuffer, is_scalar
from ..reporting.work import Work
from ..storage.checksum import content_mark
from ..trees import map_tensors
from .attributes import Batch, NoOutputs, Progress, SkippedError, UpdateLimit
from .closure import WindowRecord
from .forward import as_outputs
from .hook_runner import HookRunner
from .length_watch import LengthWatch
from .precision import Precision

_MAX_IDLE_WINDOWS = 1000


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
    work: Work
    task: Task
    base: FrozenBase
    scored: ScoredWeights
    limit: UpdateLimit
    watch: LengthWatch
    record: WindowRecord
    logger: logging.Logger
    before_update: Callable[[], None] | None  # For a save that needs the weights to hold still until then.
    # In a run that may skip or drop a window: see `healing/sieve.py`.
    is_skipped: Callable[[bool], bool] | None = field(default=None, init=False)
    judge: Callable[[Updater, Mapping[str, torch.Tensor]], None] | None = field(default=None, init=False)
    _weight: Any = field(default=None, init=False)  # The current batch's.
    _has_warned: bool = field(default=False, init=False)
    _has_warned_of_closure: bool = field(default=False, init=False)
    _idle_windows: int = field(default=0, init=False)  # In a row, without an update.
    _repeating: Updater | None = field(default=None, init=False)  # The one whose closure is running.

    def attached(self) -> AbstractContextManager[Any]:
        """Around the loop."""
        return nullcontext()

    def run(self, data: Any) -> bool:
        """Train on one batch, with the iteration's stages. Returns whether that has closed the window."""
        progress, batch, optimization, hooks = self.progress, self.batch, self.optimization, self.hooks
        self._hold(data)
        self.log_buffer.iteration = progress.iter + 1
        if follows := self.watch.schedules and not optimization.filled:
            self.watch.follow()
        hooks.invoke("before_train_iter")
        if follows:
            self.watch.follow()
        left = progress.batches_left
        if progress.iter_limit is not None and (left is None or left >= progress.iter_limit - progress.iter):
            left = progress.iter_limit - progress.iter - 1
        if opens := not optimization.filled:
            optimization.opened_at = progress.iter, progress.updates
            if self.scored.optimizers:
                self.scored.begin_window()
        optimization.next_batch(left)
        if self.is_skipped is not None and self.is_skipped(opens):
            self._skip()
        else:
            self._train(opens)
            hooks.invoke("after_train_iter")
        if self.precision.has_graphs:  # A checkpoint reads them, perhaps after an evaluation.
            batch.train_outputs = map_tensors(_own_if_scalar, dict(batch.train_outputs))
        if optimization.shared_loss is not None:
            optimization.shared_loss.end_batch()
        if optimization.closes:
            for updater in optimization.all_updaters:
                if updater.batches:  # A custom step gave it gradients earlier in the window, but not now.
                    optimization.is_late = True
                    self._update(updater)
                    optimization.is_late = False
            optimization.close_window()
            if self.limit.max_updates is not None:
                self._check_advances()
        return optimization.closes

    def _hold(self, data: Any) -> None:
        self.batch.data_batch = data

    def _train(self, opens_window: bool) -> None:
        """All between the iteration's two stages."""
        batch, optimization, hooks = self.batch, self.optimization, self.hooks
        self.parallel.before_step(opens_window, optimization.closes)
        if hooks.has_micro_stages:
            hooks.invoke("before_micro_batch")
        if optimization.has_closures:
            if opens_window:
                self.record.open()
            self.record.note_batch()
        self.work.add(batch.data_batch)
        outputs = self._forward()
        if optimization.has_closures:
            self.record.note_losses(outputs, hooks.loss_keys())
        if hooks.has_micro_stages:
            hooks.invoke("after_micro_batch")
            outputs = batch.train_outputs
        weight = outputs.get("loss_weight", self._weight)
        if weight is None and self.task.counts_tokens:
            weight = self.task.scored_tokens(outputs, batch.data_batch)
        self.log_buffer.add_outputs(outputs, self._zero_if_void if weight is None else weight)

    def _skip(self) -> None:
        """The counters and the schedules advance as if each optimizer had stepped."""
        batch, optimization = self.batch, self.optimization
        if optimization.closes:
            is_one = optimization.is_joint or self.limit.max_updates is not None
            self.progress.updates += 1 if is_one else len(optimization.updaters)
        last, batch.train_outputs = scalars_of(batch.train_outputs), NoOutputs()
        optimization.was_updated = optimization.is_skipped = True
        try:
            self.hooks.invoke_without_outputs("after_train_iter")
        finally:
            batch.train_outputs, optimization.is_skipped = last, False

    def drop_window(self) -> None:
        """Forget the open window's gradients, and the updates that it has counted."""
        self.progress.updates = self.optimization.opened_at[1]
        self.optimization.discard()
        self.parallel.drop_window()

    def _forward(self) -> Mapping[str, Any]:
        batch = self.batch
        batch.train_outputs, self._weight = {}, None
        if self.precision.reseeds or self.precision.has_graphs:
            self.precision.before_step()
        if self.precision.is_mixed:
            with self.hooks.autocast():
                outputs = self.hooks.train_step(self.parallel.model, batch.data_batch)
        else:
            outputs = self.hooks.train_step(self.parallel.model, batch.data_batch)
        batch.train_outputs = as_outputs(batch.train_outputs if outputs is None else outputs)
        return batch.train_outputs

    def _check_advances(self) -> None:
        self._idle_windows = 0 if self.progress.updates > self.optimization.opened_at[1] else self._idle_windows + 1
        if self._idle_windows >= _MAX_IDLE_WINDOWS:
            raise EngineError(
                f"None of the last {_MAX_IDLE_WINDOWS} windows has made an update, so the run would never reach "
                "max_updates. Their gradients were not finite, or nothing called update."
            )

    def _zero_if_void(self) -> Any:
        return self.task.zero_if_void(self.batch.train_outputs.get("loss"), self.batch.data_batch)

    def add_loss(self, loss: torch.Tensor, name: str, weight: Any) -> None:
        """Add the gradients of `loss` to the window, for the optimizer `name`, and update if the window closes."""
        if self.optimization.is_skipped:
            raise SkippedError
        updater = self.optimization.updater(name)
        if loss.numel() != 1:
            raise ConfigError(f"The loss must be one number with a gradient, but it has the shape {list(loss.shape)}.")
        if not loss.requires_grad:
            raise ConfigError(
                "The loss must be one number with a gradient, but it does not depend on a trainable parameter."
            )
        self.optimization.was_updated, self._weight = True, weight
        if updater.has_closure and self._repeating is None:
            self.record.check_losses()
        elif self._repeating not in (None, updater):
            return
        if weight is None and self.task.counts_tokens and loss is (outputs := self.batch.train_outputs).get("loss"):
            tokens = self.task.scored_tokens(outputs, self.batch.data_batch)
            weight = None if tokens is None else Tokens(tokens)
            if tokens is None and self._batches_in_update() > 1:
                self._warn_if_unweighted()
        if self.precision.is_mixed:
            with self.precision.suspended():
                self._backward(updater, loss, weight)
        else:
            self._backward(updater, loss, weight)

    def _batches_in_update(self) -> int:
        return self.optimization.window * self.parallel.world.size

    def _warn_if_unweighted(self) -> None:
        if not self._has_warned and self.task.may_score_tokens(self.batch.train_outputs, self.batch.data_batch):
            self._has_warned = True
            self.logger.warning(
                "Each batch of an update counts the same, however many tokens it scores, since the loss is not in a "
                "transformers model's own outputs. Return those, or add the count of scored tokens as loss_weight."
            )

    def _backward(self, updater: Updater, loss: torch.Tensor, weight: Any) -> None:
        optimization = self.optimization
        if optimization.joint is not None and self._repeating is None:
            optimization.backward(updater, loss, weight)
        else:
            updater.backward(updater.add_batch(loss, weight, optimization.window))
        if optimization.closes and self._repeating is None:
            self._update(updater)
        elif self.precision.has_graphs and updater.batches == 1:
            updater.own_gradients()

    def _update(self, updater: Updater) -> None:
        optimization, progress = self.optimization, self.progress
        norms = updater.finish_gradients()
        if self.judge is not None:
            try:
                self.judge(updater, norms)
            except BaseException:
                updater.forget_scaling()
                raise
        for key, norm in norms.items():
            self.log_buffer.add(key, norm)
        self.base.note_gradients()
        if self.before_update is not None:
            self.before_update()
        optimization.stepping, optimization.skips_step = updater.name, False
        if (
            updater.has_closure
            and not self._has_warned_of_closure
            and self.hooks.has_users_stage("before_optimizer_step")
        ):
            self._watch_gradients(updater)
        else:
            self.hooks.invoke("before_optimizer_step")
        if not optimization.skips_step and updater.step(
            partial(self._repeat, updater) if updater.has_closure else None
        ):
            # In a run that counts updates, a window is one however many optimizers step in it.
            if self.limit.max_updates is None or progress.updates == optimization.opened_at[1]:
                progress.updates += 1
            self.hooks.invoke("after_optimizer_step")
        updater.close_window()

    def _watch_gradients(self, updater: Updater) -> None:
        def marks() -> list[int | None]:
            return [None if each.grad is None else content_mark(each.grad.to_dense()) for each in updater.parameters]

        before = marks()
        self.hooks.invoke("before_optimizer_step")
        if marks() != before:
            self._has_warned_of_closure = True
            self.logger.warning(
                "A hook has changed the gradients in before_optimizer_step, but the optimizer's closure computes them "
                "anew without it. Use grad_clip, or register a hook on the parameter."
            )

    def _repeat(self, updater: Updater) -> torch.Tensor:
        """The closure: the window's gradients and its mean loss, at the weights that the model has now."""
        optimization, found = self.optimization, (self.optimization.was_updated, self._weight)
        self._repeating = updater
        updater.discard()
        try:
            with self.record.again() as turns:
                self._train_again(updater, turns)
        finally:
            self._repeating, (optimization.was_updated, self._weight) = None, found
        updater.finish_gradients()
        return updater.mean_loss  # type: ignore[no-any-return]

    def _train_again(self, updater: Updater, turns: Iterator[int]) -> None:
        for index in turns:
            self.parallel.before_step(index == 0, index == len(self.record) - 1)
            self._differentiate_again()

    def _differentiate_again(self) -> None:
        self.optimization.was_updated = False
        outputs, keys = self._forward(), self.hooks.loss_keys()
        if not self.optimization.was_updated and keys[0] in outputs:
            self.add_loss(reduce(operator.add, (outputs[key] for key in keys)), DEFAULT, outputs.get("loss_weight"))


def scalars_of(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint keeps of them."""
    return {key: value for key, value in outputs.items() if is_scalar(value)}


def _own_if_scalar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensor.numel() == 1 else tensor
