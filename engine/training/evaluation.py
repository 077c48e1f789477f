"""Evaluates and predicts, and leaves training as it found it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import rng
from ..data.feed import Feeds
from ..distributed.parallel import Parallel
from ..distributed.seams import seams_at
from ..hooks.watcher import TRAIN_LOSS
from ..optim.scored import ScoredWeights
from ..reporting.log_buffer import LogBuffer
from .attributes import Batch, Mode, Scores
from .hook_runner import HookRunner
from .precision import Precision
from .validation import AbandonedError, Validation


@dataclass
class Evaluator:
    """Owns the scores: it alone sets `mode` and `metric_values`."""

    scores: Scores
    batch: Batch
    validation: Validation
    feeds: Feeds
    hooks: HookRunner
    parallel: Parallel
    scored: ScoredWeights
    precision: Precision
    log_buffer: LogBuffer
    seed: int
    loss: Any  # The config's.

    def __post_init__(self) -> None:
        self.log_buffer.add_reader(TRAIN_LOSS)

    # The run's own

    def evaluate_for_run(self, should_stop: Callable[[], bool]) -> bool:
        """An evaluation that hooks act on. If `should_stop` says so, it is left unfinished and this returns False."""
        try:
            extra = self._train_loss()
            with self.inferring("eval", counts=True):
                self._evaluate(extra, should_stop)
        except AbandonedError:
            return False
        return True

    def with_trained_weights(self, look: Callable[[], bool]) -> bool:
        """Inside an evaluation, call `look` with the model as it would be once that is over."""
        self.parallel.show_shards()
        with self.scored.set_aside():
            return look()

    def score_epoch(self) -> None:
        """Without validation data, the hooks that watch a metric look at the training loss."""
        if not self.feeds.has_validation:
            self.scores.metric_values = self._train_loss()

    def final_metrics(self) -> dict[str, Any]:
        left_out = TRAIN_LOSS if self.feeds.has_validation else None
        return {key: value for key, value in self.scores.metric_values.items() if key != left_out}

    def _train_loss(self) -> dict[str, Any]:
        means = self.log_buffer.read(TRAIN_LOSS)
        trained = [means[key] for key in self.hooks.loss_keys() if key in means]
        losses = trained or [value for key, value in means.items() if "loss" in key]
        return {TRAIN_LOSS: sum(losses)} if losses else {}

    def state_dict(self) -> dict[str, Any]:
        return self.scores.metric_values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores.metric_values = state

    # Direct calls, inside `inferring`

    def evaluate(self, *, keeps_result: bool) -> dict[str, Any]:
        """Unless `keeps_result`, `metric_values` is the run's again afterwards."""
        found, values = self.scores.metric_values, self._evaluate({}, lambda: False)
        if not keeps_result:
            self.scores.metric_values = found
        return values

    def predict(self, dataset: Any, saving_fn: Callable[[Any, Any], Any]) -> None:
        feed = self.feeds.feed(dataset, "val")
        with self._own_streams(), self._in_eval_mode():
            self.validation.predict(feed, saving_fn)

    @contextlib.contextmanager
    def inferring(self, mode: Mode, *, counts: bool = False) -> Iterator[None]:
        scores = self.scores
        found = scores.mode, scores.evaluation_counts
        scores.mode, scores.evaluation_counts = mode, counts
        try:
            with self.precision.kernels():
                yield
        finally:
            scores.mode, scores.evaluation_counts = found

    def _evaluate(self, extra: Mapping[str, Any], should_stop: Callable[[], bool]) -> dict[str, Any]:
        """Score each validation set. Hooks see `extra` among the metrics too."""
        feeds, invoke, values = self.feeds.validation, self.hooks.invoke, {}
        with self._own_streams():
            with self._in_eval_mode():
                invoke("before_val")
                for name, feed in feeds.items():
                    invoke("before_val_epoch")
                    scores = self.validation.score(feed, should_stop)
                    values.update({f"{name}/{key}" if name else key: value for key, value in scores.items()})
                    invoke("after_val_epoch")
            self.scores.metric_values = {**values, **extra}
            invoke("after_val")
        return values

    def _own_streams(self) -> contextlib.AbstractContextManager[None]:
        return rng.preserved(rng.derive(self.seed, "evaluation"))

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        batch = self.batch.data_batch
        self.parallel.share_buffers()
        try:
            with seams_at(self.parallel.seams), self.with_scored_weights():
                yield
        finally:
            self.batch.data_batch, self.scores.eval_outputs = batch, {}

    @contextlib.contextmanager
    def with_scored_weights(self) -> Iterator[None]:
        """In eval mode, and without gradients. No rank waits for another."""
        model, is_outermost = self.parallel.model, not self.scored.are_in_place
        roots = [model, self.loss] if isinstance(self.loss, torch.nn.Module) else [model]
        modes = [(module, module.training) for root in roots for module in root.modules()]
        with contextlib.ExitStack() as stack:
            stack.callback(_restore_modes, modes)
            if is_outermost:
                self.parallel.show_shards()
                stack.enter_context(self.scored.in_place())
                self.parallel.before_evaluation()
                stack.callback(self.parallel.after_evaluation)
            for root in roots:
                root.eval()
            with torch.no_grad():
                yield


def _restore_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    for module, training in modes:  # Outermost first, and `train` may be the user's own.
        if module.training != training:
            module.train(training)
