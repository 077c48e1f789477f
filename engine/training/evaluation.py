"""Evaluates and predicts, and leaves training as it found it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import rng
from ..data.feed import Feed
from ..hooks.watcher import TRAIN_LOSS
from ..plan import RunPlan
from .gradients.sums import GradientSum
from .hook_runner import HookRunner
from .parts.modes import restore_modes
from .progress import Mode
from .state import TrainState
from .validation import AbandonedError, Validation


class Evaluator:
    """Calls an evaluation's stages, with the scored weights in place and random streams of its own.

    It alone sets `mode` and `metric_values`. The pass over each set's batches is the `validation`'s.
    """

    def __init__(
        self, plan: RunPlan, state: TrainState, validation: Validation, sums: GradientSum, hooks: HookRunner
    ) -> None:
        self.validation = validation
        self._seed = rng.derive(plan.seed, "evaluation")
        self._limit = plan.config.settings.evaluation.val_iters_per_epoch
        self._world = plan.world
        self._state = state
        self._scores = state.scores
        self._sums = sums
        self._hooks = hooks
        state.log_buffer.add_reader(TRAIN_LOSS)

    # The run's own

    def evaluate_for_run(self, should_stop: Callable[[], bool]) -> bool:
        """An evaluation that hooks act on. If `should_stop` says so, it is left unfinished and this returns False."""
        if not self._state.feeds.has_validation:
            self._show()
            return True
        try:
            extra = self._train_loss()
            with self.inferring("eval", counts=True):
                self._evaluate(self._state.feeds.validation, self._limit, extra, should_stop)
            self._state.scored_at.note()
        except AbandonedError:
            return False
        return True

    def _show(self) -> None:
        """Without data there is nothing to score, and the stages are for hooks that show samples or add metrics."""
        found = self._scores.metric_values
        with self.inferring("eval", counts=True):
            added = self._evaluate({}, None, {}, lambda: False)
        self._scores.metric_values = {**found, **added}

    def with_trained_weights(self, look: Callable[[], bool]) -> bool:
        """Inside an evaluation, call `look` with the model as it would be once that is over."""
        self._state.modules.reshard()
        with self._state.scored.swapped():
            return look()

    def score_epoch(self) -> None:
        """At an epoch's end. Without validation data, the hooks that watch a metric look at the training loss."""
        if not self._state.feeds.has_validation:
            self._scores.metric_values = self._train_loss()
            self._state.scored_at.note()

    def final_metrics(self) -> dict[str, Any]:
        """What `train()` returns: the scores of the last weights.

        A run that was stopped between two evaluations is scored now. That does not count, since a resume must go on as
        if it had not been stopped.
        """
        state = self._state
        if not state.feeds.has_validation:
            return dict(self._scores.metric_values)
        values = self._scores.metric_values if state.scored_at.is_this_iteration else {}
        has_trained = state.records.stopwatch.iterations > 0
        if has_trained and self._hooks.evaluates() and self._world.any(not state.own_metrics):
            with self.inferring("eval"):
                values = self.evaluate(keeps_result=False)
        return {key: value for key, value in values.items() if key != TRAIN_LOSS}

    def _train_loss(self) -> dict[str, Any]:
        """The mean of the trained loss since this was last asked."""
        means = self._state.log_buffer.read(TRAIN_LOSS)
        trained = [means[key] for key in self._hooks.loss_keys if key in means]
        losses = trained or [value for key, value in means.items() if "loss" in key]
        return {TRAIN_LOSS: sum(losses)} if losses else {}

    @contextlib.contextmanager
    def logging_apart(self, mode: str, *, is_kept: bool = True) -> Iterator[None]:
        """What hooks log in the block, which is outside any iteration, gets a record of its own. A collective.

        In the training means it would be mixed with the values of other epochs, and written under a later one.
        """
        log_buffer = self._state.log_buffer
        with log_buffer.diverted() as rows:
            yield
        means = log_buffer.means_of(rows) if is_kept else {}
        if means:
            self._hooks.invoke("_engine_write", mode, means)

    # Direct calls, inside `inferring`

    def evaluate(self, *, keeps_result: bool) -> dict[str, Any]:
        """Unless it `keeps_result`, `metric_values` is the run's again afterwards."""
        found = self._scores.metric_values
        values = self._evaluate(self._state.feeds.validation, self._limit, {}, lambda: False)
        if not keeps_result:
            self._scores.metric_values = found
        return values

    def score(self, feeds: Mapping[str, Feed], *, names_sets: bool, is_whole: bool = True) -> dict[str, Any]:
        """An evaluation of other data, which leaves no result. If it `names_sets`, the keys do that."""
        found = self._scores.metric_values
        try:
            return self._evaluate(feeds, None if is_whole else self._limit, {}, lambda: False, names_sets=names_sets)
        finally:
            self._scores.metric_values = found

    def predict(self, dataset: Any, saving_fn: Callable[[Any, Any], Any]) -> None:
        feed = self._state.feeds.feed(dataset, "val")
        with rng.preserved(self._seed), self._in_eval_mode():
            self.validation.predict(feed, saving_fn)

    @contextlib.contextmanager
    def inferring(self, mode: Mode, *, counts: bool = False) -> Iterator[None]:
        """Set what hooks see as `mode` and `evaluation_counts`, and compute as the run does."""
        scores = self._scores
        found = scores.mode, scores.evaluation_counts
        scores.mode, scores.evaluation_counts = mode, counts
        waits = False  # For the epoch's end, whose hooks may read what the validation batches have left.
        try:
            with self._state.modules.computing():
                yield
            waits = counts and self._state.progress.epoch_is_read
        finally:
            if not waits:
                self.validation.put_back(keeps_notes=not counts)
            scores.mode, scores.evaluation_counts = found

    def _evaluate(
        self,
        feeds: Mapping[str, Feed],
        limit: int | None,
        extra: Mapping[str, Any],
        should_stop: Callable[[], bool],
        *,
        names_sets: bool = True,
    ) -> dict[str, Any]:
        """Score `limit` batches of each set. Hooks see `extra` among the metrics too, and may add some."""
        invoke = self._hooks.invoke
        values = {}
        self._scores.eval_sets = tuple(feeds)
        with rng.preserved(self._seed), self.logging_apart("val", is_kept=self._scores.evaluation_counts):
            with self._in_eval_mode():
                invoke("before_val")
                for name, feed in feeds.items():
                    invoke("before_val_epoch")
                    scores = self.validation.score(name, feed, limit, should_stop)
                    values.update(
                        {f"{name}/{key}" if name and names_sets else key: value for key, value in scores.items()}
                    )
                    invoke("after_val_epoch")
            self._scores.metric_values = {**values, **extra}
            invoke("after_val")
        return {key: value for key, value in self._scores.metric_values.items() if key not in extra}

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """On all ranks, with the buffers of rank 0."""
        batch = self._state.batch.data_batch
        self._state.widen_trained()  # A checkpoint may have widened some weights.
        self._state.modules.share_buffers()
        try:
            with self._sums.aligned(), self.with_scored_weights():
                yield
        finally:
            self._state.batch.data_batch = batch
            self._scores.eval_outputs = {}

    @contextlib.contextmanager
    def with_scored_weights(self) -> Iterator[None]:
        """The modules are in eval mode, with the scored weights and without gradients. No rank waits for another."""
        state = self._state
        roots = [self._sums.model, *state.modules.beside_model.values()]
        modes = [(module, module.training) for root in roots for module in root.modules()]
        with contextlib.ExitStack() as stack:
            stack.callback(restore_modes, modes)
            if not state.scored.are_in_place:
                state.modules.reshard()
                stack.enter_context(state.scored.in_place())
                stack.enter_context(self._sums.evaluating())
            for root in roots:
                root.eval()
            with torch.no_grad():
                yield
