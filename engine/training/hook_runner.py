"""A trainer's hooks, in order, and every call from the core into the user's code.

A stage is a method name. `invoke` calls it on the hooks that have it, so a new stage takes only that call, at the place
where it happens. Those that are public are also declared on `Hook`, which documents them. Those whose names begin with
`_engine_` are for built-in hooks alone::

    _engine_attach                              The hook has been registered
    _engine_before_batch, _engine_after_batch   Around all of an iteration's micro-batches
    _engine_after_clip                          An update's gradients are clipped
    _engine_on_non_finite                       The log has come upon a loss that is not finite
    _engine_write                               Hooks have logged values outside an iteration
    _engine_after_rollback                      The run has gone back, and its records may have moved
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from .. import libraries
from ..checkpoint.checkpointer import Name
from ..errors import ConfigError
from ..hooks import Hook, LoadCheckpointHook, LoggerHook
from ..hooks.hook import EVALUATION_STAGES, STAGES
from ..hooks.traits import Replay, Traits
from ..optim.spikes import SpikeRules
from ..reporting.stopwatch import Stopwatch
from .progress import SkippedError

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

# A hook's method, and the seconds that the hook has taken, in a list of one.
_Call = tuple[Callable[..., None], list[float]]


class _Calls(dict[str, list[_Call]]):
    """For each stage, the hooks that implement it, so that the others cost nothing. It is filled as stages come."""

    def __init__(self, hooks: list[Hook], stopwatch: Stopwatch) -> None:
        self._timed = [
            (hook, stopwatch.of_hook(hook.name) if hook._engine_traits().is_timed else [0.0]) for hook in hooks
        ]

    def __missing__(self, stage: str) -> list[_Call]:
        self[stage] = [
            (getattr(hook, stage), seconds)
            for hook, seconds in self._timed
            if implements(hook, stage) and stage not in hook._idle_stages
        ]
        return self[stage]


class HookRunner:
    """Holds the hooks, and the core's only reference to the trainer. Without a trainer, it can only list hooks.

    Attributes:
        trainer: The one whose hooks these are.
        has_subclass: Whether it is of a class of the user's.
        calling: The method of a hook that is being called, or None.
        hooks: In the order in which they are called.
        loss_keys: The outputs whose sum is trained.
        spike_rules: Those of the RollbackHook, if the run has one.
        replay: What `engine replay` asks for, if the run is one.
    """

    def __init__(self, trainer: EpochBasedTrainer | None, stopwatch: Stopwatch) -> None:
        self.calling: Callable[..., None] | None = None
        self.hooks: list[Hook] = []
        self.loss_keys: tuple[str, ...] = ("loss",)
        self.spike_rules: SpikeRules | None = None
        self.replay: Replay | None = None
        self._stopwatch = stopwatch
        self.trainer = cast("EpochBasedTrainer", trainer)
        self.has_subclass = not is_built_in(trainer)
        self._calls = _Calls([], stopwatch)
        self._arguments: dict[int, Mapping[str, Any]] = {}  # By id, for the hooks that the config lists.
        self._defaults: list[Hook] = []

    # The list

    def add(self, hook: Hook, *, is_default: bool = False, arguments: Mapping[str, Any] | None = None) -> None:
        """Register a hook. One of a default's class takes its place, unless it has a name of its own."""
        if not isinstance(hook, Hook):
            raise ConfigError(f"A hook must be an instance of a subclass of Hook, found {hook!r}.")
        if any(other is hook for other in self.hooks):
            raise ConfigError(f"This {hook.name} is registered already.")
        replaced = [] if is_default else [default for default in self._defaults if _replaces(hook, default)]
        others = [other for other in self.hooks if not any(other is default for default in replaced)]
        for other in others:
            if other.name == hook.name and _needs_own_name(hook) and _needs_own_name(other):
                raise ConfigError(
                    f"Two hooks are named {hook.name!r}, and their state is saved by name. Give one another `name`."
                )
        if is_default:
            self._defaults.append(hook)
        self._arguments[id(hook)] = arguments or {}
        self.hooks = [*others, hook]
        self.refresh()

    def remove(self, hook: Hook) -> None:
        self.hooks = [other for other in self.hooks if other is not hook]
        self.refresh()

    def refresh(self) -> None:
        """Look at the hooks anew, since their priorities, methods and traits may have changed."""
        self.hooks.sort(key=lambda hook: hook.priority)
        self._calls = _Calls(self.hooks, self._stopwatch)
        traits = self.traits()
        self.loss_keys = next((each.loss_keys for each in traits if each.loss_keys), ("loss",))
        self.spike_rules = next((each.heals for each in traits if each.heals), None)
        self.replay = next((each.replay for each in traits if each.replay), None)

    def describe(self) -> str:
        """A line for each stage, with its hooks and their priorities."""
        rows = ((stage, [hook for hook in self.hooks if implements(hook, stage)]) for stage in STAGES[1:])
        return "\n".join(
            f"  {stage:<22}{', '.join(f'{hook.name} ({hook.priority})' for hook in hooks)}"
            for stage, hooks in rows
            if hooks
        )

    # What the hooks say of themselves

    def stateful(self, stages: Iterable[str] = ("state_dict",)) -> dict[str, Hook]:
        """By name, the hooks whose state is saved, and that implement one of `stages`."""
        return {
            hook.name: hook
            for hook in self.hooks
            if is_stateful(hook) and any(implements(hook, stage) for stage in stages)
        }

    def of_user(self, stages: Iterable[str]) -> list[Hook]:
        """The hooks that are not the engine's own, and that implement one of `stages`."""
        own = [hook for hook in self.hooks if not is_built_in(hook)]
        return [hook for hook in own if any(implements(hook, stage) for stage in stages)]

    def has_users_stage(self, stage: str) -> bool:
        return bool(self.of_user([stage]))

    def evaluates(self) -> bool:
        """Whether a built-in hook asks for evaluations."""
        return any(each.evaluates and each.evaluates[0] != "no" for each in self.traits())

    def is_overridden(self, method: str) -> bool:
        """Whether the trainer is of a subclass of the user's that has its own form of `method`."""
        return not getattr(type(self.trainer), method).__qualname__.startswith("EpochBasedTrainer.")

    def shows_samples(self) -> bool:
        """Whether a hook of the user's has a use for an evaluation that has no data."""
        return bool(self.of_user(["before_val", "after_val"]))

    def looks_at_validation(self) -> bool:
        """Whether the user's code sees an evaluation's batches, and so may take its result from there."""
        return bool(self.of_user(EVALUATION_STAGES)) or self.is_overridden("evaluation_step")

    def has_stage(self, stage: str) -> bool:
        return bool(self._calls[stage])

    def arguments_of(self, hook: Hook) -> Mapping[str, Any]:
        """What the config lists for a hook, as it is stored."""
        return self._arguments[id(hook)]

    def longest_window(self) -> int:
        """The most batches that the hooks are going to put in one update."""
        return max((size for each in self.traits() for _, size in ((0, each.window), *each.window_from)), default=1)

    def traits(self) -> list[Traits]:
        return [hook._engine_traits() for hook in self.hooks]

    @property
    def load_hook(self) -> LoadCheckpointHook:
        return next(hook for hook in self.hooks if isinstance(hook, LoadCheckpointHook))

    # Calls to the hooks

    def invoke(self, stage: str, *arguments: Any) -> None:
        """Call `stage(trainer, *arguments)` on the hooks that implement it, and add up their time."""
        for method, seconds in self._calls[stage]:
            outer, self.calling = self.calling, method
            started = perf_counter()
            method(self.trainer, *arguments)
            seconds[0] += perf_counter() - started
            self.calling = outer

    def invoke_without_outputs(self, stage: str) -> None:
        """In a skipped iteration. A hook's stage ends where it asks for the outputs, and the next hook's begins."""
        for method, _ in self._calls[stage]:
            self.calling = method
            with suppress(SkippedError):
                method(self.trainer)
        self.calling = None

    def show(self, method: str, *arguments: Any) -> bool:
        """Call `write_image` or `write_text` on the loggers that have it. Returns whether there is one."""
        loggers = [hook for hook in self.hooks if isinstance(hook, LoggerHook)]
        able = [hook for hook in loggers if getattr(type(hook), method) is not getattr(LoggerHook, method)]
        for hook in able:
            getattr(hook, method)(self.trainer, *arguments)
        return bool(able)

    def tell_of_error(self, error: BaseException, on_failure: Callable[[], None]) -> None:
        """Call `on_exception` on every hook, also after one of them has failed."""
        for method, _ in self._calls["on_exception"]:
            try:
                method(self.trainer, error)
            except Exception:
                on_failure()

    def tell_loggers_of_rollback(self) -> None:
        """A window has been taken back, with whatever they have written in it."""
        for hook in self.hooks:
            if isinstance(hook, LoggerHook):
                hook._engine_after_rollback(self.trainer)

    def load(self, hook: LoadCheckpointHook, name: Name, load_all_state: bool, strict: bool | None) -> None:
        """Every load of ours goes by way of the hook's `load_checkpoint`, which a subclass may override."""
        hook.load_checkpoint(name, self.trainer, load_all_state, strict)

    # Calls to the trainer's methods that a subclass may override

    def train_step(self, model: nn.Module, batch: Any) -> Any:
        return self.trainer.train_step(model, batch)

    def evaluation_step(self, batch: Any) -> Any:
        return self.trainer.evaluation_step(batch)

    def update(self, loss: torch.Tensor, weight: Any) -> None:
        self.trainer.update(loss, weight=weight)

    def autocast(self) -> AbstractContextManager[Any]:
        return self.trainer.autocast()


def implements(hook: Hook, stage: str) -> bool:
    """Whether a hook has a method for `stage` that is not the base class's, or one for its generic form."""
    if not hasattr(Hook, stage):
        return hasattr(hook, stage)
    generic = stage.replace("_train_", "_").replace("_val_", "_")
    names = {stage, generic} if hasattr(Hook, generic) else {stage}
    return any(name in vars(hook) or getattr(type(hook), name) is not getattr(Hook, name) for name in names)


def is_built_in(value: object) -> bool:
    """Whether its class is the engine's own, and not a subclass of the user's."""
    return libraries.is_core(type(value).__module__)


def is_stateful(hook: Hook) -> bool:
    """Whether a checkpoint has state for it."""
    return hook._should_save and implements(hook, "state_dict")


def _replaces(hook: Hook, default: Hook) -> bool:
    is_for_same_optimizer = hook._engine_traits().optimizer in (None, default._engine_traits().optimizer)
    return isinstance(hook, type(default)) and not hook._engine_has_own_name() and is_for_same_optimizer


def _needs_own_name(hook: Hook) -> bool:
    return is_stateful(hook) or hook._engine_traits().needs_own_name
