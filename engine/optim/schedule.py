"""An optimizer's rate over time, and how it goes on after a resume with the same or other settings."""

from __future__ import annotations

import contextlib
import copy
import enum
import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from ..errors import CheckpointError, ConfigError
from ..torch_private import parts_of_scheduler
from ..trees import leaves, map_leaves
from .stable_decay import Outlook, WarmupStableDecay
from .warmup import Warmup

_SCHEDULED = ("lr", "initial_lr", "momentum", "betas", "weight_decay")
_NOT_SETTINGS = ("params", "param_names")
# The state that torch's optimizers create at their first step only, by the setting that needs it.
_STATE_FOR = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}
_FIRST_GIVEN: weakref.WeakKeyDictionary[LRScheduler, Any] = weakref.WeakKeyDictionary()
_BY_GROUP = ("base_lrs", "lr_lambdas", "min_lrs")  # What torch's schedulers list for each parameter group.
_NO_CURVE = {"last_epoch", "verbose", "optimizer"}  # A scheduler's arguments that don't shape its curve.
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Schedule:
    """An optimizer's scheduler, if it has one, with its warm-up. LrSchedulerHook drives it.

    It keeps the settings that the run was given apart from what the scheduler has made of them. So a resume can tell
    what the user has changed: then the change stays in force, and the schedule is rebuilt up to the checkpoint's step.
    """

    def __init__(self, optimizer: Optimizer, scheduler: Any, group_names: Sequence[str | None] = ()) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.warmup: Warmup | None = None
        self.unit: str | None = None  # "epoch", "iter" or "updates", once a hook drives the schedule.
        self.steps = 0
        self.group_names = list(group_names)  # Of the groups that rules have made. None for that of the rest.
        self._takes_count = hasattr(scheduler, "step") and _needed_by(scheduler.step) == ["epoch"]
        self._given_groups = self._groups()
        self._followed_groups: int | None = len(optimizer.param_groups)  # None after the scheduler was loaded.
        self._given_scheduler = copy.deepcopy(self.scheduler_state())
        if isinstance(scheduler, LRScheduler):
            # A notebook hands the same objects to a new trainer, by which time they have moved on.
            given = _FIRST_GIVEN.setdefault(scheduler, (self._given_groups, self._given_scheduler))
            self._given_groups, self._given_scheduler = given
        # During warm-up, the rates without it. Most schedulers compute the next rate from the current one.
        self._regular: list[float] | None = None
        self._by_start: dict[str, Any] = {}  # The settings that others have changed before the first batch.
        self._last_seen: dict[str, Any] | None = self._settings()  # None between two starts.

    @property
    def is_plateau(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def rates(self) -> list[float]:
        """NaN for a group that has none, because the optimizer finds its own."""
        return [math.nan if group.get("lr") is None else float(group["lr"]) for group in self.optimizer.param_groups]

    def named_rates(self, key: str) -> dict[str, float]:
        """For the log: the main rate under `key`, and that of each group that a rule has made."""
        rates, names = self.rates, self.group_names
        named = {key: rates[names.index(None) if None in names else 0]}
        named |= {f"{key}/{name}": rate for name, rate in zip(names, rates, strict=False) if name is not None}
        return {name: rate for name, rate in named.items() if not math.isnan(rate)}

    @property
    def reads_length(self) -> bool:
        return isinstance(self.scheduler, WarmupStableDecay)

    def fit_to(self, outlook: Outlook) -> str | None:
        """For a schedule that `reads_length`, once all is restored. Returns a remark for the log."""
        self._lift_warmup()
        try:
            return self.scheduler.fit_to(outlook)  # type: ignore[no-any-return]
        finally:
            self._apply_warmup()

    @property
    def fault(self) -> str | None:
        """Why this schedule can't be driven in its unit."""
        kind, step = type(self.scheduler).__name__, getattr(self.scheduler, "step", None)
        if self.warmup is not None and any(map(math.isnan, self.rates)):
            return f"A warm-up needs a rate, and {type(self.optimizer).__name__} has lr=None."
        if self.scheduler is None or self.is_plateau:
            return None
        if self.reads_length and self.unit != "updates":
            return f"{kind} counts updates, so it needs lr_strategy: by_update, which is its default."
        if any(isinstance(each, WarmupStableDecay) for each in parts_of_scheduler(self.scheduler)):
            return f"WarmupStableDecay spans the whole run, so it can't be a part of {kind}."
        if not callable(step) or (needed := _needed_by(step)) not in ([], ["epoch"]):
            lack = f"needs {', '.join(needed)}" if callable(step) else "does not exist"
            return f"{kind}.step {lack}. Set lr_strategy to no, and step it in a hook of your own."
        if needed and any(isinstance(each, ReduceLROnPlateau) for each in vars(self.scheduler).values()):
            return f"{kind}.step needs a metric. Use torch's ReduceLROnPlateau."
        if needed and getattr(self.scheduler, "t_in_epochs", self.unit == "epoch") != (self.unit == "epoch"):
            fitting = "by_epoch" if self.scheduler.t_in_epochs else "by_update"
            return f"{kind} has t_in_epochs={self.scheduler.t_in_epochs}, so it needs lr_strategy: {fitting}."
        return None

    def drive(self, unit: str | None, warmup: Warmup | None) -> None:
        """Count in `unit` from now on: one of the trainer's counters, or None if the user's code steps it."""
        self._note_changes()
        self._lift_warmup()
        self.unit, self.warmup = unit, warmup
        self._apply_warmup()
        self._last_seen = self._last_seen and self._settings()

    def set_mode(self, mode: str) -> None:
        """Tell a plateau scheduler that has seen no value yet whether its metric should fall or rise."""
        worst = math.inf if mode == "min" else -math.inf
        settings = {"mode": mode, "mode_worse": worst, "best": worst}
        if self.scheduler.mode != mode:
            vars(self.scheduler).update(settings)
            (self._given_scheduler or {}).update(settings)

    def follow_groups(self) -> None:
        """Have one of torch's schedulers cover the optimizer's groups as they are now. A hook may have added some.

        A new group's rate is its peak, and it takes the first group's curve. One that is a function of the step alone
        acts at once.
        """
        groups = self.optimizer.param_groups
        if len(groups) == self._followed_groups or self.unit is None:
            return
        self._followed_groups = len(groups)
        for part in _parts_of(self.scheduler):
            known = len(getattr(part, "base_lrs", groups))
            if known < len(groups) and isinstance(part, (OneCycleLR, CyclicLR)):
                raise ConfigError(
                    f"The optimizer has got a parameter group that {type(part).__name__} has no rates for. Give it "
                    "the group from the start, with its parameters frozen until they are to be trained."
                )
            for group in groups[known:]:
                part.base_lrs = [*part.base_lrs, group.setdefault("initial_lr", copy.deepcopy(group["lr"]))]
            for name in _BY_GROUP:
                values = getattr(part, name, None)
                if isinstance(values, list) and len(values) != len(groups):
                    setattr(part, name, (values + values[:1] * len(groups))[: len(groups)])
            if known < len(groups) and part is self.scheduler and isinstance(part, (WarmupStableDecay, LambdaLR)):
                self._lift_warmup()
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # Of `get_lr` outside a step.
                    self._set_rates(list(map(float, part.get_lr())))
                self._apply_warmup()

    def advance(self) -> None:
        """Take one step. The scheduler sees the rates without the warm-up, which is applied to its result."""
        self.follow_groups()
        self._lift_warmup()
        if self.scheduler is not None and not self.is_plateau:
            if self.steps:
                self._step(self.steps + 1)
            else:
                with warnings.catch_warnings():  # torch warns if the fp16 scaler skipped the first update.
                    warnings.filterwarnings("ignore", "Detected call of")
                    self._step(1)
        self.steps += 1
        self._apply_warmup()

    def _step(self, done: int) -> None:
        """Step the scheduler. timm's keep no count, and are told the epochs that are done, or else the updates."""
        if not self._takes_count:
            self.scheduler.step()
        elif self.unit != "epoch" and hasattr(self.scheduler, "step_update"):
            self.scheduler.step_update(done)
        else:
            self.scheduler.step(done)

    def report(self, metric: float) -> None:
        """Tell a plateau scheduler the latest value of its metric."""
        self.follow_groups()
        self._lift_warmup()
        self.scheduler.step(metric)
        self._apply_warmup()

    def _lift_warmup(self) -> None:
        if self._regular is not None:
            self._set_rates(self._regular)
            self._regular = None

    def _apply_warmup(self) -> None:
        if self.warmup is not None and self.steps < self.warmup.warmup_iters:
            self._regular = self.rates
            self._set_rates([rate * self.warmup.factor(self.steps) for rate in self._regular])

    def _set_rates(self, rates: Sequence[float | None]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group.get("lr"), torch.Tensor) and rate is not None:
                group["lr"].fill_(rate)
            elif rate is None or not math.isnan(rate):
                group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if key not in _NOT_SETTINGS} for group in groups
        ]

    def scheduler_state(self) -> dict[str, Any] | None:
        return None if self.scheduler is None else _state_of(self.scheduler)

    def given(self) -> dict[str, Any]:
        """The settings that the run has started with, as plain values that can be compared."""
        kind = None if self.scheduler is None else type(self.scheduler).__name__
        given: dict[str, Any] = {"optimizer": type(self.optimizer).__name__, "scheduler": kind, "unit": self.unit}
        given |= {"groups": self._given_groups, "state": self._given_scheduler}
        return dict(map_leaves(_comparable, given))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "regular": self._regular, "given": self.given(), "by_start": self._by_start}

    def remember(self) -> Callable[[], None]:
        """Returns what puts the settings and the scheduler back to what they are now."""
        groups, rates = [dict(group) for group in self.optimizer.param_groups], self.rates
        found, scheduler = (self.steps, self._regular), map_leaves(_copied, self.scheduler_state())

        def undo() -> None:
            for group, settings in zip(self.optimizer.param_groups, groups, strict=False):
                group.update(settings)
            self._set_rates(rates)
            self.steps, self._regular = found
            self._followed_groups = None
            if scheduler is not None:
                _load(self.scheduler, scheduler)

        return undo

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around `before_run`, to note the settings that have been changed there, or since the trainer was built."""
        if self._last_seen is None:
            self._by_start, self._last_seen = {}, self._settings()
        try:
            yield
            self._note_changes()
        finally:
            self._last_seen = None

    def _note_changes(self) -> None:
        before = self._last_seen or {}
        self._by_start |= {key: value for key, value in self._settings().items() if before.get(key, value) != value}

    def _settings(self) -> dict[str, Any]:
        """The groups' settings as they are now, by names that people can read."""
        groups = [
            {key: group[key] for key in group if key not in _NOT_SETTINGS} for group in self.optimizer.param_groups
        ]
        return {
            f"{key} of group {index}": map_leaves(_comparable, value)
            for index, group in enumerate(groups)
            for key, value in group.items()
        }

    def undone_at_start(self, state: Mapping[str, Any]) -> list[str]:
        """After `restore`: what was set at the start, unlike in the saved run, and the checkpoint has replaced."""
        now, earlier = self._settings(), state.get("by_start", {})
        return [
            f"{key} to {value}, and it is now {now.get(key)}"
            for key, value in self._by_start.items()
            if value not in (earlier.get(key), now.get(key))
        ]

    def drop_later_keys(self, of_groups: list[set[str]], of_scheduler: set[str]) -> None:
        """Keep only these keys. Loading leaves others alone, and many optimizers add a count at their first step."""
        for group, kept in zip(self.optimizer.param_groups, of_groups, strict=False):
            for key in group.keys() - kept:
                del group[key]
        for key in (self.scheduler_state() or {}).keys() - of_scheduler:
            vars(self.scheduler).pop(key, None)

    def restore(
        self,
        state: Mapping[str, Any],
        scheduler_state: Mapping[str, Any] | None,
        counters: Mapping[str, int],
        order: Sequence[int | None],
    ) -> list[str]:
        """Go on from a checkpoint whose optimizer was just loaded. Returns a line for each changed setting.

        `order` has, for each group, the place of the saved one that it comes from.
        """
        old, new = state["given"], self.given()
        self._followed_groups = None
        self.steps, regular = state["steps"], state["regular"]
        self._regular = regular and [_entry(regular, at, rate) for at, rate in zip(order, self.rates, strict=False)]
        self._lift_warmup()
        before = [_entry(old["groups"], at, {}) for at in order] or old["groups"]
        changes, rescale = self._take_changed_groups(before, new["groups"])
        same_kind = all(old[key] == new[key] for key in ("optimizer", "scheduler", "unit"))
        is_same = same_kind and not rescale and list(leaves(old["state"])) == list(leaves(new["state"]))
        if not same_kind and self.unit is not None:
            self.steps = counters[self.unit]
        elif self.unit is None and scheduler_state:
            self.steps = scheduler_state.get("last_epoch", 0)  # The user's own code steps the scheduler.
        if is_same and scheduler_state is not None:
            _load(self.scheduler, scheduler_state)
            self.follow_groups()
            is_same = not self._lambda_changed()
        if not is_same:
            if same_kind and self.is_plateau and scheduler_state is not None:
                self._set_rates([rate * rescale.get(index, 1) for index, rate in enumerate(self.rates)])
                kept = {key: scheduler_state[key] for key in _PLATEAU_PROGRESS}
                _load(self.scheduler, {**copy.deepcopy(self._given_scheduler or {}), **kept})
                changes.append(f"the plateau schedule keeps its history, and the rate is now {self.rates[0]:g}")
            elif self.scheduler is None and old["scheduler"] is None:
                self._set_rates(
                    [new["groups"][i].get("lr") if i in rescale else rate for i, rate in enumerate(self.rates)]
                )
            elif self.reads_length:
                self._rebuild(scheduler_state.get("phases") if same_kind and scheduler_state else None)
            else:
                self._rebuild()
                changes.append(
                    f"the schedule was rebuilt and advanced to step {self.steps}: the rate is {self.rates[0]:g}"
                )
        if self.unit is None:
            self.steps = state["steps"]
        self._apply_warmup()
        return changes

    def _take_changed_groups(
        self, old: list[dict[str, Any]], new: list[dict[str, Any]]
    ) -> tuple[list[str], dict[int, float]]:
        """Set what the user changed, but for rates. For those, return the factor by group."""
        changes, rescale = {}, {}
        for index, (group, after) in enumerate(zip(self.optimizer.param_groups, new, strict=False)):
            before = _entry(old, index, {})
            rate_before, rate = (given.get("initial_lr", given.get("lr")) for given in (before, after))
            if rate_before != rate:
                rescale[index] = rate / rate_before if rate_before and rate is not None else 1.0
                changes[f"lr: {rate_before} -> {rate}"] = True
            for key in after.keys() - {"lr", "initial_lr"}:
                if before.get(key) != after[key]:
                    group[key] = copy.deepcopy(self._given_groups[index][key])
                    if key in _STATE_FOR and after[key] and isinstance(getattr(self.optimizer, "state", None), dict):
                        for parameter in filter(self.optimizer.state.get, group["params"]):
                            self.optimizer.state[parameter].setdefault(_STATE_FOR[key], torch.zeros_like(parameter))
                    changes[f"{key}: {before.get(key)} -> {after[key]}"] = True
        return sorted(changes), rescale

    def _lambda_changed(self) -> bool:
        """A LambdaLR's function is not in its state, so a change shows only in the rate that it gives."""
        scheduler = self.scheduler
        if type(scheduler) is not LambdaLR:
            return False
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        now = [base * factor(scheduler.last_epoch) for base, factor in pairs]
        return any(rate != last for rate, last in zip(now, scheduler.get_last_lr(), strict=False))

    def _rebuild(self, phases: dict[str, Any] | None = None) -> None:
        """`phases` are those that a schedule which reads the run's length has had so far."""
        # Some optimizers keep their progress among the settings, such as a count of steps. No argument sets that.
        arguments = {*_SCHEDULED, *inspect.signature(type(self.optimizer)).parameters}
        progress = getattr(self.optimizer, "defaults", {}).keys() - arguments
        for group, given in zip(self.optimizer.param_groups, self._given_groups, strict=False):
            group.pop("initial_lr", None)
            group.update({key: copy.deepcopy(given[key]) for key in given if key not in progress})
        if self.scheduler is None:
            return
        _load(self.scheduler, copy.deepcopy(self._given_scheduler))
        self._followed_groups = None
        self.follow_groups()
        if self.reads_length:
            self.scheduler.phases = phases
            self.scheduler.go_to(self.steps)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                for done in range(0 if self.is_plateau else self.steps):
                    self._step(done + 1)
            except ValueError as error:
                raise ConfigError(f"The schedule does not reach the checkpoint's step {self.steps}: {error}") from None

    def preview(self, steps: int) -> list[float]:
        """The main rate before each of the first `steps` steps. The schedule is left as it was."""
        undo, phases = self.remember(), getattr(self.scheduler, "phases", None)
        self.steps, self._regular = 0, None
        try:
            self._rebuild(phases)
            self._apply_warmup()
            rates = []
            for _ in range(steps):
                rates.append(self.named_rates("").get("", math.nan))
                self.advance()
            return rates
        finally:
            undo()

    def catch_up(
        self, scheduler_state: Mapping[str, Any] | None, counters: Mapping[str, int], *, keeps_rate: bool
    ) -> list[str]:
        """In place of `restore`, for another trainer's file. Returns a line for each argument that the config changes.

        With `keeps_rate` the loaded optimizer has the rate, which stays unless the schedule goes on otherwise.
        """
        saved, self._regular = self._groups(), None
        state = dict(scheduler_state or {})
        given = self._given_scheduler or {}
        is_same_kind = bool(given and state) and state.keys() <= given.keys() | {"verbose", "_is_initial"}
        changes = self._other_arguments(state) if is_same_kind else []
        counted = None if self.is_plateau else state.get("last_epoch")
        self.steps = self._position_in(counters, counted, is_same_curve=is_same_kind and not changes)
        # Our scheduler gets to the position by itself, since the file may hold little of it, or another kind's.
        self._rebuild()
        is_as_saved = not changes and counted in (None, self.steps)
        if is_same_kind and (is_as_saved or self.is_plateau):
            taken = state.keys() & (_PLATEAU_PROGRESS if changes else given.keys())
            _load(self.scheduler, (self.scheduler_state() or {}) | {key: state[key] for key in taken})
        self._apply_warmup()
        if keeps_rate:
            for group, values in zip(self.optimizer.param_groups, saved, strict=True):
                scheduled = () if is_as_saved or self.is_plateau else ("lr", "initial_lr")
                group.update({key: value for key, value in values.items() if key not in scheduled})
        return changes

    def _other_arguments(self, state: Mapping[str, Any]) -> list[str]:
        """A line for each argument that the scheduler has been given, and that is another in a file's `state`."""
        given = self._given_scheduler or {}
        names = (inspect.signature(type(self.scheduler)).parameters.keys() & given.keys() & state.keys()) - _NO_CURVE
        pairs = {key: [map_leaves(_comparable, each[key]) for each in (state, given)] for key in sorted(names)}
        return [f"{key}: {old} -> {new}" for key, (old, new) in pairs.items() if old != new]

    def _position_in(self, counters: Mapping[str, int], counted: int | None, *, is_same_curve: bool) -> int:
        """The steps that are done, where a file's scheduler has `counted` some in a unit that it does not name."""
        own, epochs = counters[self.unit] if self.unit else 0, counters["epoch"]
        if counted is None or self.unit is None:
            return own if counted is None else counted
        if self.unit == "epoch" and counted == epochs - 1 and not counters["inner_iter"]:
            return epochs  # The loop has saved before its scheduler's step.
        counts_more = counted > (epochs + 1 if counters["iter"] else 0)
        counts_epochs = max(epochs - 1, 1) <= counted <= epochs < own / 2
        if not (counts_more if self.unit == "epoch" or not counters["iter"] else counts_epochs):
            return counted
        if is_same_curve:
            raise CheckpointError(
                f"The checkpoint's scheduler has made {counted} steps, and by its counters the run has done {epochs} "
                f"epochs and {counters['updates']} updates. Here it steps by {self.unit.removesuffix('s')}. Give it "
                "the lr_strategy that it had, or start anew from the weights: load_all_state=False (--weights-only)."
            )
        return own


def _entry(values: Sequence[Any], at: int | None, default: Any) -> Any:
    return default if at is None or at >= len(values) else values[at]


def _parts_of(scheduler: Any) -> list[Any]:
    """One of torch's schedulers, with those that it is made of."""
    inner = [each for part in parts_of_scheduler(scheduler) for each in _parts_of(part)]
    return [scheduler, *inner] if isinstance(scheduler, LRScheduler) else []


def _needed_by(step: Callable[..., Any]) -> list[str]:
    """The arguments that a scheduler's `step` can't do without."""
    listed = inspect.signature(step).parameters.values()
    is_open = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [each.name for each in listed if each.default is each.empty and each.kind not in is_open]


def _state_of(scheduler: Any) -> dict[str, Any]:
    """By default it is all attributes, which for a user's class may include functions and other schedulers."""
    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else vars(scheduler)
    return {
        key: _state_of(value) if isinstance(value, LRScheduler) else value
        for key, value in state.items()
        if isinstance(value, LRScheduler) or not (callable(value) or isinstance(value, Optimizer))
    }


def _load(scheduler: Any, state: Any) -> None:
    inner = {key: value for key, value in vars(scheduler).items() if isinstance(value, LRScheduler) and key in state}
    for key, value in inner.items():
        _load(value, state[key])
    getattr(scheduler, "load_state_dict", vars(scheduler).update)({**state, **inner})


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _comparable(value: Any) -> Any:
    """A plain value that is equal for equal settings, in any process."""
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, (bool, int, float, str)) else type(value).__name__
