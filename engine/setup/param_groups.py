"""Builds an optimizer over the groups that `train.param_groups` makes of its parameters."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import rng
from ..builder import LR_SCHEDULERS, OPTIMIZERS
from ..builder.arguments import check_arguments, parameters
from ..builder.build import build_lr_scheduler, build_optimizer_over, construct, split_spec
from ..config.paths import ConfigPath
from ..config.schema import ParamGroup
from ..errors import first_few, suggest
from ..optim import groups, kinds
from ..wrappers import named_parameters

# The arguments of schedulers that replace the optimizer's rate, and take a list with one for each group.
_OWN_RATES = ("max_lr", "base_lr")
_TRIAL_WIDTH = 8  # The most that a stand-in for a parameter has in each dimension.
_TRIAL_STEPS = 2  # An optimizer's first step often only sets up its state.


@dataclass
class Group:
    """One parameter group. That of the parameters which no rule matches has no name."""

    name: str | None
    parameters: list[nn.Parameter]
    settings: dict[str, Any]  # Those that it does not take from the optimizer.


@dataclass
class GroupedOptimizer:
    """An optimizer, with its groups in their order."""

    optimizer: Optimizer
    groups: list[Group]

    def build_scheduler(self, spec: dict[str, Any], *, place: ConfigPath) -> Any:
        """The groups' rates keep their proportions, also under a scheduler that sets a rate of its own."""
        if not any("lr" in group.settings for group in self.groups):
            return build_lr_scheduler(self.optimizer, spec, place=place)
        before = self._rates()
        usual = float(self.optimizer.defaults.get("lr") or max(before))
        scheduler = build_lr_scheduler(
            self.optimizer, _scaled(spec, [rate / usual for rate in before], place), place=place
        )
        if len(set(before)) > 1 and len(after := set(self._rates())) == 1 and after != {0}:
            raise place.error(f"{type(scheduler).__name__} gives all groups one rate, which undoes train.param_groups.")
        if (floor := getattr(scheduler, "eta_min", 0)) > min(before):
            raise place.error(f"eta_min is {floor:g} for all groups, so the rate of {min(before):g} would rise to it.")
        return scheduler

    def _rates(self) -> list[float]:
        return [float(group.get("initial_lr", group["lr"])) for group in self.optimizer.param_groups]


class Grouping:
    """The rules, applied to one model. It notes which of them have made a group."""

    def __init__(self, rules: list[ParamGroup], model: nn.Module, place: ConfigPath) -> None:
        self.rules, self._model, self._place = rules, model, place
        self._names = [rule.name or groups.describe(rule) for rule in rules]
        for index, rule in enumerate(rules):
            with (place / index).errors():
                groups.check_matches(rule, model)
        self._rule_of = groups.first_matches(rules, model)
        self._used: set[int] = set()

    def build(self, chosen: list[nn.Parameter], spec: dict[str, Any], place: ConfigPath) -> GroupedOptimizer:
        """A group for each rule that matches some of `chosen`, and then one for the rest."""
        factory, given = split_spec(spec, OPTIMIZERS, place)
        members: dict[int, list[nn.Parameter]] = {}
        for parameter in chosen:
            members.setdefault(self._rule_of.get(parameter, len(self.rules)), []).append(parameter)
        rest = [Group(None, members.pop(len(self.rules)), {})] if len(self.rules) in members else []
        made = {at: Group(self._names[at], members[at], self._settings(at, factory, given)) for at in sorted(members)}
        listed = [{"params": list(group.parameters), **group.settings} for group in (*made.values(), *rest)]
        optimizer = build_optimizer_over(listed if made else chosen, spec, place)
        if made and [list(map(id, each["params"])) for each in optimizer.param_groups] != [
            list(map(id, group.parameters)) for group in (*made.values(), *rest)
        ]:
            raise place.error(f"{type(optimizer).__name__} makes groups of its own, so train.param_groups can't apply.")
        known = {*optimizer.defaults, *parameters(factory)[0]} - {"params"}
        undeclared = {key for group in made.values() for key in group.settings} - known
        unread = _unread_settings(undeclared, [*made.values(), *rest], spec, place) if undeclared else set()
        for index, group in made.items():
            for key in sorted(group.settings.keys() & unread):
                hint = suggest(key, {*known, *ParamGroup.model_fields})
                raise (self._place / index).error(f"{type(optimizer).__name__} has no setting {key!r}.{hint}")
        self._used |= made.keys()
        return GroupedOptimizer(optimizer, [*made.values(), *rest])

    def of_loss(self, named: Mapping[str, nn.Parameter], spec: Any, place: ConfigPath) -> list[dict[str, Any]]:
        """Groups for the loss's parameters, whose names begin with `loss.`. Under FSDP they alone are not sharded."""
        factory, given = split_spec(spec, OPTIMIZERS, place)
        members: dict[int | None, list[nn.Parameter]] = {}
        for name, parameter in named.items():
            fitting = (at for at, rule in enumerate(self.rules) if groups.fits(rule, f"loss.{name}", parameter))
            members.setdefault(next(fitting, None), []).append(parameter)
        return [
            {"params": chosen, **({} if at is None else self._settings(at, factory, given))}
            for at, chosen in members.items()
        ]

    def _settings(self, index: int, factory: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """What a rule sets for its group, checked as the optimizer would check its own arguments."""
        rule, place, known = self.rules[index], self._place / index, parameters(factory)[0]
        settings = dict(rule.model_extra or {})
        if "params" in settings:
            raise place.error("a rule has no `params`. Choose its parameters by `match`, `min_ndim` and `max_ndim`.")
        settings |= check_arguments(factory, {key: settings[key] for key in settings if key in known}, known, place)
        if rule.lr_scale != 1:
            rate = settings.get("lr", given.get("lr", known["lr"].default if "lr" in known else None))
            if not isinstance(rate, (int, float)):
                raise place.error("lr_scale needs a rate to scale. Give the optimizer an `lr`.")
            settings["lr"] = rate * rule.lr_scale
        for key in ("lr", "weight_decay"):  # An optimizer checks its own arguments, but not a group's.
            if isinstance(settings.get(key), (int, float)) and not settings[key] >= 0:
                raise (place / key).error(f"expected 0 or more, found {settings[key]}.")
        if factory in vars(torch.optim).values():  # torch's are safe to build twice.
            own = {key: value for key, value in {**given, **settings}.items() if key in known}
            construct(factory, own, place, [nn.Parameter(torch.zeros(2, 2))])
        return settings

    def check_all_used(self) -> None:
        """Refuse a rule that has made no group, and two that have one name."""
        for index, name in enumerate(self._names):
            if index not in self._used:
                cause = (
                    "are in no optimizer of the config" if index in self._rule_of.values() else "match earlier rules"
                )
                raise (self._place / index).error(
                    f"{groups.describe(self.rules[index])} matches no parameter: all that fit {cause}."
                )
            if name in self._names[:index]:
                raise (self._place / index).error(f"two groups are named {name!r}.")

    def table(self, built: Mapping[str, GroupedOptimizer]) -> str:
        """The groups with their sizes and settings, for the log. It is empty if no rule or selection has made any."""
        names = {parameter: name for name, parameter in named_parameters(self._model).items()}
        rows = [["optimizer", "group", "tensors", "values", "settings", "parameters"]]
        for name, each in built.items():
            keys = dict.fromkeys(["lr", *(key for group in each.groups for key in group.settings)])
            for group, live in zip(each.groups, each.optimizer.param_groups, strict=False):
                values = {**live, "lr": live.get("initial_lr", live.get("lr")), **group.settings}
                count = sum(tensor.numel() for tensor in group.parameters if not nn.parameter.is_lazy(tensor))
                rows.append(
                    [
                        type(each.optimizer).__name__ if len(built) == 1 else name,
                        group.name or ("the rest" if len(each.groups) > 1 else "all"),
                        str(len(group.parameters)),
                        f"{count:,}",
                        " ".join(f"{key}={_shown(values[key])}" for key in keys if key in values),
                        first_few((names[parameter] for parameter in group.parameters), 2),
                    ]
                )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)
        return "\n".join(lines) if built else ""


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _scaled(spec: Any, factors: list[float], place: ConfigPath) -> Any:
    """A scheduler's section, with a list by group in place of each rate that would replace the optimizer's."""
    factory, given = split_spec(spec, LR_SCHEDULERS, place)
    if isinstance(given.get("schedulers"), list):
        parts = enumerate(given["schedulers"])
        given["schedulers"] = [_scaled(part, factors, place / "schedulers" / index) for index, part in parts]
    for key in _OWN_RATES if str(getattr(factory, "__module__", "")).startswith("torch.") else ():
        if isinstance(given.get(key), (int, float)):
            given[key] = [given[key] * factor for factor in factors]
    return {**given, "type": factory}


class _WatchedGroup(dict[str, Any]):
    """A parameter group that takes each key which is looked up out of the set `unread`."""

    def __init__(self, content: Mapping[str, Any], unread: set[str]) -> None:
        super().__init__(content)
        self._unread = unread

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._unread.discard(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return super().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return super().setdefault(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._unread.discard(key)
        return super().pop(key, *default)


def _unread_settings(keys: set[str], real: list[Group], spec: Any, place: ConfigPath) -> set[str]:
    """Those of `keys` that the optimizer of `spec` does not look up in its groups.

    Some optimizers have settings for groups alone, such as `use_muon`, which no signature declares. So a second one is
    built over small stand-ins for the parameters, and takes steps on them if its constructor has not read all keys.
    """
    unread = set(keys)
    stand_ins = [_stand_in(group.parameters[0]) for group in real]
    watched = [
        _WatchedGroup({"params": [stand_in], **group.settings}, unread)
        for stand_in, group in zip(stand_ins, real, strict=True)
    ]

    def closure() -> torch.Tensor:
        for stand_in in stand_ins:
            stand_in.grad = torch.rand_like(stand_in)
        return torch.ones(())

    # An optimizer may need more than this gives it. What it has read until then still counts.
    with rng.preserved(seed=0), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        trial = build_optimizer_over(watched, spec, place)
        if kinds.has_modes(trial):
            trial.train()
        for _ in range(_TRIAL_STEPS if unread else 0):
            closure()
            trial.step(*([closure] if kinds.takes_closure(trial) else []))
    return unread


def _stand_in(parameter: nn.Parameter) -> nn.Parameter:
    """A small parameter with as many dimensions, on the same device if that one has memory."""
    shape = (_TRIAL_WIDTH, _TRIAL_WIDTH) if nn.parameter.is_lazy(parameter) else parameter.shape
    device = "cpu" if parameter.is_meta else parameter.device
    return nn.Parameter(torch.ones([min(size, _TRIAL_WIDTH) for size in shape], device=device))
