"""The trainer's loads: where a run starts, and restoring its state in stages."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import rng
from ..checkpoint import start
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.format.encoding import encode
from ..checkpoint.history.catalog import CheckpointRef
from ..checkpoint.history.request import SaveRequest
from ..checkpoint.loading import LoadedCheckpoint, read_named
from ..checkpoint.processor import CheckpointProcessor
from ..checkpoint.snapshot import Snapshot
from ..config.loading import LoadedConfig
from ..errors import CheckpointError, ConfigError, DamagedCheckpointError, first_few
from ..hooks import LoadCheckpointHook
from ..reporting.records import METRICS
from ..storage.location import Location
from .hook_runner import HookRunner, implements, is_built_in
from .requests import Requests
from .saving import Saver
from .state import TrainState

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

Name = str | os.PathLike[str]

_ADVICE = (
    "Use resume (--resume) to continue that run, fresh (--fresh) to start anew and move them to superseded/, "
    "or another work_dir."
)
_SPOILED = {
    "replaced": "Another checkpoint's weights were loaded into this unfinished run",
    "torn": "The last train() stopped in the middle of an iteration",
}


@dataclass
class StartOptions:
    """The arguments of `train()`."""

    checkpoint: Name | None = None
    load_all_state: bool = True
    strict: bool | None = None
    resume: bool | None = None
    fresh: bool = False


class Checkpoints:
    """`memory` says what the trainer holds: nothing "new", a "paused" run, or one that is "replaced" or "torn"."""

    saver: Saver

    def __init__(
        self,
        trainer: EpochBasedTrainer,
        config: LoadedConfig,
        state: TrainState,
        hooks: HookRunner,
        requests: Requests,
        processor: CheckpointProcessor,
    ) -> None:
        self._trainer, self._config, self._state = trainer, config, state
        self._hooks, self._requests = hooks, requests
        self.processor = processor
        self.memory = "new"
        self.rng = rng.capture()  # The run's own streams, whatever other code draws between calls.
        self._options: StartOptions | None = None  # Set while `before_run` is under way.
        self.is_in_run = False  # From `before_run` to the last save.
        self._has_weights = False
        self._read: LoadedCheckpoint | None = None  # Read already, for the `load` that follows.
        self._restoring: Snapshot | None = None
        self._needs_replay = self._may_supersede = self._serves_again = False
        self._loaded_by_hand: tuple[CheckpointRef | None, dict[str, Any]] | None = None
        self._blank: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._run: start.Run | None = None  # On rank 0.
        self.run_id: str | None = None
        self._history: bytes | None = None
        self._best_series: str | None = None

    @contextlib.contextmanager
    def opened(self, *, mirrored: bool = True) -> Iterator[Saver]:
        """Hold the run's folders."""
        trainer, settings = self._trainer, self._config.settings.train.checkpoint
        mirror = settings.mirror if mirrored else None
        store = Checkpointer(
            Location.parse(trainer.work_dir).local,
            self._state,
            trainer.world,
            self.processor,
            settings.async_save,
            mirror,
        )
        store.open(save_dir for hook in trainer.hooks if isinstance(save_dir := getattr(hook, "save_dir", None), str))
        self.saver = Saver(trainer, self._state, self._hooks, store, self._config.stored)
        try:
            yield self.saver
        finally:
            self.is_in_run = False
            try:
                store.close(wait=not trainer.interrupts.is_forced)
            finally:
                trainer.records.close()
                if trainer.world.is_main and store.history.is_started:
                    self._run = store.history.run_id, store.history.serial, store.history.origin

    def start_run(self, options: StartOptions) -> None:
        """Call `before_run`, in which the load hook restores weights and counters, and then restore the rest."""
        trainer = self._trainer
        if options.fresh and options.resume:
            raise ConfigError("resume and fresh contradict each other. Choose one.")
        self._options, self._best_series, self._history = options, None, None
        self.is_in_run = True
        self._requests.begin_run()
        rng.restore(self.rng)
        trainer.records.hold()
        trainer.logger.info(f"Hooks, by stage and priority:\n{self._hooks.describe()}")
        if self.memory == "new":
            trainer.metric_values = {}  # A baseline that the user took is not the run's result.
        try:
            with self._state.modes.starting(is_first=self.memory == "new"):
                self._hooks.invoke("before_run")
        finally:
            self._options = self._read = None
        self._note_blank(with_hooks=True)
        snapshot, self._restoring = self._restoring, None
        if snapshot is not None:
            self._restore_rest(snapshot)
        if resting := self._state.modes.in_eval_mode():
            trainer.logger.info(f"{len(resting)} modules start in eval mode: {first_few(resting, 2)}.")
        if any(getattr(hook, "trainable_only", False) for hook in trainer.hooks):
            self.saver.watch_base()
        encode(self._state.state_dict())  # State that can't be saved is better found now.
        store = self.saver.store
        trainer.world.on_main(lambda: trainer.records.open(store.work_dir, self._config.stored, self._history))

    def _note_blank(self, *, with_hooks: bool) -> None:
        """Remember the state before any training, for a later start from zero on the same trainer."""
        if self._blank is None and self.memory == "new":
            self._blank = self._state.blank(with_hooks=with_hooks), self.rng

    def _restore_rest(self, snapshot: Snapshot) -> None:
        trainer, served = self._trainer, self._serves_again
        if snapshot.model and any(implements(hook, "before_run") and not is_built_in(hook) for hook in trainer.hooks):
            self.processor.restore_weights(self._state, snapshot)  # A hook may have initialised them again.
        for remark in self.processor.restore_state(self._state, snapshot):
            trainer.logger.warning(remark)
        if self._state.in_epoch and self._needs_replay and self._hooks.calls["before_train_epoch"]:
            for name, optimizer in trainer.optimizers.items():
                del optimizer.param_groups[self._state.groups_at_epoch_start.get(name, len(optimizer.param_groups)) :]
            trainer.replaying = True
            try:
                self._hooks.invoke("before_train_epoch")
            finally:
                trainer.replaying = False
            if snapshot.model:
                self.processor.restore_weights(self._state, snapshot)
            self.processor.restore_state(self._state, snapshot)
        self._needs_replay = False
        if not served:
            self._requests.served = []

    def begin(self, hook: LoadCheckpointHook) -> None:
        """Decide where the run starts: a named checkpoint, memory, the folder's furthest, `load_from` or scratch."""
        options, store, trainer = self._options, self.saver.store, self._trainer
        assert options is not None
        if options.checkpoint is None and hook.checkpoint_file is not None and self.memory == "new":
            options.checkpoint, options.load_all_state = hook.checkpoint_file, hook.load_all_state
        strict = hook.strict if options.strict is None else options.strict
        resumes = not options.fresh and (
            self._config.settings.train.resume if options.resume is None else options.resume
        )
        self._may_supersede, self._serves_again = options.fresh or resumes, False
        if options.checkpoint is not None:
            name = self._location(options.checkpoint)
            if not (resumes and start.was_started_from(store, name, options.load_all_state)):
                hook.load_checkpoint(options.checkpoint, trainer, options.load_all_state, strict)
                return
            trainer.logger.info(f"This run was started from {name} and has gone on since, so it continues from there.")
        elif (
            self.memory != "new"
            and not options.fresh
            and not options.resume
            and not (resumes and self.memory == "torn")
        ):
            self._go_on_from_memory()
            return
        if resumes and (loaded := start.read_furthest(store)):
            self._read = loaded
            hook.load_checkpoint(str(loaded.location), trainer, True, strict)
        elif self.memory != "new" and not options.fresh:
            self._go_on_from_memory()
        elif (base := self._config.settings.train.load_from) and not (self._has_weights and self.memory == "new"):
            hook.load_checkpoint(base, trainer, False, strict)
        else:
            self._enter(None, None)
            trainer.logger.info(
                "Starting from the weights in memory."
                if self._has_weights or self.memory != "new"
                else "Starting from scratch."
            )

    def _go_on_from_memory(self) -> None:
        trainer, store = self._trainer, self.saver.store
        if self.memory in _SPOILED and not (self.memory == "replaced" and trainer.is_finished):
            raise CheckpointError(
                f"{_SPOILED[self.memory]}, so it can't go on from memory. "
                "Call train(resume=True) to go on from its last checkpoint, or build a new trainer."
            )
        if self._loaded_by_hand is not None:
            self._enter(*self._loaded_by_hand)
        else:
            start.keep_going(store, self._run, _ADVICE)
        rng.restore(self.rng)
        self._restoring = Snapshot({}, self._state.copy_of_loop_state())
        trainer.logger.info(f"Continuing from memory at epoch {trainer.epoch + 1}, after iteration {trainer.iter}.")

    def _enter(self, stored: CheckpointRef | None, origin: dict[str, Any] | None, *, resumed: bool = False) -> None:
        """Take the folder for a run that starts at `stored`, or at zero."""
        trainer, store = self._trainer, self.saver.store
        resumed = resumed or self._loaded_by_hand is not None
        own_run = self._run if self.memory == "new" and not resumed else None
        in_place = start.begin(store, stored, origin, supersede=self._may_supersede, own_run=own_run, advice=_ADVICE)
        self._serves_again, self._loaded_by_hand = in_place, None
        if not resumed and self.memory != "new" and self._blank is not None:
            self._state.load_state_dict(self._blank[0])
            rng.restore(self._blank[1])
            if trainer.evaluation_weights:
                trainer.evaluation_weights.clear()
        if trainer.world.is_main:
            self.run_id = store.history.run_id
            if store.history.supersedes:
                store.folders.set_records_aside(keep_copy=in_place)
                if not store.history.listing.stored and not store.history.listing.broken:
                    store.folders.supersede([])  # Without checkpoints, the old run could not come back anyway.
            store.folders.note_start(stored.summary.iter if stored else None)
            if stored is not None and not in_place:
                with contextlib.suppress(FileNotFoundError, CheckpointError):
                    self._history = (start.root_of(stored) / METRICS).read()

    def load(self, filename: Name, load_all_state: bool, strict: bool | None) -> dict[str, Any]:
        """Outside `before_run`, everything is restored at once."""
        trainer, name = self._trainer, self._location(filename)
        loaded, self._read = self._read, None
        is_named = loaded is None or str(loaded.location) != str(name)
        if loaded is None or is_named:
            loaded = read_named(name, self.processor, load_all_state, trainer.world)
        loaded.fit_to(trainer.model)
        snapshot = loaded.snapshot
        for warning in snapshot.meta.get("warnings", ()):
            trainer.logger.warning(warning)
        if load_all_state and snapshot.trainer_state is None:
            raise CheckpointError(
                f"{loaded.location} has weights alone, and no trainer state with a manifest to resume from. "
                "To start a new run from these weights, pass load_all_state=False (--weights-only)."
            )
        purpose = "resume" if load_all_state else "finetune" if trainer.mode == "train" else "evaluate"
        if snapshot.meta.get("base") and not self._has_weights:
            self._load_base(snapshot)
        self.processor.check_weights(self._state, snapshot, str(loaded.location), purpose, strict)
        origin = start.origin_of(name, loaded, load_all_state) if is_named else None
        if self._options is not None:
            self._enter(loaded.stored if load_all_state else None, origin, resumed=load_all_state)
        elif load_all_state:
            self._note_blank(with_hooks=False)  # A hook may not have its state before `before_run`.
        if trainer.mode != "train" or self._options is None:
            self.memory = "paused" if load_all_state else "new" if self.memory == "new" else "replaced"
        self.processor.restore_weights(self._state, snapshot)
        self._has_weights = True
        if snapshot.trainer_state is None:
            trainer.logger.info(
                f"{'Loaded' if self._options is None else 'Starting from'} the weights of {loaded.describe()}."
            )
            return snapshot.meta
        self._state.load_counters(snapshot.trainer_state)
        trainer.logger.info(
            f"Resuming from {loaded.describe()} at epoch {trainer.epoch + 1}, after iteration {trainer.iter}."
        )
        self._needs_replay = True
        if self._options is not None:
            self._restoring = snapshot
        else:
            for remark in self.processor.restore_state(self._state, snapshot):
                trainer.logger.warning(remark)
            self.rng, self._loaded_by_hand = rng.capture(), (loaded.stored, origin or {})
        return snapshot.meta

    def _location(self, name: Name) -> Location:
        """A URL in the mirror's bucket, or on its host, is reached with the mirror's options."""
        mirror = self._config.settings.train.checkpoint.mirror
        if name == "":
            raise CheckpointError("The checkpoint's name is empty. For the current folder, write a dot.")
        if mirror is not None and os.fspath(name).split("/")[:3] == mirror.url.split("/")[:3]:
            return Location.parse(name, mirror.storage_options)
        return Location.parse(name)

    def _load_base(self, partial: Snapshot) -> None:
        """A `trainable_only` checkpoint needs the weights that its run was started from."""
        origin = partial.meta.get("origin")
        started_from = origin["names"][-1] if origin and not origin["load_all_state"] else None
        if base := self._config.settings.train.load_from or started_from:
            loaded = read_named(self._location(base), self.processor, False, self._trainer.world)
            loaded.fit_to(self._trainer.model)
            self.processor.check_weights(self._state, loaded.snapshot, str(loaded.location), "finetune", None)
            self.processor.restore_weights(self._state, loaded.snapshot)

    def load_for_inference(self, name: Name | None, strict: bool | None) -> None:
        """Load `name`. Without one, a trainer that has no weights yet takes those that its config names."""
        hook = self._trainer.get_hook(LoadCheckpointHook)[0]
        if self.is_in_run:
            if name is not None:
                raise CheckpointError(
                    "Loading a checkpoint now would replace the weights that are being trained. "
                    "Use another trainer for it, or do it in after_run."
                )
            return
        if name is None and self.memory == "new" and not self._has_weights:
            name = hook.checkpoint_file or self._config.settings.train.load_from
        if name is not None:
            hook.load_checkpoint(name, self._trainer, False, hook.strict if strict is None else strict)

    def restore_at_end(self, series: str) -> None:
        """Load the best weights of `series` once the last save is durable. The first to ask wins."""
        self._best_series = self._best_series or series

    def restore_best(self) -> None:
        series, store, self.is_in_run = self._best_series, self.saver.store, False
        if series is None:
            return
        best = self._trainer.world.on_main(lambda: (found := store.history.best_of(series)) and found.prefix.path)
        try:
            if not best:
                raise DamagedCheckpointError("There is no best checkpoint.")
            self._trainer.get_hook(LoadCheckpointHook)[0].load_checkpoint(best, self._trainer, False, True)
        except DamagedCheckpointError as error:
            self._trainer.logger.warning(f"{error} The best is not restored, and the last weights stay.")

    def save_now(self, name: str) -> str:
        """Save outside the loop. Weights that are not the run's own are saved without its state."""
        trainer = self._trainer
        request = SaveRequest(name=name, save_trainer_state=self.memory in ("new", "paused"))
        with self.opened(mirrored=self.memory != "new") as saver, rng.preserved():
            rng.restore(self.rng)
            start.keep_going(saver.store, self._run, None)
            saver.save([request])
            saved = saver.finish(finished=True)
            saver.store.upload_rest()
        return trainer.world.broadcast(saved)[0]
