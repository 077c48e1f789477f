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

    On several ranks, call it on all of them.

    Args:
        directory: The local folder to save in.
        keep_recent: How many of the periodic checkpoints to keep. None keeps all.
        interval: `step` saves at each multiple of this.
        objects: The objects to save, for names that clash with these arguments.
        keep_best: How many checkpoints to keep by the `metric` that `step` gets.
        rule: Whether the lowest or the highest metric is the best.
        fresh: Start from zero, and move the folder's checkpoints to `superseded/` at the first save.
        async_save: Write on a background thread, from a copy of the state.
        processor: For files other than the standard ones.
        **named: The objects to save, by the names that they are stored under.

    Raises:
        ConfigError: An argument is out of range, or `directory` is a URL.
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
        self._interval = interval
        self._best_request = SaveRequest(
            series="best", unit="iter", keep=keep_best, rule=rule, metric_key="metric", primary=True
        )
        self._fresh = fresh
        self._world = World.current()
        self._logger = make_logger(self._world.is_main)
        self._objects = NamedObjects({**(objects or {}), **named}, self._world, self._logger)
        self._position = self._objects.position
        self._checkpointer = Checkpointer(
            self._objects, self._world, self._logger, processor or CheckpointProcessor(), async_save
        )
        self._is_scoped = False  # Inside a `with` block.
        self._has_begun = False  # It is settled which run the saves belong to.
        self._stepped: int | None = None  # The iteration of the last `step`.
        # What `load` has restored. The run goes on from there at its next save.
        self._loaded: tuple[CheckpointRef | None, Origin] | None = None

    def resume(self) -> int:
        """Restore the folder's furthest whole checkpoint.

        Returns:
            Its iteration. 0 if there never was one, or if a `fresh` manager has not saved yet.

        Raises:
            CheckpointError: The folder has checkpoints, but none is whole.
        """
        if self._fresh and not self._has_begun:
            return 0
        checkpointer = self._opened()
        checkpointer.rescan()
        loaded = checkpointer.read_furthest()
        checkpointer.begin(loaded.stored if loaded else None, None, refusal=None)
        self._has_begun = True
        self._loaded = None
        if loaded is None:
            return 0
        iteration = self._restore(loaded, None)
        # A crash may have come between the commits of one step's checkpoints.
        served = [SaveRequest(**fields) for fields in self._position.served]
        point = SavePoint(epoch=0, iter=iteration, metrics=loaded.snapshot.meta["metrics"])
        checkpointer.save([], point, unless_saved=served)
        return iteration

    def load(self, checkpoint: str | os.PathLike[str], *, strict: bool | None = None) -> int:
        """Restore any checkpoint, also another trainer's.

        Args:
            checkpoint: Its path or URL, or a run's folder for its latest one.
            strict: Whether the weights' keys must all match the model's. None decides by the kind of checkpoint.

        Returns:
            Its iteration, or 0 if it has none.

        Raises:
            CheckpointError: It is missing, is damaged or does not fit the objects.
        """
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
        """Call after each iteration. Saves on every `interval`-th, and whenever `metric` is among the best.

        Args:
            iteration: The number of the iteration that has just ended, which `resume` will return.
            metric: A number or a tensor of one element. That of rank 0 counts.

        Raises:
            CheckpointError: A save has failed, or the folder has another run's checkpoints.
        """
        if isinstance(iteration, bool) or not hasattr(iteration, "__index__"):
            raise ConfigError(f"step() takes the number of the iteration, found {iteration!r}.")
        is_repeat = self._stepped == iteration  # A second call may bring the metric.
        self._stepped = self._position.iteration = int(iteration)
        requests = []
        if iteration % self._interval == 0 and not is_repeat:
            requests.append(SaveRequest(series="checkpoint", unit="checkpoint", keep=self._keep_recent))
        if metric is not None:
            score = self._world.broadcast(float(metric.item() if hasattr(metric, "item") else metric))
            requests.append(dataclasses.replace(self._best_request, score=score))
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
        """The checkpointer, opened if need be. An earlier manager that was left open on this folder is closed."""
        checkpointer = self._checkpointer
        if not checkpointer.is_open:
            earlier = _unclosed.get(self.directory.resolve())
            if earlier is not None:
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
        """Give up the folder, without the pruning that ends a run."""
        if self._checkpointer.is_open:
            _unclosed.pop(self._checkpointer.work_dir.resolve(), None)
            self._finalizer()

    def _save(self, requests: list[SaveRequest], metrics: dict[str, Any]) -> None:
        """Start a save. The first one, and the first after `load`, also settles which run it belongs to.

        A named save after `load` is the exception: it abandons nothing.
        """
        checkpointer = self._opened()
        is_named = requests[0].name is not None
        if (self._loaded is not None and not is_named) or not self._has_begun:
            checkpointer.rescan()
            if is_named and self._loaded is not None:
                checkpointer.keep_going(None)
            else:
                start, origin = self._loaded or (None, None)
                checkpointer.begin(start, origin, refusal=None if self._fresh else _ADVICE)
                self._has_begun = True
                self._loaded = None
        self._position.served = [dataclasses.asdict(request) for request in requests]
        checkpointer.save(requests, SavePoint(epoch=0, iter=self._position.iteration, metrics=metrics))
        checkpointer.poll()

    def _restore(self, loaded: LoadedCheckpoint, strict: bool | None) -> int:
        """Check that a checkpoint fits, load it into the objects, and return its iteration."""
        self._stepped = None
        weights = self._objects.weights
        snapshot = loaded.snapshot
        if not snapshot.model and any(True for _ in weights.model.parameters()):
            raise CheckpointError(f"{loaded.location} has no weights.")
        if weights.name is not None:
            weights.check(
                snapshot, str(loaded.location), "evaluate" if snapshot.trainer_state is None else "resume", strict
            )
        self._objects.restore(snapshot).log(self._logger)
        self._logger.info(f"Loaded {loaded.describe()}, at iteration {self._position.iteration}.")
        return self._position.iteration


def _close_in_owner(checkpointer: Checkpointer, owner: int) -> None:
    if os.getpid() == owner:  # A forked loader worker has the object too, but not its thread or lock.
        checkpointer.close()
