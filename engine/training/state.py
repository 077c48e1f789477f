"""A run's whole state: the list of its parts, which a checkpoint holds, and the savepoints that can put it back.

To add a kind of state, give its owner `state_dict` and `load_state_dict`, and list it in `TrainState.__init__` as
`Shared` or `PerRank`. It is then saved, resumed and rolled back, and every savepoint has it. State that needs more than
those two methods is a `Part` of its own, as those in `parts/` are.

`Checkpointable`, the base class, captures and restores the parts in their order. It adds the weights, and the parts
that belong to any model: changed buffers and pruning masks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import rng
from ..checkpoint.format.encoding import decode, encode
from ..checkpoint.format.forms import KEY as FORMS
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.checkpointable import Checkpointable
from ..checkpoint.state.model_state import ModelState
from ..checkpoint.state.parts import Remarks, RngPart, SavedState
from ..data.feed import Feeds
from ..hooks.hook import EVALUATION_STAGES, ITERATION_STAGES, MICRO_BATCH_STAGES, PASS_STAGES, UPDATE_STAGES
from ..model.modules import Modules
from ..optim.optimization import Optimization
from ..optim.scored import ScoredWeights
from ..plan import RunPlan
from ..reporting.log_buffer import LogBuffer
from ..reporting.records import RunRecords
from ..state.attributes import SMALL_TENSOR
from ..state.marks import mark_of
from ..state.savepoint import Savepoint, Undo
from ..storage.checksum import content_mark
from ..trees import bytes_of, map_tensors
from ..wrappers import local
from .healing.parts import Health, Skips
from .hook_runner import HookRunner
from .length import RunLength
from .parts.basic import DataPart, HooksPart, PerRank, ProgressPart, Shared, TokensPart
from .parts.frozen import FrozenModels
from .parts.modes import ModelModes
from .parts.optimizers import OptimizersPart
from .parts.plain import PlainState
from .parts.settings import GivenSettings
from .progress import Batch, Progress, ScoredAt, Scores
from .requests import Requests

# The parts that an update can change.
_OF_AN_UPDATE = {"buffers", "pruning", "progress", "optimizers", "skips", "healer"}
# With a global batch, a checkpoint has rank 0's own state alone if all ranks agree on it. These keys need not agree.
_NOT_COMPARED = ("rng", "log_buffer", FORMS)


class TrainState(Checkpointable):
    """The weights and all that goes with them, as one thing that can be captured and restored at any boundary.

    Each attribute owns a piece of that state. The ones that hold objects of the user's are built first, and passed in.
    """

    def __init__(
        self,
        plan: RunPlan,
        progress: Progress,
        modules: Modules,
        optimization: Optimization,
        feeds: Feeds,
        hooks: HookRunner,
        records: RunRecords,
    ) -> None:
        world = plan.world
        self._is_global = plan.is_global
        self._hooks = hooks
        self.progress = progress
        self.modules = modules
        self.optimization = optimization
        self.feeds = feeds
        self.records = records
        self.batch = Batch()
        self.scores = Scores()
        self.scored_at = ScoredAt(progress, modules.trained)
        self.log_buffer = LogBuffer(plan, on_non_finite=partial(hooks.invoke, "_engine_on_non_finite"))
        self.scored = ScoredWeights(modules.trained, optimization.optimizers.values())
        self.length = RunLength(progress, self.batch, optimization, feeds, hooks, records.logger)
        self.settings = GivenSettings(plan, progress, modules, hooks, feeds)
        self.requests = Requests(plan, lambda: feeds.has_validation or hooks.shows_samples(), self.settings.stop_holds)
        self.skips = Skips(plan.train.skip_iters, progress)
        self.health = Health(hooks)
        self.modes = ModelModes(modules.trained, optimization.trains, keeps_modes=plan.keeps_modes)
        self.plain = PlainState(plan, modules, optimization, feeds, hooks, progress, records.logger)
        self.frozen = FrozenModels(modules.frozen)
        self._position = ProgressPart(progress, self.batch)

        # In the order in which they are restored. The progress is first, as others read the counters.
        # The plain state comes after the data's position, which calls `set_epoch`.
        # The random streams are last, as restoring another part may draw from them.
        parts = {
            "progress": self._position,
            "requests": self.requests,
            "settings": self.settings,
            "frozen": self.frozen,
            "optimizers": OptimizersPart(optimization, modules, has_own_loss=not (world.is_main or plan.is_global)),
            "hooks": HooksPart(hooks, plan, records.logger),
            "metrics": Shared("metrics", self.scores),
            "scored_at": Shared("scored_at", self.scored_at),
            "rows": Shared("rows", records),
            "log_buffer": PerRank("log_buffer", self.log_buffer),
            "tokens": TokensPart(self.log_buffer.throughput, plan),
            "data": DataPart(feeds, progress),
            "skips": self.skips,
            "healer": self.health,
            "modes": Shared("modes", self.modes),
            "plain": self.plain,
            "rng": RngPart(lambda: rng.set_seed(rng.derive(plan.seed, world.rank, progress.iter))),
        }
        weights = ModelState(
            modules.trained,
            self.scored,
            records.logger,
            modules.beside_model,
            missing=modules.missing,
            built_types=modules.widening.built_types,
            data_objects=lambda: [
                each for feed in feeds.built() for each in (feed.source.dataset, feed.source.collate)
            ],
        )
        super().__init__(weights, parts, world)

    @property
    def stop_reason(self) -> str | None:
        """Why the run trains no further, or None while it does."""
        stop = self.requests.stop
        return self.progress.limit_reached() if stop is None else str(stop["reason"])

    @property
    def is_finished(self) -> bool:
        return self.stop_reason is not None

    @property
    def own_metrics(self) -> dict[str, Any]:
        """The last evaluation's metrics if they are those of the weights as they are now, and else none."""
        return self.scores.metric_values if self.scored_at.is_now else {}

    def widen_trained(self) -> None:
        """Give weights that have been unfrozen what trained ones have: fp32."""
        widening, optimization = self.modules.widening, self.optimization
        widened = widening.follow(optimization.trains, optimization.optimizers.values())
        if widened:
            self.records.logger.info(widening.describe(widened))

    # Savepoints

    @property
    def computing(self) -> dict[str, Any]:
        """What a `train_step` can change, by name: the modules, and the trainer if it is of a class of the user's."""
        return self.modules.by_role | ({"trainer": self._hooks.trainer} if self._hooks.has_subclass else {})

    def _remember(self) -> list[Undo]:
        """The parts' undo functions. The callers add the modules, the hooks and the random streams."""
        return [undo for part in self._parts.values() if (undo := part.remember()) is not None]

    def before_repeat(self, roots: dict[str, Any], others: Sequence[Undo] = ()) -> Savepoint:
        """For a `train_step` that is to leave no trace: one in a closure, or on a filler batch."""
        restore_batch = partial(vars(self.batch).update, dict(vars(self.batch)))
        return Savepoint(roots, [*self._remember(), restore_batch, *others])

    def before_rehearsal(self) -> Savepoint:
        """For micro-batches that are going to come again with their stages. The dealer sees to the modules."""
        stateful = self._hooks.stateful(MICRO_BATCH_STAGES)
        others = [_remember_hook(name, hook, math.inf) for name, hook in stateful.items()]
        return self.before_repeat(self._hooks_with(MICRO_BATCH_STAGES), others)

    def before_window(self) -> Savepoint:
        """All that a window can change before its update. Making it does not wait for a device.

        A window that is dropped calls the iteration's stages again. So the attributes of the user's hooks that have
        those go back with the modules', or a hook would not repeat what it remembers having done.
        """
        hooks = self._hooks
        own = self._hooks_with((*ITERATION_STAGES, *MICRO_BATCH_STAGES, *UPDATE_STAGES))
        stateful = hooks.stateful(ITERATION_STAGES + MICRO_BATCH_STAGES)
        others: list[Undo] = [
            *self._remember(),
            partial(setattr, self.batch, "train_outputs", self.batch.scalar_outputs()),
            *(_remember_hook(name, hook, math.inf) for name, hook in stateful.items()),
            hooks.tell_loggers_of_rollback,
            rng.remember(),
        ]
        return Savepoint(self.computing | own, others)

    def before_update(self, largest: int) -> Undo | None:
        """What takes back an update, beside `before_window`. None if it would copy more than `largest` bytes."""
        if sum(map(bytes_of, self._large_tensors())) > largest:
            return None
        model, raw = map_tensors(torch.Tensor.clone, self.weights.capture())
        parts = self.private_copy(without=self._parts.keys() - _OF_AN_UPDATE)
        snapshot = Snapshot(model, parts | {"raw_weights": raw, "trained": sorted(self.weights.base.trained)})
        hooks = [_remember_hook(name, hook, math.inf) for name, hook in self._hooks.stateful(UPDATE_STAGES).items()]

        def undo() -> None:
            saved, chosen = self._saved(parts), [part for name, part in self._parts.items() if name in _OF_AN_UPDATE]
            for part in chosen:
                part.rewind(saved, saved)
            self.weights.restore(snapshot)
            for part in chosen:
                part.restore(saved, Remarks())
            for undo_hook in hooks:
                undo_hook()

        return undo

    def _hooks_with(self, stages: Sequence[str]) -> dict[str, Any]:
        """As roots of a savepoint, the user's hooks that have one of these stages."""
        return {f"hook {index}": hook for index, hook in enumerate(self._hooks.of_user(stages)) if hook._should_save}

    def before_evaluation(self) -> StageSavepoint:
        """The state of a hook that gathers something from the batches is copied however large it is."""
        return self._before_stages(EVALUATION_STAGES, gathering=PASS_STAGES)

    def before_epoch_start(self) -> StageSavepoint:
        return self._before_stages(["before_train_epoch"], gathering=[])

    def before_epoch_end(self) -> StageSavepoint:
        return self._before_stages(["after_train_epoch"], gathering=[])

    def _before_stages(self, stages: Sequence[str], gathering: Sequence[str]) -> StageSavepoint:
        uncopied: list[torch.Tensor] = []
        others = self._remember()
        for name, hook in self._hooks.stateful(stages).items():
            largest = math.inf if name in self._hooks.stateful(gathering) else SMALL_TENSOR
            others.append(_remember_hook(name, hook, largest, uncopied))
        is_exposed = bool(self._hooks.of_user(stages))
        return StageSavepoint(
            self.computing | self._hooks_with(stages),
            [*others, rng.remember()],
            watched=lambda: uncopied + (self._large_tensors() if is_exposed else []),
        )

    def _large_tensors(self) -> list[torch.Tensor]:
        """The weights, their averages, the optimizers' state, and the buffers that a `StageSavepoint` leaves out."""
        model = self.modules.trained
        tensors = [*model.parameters(), *(self.scored.averages or {}).values(), *self.optimization.step_tensors()]
        tensors = [each for each in tensors if not nn.parameter.is_lazy(each)]
        return tensors + [each for each in model.buffers() if not nn.parameter.is_lazy(each) and _is_large(each)]

    # Checkpoints

    def restore_counters(self, state: Mapping[str, Any]) -> None:
        """Restore the counters alone, which the hooks that follow the load hook in `before_run` may read."""
        self._position.restore_counters(state)

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a trainer state that a part can't take. Nothing changes."""
        saved = self._saved(state)
        for part in self._parts.values():
            part.check(saved)

    def rewind(self, blank: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Before `state` is restored in mid-run: undo what the run has done and `state` would not overwrite."""
        saved = self._saved(state)
        self.modules.widening.rewind()
        for part in self._parts.values():
            part.rewind(self._saved(blank), saved)

    def check_can_be_saved(self, only: str | None = None) -> None:
        """Raise the error that a save of all parts would, or that of one."""
        self._capture_parts(without=self._parts.keys() - {only} if only else ())

    def private_copy(self, without: Collection[str] = ()) -> dict[str, Any]:
        """A trainer state that shares no tensor with the live one, for this rank to restore in this process."""
        state = self._capture_parts(without)
        shared, own = map_tensors(torch.Tensor.clone, (state.shared, state.own))
        return {**shared, "ranks": [own] * self._world.size}

    def blank(self, without: Collection[str] = ()) -> dict[str, Any]:
        """The state of a run that has not trained yet, although a checkpoint's counters may be loaded already."""
        state = self.private_copy(without)
        state["run"] |= {"in_epoch": False, "epoch_is_read": False}
        return {**state, "counters": dict.fromkeys(state["counters"], 0)}

    def stable_tensors(self) -> Collection[int]:
        return self.weights.stable_tensors() | {local(each).data_ptr() for each in self.optimization.step_tensors()}

    def _of_all_ranks(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """With a global batch the ranks have the same, unless the user's code has made them differ."""
        if self._is_global and self._world.size > 1:
            mark = mark_of({key: value for key, value in own.items() if key not in _NOT_COMPARED})
            if len(set(self._world.gather(mark))) == 1:
                return [own]
        return super()._of_all_ranks(own)

    def _saved(self, state: Mapping[str, Any]) -> SavedState:
        if self._is_global and len(state.get("ranks") or ()) != self._world.size:
            return SavedState(state, 0, self.weights.device)
        return super()._saved(state)


class StageSavepoint(Savepoint):
    """A boundary to come back to if an evaluation or an epoch's end is cut short.

    In those stages a hook may change anything, also tensors that are too large to copy. Of the ones that `watched`
    lists it keeps checksums, by which `can_restore` tells.
    """

    def __init__(self, roots: dict[str, Any], others: list[Undo], watched: Callable[[], list[torch.Tensor]]) -> None:
        super().__init__(roots, others, largest_buffer=SMALL_TENSOR)
        self._watched = watched
        self._found = self._checksums()

    def can_restore(self) -> bool:
        """Whether `restore` would give the boundary's state again."""
        return self._checksums() == self._found

    def _checksums(self) -> list[int]:
        return [content_mark(local(tensor)) for tensor in self._watched()]


def _remember_hook(name: str, hook: Any, largest_copy: float, uncopied: list[torch.Tensor] | None = None) -> Undo:
    """A copy of a hook's saved state. Tensors of more than `largest_copy` bytes are shared, and added to `uncopied`."""

    def keep(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if uncopied is None or not _is_large(leaf, largest_copy):
            return leaf.detach().clone()
        uncopied.append(leaf)
        return leaf

    return partial(hook.load_state_dict, decode(encode(hook.state_dict(), ("hooks", name)), keep))


def _is_large(tensor: torch.Tensor, limit: float = SMALL_TENSOR) -> bool:
    return bytes_of(tensor) > limit
