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
from .checkpointer import Checkpointer
from .format.manifest import ALL
from .history.catalog import CheckpointRef
from .history.request import SaveRequest, check_keep
from .history.run_history import Origin, SavePoint
from .loading import LoadedCheckpoint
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
        self._interval, self._keep_best, self._rule, self._fresh = interval, keep_best, rule, fresh
        self._world = World.current()
        self._logger = make_logger(self._world.is_main)
        self._objects = NamedObjects({**(objects or {}), **named}, self._world, self._logger)
        self._position = self._objects.position
        self._checkpointer = Checkpointer(
            self._objects, self._world, self._logger, processor or CheckpointProcessor(), async_save
        )
        self._is_scoped = self._has_begun = False
        self._stepped: int | None = None
        # What `load` has restored. The run goes on from there at its next save.
        self._loaded: tuple[CheckpointRef | None, Origin] | None = None

    def resume(self) -> int:
        """Restore the folder's furthest whole checkpoint and return its iteration, or 0 if there never was one."""
        if self._fresh and not self._has_begun:
            return 0
        checkpointer = self._opened()
        checkpointer.rescan()
        loaded = checkpointer.read_furthest()
        checkpointer.begin(loaded.stored if loaded else None, None, refusal=None)
        self._has_begun, self._loaded = True, None
        if loaded is None:
            return 0
        iteration = self._restore(loaded, None)
        # A crash may have come between the commits of one step's checkpoints.
        served = [SaveRequest(**fields) for fields in self._position.served]
        point = SavePoint(epoch=0, iter=iteration, metrics=loaded.snapshot.meta["metrics"])
        checkpointer.save([], point, unless_saved=served)
        return iteration

    def load(self, checkpoint: str | os.PathLike[str], *, strict: bool | None = None) -> int:
        """Restore any checkpoint, also another trainer's, and return its iteration, or 0 if it has none."""
        for manager in {self, *_unclosed.values()}:
            manager.wait()
        name = Location.parse(checkpoint)
        loaded = self._checkpointer.read(name, True)
        iteration = self._restore(loaded, strict)
        if loaded.snapshot.trainer_state is not None:
            # Saving on from here abandons what came later. Until then, nothing in the folder changes.
            self._loaded = loaded.stored, loaded.as_origin(name, True)
        return iteration

    def step(self, iteration: int, metric: Any = None) -> None:
        """Call after each iteration. Saves on every `interval`-th, and whenever `metric` is among the best."""
        if isinstance(iteration, bool) or not hasattr(iteration, "__index__"):
            raise ConfigError(f"step() takes the number of the iteration, found {iteration!r}.")
        is_repeat, self._stepped = self._stepped == iteration, int(iteration)  # A second call may bring the metric.
        self._position.iteration = int(iteration)
        requests = []
        if iteration % self._interval == 0 and not is_repeat:
            requests.append(SaveRequest(series="checkpoint", unit="checkpoint", keep=self._keep_recent))
        if metric is not None:
            score = self._world.broadcast(float(metric.item() if hasattr(metric, "item") else metric))
            best = {"score": score, "rule": self._rule, "metric_key": "metric", "primary": True}
            requests.append(SaveRequest(series="best", unit="iter", keep=self._keep_best, **best))  # type: ignore[arg-type]
        if requests:
            self._save(requests, {} if metric is None else {"metric": score})
        elif self._checkpointer.has_finished_save:
            self._checkpointer.poll()

    def save(self, name: str) -> None:
        """Save now, under a name that is never pruned."""
        self._save([SaveRequest(name=name)], {})

    def wait(self) -> None:
        """Block until every save is durable. A save that failed raises here."""
        if self._checkpointer.is_open:
            self._checkpointer.wait()

    def close(self) -> None:
        """Wait, and give up the folder's lock. A later call takes it again."""
        if self._checkpointer.is_open:
            try:
                self.wait()
                if self._has_begun and self._loaded is None:
                    self._checkpointer.finish(finished=True)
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
        checkpointer = self._checkpointer
        if not checkpointer.is_open:
            if (earlier := _unclosed.get(self.directory.resolve())) is not None:
                earlier.close()
            checkpointer.open(self.directory)
            # Without `with`, a save in flight still commits when the manager is dropped or the process ends.
            self._finalizer = weakref.finalize(self, _close_in_owner, checkpointer, os.getpid())
            if not self._is_scoped:
                _unclosed[checkpointer.work_dir.resolve()] = self
            if self._has_begun:
                checkpointer.keep_going(None if self._loaded else _ADVICE)
        return checkpointer

    def _release(self) -> None:
        if self._checkpointer.is_open:
            _unclosed.pop(self._checkpointer.work_dir.resolve(), None)
            self._finalizer()

    def _save(self, requests: list[SaveRequest], metrics: dict[str, Any]) -> None:
        checkpointer = self._opened()
        is_named = requests[0].name is not None
        if (self._loaded is not None and not is_named) or not self._has_begun:
            checkpointer.rescan()
            if is_named and self._loaded is not None:
                checkpointer.keep_going(None)
            else:
                start, origin = self._loaded or (None, None)
                checkpointer.begin(start, origin, refusal=None if self._fresh else _ADVICE)
                self._has_begun, self._loaded = True, None
        self._position.served = [dataclasses.asdict(request) for request in requests]
        checkpointer.save(requests, SavePoint(epoch=0, iter=self._position.iteration, metrics=metrics))
        checkpointer.poll()

    def _restore(self, loaded: LoadedCheckpoint, strict: bool | None) -> int:
        weights, snapshot, self._stepped = self._objects.weights, loaded.snapshot, None
        if not snapshot.model and any(True for _ in weights.model.parameters()):
            raise CheckpointError(f"{loaded.location} has no weights.")
        if weights.name is not None:
            weights.check(
                snapshot, str(loaded.location), "evaluate" if snapshot.trainer_state is None else "resume", strict
            )
        for line in self._objects.restore(snapshot).lines():
            self._logger.warning(line)
        self._logger.info(f"Loaded {loaded.describe()}, at iteration {self._position.iteration}.")
        return self._position.iteration


def _close_in_owner(checkpointer: Checkpointer, owner: int) -> None:
    if os.getpid() == owner:  # A forked loader worker has the object too, but not its thread or lock.
        checkpointer.close()
