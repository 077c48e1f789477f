"""The part of a trainer state that has what training has changed in the user's own objects.

`engine/state/baseline.py` finds and restores that. This says which objects those are, when the baseline is taken, and
how the ranks' states are stored.
"""

from __future__ import annotations

import contextlib
import logging
import random
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...data.feed import Feeds
from ...data.state import DATASET, objects_of, seeded_generators
from ...errors import CheckpointError, first_few
from ...hooks import Hook
from ...model.modules import Modules
from ...optim.optimization import Optimization
from ...plan import RunPlan
from ...state.attributes import can_be_root
from ...state.baseline import Baseline, Entries
from ...state.job import Job, has_own_state
from ...state.marks import is_scalar, mark_of
from ...state.records import GONE, Attributes, Place, Values, is_time
from ...state.withheld import Withheld
from ...trees import leaves
from ...wrappers import is_sharded, named_modules
from ..hook_runner import HookRunner, is_built_in
from ..progress import Progress
from .basic import with_sharded, without_sharded

KEY = "plain"
_TRAINER = "trainer"
_LARGE = 2**24
_COPIED = 2**27  # The bytes of first values that are kept on the host, for a rollback to before they changed.
# By id, the roots that have been in a run of this process. What they hold now is not their constructor's doing.
_TRAINED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class PlainState(Part):
    """The attributes, containers, tensors and generators that differ from what they were after `before_run`.

    A checkpoint has rank 0's entries under `plain`. Another rank lists the names of its own, and stores only those that
    are not rank 0's.
    """

    def __init__(
        self,
        plan: RunPlan,
        modules: Modules,
        optimization: Optimization,
        feeds: Feeds,
        hooks: HookRunner,
        progress: Progress,
        logger: logging.Logger,
    ) -> None:
        self._logger = logger
        self._named: set[str] = set()
        self._plan = plan
        self._world = plan.world
        self._modules = modules
        self._optimization = optimization
        self._feeds = feeds
        self._tracker = feeds.tracker
        self._hooks = hooks
        self._progress = progress
        self._has_started = False
        self._held: CapturedState | None = None  # During `before_run`: the state that the objects had until then.
        self._since_run: Callable[[], list[Place]] = list  # What the user has changed between two calls.
        self._trained: set[Place] = set()  # The attributes that the last call had changed.
        self._unplaced: Entries = {}  # Loaded by hand, for objects that `before_run` has yet to make.
        self._given: dict[str, int] = {}  # The marks of the entries that this rank has got from rank 0.
        self._spared: str | None = None

    @property
    def _baseline(self) -> Baseline:
        return self._tracker.baseline

    # The user's objects

    def _job(self) -> Job:
        """The objects in which plain state is looked for, and those outside, which such state may only refer to."""
        roots = {"model": self._modules.trained, "loss": self._modules.loss}
        outside = self._engines_objects()
        datasets: list[str] = []
        streams: list[str] = []
        for feed in self._feeds.built():
            for role, each in objects_of(feed.source).items():
                roots |= dict.fromkeys(feed.state.names(role), each)
            outside |= {
                f"{name} generator {index}": each
                for name in feed.state.names(DATASET)
                for index, each in enumerate(seeded_generators(feed.source))
            }
            datasets += feed.state.names(DATASET)
            streams += feed.state.names(DATASET) if feed.source.is_stream else []
        for name, each in {_TRAINER: self._hooks.trainer, **self._hooks_by_name()}.items():
            (outside if isinstance(each, Hook) and not _has_plain_state(each) else roots)[name] = each
        roots = {name: each for name, each in roots.items() if can_be_root(each)}
        return Job(roots, outside, list(self._modules.by_role), datasets, streams)

    def _hooks_by_name(self) -> dict[str, Hook]:
        """Hooks of one name are told apart by their order."""
        found: dict[str, Hook] = {}
        for hook in self._hooks.hooks:
            count = sum(other.name == hook.name for other in found.values())
            found[f"hooks.{hook.name}{f'#{count + 1}' if count else ''}"] = hook
        return found

    def _engines_objects(self) -> dict[str, Any]:
        """Those that a hook may keep a reference to, and whose state other parts have."""
        trainer = self._hooks.trainer
        found = {f"trainer.{name}": getattr(trainer, name) for name in ("cfg", "world", "log_buffer", "logger")}
        if trainer.model is not self._modules.trained:
            found["trainer.model"] = trainer.model
        for name, frozen in self._modules.frozen.items():
            found[f"frozen_models.{name} compiled"] = frozen.compiled
            found |= {f"frozen_models.{name}.{prefix}": each for prefix, each in named_modules(frozen.module)}
        streams = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
        found |= {f"global generator {index}": each for index, each in enumerate(streams)}
        for name, schedule in self._optimization.schedules.items():
            optimizer = schedule.optimizer
            owned = [optimizer, getattr(optimizer, "state", {}), optimizer.param_groups, *optimizer.param_groups]
            found |= {f"optimizer {name} {index}": each for index, each in enumerate(owned)}
            found |= {} if schedule.scheduler is None else {f"scheduler {name}": schedule.scheduler}
        return found

    def caller(self) -> str:
        """The name of the hook whose stage is running, or else that of the trainer."""
        method = self._hooks.calling
        for name, hook in self._hooks_by_name().items() if method is not None else ():
            if getattr(method, "__self__", None) is hook or any(each is method for each in vars(hook).values()):
                return name
        return _TRAINER

    @contextlib.contextmanager
    def sparing(self, root: str | None) -> Iterator[None]:
        """Around a rollback, which leaves the state of whoever has asked for it."""
        self._spared = root
        try:
            yield
        finally:
            self._spared = None

    def _roots(self) -> list[str]:
        """Those whose state this part has at present."""
        others = [self._spared, *(name for feed in self._feeds.built() for name in feed.own_roots)]
        return [name for name in self._baseline.job.roots if name not in others]

    # The baseline

    @contextlib.contextmanager
    def starting(self, *, is_new_run: bool) -> Iterator[None]:
        """Around the start of `train()`, in which `take_baseline` comes after `before_run`.

        In a later call the objects first lose what training has changed, so that the start is that of a new process.
        What the user has set in between stays.
        """
        self._hooks.calling = None
        self.take_first()
        self._has_started = True
        self._feeds.close()
        baseline = self._baseline
        changed = self._since_run()
        baseline.adopt(changed if is_new_run else [each for each in changed if self._is_setting(each)])
        self._since_run = list
        held = CapturedState()
        self._capture(held, copies=True)
        self._held = held
        baseline.restore({})
        try:
            yield
        except BaseException:
            self._baseline.restore(self._entries_of(held))
            raise
        finally:
            self._held = None

    def _is_setting(self, place: Place) -> bool:
        """Whether the user has set a number or a text that training leaves alone. Anything else goes on as state."""
        return is_scalar(place.value) and place not in self._trained

    def take_first(self) -> None:
        """Note the objects as their constructors have left them, before anything is loaded into them.

        A checkpoint may be loaded by hand before the data is built. The others then go back while that is added.
        """
        if self._has_started:
            return
        job, earlier = self._job(), self._baseline
        if job.roots.keys() == earlier.job.roots.keys():
            return
        loaded = earlier.capture(copies=True)
        earlier.restore({})
        baseline = self._tracker.baseline = Baseline(job, budget=_COPIED)
        for record in baseline.records([name for name, root in job.roots.items() if id(root) in _TRAINED]):
            record.built = {}
        baseline.load(loaded)

    def take_baseline(self, *, is_resumed: bool) -> None:
        """After `before_run`. A new run on the weights in memory keeps the state of their modules too."""
        assert self._held is not None
        job, held = self._job(), self._entries_of(self._held)
        self._tracker.baseline = Baseline(job, self._baseline, budget=_COPIED)
        self._tracker.has_users_code = self._hooks.has_subclass or not all(map(is_built_in, self._hooks.hooks))
        self._held = None
        self._unplaced = {}
        for root in job.roots.values():
            with contextlib.suppress(TypeError):  # A list can't be referred to weakly.
                _TRAINED[id(root)] = root
        if not is_resumed:
            self._baseline.load(held, job.models)

    def end_run(self) -> None:
        """Whatever changes from here on is not training's doing."""
        records = [each for each in self._baseline.records() if isinstance(each, Attributes)]
        self._trained = {Place(each, key) for each in records for key in [*each.changes(), *each.pinned]}
        with contextlib.suppress(RuntimeError):  # A device that has failed can't be read, and its error comes first.
            self._since_run = self._baseline.watch(None)

    def remember(self) -> Callable[[], None] | None:
        """What hooks set on the training data. A savepoint has the other objects, and reading is not taken back."""
        if not self._tracker.has_users_code or not self._feeds.has_built_train or self._feeds.train.source.is_stream:
            return None
        return self._feeds.train.state.remember()

    # In a checkpoint

    def capture(self, state: CapturedState) -> None:
        if self._held is None:
            self._capture(state, copies=False)
        else:
            state.shared[KEY], state.own[KEY] = self._held.shared[KEY], self._held.own[KEY]

    def _capture(self, state: CapturedState, *, copies: bool) -> None:
        baseline = self._baseline
        entries, left_out = baseline.pack(self._places(), copies=copies)
        self._name_large(entries)
        entries = self._unplaced | entries
        state.shared[KEY] = {"entries": entries, "left_out": left_out + baseline.iterators()}
        state.own[KEY] = self._own_part(entries) if self._world.size > 1 else None
        if self._world.any(bool(entries)):
            state.need_format(3)

    def _name_large(self, entries: Entries) -> None:
        """Say once what makes the checkpoints large, since nobody has asked for it to be saved."""
        for name in entries.keys() - self._named:
            size = sum(getattr(leaf, "nbytes", 8) for _, leaf in leaves(entries[name]))
            if size > _LARGE:
                self._named.add(name)
                self._logger.info(f"Checkpoints hold {name}, of {size / 1e6:.0f} MB. `_not_saved` would leave it out.")

    def marks_of_hooks(self) -> dict[str, int]:
        """By name, a checksum of each piece of the hooks' and the trainer's state. A time has none."""
        roots = [name for name in self._baseline.job.roots if name == _TRAINER or name.startswith("hooks.")]
        entries = self._baseline.capture(roots)
        return {name: mark_of(entry) for name, entry in entries.items() if not is_time(entry.get("value"))}

    def left_out(self) -> list[str]:
        """The names of what has changed, or may have, and can't be stored."""
        return self._baseline.pack(self._baseline.changed(), copies=False)[1] + self._baseline.iterators()

    def _places(self) -> list[Place]:
        """A collective, since a sharded tensor is saved by all ranks or by none."""
        baseline, roots = self._baseline, self._roots()
        places = baseline.changed(roots)
        values = [each for each in baseline.records(roots) if isinstance(each, Values)]
        sharded = [Place(each, None) for each in values if is_sharded(each.live)]
        is_changed = self._world.any_each([each in places for each in sharded]) if sharded else []
        more = [place for place, flag in zip(sharded, is_changed, strict=True) if flag]
        if not self._progress.iter and self._hooks.spike_rules:  # Nothing else could bring these back to their start.
            more += [
                Place(each, None) for each in values if each.copy is None and each.root not in baseline.job.datasets
            ]
        return list(dict.fromkeys([*(each for each in places if each not in sharded), *more]))

    def _own_part(self, entries: Entries) -> dict[str, Any] | None:
        """None if this rank has rank 0's entries. A collective.

        `differing` names those that this rank has made what they are, and that are not rank 0's. A time is none:
        any rank's will do.
        """
        marks = {name: mark_of(entry) for name, entry in entries.items()}
        firsts = self._world.broadcast(marks)
        if marks == firsts:
            return None
        own = {name: without_sharded(entries[name]) for name, mark in marks.items() if mark != firsts.get(name)}
        changed = [name for name in own if marks[name] != self._given.get(name)]
        differing = [name for name in changed if not is_time(own[name].get("value"))]
        return {"names": list(entries), "entries": own, "differing": differing}

    def _entries_of(self, state: CapturedState) -> Entries:
        entries: Entries = state.shared[KEY]["entries"]
        return entries

    def _saved_entries(self, saved: SavedState) -> Entries:
        """This rank's. On other ranks a global batch goes on with rank 0's."""
        shared = saved.shared[KEY]["entries"]
        own = saved.own.get(KEY)
        if self._plan.is_global and saved.ranks != self._world.size:
            entries: Entries = saved.take(shared)
            self._given = {name: mark_of(entry) for name, entry in entries.items()}
            return entries
        if own is None:
            return dict(saved.take(shared))
        entries = saved.take({name: shared[name] for name in own["names"] if name not in own["entries"]})
        for name, entry in own["entries"].items():
            entries[name] = with_sharded(entry, partial(saved.take, shared.get(name)))
        self._given = {name: mark_of(entries[name]) for name in own["entries"] if name not in own["differing"]}
        return {name: entries[name] for name in own["names"]}

    def check(self, saved: SavedState) -> None:
        if KEY in saved.shared and self._held is None:
            self._world.on_each(partial(self._check, saved))

    def _check(self, saved: SavedState) -> None:
        """Refuse a restore that could not undo a change, or would overwrite a constructor's new value."""
        own = saved.own.get(KEY) or {"entries": {}}
        entries = saved.shared[KEY]["entries"] | own["entries"]
        beyond = self._baseline.beyond_return(entries, self._roots())
        if beyond:
            raise CheckpointError(
                f"Training has changed {first_few(beyond)} since that checkpoint, which does not have it, and it was "
                "too large to keep a copy of. Resume from the checkpoint in a new process."
            )
        is_own = saved.ranks == self._world.size or self._world.is_main  # A constructor may go by the rank.
        for name, entry in entries.items() if is_own else ():
            place = self._baseline.place_of(entry)
            now = None if place is None or place.record.root == self._spared else place.record.built.get(place.key)
            if place is not None and None not in (now, entry["built"]) and now != entry["built"]:
                raise CheckpointError(
                    f"{name} is {now} as it is built now, and was {entry['built']} in the checkpoint's run, whose "
                    "training has changed it since. The resume would overwrite your new value. Build it as it was "
                    "(after engine.set_seed, if it is random), or keep yours with "
                    f"`_not_saved = ({place.attribute!r},)` in its class."
                )

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        """A checkpoint without this part leaves the objects as they are."""
        if KEY not in saved.shared or self._held is not None:
            return
        self.take_first()
        self.check(saved)
        entries, roots = self._saved_entries(saved), self._roots()
        missing = self._baseline.restore(entries, roots)
        if self._plan.is_global and saved.ranks != self._world.size:
            self._withhold_differing(saved)
        self._since_run = list
        if not self._has_started:  # It is loaded by hand.
            self._unplaced = {name: entries[name] for name in missing}
            return
        places = {name: self._baseline.place_of(entry) for name, entry in entries.items() if name not in missing}
        restored = [name for name, place in places.items() if place is not None and place.record.root in roots]
        if restored:
            remarks.notes.append(f"Restored what training has changed: {first_few(restored, 12)}.")
        missing = [name for name in missing if entries[name]["root"] in roots]  # Else its hook has been taken out.
        if missing:
            remarks.inexact.append(f"this job has no place for the saved {first_few(missing)}")
        if saved.shared[KEY]["left_out"]:
            names = first_few(saved.shared[KEY]["left_out"], 12)
            remarks.notes.append(f"No checkpoint can hold {names}. If training depends on that, the bits will differ.")

    def _withhold_differing(self, saved: SavedState) -> None:
        """What a rank has made of its own micro-batches may be overwritten on other ranks, but not used."""
        for own in filter(None, (each.get(KEY) for each in saved.shared["ranks"])):
            for place in filter(None, (self._baseline.place_of(own["entries"][name]) for name in own["differing"])):
                holder = self._baseline.attribute_of(place)
                if holder is None:
                    raise CheckpointError(_why_withheld(place, saved.ranks))
                if type(holder.value) is not Withheld:
                    value = None if holder.value is GONE else holder.value
                    holder.record.load(holder.key, Withheld(value, _why_withheld(place, saved.ranks), lasting=True))

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        self._baseline.restore({}, [name for name in self._baseline.job.roots if name != self._spared])


def _has_plain_state(hook: Hook) -> bool:
    """A hook of the user's has, unless its own class says what its state is."""
    return hook._should_save and not is_built_in(hook) and not has_own_state(hook)


def _why_withheld(place: Place, ranks: int) -> str:
    return (
        f"{place.name} differed between the checkpoint's {ranks} ranks, so this run has no value for it on another "
        f"number. Resume on {ranks}, or update it in an iteration's stages, which are the same on all ranks. If it has "
        f"no effect on training, leave it out with `_not_saved = ({place.attribute!r},)` in its class."
    )
