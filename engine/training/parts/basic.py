"""The two plain kinds of part, and those for the run's position, its hooks and its data."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from ...checkpoint.format.encoding import decode, encode
from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...data.feed import Feeds
from ...errors import CheckpointError
from ...plan import RunPlan
from ...reporting.throughput import Throughput
from ...state.marks import mark_of
from ...trees import bytes_of, leaves, map_leaves
from ...wrappers import is_sharded
from ..hook_runner import HookRunner
from ..progress import Batch, Progress

# A hook's state of this size is saved for each rank only if it is not rank 0's.
_PER_RANK_BYTES = 2**20
_SHARDED = "__engine_sharded__"


class Stateful(Protocol):
    """The owner of a plain part."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass
class _Plain(Part):
    """The `state_dict` of an owner, under a key that is stored and so never changes."""

    key: str
    owner: Stateful

    def remember(self) -> Callable[[], object]:
        """An owner that has a `remember` of its own knows a cheaper way than a copy of its state."""
        if hasattr(self.owner, "remember"):
            return self.owner.remember()  # type: ignore[no-any-return]
        state = copy.deepcopy(self.owner.state_dict())
        return lambda: self.owner.load_state_dict(copy.deepcopy(state))


class Shared(_Plain):
    """State that is the same on all ranks. A checkpoint has rank 0's, under `run`."""

    def capture(self, state: CapturedState) -> None:
        state.shared["run"][self.key] = self.owner.state_dict()

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if self.key in saved.shared["run"]:
            self.owner.load_state_dict(saved.take(saved.shared["run"][self.key]))


class PerRank(_Plain):
    """State that each rank has for itself. After a resume on more ranks, a new one gets a copy of another's."""

    def capture(self, state: CapturedState) -> None:
        state.own[self.key] = self.owner.state_dict()

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if self.key in saved.own:
            self.owner.load_state_dict(saved.own[self.key])


@dataclass
class TokensPart(Part):
    """The tokens that a run has trained on. A resume on other ranks gives their sum to the first."""

    throughput: Throughput
    plan: RunPlan

    def capture(self, state: CapturedState) -> None:
        if self.throughput.tokens_of_run is not None:
            home = state.shared["run"] if self.plan.is_global else state.own
            home["tokens"] = int(self.throughput.tokens_of_run)

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        world, shares = self.plan.world, saved.of_each_rank("tokens")
        total = sum(shares) if shares else saved.shared["run"].get("tokens")
        if total is None or self.plan.is_global:
            self.throughput.tokens_of_run = total
        elif len(shares) == world.size:
            self.throughput.tokens_of_run = shares[world.rank]
        else:
            self.throughput.tokens_of_run = total if world.is_main else 0


@dataclass
class ProgressPart(Part):
    """The counters and the epoch's phase, with the outputs that an evaluation or an epoch's end has yet to see."""

    progress: Progress
    batch: Batch

    def capture(self, state: CapturedState) -> None:
        progress = self.progress
        state.shared["counters"] = progress.counters()
        state.shared["run"] = {
            "in_epoch": progress.in_epoch,
            "epoch_is_read": progress.epoch_is_read,
            "groups_at_epoch_start": progress.groups_at_epoch_start,
            "batches_left": progress.batches_left,
        }
        state.own["outputs"] = self.batch.scalar_outputs()

    def restore_counters(self, state: Any) -> None:
        """Hooks that follow the load hook in `before_run` see these."""
        for name in self.progress.counters():
            setattr(self.progress, name, state["counters"][name])
        self.progress.in_epoch = state["run"]["in_epoch"]
        self.progress.epoch_is_read = state["run"]["epoch_is_read"]

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        self.restore_counters(saved.shared)
        if "outputs" in saved.own:
            self.batch.train_outputs = saved.own["outputs"]
            self.progress.batches_left = saved.shared["run"]["batches_left"]
            self.progress.groups_at_epoch_start = decode(saved.shared["run"]["groups_at_epoch_start"])


@dataclass
class HooksPart(Part):
    """Each hook's state, by its name. A rank keeps its own, unless that is large and the same as rank 0's.

    With a global batch the states should be the same, so even a small one is kept only if it is not, and is named.
    """

    hooks: HookRunner
    plan: RunPlan
    logger: logging.Logger
    _named: set[str] = field(default_factory=set, init=False)

    def capture(self, state: CapturedState) -> None:
        """Store rank 0's state of each hook as shared. Another rank adds its own, unless it is known to be alike."""
        states = state.shared["hooks"] = {name: hook.state_dict() for name, hook in self.hooks.stateful().items()}
        state.own["hooks"] = {}
        if self.plan.world.size > 1 and states:
            least = 0 if self.plan.is_global else _PER_RANK_BYTES
            encoded = {name: encode(each, ("hooks", name)) for name, each in states.items()}
            marks = {name: _mark_if_large(each, least) for name, each in encoded.items()}
            firsts = self.plan.world.broadcast(marks)
            own = [name for name, mark in marks.items() if mark is None or mark != firsts.get(name)]
            state.own["hooks"] = {name: without_sharded(encoded[name]) for name in own if not self.plan.world.is_main}
            if any(has_sharded(encoded[name]) for name in encoded):
                state.need_format(3)
            if self.plan.is_global:
                self._name({name for names in self.plan.world.gather_on_main(own) for name in names})

    def _name(self, differing: set[str]) -> None:
        for name in sorted(differing - self._named):
            self.logger.info(
                f"The state of the hook {name} differs between ranks. Each saves its own, so a resume needs as many."
            )
        self._named |= differing

    def check(self, saved: SavedState) -> None:
        """A global batch promises the same run on any number of ranks, which a state of each rank's own would break."""
        if not self.plan.is_global or saved.ranks == self.plan.world.size:
            return
        was_global = "ranks" not in saved.shared.get("run", {}).get("given", {}).get("conditions", {"ranks": 0})
        differing = {name for own in saved.shared.get("ranks") or () for name in own.get("hooks", ())}
        names = sorted(differing & self.hooks.stateful().keys())
        if was_global and names:
            raise CheckpointError(
                f"The state of the hook {names[0]} differed between the checkpoint's {saved.ranks} ranks, so it can't "
                f"go on on {self.plan.world.size}. Resume on {saved.ranks}, or without that hook. For a run that may "
                "change its ranks, update the state in an iteration's stages, and not in a micro-batch's."
            )

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        """Give each hook its state by name. What another trainer's file has under that name may not fit."""
        self.check(saved)
        for name, hook in self.hooks.stateful().items():
            if name not in saved.shared.get("hooks", {}):
                remarks.notes.append(f"The checkpoint has no state for the hook {name}, which starts anew.")
                continue
            try:
                hook.load_state_dict(self._state_for(name, saved))
            except (KeyError, TypeError) as error:
                if name not in saved.shared.get("guessed_hooks", ()):
                    raise
                remarks.notes.append(
                    f"The file's state for {name} is not of this hook's kind ({error!r}), so it starts anew."
                )

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        """A hook that the checkpoint has no state for goes back to its first."""
        for name, hook in self.hooks.stateful().items():
            is_saved = name in saved.shared["hooks"] and name not in saved.shared.get("guessed_hooks", ())
            if not is_saved and name in blank.shared.get("hooks", {}):
                hook.load_state_dict(self._state_for(name, blank))

    def _state_for(self, name: str, saved: SavedState) -> Any:
        own = saved.own.get("hooks", {}) if saved.ranks == self.plan.world.size else {}
        shared = partial(saved.take, saved.shared["hooks"][name])
        return with_sharded(own[name], shared) if name in own else shared()


@dataclass
class DataPart(Part):
    """Each rank's position in the training data. Before the first batch there is none, and perhaps no data."""

    feeds: Feeds
    progress: Progress

    def capture(self, state: CapturedState) -> None:
        position = state.own["data"] = self.feeds.train.state_dict() if self.progress.iter else None
        version = 1 if position is None else self.feeds.train.format_of(position)
        if version > 1:
            state.need_format(version)

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        if saved.own["data"] is not None or self.progress.iter or self.feeds.has_built_train:
            self.feeds.train.load_state_dict(saved.own["data"] or {"epoch": None, "position": 0})

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        self.feeds.train.rewind()


def has_sharded(state: Any) -> bool:
    return any(is_sharded(leaf) for _, leaf in leaves(state))


def without_sharded(state: Any) -> Any:
    """A rank's own form of an encoded state. Its sharded tensors are saved once, with rank 0's form."""
    return map_leaves(lambda leaf: _SHARDED if is_sharded(leaf) else leaf, state) if has_sharded(state) else state


def with_sharded(own: Any, shared: Callable[[], Any]) -> Any:
    """The inverse of `without_sharded`. `shared` returns rank 0's form."""
    paths = [path for path, leaf in leaves(own) if type(leaf) is str and leaf == _SHARDED]
    tensors = map(dict(leaves(shared())).__getitem__, paths) if paths else iter(())
    return (
        map_leaves(lambda leaf: next(tensors) if type(leaf) is str and leaf == _SHARDED else leaf, own)
        if paths
        else own
    )


def _mark_if_large(state: Any, least_bytes: int) -> int | None:
    """A checksum by which ranks compare an encoded state without sending it. None if sending it costs little."""
    return mark_of(state) if bytes_of(state) >= least_bytes or has_sharded(state) else None
