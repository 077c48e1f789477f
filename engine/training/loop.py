"""Serves the hooks' requests where a window closes: the evaluation, then the saves, then the stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .. import rng
from ..checkpoint.format.encoding import decode, encode
from ..checkpoint.format.shards import owned
from ..checkpoint.history.request import SaveRequest
from ..checkpoint.history.retention import RECOVERY
from ..errors import EngineError
from ..hooks import CheckpointHook
from ..hooks.hook import STAGES
from ..hooks.optimizer import loss_keys_of
from ..hooks.watcher import TRAIN_LOSS
from ..run.result import TrainResult
from . import interrupts
from .evaluation import AbandonedError
from .hook_runner import HookRunner, implements
from .requests import Requests
from .state import TrainState

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

_DURING_EVALUATION = [stage for stage in STAGES if "_val" in stage and stage != "after_val"]


class Loop:
    def __init__(
        self,
        trainer: EpochBasedTrainer,
        state: TrainState,
        requests: Requests,
        hooks: HookRunner,
        evaluate: Callable[[Mapping[str, Any]], None],
    ) -> None:
        self._trainer, self._state, self._requests = trainer, state, requests
        self._hooks, self._run_evaluation = hooks, evaluate
        self._is_alone = trainer.world.size == 1
        self._has_saved_and_stopped = False

    def at_boundary(self) -> bool:
        """Returns whether the run is over."""
        trainer, requests, saver = self._trainer, self._requests, self._trainer.checkpoints.saver
        if self._is_alone:
            requests.interrupt = trainer.interrupts.pending()
            is_asked = requests.evaluation or requests.saves or requests.served or requests.interrupt
            if not (is_asked or saver.store.has_finished_save or trainer.stop_reason):
                return False
        else:
            requests.collect()
            self._collect_the_rest()
        if requests.evaluation:
            if not self._evaluate():
                saver.save([], unless_saved=[self._recovery()])
                self._stop()
            self._collect_the_rest()
        if self._state.epoch_is_read:
            return False
        is_finished = trainer.is_finished
        if self._is_alone:
            requests.interrupt = trainer.interrupts.pending()
        if is_finished and requests.interrupt == interrupts.OUT_OF_TIME:
            requests.interrupt = None
        if requests.saves or requests.served or requests.interrupt or is_finished:
            due, requests.saves = requests.saves, []
            wanted, requests.served = requests.served, []
            wanted += requests.at_end.values() if is_finished and not self._is_past_limit() else []
            saver.save(due, unless_saved=wanted + ([self._recovery()] if requests.interrupt else []))
        if requests.interrupt:
            self._stop()
        if saver.store.has_finished_save:
            saver.announce()
        if not self._is_alone and not is_finished:
            requests.post(trainer.interrupts.pending())
        return trainer.is_finished

    def _is_past_limit(self) -> bool:
        """As when a script trains in two phases, and is resumed in the second."""
        trainer = self._trainer
        return trainer.max_epochs is not None and (trainer.epoch, trainer.inner_iter) > (trainer.max_epochs, 0)

    def _collect_the_rest(self) -> None:
        """At the end of a run, no later window will bring what one rank has asked for."""
        if not self._is_alone and self._trainer.is_finished:
            self._requests.post(self._trainer.interrupts.pending())
            self._requests.collect()

    def _evaluate(self) -> bool:
        """False if a signal came. Then nothing of the evaluation remains, and the resume does it again."""
        trainer, requests, started = self._trainer, self._requests, perf_counter()
        if requests.interrupt:
            return False
        involved = [
            hook
            for hook in self._hooks.stateful().values()
            if any(implements(hook, stage) for stage in _DURING_EVALUATION)
        ]
        holders: list[Any] = [trainer.log_buffer, *involved]
        found = [(each, decode(encode(each.state_dict()), owned)) for each in holders]
        requests.evaluation = False
        try:
            self._run_evaluation(self._train_loss())
        except AbandonedError:
            for each, state in found:
                each.load_state_dict(state)
            requests.evaluation = True
            requests.interrupt = next(filter(None, trainer.world.gather(trainer.interrupts.pending())))
            return False
        finally:
            trainer.stopwatch.evaluation += perf_counter() - started
        return True

    def begin_epoch(self) -> None:
        self._state.in_epoch = True
        self._state.groups_at_epoch_start = {
            name: len(each.param_groups) for name, each in self._trainer.optimizers.items()
        }
        if self._hooks.calls["before_train_epoch"]:
            self._trainer.checkpoints.saver.wait_for_copy()  # This is where hooks prune, reset or unfreeze weights.
            self._hooks.invoke("before_train_epoch")

    def score_epoch(self) -> None:
        """Without validation data, the hooks that watch a metric look at the training loss."""
        if not self._trainer.has_validation:
            self._trainer.metric_values = self._train_loss()

    def _train_loss(self) -> dict[str, Any]:
        means = self._trainer.log_buffer.read(TRAIN_LOSS)
        trained = [means[key] for key in loss_keys_of(self._trainer) if key in means]
        losses = trained or [value for key, value in means.items() if "loss" in key]
        return {TRAIN_LOSS: sum(losses)} if losses else {}

    def _recovery(self) -> SaveRequest:
        """It goes where the periodic checkpoints go, and is as small."""
        for hook in self._trainer.get_hook(CheckpointHook):
            return SaveRequest(series=RECOVERY, save_dir=hook.save_dir, trainable_only=hook.trainable_only)
        return SaveRequest(series=RECOVERY)

    def _stop(self) -> None:
        trainer, status = self._trainer, self._requests.interrupt
        assert status is not None
        trainer.checkpoints.saver.finish(finished=False)
        self._has_saved_and_stopped = True
        trainer.logger.warning(
            f"Stopped by {interrupts.describe(status)} after iteration {trainer.iter}. A resume goes on from there."
        )
        trainer.checkpoints.saver.store.upload_rest()
        raise interrupts.as_exception(status)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Around the loop: notes whether a later `train()` can go on from memory."""
        checkpoints = self._trainer.checkpoints
        is_idle = checkpoints.memory == "replaced" and self._trainer.is_finished
        checkpoints.memory, self._has_saved_and_stopped = "torn", False
        try:
            yield
            self._trainer.log_buffer.flush()
            self._has_saved_and_stopped = True
        finally:
            if self._has_saved_and_stopped:
                checkpoints.memory, checkpoints.rng = "replaced" if is_idle else "paused", rng.capture()

    def conclude(self) -> TrainResult:
        trainer = self._trainer
        self._collect_the_rest()
        if late := self._requests.saves:  # From `after_run`. After `restore_best`, the state is not these weights'.
            self._requests.saves, is_own = [], trainer.checkpoints.memory == "paused"
            trainer.checkpoints.saver.save(
                [replace(each, save_trainer_state=each.save_trainer_state and is_own) for each in late]
            )
            trainer.checkpoints.saver.finish(finished=True)
        metrics = {
            key: value
            for key, value in trainer.metric_values.items()
            if key != TRAIN_LOSS or not trainer.has_validation
        }
        result = TrainResult(metrics, *trainer.checkpoints.saver.outcome(), stop_reason=trainer.stop_reason or "")
        best = f" The best is {result.best_checkpoint}." if result.best_checkpoint else ""
        trainer.logger.info(f"Finished after {trainer.iter} iterations ({result.stop_reason}).{best}")
        if self._requests.stop and not self._requests.stop["by"]:
            self._requests.stop = None
        trainer.checkpoints.saver.store.upload_rest()
        # A signal that came during the last save still ends the script.
        if (status := trainer.interrupts.pending()) not in (None, interrupts.OUT_OF_TIME):
            raise interrupts.as_exception(status)
        return result

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        trainer = self._trainer
        try:
            yield
        except BaseException as error:
            earlier = trainer.world.first_failure(error) if isinstance(error, Exception) else None
            for method, _ in self._hooks.calls["on_exception"]:
                try:
                    method(trainer, error)
                except Exception:
                    trainer.logger.exception("A hook's on_exception failed too.")
            if isinstance(error, Exception):
                trainer.records.note_failure(earlier or error)
            if earlier and not isinstance(error, EngineError):
                raise EngineError(earlier) from None
            raise
