"""The trainer's checkpoint machinery, for hand-written loops."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from ..distributed.world import World
from ..errors import CheckpointError, ConfigError
from ..logs import make_logger
from ..storage.location import Location
from . import start
from .checkpointer import Checkpointer
from .format.manifest import ALL
from .history.catalog import CheckpointRef
from .history.request import SaveRequest, check_keep
from .history.run_history import SavePoint
from .loading import LoadedCheckpoint, read_named
from .processor import CheckpointProcessor
from .state.named_objects import NamedObjects

_ADVICE = "Call resume() to continue that run, or pass fresh=True to start anew and move them to superseded/."
# The managers that hold a folder without a `with`. Nothing else says when they are done with it.
_unclosed: weakref.WeakValueDictionary[Path, CheckpointManager] = weakref.WeakValueDictionary()


class CheckpointManager:
    """Saves named objects that have `state_dict`, with the RNG. The first module is the bare `.pth`.

    ::

        with CheckpointManager("runs/a", keep_recent=3, interval=100, model=model, optimizer=optimizer) as manager:
            for iteration in range(manager.resume() + 1, 1001):
                ...
                manager.step(iteration)

    Pass `objects={...}` for names that clash with the arguments. On several ranks, call it on all of them.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep_recent: int | None = None,
        interval: int = 1,
        *,
        objects: Mapping[str, Any] | None = None,
        keep_best: int = 1,
        rule: Literal["min", "max"] = "max",
        fresh: bool = False,
        async_save: bool = True,
        processor: CheckpointProcessor | None = None,
        **named: Any,
    ) -> None:
        self._keep_recent = ALL if keep_recent is None else keep_recent
        check_keep(self._keep_recent, "keep_recent")
        check_keep(keep_best, "keep_best")
        if not isinstance(interval, int) or interval < 1:
            raise ConfigError(f"interval must be a whole number of 1 or more, found {interval!r}.")
        if rule not in ("min", "max") or not isinstance(async_save, bool):
            raise ConfigError(
                f"rule must be min or max, and async_save True or False. Found {rule!r} and {async_save!r}."
            )
        if "://" in os.fspath(directory):
            raise ConfigError("A CheckpointManager saves to a local folder, not to a URL.")
        self.directory = Location.parse(directory).local
        self._interval, self._keep_best, self._rule, self._fresh, self._async_save = (
            interval,
            keep_best,
            rule,
            fresh,
            async_save,
        )
        self._processor = processor or CheckpointProcessor()
        self._world = World.current()
        self._objects = NamedObjects({**(objects or {}), **named}, self._world, make_logger(self._world.is_main))
        self._store: Checkpointer | None = None
        self._is_scoped = self._has_begun = False
        self._stepped: int | None = None
        self._run: start.Run | None = None
        self._loaded: tuple[CheckpointRef | None, dict[str, Any] | None] | None = None

    def resume(self) -> int:
        """Restore the folder's furthest whole checkpoint and return its iteration, or 0 if there never was one."""
        if self._fresh and not self._has_begun:
            return 0
        store = self._opened()
        self.wait()
        self._world.on_main(lambda: store.history.rescan())
        loaded = start.read_furthest(store)
        start.begin(store, loaded.stored if loaded else None, None, supersede=True, advice=_ADVICE)
        self._has_begun, self._loaded = True, None
        if loaded is None:
            return 0
        iteration, state = self._restore(loaded, None), loaded.snapshot.trainer_state or {}
        # A crash may have come between the commits of one step's checkpoints.
        self._objects.serving = state.get("served", [])
        served = [SaveRequest(**fields) for fields in self._objects.serving]
        store.save([], SavePoint(epoch=0, iter=iteration, metrics=loaded.snapshot.meta["metrics"]), unless_saved=served)
        return iteration

    def load(self, checkpoint: str | os.PathLike[str], *, strict: bool | None = None) -> int:
        """Restore any checkpoint, also another trainer's, and return its iteration, or 0 if it has none."""
        for manager in {self, *_unclosed.values()}:
            manager.wait()
        name = Location.parse(checkpoint)
        loaded = read_named(name, self._processor, True, self._world)
        iteration = self._restore(loaded, strict)
        if loaded.snapshot.trainer_state is not None:
            # Saving on from here abandons what came later. Until then, nothing in the folder changes.
            self._loaded = loaded.stored, start.origin_of(name, loaded, True)
        return iteration

    def step(self, iteration: int, metric: Any = None) -> None:
        """Call after each iteration. Saves on every `interval`-th, and whenever `metric` is among the best."""
        if isinstance(iteration, bool) or not hasattr(iteration, "__index__"):
            raise ConfigError(f"step() takes the number of the iteration, found {iteration!r}.")
        is_repeat, self._stepped = self._stepped == iteration, int(iteration)  # A second call may bring the metric.
        self._objects.iteration = int(iteration)
        requests = []
        if iteration % self._interval == 0 and not is_repeat:
            requests.append(SaveRequest(series="checkpoint", unit="checkpoint", keep=self._keep_recent))
        if metric is not None:
            score = self._world.broadcast(float(metric.item() if hasattr(metric, "item") else metric))
            best = {"score": score, "rule": self._rule, "metric_key": "metric", "primary": True}
            requests.append(SaveRequest(series="best", unit="iter", keep=self._keep_best, **best))  # type: ignore[arg-type]
        if requests:
            self._save(requests, {} if metric is None else {"metric": score})
        elif self._store is not None and self._store.has_finished_save:
            self._store.poll()

    def save(self, name: str) -> None:
        """Save now, under a name that is never pruned."""
        self._save([SaveRequest(name=name)], {})

    def wait(self) -> None:
        """Block until every save is durable. A save that failed raises here."""
        if self._store is not None:
            self._store.poll(wait=True)

    def close(self) -> None:
        """Wait, and give up the folder's lock. A later call takes it again."""
        if self._store is not None:
            try:
                self.wait()
                if self._has_begun and self._loaded is None:
                    self._store.finish(finished=True)
            finally:
                self._release()

    def __enter__(self) -> CheckpointManager:
        self._is_scoped = True
        self._opened()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_scoped = False
        if error is None:
            self.close()
        else:
            self._release()

    def _opened(self) -> Checkpointer:
        if self._store is None:
            if (earlier := _unclosed.get(self.directory.resolve())) is not None:
                earlier.close()
            store = Checkpointer(self.directory, self._objects, self._world, self._processor, self._async_save)
            store.open()
            self._store = store
            # Without `with`, a save in flight still commits when the manager is dropped or the process ends.
            self._finalizer = weakref.finalize(self, _close_in_owner, store, os.getpid())
            if not self._is_scoped:
                _unclosed[self.directory.resolve()] = self
            if self._has_begun:
                start.keep_going(store, self._run, None if self._loaded else _ADVICE)
        return self._store

    def _release(self) -> None:
        if self._store is not None:
            self._finalizer()
            if self._world.is_main and self._has_begun:
                self._run = self._store.history.run_id, self._store.history.serial, self._store.history.origin
            self._store = None
            _unclosed.pop(self.directory.resolve(), None)

    def _save(self, requests: list[SaveRequest], metrics: dict[str, Any]) -> None:
        store = self._opened()
        is_named = requests[0].name is not None
        if (self._loaded is not None and not is_named) or not self._has_begun:
            self.wait()
            self._world.on_main(lambda: store.history.rescan())
            if is_named and self._loaded is not None:
                start.keep_going(store, None, None)
            else:
                stored, origin = self._loaded or (None, None)
                start.begin(store, stored, origin, supersede=self._fresh, advice=_ADVICE)
                self._has_begun, self._loaded = True, None
        self._objects.serving = [dataclasses.asdict(request) for request in requests]
        store.save(requests, SavePoint(epoch=0, iter=self._objects.iteration, metrics=metrics))
        store.poll()

    def _restore(self, loaded: LoadedCheckpoint, strict: bool | None) -> int:
        objects, self._stepped = self._objects, None
        loaded.fit_to(objects.model, objects.model_name)
        snapshot = loaded.snapshot
        for warning in snapshot.meta.get("warnings", ()):
            objects.logger.warning(warning)
        if not snapshot.model and any(True for _ in objects.model.parameters()):
            raise CheckpointError(f"{loaded.location} has no weights.")
        if objects.model_name is not None:
            purpose = "evaluate" if snapshot.trainer_state is None else "resume"
            self._processor.check_weights(objects, snapshot, str(loaded.location), purpose, strict)
            self._processor.restore_weights(objects, snapshot)
        for remark in objects.load_state_dict(snapshot.trainer_state or {}):
            objects.logger.warning(remark)
        objects.logger.info(f"Loaded {loaded.describe()}, at iteration {objects.iteration}.")
        return objects.iteration


def _close_in_owner(store: Checkpointer, owner: int) -> None:
    if os.getpid() == owner:  # A forked loader worker has the object too, but not its thread or lock.
        store.close()
