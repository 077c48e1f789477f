"""One iteration, from a batch to an update. Nothing here reads or writes a file.

An iteration is the same in every run::

    before_train_iter
    for each of this rank's micro-batches:
        before_micro_batch, train_step, after_micro_batch
    after_train_iter                # OptimizerHook: the update, if the window closes

The backward pass starts at `trainer.update(loss)`, which comes to `Step.add_loss`. A custom `train_step` may call it.
Else OptimizerHook does, through `Step.update_by_outputs`, so that the hooks before it can still change the loss.

What differs between runs is two objects that set-up chooses. A `Dealer` makes micro-batches of the iteration's data,
and a `GradientSum` adds up their gradients, over the window and over the ranks. The subclass `ClosureStep` serves
optimizers that compute the loss again, and `BatchLossStep` a loss over the whole batch. `WindowFilter` wraps the step
for windows that train nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..errors import ConfigError, EngineError
from ..metrics.counting import LossCounter, Weight
from ..model import precision
from ..model.forward import as_outputs, loss_in
from ..model.widening import widened
from ..optim.optimization import DEFAULT, Updater
from ..plan import RunPlan
from ..trees import map_tensors
from .gradients.sums import GradientSum
from .hook_runner import HookRunner
from .progress import NoOutputs, SkippedError
from .state import TrainState

_MAX_IDLE_WINDOWS = 1000
_MAX_VOID_UPDATES = 100


class Dealer:
    """Makes micro-batches of an iteration's data, and logs their outputs. This one has the batch as its only one.

    The step calls `hold`, then `for_each` or `skip`, and ends with `release`. `GlobalDealer` is the other kind.
    """

    # Whether several micro-batches come before `after_train_iter`, so that each must be differentiated at once.
    has_rounds = False

    def __init__(
        self, plan: RunPlan, state: TrainState, sums: GradientSum, hooks: HookRunner, counter: LossCounter
    ) -> None:
        self._plan = plan
        self._state = state
        self._batch = state.batch
        self._sums = sums
        self._hooks = hooks
        self._counter = counter

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Around the loop."""
        yield

    def hold(self, data: Any) -> None:
        """Take the iteration's data, before `before_train_iter`."""
        self._batch.data_batch = data

    def for_each(self, train: Callable[[], None]) -> None:
        """Call `train` for each of this rank's micro-batches, with `data_batch` set to it."""
        window = self._state.optimization.window
        self._sums.begin_batch(opens=window.filled == 1, closes=window.closes)
        throughput = self._state.log_buffer.throughput
        throughput.add(self._batch.count_samples(), throughput.tokens_in(self._batch.data_batch))
        train()
        self._state.log_buffer.add_outputs(self._batch.train_outputs, self._count_of_outputs, self._batch.count_samples)

    def before_micro_batch(self) -> None:
        self._hooks.invoke("before_micro_batch")

    def after_micro_batch(self) -> None:
        self._hooks.invoke("after_micro_batch")

    def repeat_window(self, updater: Updater, train: Callable[[int], None]) -> None:
        """For the closure of `updater`: call `train` with the index of each micro-batch that the window has had."""
        count = self._state.optimization.window.filled
        for index in range(count):
            self._sums.begin_batch(opens=index == 0, closes=index == count - 1)
            train(index)

    def deferred_updates(self) -> Sequence[Updater]:
        """The updaters that have all their gradients, and wait for OptimizerHook's `after_train_iter`."""
        return ()

    def batches_in_update(self) -> int:
        """How many micro-batches of all ranks make the coming update."""
        return self._state.optimization.window.length * self._plan.world.size

    def skip(self) -> None:
        """In place of `for_each`, in an iteration that trains nothing."""

    def release(self) -> None:
        """The iteration is over, or has been given up."""

    def _count_of_outputs(self) -> Any:
        """The count behind the mean loss in the current outputs."""
        batch, outputs = self._batch, self._batch.train_outputs
        if "loss_weight" not in outputs and batch.weights:
            return batch.weights[-1].count()
        loss = outputs.get(self._hooks.loss_keys[0])
        return self._counter.weight(outputs.get("loss_weight"), loss, batch.count_samples).count()


class Step:
    """Runs an iteration: its stages, its forward and backward passes, and the update that closes a window.

    Args:
        before_update: Each is called before the weights change, as for a save that needs them to hold still until then.
    """

    def __init__(
        self,
        plan: RunPlan,
        state: TrainState,
        dealer: Dealer,
        sums: GradientSum,
        hooks: HookRunner,
        counter: LossCounter,
        before_update: Sequence[Callable[[], None]],
    ) -> None:
        self._plan = plan
        self._state = state
        self._progress = state.progress
        self._batch = state.batch
        self._optimization = state.optimization
        self._widening = state.modules.widening
        self._without_cache = state.modules.without_cache
        self._dealer = dealer
        self._sums = sums
        self._hooks = hooks
        self._counter = counter
        self._before_update = before_update
        self._is_mixed = plan.autocast_type is not None
        self._needs_contexts = self._is_mixed or not isinstance(self._without_cache, nullcontext)
        self._is_on_gpu = plan.device.type == "cuda"
        self._late_weights = 0  # How often `train_step` has returned a `loss_weight` after its update.
        self._idle_windows = 0  # In a row, without an update.
        self._lacks_labels = False  # Whether all batches since the run's start have had the weight 0.

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Around the loop."""
        self._lacks_labels = not self._progress.iter
        with self._sums.attached(), self._counter.attached(), self._dealer.attached():
            try:
                yield
            except BaseException:
                self._release()
                raise

    # The iteration

    def run(self, data: Any) -> bool:
        """Train on one batch. Returns whether that has closed the window."""
        self.begin(data)
        self.train()
        return self.end()

    def begin(self, data: Any) -> None:
        """Call `before_train_iter`, and count the batch in the window, whose length a hook may just have set."""
        state, progress = self._state, self._progress
        opens = not self._optimization.window.filled
        self._dealer.hold(data)
        state.log_buffer.iteration = progress.iter + 1
        if opens and state.length.schedules:
            state.length.follow_run()
            self._hooks.invoke("before_train_iter")
            state.length.follow_run()
        else:
            self._hooks.invoke("before_train_iter")
        if self._widening.waiting:  # A hook may have unfrozen something.
            state.widen_trained()
        if state.modes.resting:
            state.modes.wake()
        if opens and state.scored.optimizers:
            state.scored.begin_window()
        left = progress.batches_left
        if progress.max_iters is not None and (left is None or left >= progress.max_iters - progress.iter):
            left = progress.max_iters - progress.iter - 1
        self._optimization.add_batch(progress.iter, progress.updates, left)
        self._batch.is_loss_added = False

    def train(self) -> None:
        """The micro-batches, and then `after_train_iter`."""
        hooks = self._hooks
        self._state.log_buffer.throughput.batches += 1
        hooks.invoke("_engine_before_batch")
        self._micro_batches()
        hooks.invoke("_engine_after_batch")
        hooks.invoke("after_train_iter")

    def _micro_batches(self) -> None:
        self._dealer.for_each(self._micro_batch)

    def _micro_batch(self) -> None:
        self._dealer.before_micro_batch()
        self._forward()
        self._dealer.after_micro_batch()
        if self._dealer.has_rounds and not self._batch.is_loss_added:
            self._add_loss_of_outputs()

    def skip(self) -> None:
        """In place of `train`. The counters and the schedules advance as if each optimizer had stepped."""
        batch, optimization, window = self._batch, self._optimization, self._optimization.window
        self._dealer.skip()
        if window.closes:
            counts_once = optimization.is_joint or self._progress.max_updates is not None
            self._progress.updates += 1 if counts_once else len(optimization.updaters)
        last_outputs = batch.scalar_outputs()
        batch.train_outputs = NoOutputs()
        batch.is_loss_added = window.is_skipped = True
        try:
            self._hooks.invoke_without_outputs("after_train_iter")
        finally:
            batch.train_outputs = last_outputs
            window.is_skipped = False

    def end(self) -> bool:
        """Close the window if this was its last batch, and return whether it was."""
        window = self._optimization.window
        if self._is_on_gpu and self._plan.has_cuda_graphs:
            # A checkpoint reads the scalars, perhaps after the graph has run again.
            self._batch.train_outputs = map_tensors(_copy_if_scalar, dict(self._batch.train_outputs))
        self._sums.end_batch()
        if window.closes:
            for updater in self._optimization.all_updaters:
                if updater.losses:  # A custom step gave it gradients earlier in the window, but not now.
                    window.is_late = True
                    self._update(updater)
                    window.is_late = False
            window.filled = 0
            if self._progress.max_updates is not None:
                self._check_advances()
        self._release()
        return window.closes

    def drop_window(self) -> None:
        """In place of `end`: forget the open window's gradients, and the updates that it has counted."""
        self._release()
        self._progress.updates = self._optimization.window.updates_before
        self._optimization.discard()
        self._sums.drop_window()

    def _release(self) -> None:
        """Let go of all that refers to the iteration's graph."""
        self._counter.end()
        self._batch.weights = []
        self._dealer.release()

    def _forward(self) -> None:
        """Call `train_step` on the current micro-batch, under autocast."""
        batch, counter = self._batch, self._counter
        batch.train_outputs = {}
        batch.weights = []
        counter.begin()
        if self._widening.widens_batches:
            batch.data_batch = widened(batch.data_batch)
        if self._is_on_gpu:
            self._state.modules.prepare_gpu_step()
        if self._needs_contexts or counter.has_compiled_code:
            with self._hooks.autocast() if self._is_mixed else nullcontext(), self._without_cache, counter.tracing():
                outputs = self._hooks.train_step(self._sums.model, batch.data_batch)
        else:
            outputs = self._hooks.train_step(self._sums.model, batch.data_batch)
        batch.train_outputs = as_outputs(batch.train_outputs if outputs is None else outputs)
        if batch.weights and "loss_weight" in batch.train_outputs:
            self._check_late_weight(batch.train_outputs["loss_weight"])

    def _check_late_weight(self, returned: Any) -> None:
        """`update` may have stepped already, so a `loss_weight` that comes after it must be what it has gone by."""
        weights = self._batch.weights
        if self._dealer.batches_in_update() == 1 or any(weight.is_given for weight in weights):
            return
        self._late_weights += 1
        if self._is_on_gpu and self._late_weights.bit_count() > 1:  # Comparing waits for the device.
            return
        counts = [float(weight.count()) for weight in weights]
        if not any(math.isclose(count, float(returned), rel_tol=1e-4) for count in counts):
            raise ConfigError(
                f"train_step has returned a loss_weight of {float(returned):g}, after its update had weighed the batch "
                f"by {counts[-1]:g}. Pass it in that call: self.update(loss, weight=loss_weight)."
            )

    def _check_advances(self) -> None:
        has_updated = self._progress.updates > self._optimization.window.updates_before
        self._idle_windows = 0 if has_updated else self._idle_windows + 1
        if self._idle_windows >= _MAX_IDLE_WINDOWS:
            raise EngineError(
                f"None of the last {_MAX_IDLE_WINDOWS} windows has made an update, so the run would never reach "
                "max_updates. Their gradients were not finite, or nothing called update."
            )

    # From a loss to an update

    def update_by_outputs(self) -> None:
        """OptimizerHook's `after_train_iter`: train the loss in the outputs, or make the updates that were deferred."""
        if not self._batch.is_loss_added:
            self._add_loss_of_outputs()
            return
        for updater in self._dealer.deferred_updates():
            self._update(updater)

    def _add_loss_of_outputs(self) -> None:
        """Call `trainer.update`, which a subclass may override, with the sum of the outputs that `loss_keys` names."""
        optimization, outputs, keys = self._optimization, self._batch.train_outputs, self._hooks.loss_keys
        if optimization.joint is not None and not optimization.is_joint:
            if keys[0] not in outputs:  # A custom step may leave out an update on some iterations.
                self._batch.is_loss_added = True
                return
            if DEFAULT not in optimization.updaters:
                raise ConfigError(
                    "There are several optimizers, and train_step has updated none. Call update(loss, name) for "
                    f"each of {', '.join(optimization.updaters)}, or update(loss) for all."
                )
        self._hooks.update(loss_in(outputs, keys), outputs.get("loss_weight"))

    def add_loss(self, loss: torch.Tensor | None, name: str, given: Any) -> None:
        """Add the gradients of `loss` to the window of the optimizer `name`, and update if they are the last.

        `given` is the user's weight for it, or None. Without a loss, the batch trains nothing.
        """
        batch, optimization = self._batch, self._optimization
        if optimization.window.is_skipped:
            raise SkippedError
        if loss is None:
            batch.is_loss_added = True
            return
        updater = optimization.updater(name)
        if loss.numel() != 1:
            raise ConfigError(f"The loss must be one number with a gradient, but it has the shape {list(loss.shape)}.")
        if not loss.requires_grad:
            raise ConfigError(
                "The loss must be one number with a gradient, but it does not depend on a trainable parameter."
            )
        if optimization.joint is not None:
            optimization.check_use(updater)
        if given is None:
            given = batch.train_outputs.get("loss_weight")
        if given is None and self._counter.has_missed and self._dealer.batches_in_update() > 1:
            raise ConfigError(
                "A function under torch.compile hides how many labels its cross entropy scores, by which the batches "
                "of an update are weighed. Return that count as loss_weight, or compile by train.compile instead."
            )
        batch.is_loss_added = True
        weight = self._counter.weight(given, loss, batch.count_samples)
        batch.weights.append(weight)
        if self._needs_contexts:  # The backward pass may run layers again.
            with precision.without_autocast(self._plan) if self._is_mixed else nullcontext(), self._without_cache:
                self._backward(updater, loss, weight)
        else:
            self._backward(updater, loss, weight)

    def _backward(self, updater: Updater, loss: torch.Tensor, weight: Weight) -> None:
        add = self._add_gradients if self._counter.has_compiled_code else self._sums.add
        if add(updater, loss, weight):
            self._update(updater)

    def _add_gradients(self, updater: Updater, loss: torch.Tensor, weight: Weight, *, may_share: bool = True) -> bool:
        """`GradientSum.add`, also for compiled code."""
        with self._counter.tracing():
            return self._sums.add(updater, loss, weight, may_share=may_share)

    def _update(self, updater: Updater) -> None:
        """Make the gradients final, and step the optimizer between its two stages."""
        state, progress, hooks = self._state, self._progress, self._hooks
        self._optimization.stepping = updater
        if self._lacks_labels:
            self._look_for_labels(updater)
        self._sums.finish(updater)
        updater.unscale()
        self._before_clip(updater)
        norms = updater.clip_gradients()
        hooks.invoke("_engine_after_clip", norms)
        for key, norm in norms.items():
            state.log_buffer.add(key, norm)
        if state.weights.base.has_untouched:
            state.weights.base.note_gradients()
        for call in self._before_update:
            call()
        if self._step_optimizer(updater):
            # In a run that counts updates, a window is one however many optimizers step in it.
            if progress.max_updates is None or progress.updates == self._optimization.window.updates_before:
                progress.updates += 1
            hooks.invoke("after_optimizer_step")
        updater.close_window()

    def _look_for_labels(self, updater: Updater) -> None:
        """Refuse data in which nothing counts. It waits for the device, which ends with the first label."""
        progress = self._progress
        self._lacks_labels = not self._plan.world.any(any(bool(count() != 0) for _, count in updater.losses))
        ends_last_epoch = progress.batches_left == 0 and progress.epoch + 1 == progress.max_epochs
        is_last = ends_last_epoch or progress.iter + 1 == progress.max_iters
        if self._lacks_labels and (is_last or progress.updates + 1 in (progress.max_updates, _MAX_VOID_UPDATES)):
            raise ConfigError(
                f"None of the first {progress.updates + 1} updates has had a label that counts: each is ignored, as "
                "-100 is, or loss_weight is 0. Look at the labels that the dataset and the collator give."
            )

    def _before_clip(self, updater: Updater) -> None:
        self._hooks.invoke("before_grad_clip")

    def _step_optimizer(self, updater: Updater) -> bool:
        """Returns whether the weights have changed."""
        self._hooks.invoke("before_optimizer_step")
        return not updater.is_vetoed and updater.step()


def _copy_if_scalar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensor.numel() == 1 else tensor
