"""The trainer's saves: the one point at which the loop takes them, and the end of a run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from .. import rng
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.format.manifest import MODEL_SUFFIX
from ..checkpoint.history.request import SaveRequest
from ..checkpoint.history.run_history import SavePoint
from ..config.secrets import storable
from ..wrappers import local
from .counters import COUNTERS
from .hook_runner import HookRunner
from .state import TrainState

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


class Saver:
    def __init__(
        self,
        trainer: EpochBasedTrainer,
        state: TrainState,
        hooks: HookRunner,
        store: Checkpointer,
        config: dict[str, Any],
    ) -> None:
        self._trainer, self._state, self._hooks, self._config = trainer, state, hooks, config
        self.store = store
        self.last_resumable = 0.0  # When the last save that can be resumed began, by `time.monotonic`.
        self._updates_at_start: int | None = None
        store.before_commit = trainer.records.sync

    @property
    def is_saving(self) -> bool:
        return self.store.job is not None

    @property
    def cost(self) -> float:
        """Seconds that the last save took from training."""
        return self.store.cost

    def watch_base(self) -> None:
        self._state.base.note_contents()
        self._updates_at_start = self._trainer.updates

    def save(self, requests: list[SaveRequest], unless_saved: Sequence[SaveRequest] = ()) -> list[Path]:
        trainer, started = self._trainer, time.perf_counter()
        trainer.log_buffer.flush()  # A loss that is not finite stops the run here.
        if self._updates_at_start is not None and trainer.updates > self._updates_at_start:
            self._state.base.find_changed()
            self._updates_at_start = None
        counters = {name: getattr(trainer, name) for name in COUNTERS}
        metrics = storable(trainer.metric_values, {})
        point = SavePoint(**counters, metrics=metrics, config=self._config, between_epochs=not self._state.in_epoch)
        self._state.serving = [*requests, *unless_saved]
        try:
            saved = self.store.save(requests, point, unless_saved=unless_saved, stable_tensors=self.stable_tensors)
        finally:
            self._state.serving = []
        if saved and any(request.save_trainer_state for request in requests):
            self.last_resumable = time.monotonic()
        trainer.stopwatch.checkpoint += time.perf_counter() - started
        return saved

    def stable_tensors(self) -> set[int]:
        """The tensors that only an optimizer's step changes. Buffers change in the forward pass."""
        trainer = self._trainer
        embeddings = (
            module for module in trainer.model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        )
        renormed = {local(module.weight).data_ptr() for module in embeddings if module.max_norm is not None}
        tensors = [
            *trainer.model.parameters(),
            *trainer.optimization.step_tensors(),
            *(trainer.evaluation_weights or {}).values(),
        ]
        return {local(tensor).data_ptr() for tensor in tensors} - renormed

    def wait_for_copy(self) -> None:
        if self.store.job is not None and self.store.job.copy is not None:
            started = time.perf_counter()
            self.store.wait_for_copy()
            self._trainer.stopwatch.checkpoint += (waited := time.perf_counter() - started)
            self.store.cost += waited

    def announce(self) -> list[str]:
        """Call `after_save` for what has become durable."""
        paths = [file_of(prefix) for prefix in self.store.poll()]
        if paths and self._hooks.calls["after_save"]:
            with rng.preserved():  # When this happens depends on the disk.
                for path in paths:
                    self._hooks.invoke("after_save", path)
        return paths

    def finish(self, *, finished: bool) -> list[str]:
        started = time.perf_counter()
        self.store.finish(finished=finished, has_trained=self._trainer.stopwatch.iterations > 0)
        self._trainer.stopwatch.checkpoint += time.perf_counter() - started
        return self.announce()

    def outcome(self) -> tuple[float | None, str | None, str | None]:
        """The best score, the best checkpoint and the last one."""

        def on_main() -> tuple[float | None, str | None, str | None]:
            history = self.store.history
            best, last = history.best, max(history.entries, key=lambda entry: entry.progress, default=None)
            best_file, last_file = (file_of(entry.prefix.local) if entry else None for entry in (best, last))
            return best.policy.score if best else None, best_file, last_file

        return self._trainer.world.on_main(on_main)


def file_of(prefix: Path) -> str:
    """The model file, which both names the checkpoint and opens with `torch.load`; else the prefix."""
    return f"{prefix}{MODEL_SUFFIX}" if Path(f"{prefix}{MODEL_SUFFIX}").exists() else str(prefix)
