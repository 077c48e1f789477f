"""Builds a run's optimizers, their parameter groups and their schedulers, and refuses those that can't train."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..builder.build import build_lr_scheduler, build_optimizer
from ..config.paths import ConfigPath
from ..config.schema import NamedOptimizer, TrainSettings
from ..errors import ConfigError, first_few, suggest
from ..hooks import OptimizerHook
from ..model.modules import Modules
from ..optim import groups, kinds
from ..optim.optimization import DEFAULT, Optimization, OptimizerEntry
from ..plan import RunPlan
from ..wrappers import named_parameters, unwrap
from .default_hooks import options_of
from .param_groups import GroupedOptimizer, Grouping

Pairs = dict[str, tuple[Optimizer, Any]]  # The optimizers that the user has built, each with its scheduler or None.


def given_pairs(optimizers: Any) -> Pairs:
    """The `optimizers` argument by name."""
    pairs: Pairs = {}
    for name, pair in (optimizers if isinstance(optimizers, Mapping) else {DEFAULT: optimizers}).items():
        pair = pair if isinstance(pair, (tuple, list)) else (pair, None)
        if (
            len(pair) != 2
            or isinstance(pair[1], Optimizer)
            or not (pair[0] is None or hasattr(pair[0], "param_groups"))
        ):
            raise ConfigError("optimizers must be (optimizer, scheduler), or a mapping of names to such pairs.")
        optimizer = pair[0] or getattr(pair[1], "optimizer", None)
        if optimizer is not None:
            pairs[name] = (optimizer, pair[1])
    return pairs


def build_optimization(plan: RunPlan, modules: Modules, given: Pairs) -> Optimization:
    """The run's optimizers: those that are `given`, and those of the config that have another name."""
    train, at, model = plan.train, plan.place / "train", unwrap(modules.trained)
    sections: dict[str, tuple[Any, ConfigPath]] = {
        name: (named, at / "optimizers" / name) for name, named in (train.optimizers or {}).items()
    }
    if not sections and set(given) <= {DEFAULT}:
        sections = {DEFAULT: (train, at)}
    to_build = {name: section for name, (section, _) in sections.items() if name not in given and section.optimizer}
    shares = _shares(model, to_build, given, at / "optimizers")
    if train.param_groups and given and not to_build:
        raise (at / "param_groups").error(
            "the optimizer was passed, and has its own groups. Take these rules out, or name it in train.optimizer."
        )
    grouping = Grouping(train.param_groups if to_build else [], model, at / "param_groups")
    # The loss's parameters go to the optimizer that has chosen none.
    takes_rest = next((name for name, section in to_build.items() if _takes_rest(name, section, model)), None)
    entries: dict[str, OptimizerEntry] = {}
    grouped: dict[str, GroupedOptimizer] = {}
    for name in {**sections, **given}:
        section, place = sections.get(name, (None, at))
        optimizer, scheduler = given.get(name, (None, None))
        share = shares.get(name)
        if isinstance(share, nn.Module) and not grouping.rules:
            optimizer = build_optimizer(share, section.optimizer, place=place / "optimizer")
        elif share is not None:
            grouped[name] = grouping.build(_parameters_in(share), section.optimizer, place / "optimizer")
            optimizer = grouped[name].optimizer
        if optimizer is None:
            continue
        if name == takes_rest and any(each.requires_grad for each in modules.loss_parameters):
            named = dict(modules.named_loss_parameters())
            for group in grouping.of_loss(named, section.optimizer, place / "optimizer"):
                _add_group(optimizer, group)
        if scheduler is None and section is not None and section.lr_scheduler is not None:
            build = grouped[name].build_scheduler if name in grouped else partial(build_lr_scheduler, optimizer)
            scheduler = build(section.lr_scheduler, place=place / "lr_scheduler")
        # With a single optimizer, its options are those of OptimizerHook.
        options = options_of(section.optimizer, place / "optimizer") if isinstance(section, NamedOptimizer) else {}
        entries[name] = OptimizerEntry(
            optimizer,
            scheduler,
            group_names=[group.name for group in grouped[name].groups] if name in grouped else (),
            clip=OptimizerHook(grad_clip=options.get("grad_clip")).clip,
            has_closure=bool(options.get("closure")),
        )
    grouping.check_all_used()
    is_split = any(isinstance(share, list) for share in shares.values())
    is_joint = len(entries) > 1 and (not plan.has_own_step or (is_split and DEFAULT not in entries))
    return Optimization(entries, model, plan, is_joint=is_joint, layout=grouping.table(grouped))


def _add_group(optimizer: Any, group: dict[str, Any]) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):  # It can have only one.
        optimizer.param_groups[0]["params"] += group["params"]
    else:
        optimizer.add_param_group(group)


def _takes_rest(name: str, section: NamedOptimizer | TrainSettings, model: nn.Module) -> bool:
    if isinstance(section, TrainSettings):
        return True
    is_of_module = section.module is not None or name in dict(model.named_modules(remove_duplicate=False))
    return not is_of_module and not groups.has_conditions(section)


def _shares(
    model: nn.Module, sections: dict[str, NamedOptimizer | TrainSettings], given: Pairs, at: ConfigPath
) -> dict[str, nn.Module | list[nn.Parameter]]:
    """What each optimizer of the config trains: a module, or the parameters that it has chosen or is left with."""
    shares: dict[str, nn.Module | list[nn.Parameter]] = {}
    for name, section in sections.items():
        if isinstance(section, TrainSettings):
            shares[name] = model
        elif groups.has_conditions(section):
            inside = set(_submodule(model, section.module or "", at / name).parameters())
            with (at / name).errors():
                groups.check_matches(section, model)
            shares[name] = [parameter for parameter in groups.select(section, model) if parameter in inside]
            if not shares[name]:
                raise (at / name).error(f"{groups.describe(section)} matches no parameter of {section.module!r}.")
        elif not _takes_rest(name, section, model):
            shares[name] = _submodule(model, name if section.module is None else section.module, at / name)
    claims = {name: _parameters_in(share) for name, share in shares.items()}
    claims |= {name: kinds.parameters_of(optimizer) for name, (optimizer, _) in given.items()}
    others = [name for name in sections if name not in shares]
    claimed = {parameter for claim in claims.values() for parameter in claim}
    rest = [parameter for parameter in model.parameters() if parameter not in claimed]
    if len(others) > 1 or (others and not rest):
        why = f"{others[0]!r} gets the rest" if rest else "the other optimizers leave no parameter"
        raise (at / others[-1]).error(
            f"the model has no submodule {others[-1]!r}, and {why}.{suggest(others[-1], _outer_modules(model))} "
            "Give it a `module`, or choose its parameters by `match`, `min_ndim` and `max_ndim`."
        )
    if any(isinstance(share, list) for share in shares.values()):
        with at.errors():
            groups.check_disjoint(claims, model)
    return shares | dict.fromkeys(others, rest)


def _parameters_in(share: nn.Module | list[nn.Parameter]) -> list[nn.Parameter]:
    return list(share.parameters()) if isinstance(share, nn.Module) else share


def _submodule(model: nn.Module, path: str, place: ConfigPath) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        hint = suggest(path, _outer_modules(model))
        raise (place / "module").error(f"the model has no submodule {path!r}.{hint}") from None


def _outer_modules(model: nn.Module) -> list[str]:
    return [path for path, _ in model.named_modules() if path and path.count(".") < 2]


def check_optimizers(
    plan: RunPlan, optimization: Optimization, modules: Modules, logger: logging.Logger, *, gives_closure: bool
) -> None:
    """Refuse optimizers that can't train this model. With `gives_closure`, a hook is going to give each a closure."""
    updaters, place, model = optimization.updaters.values(), plan.place, unwrap(modules.trained)
    if not updaters:
        raise place.error("there is no optimizer. Set train.optimizer, or pass optimizers=(optimizer, scheduler).")
    with_closure = [each for each in updaters if gives_closure or each.needs_closure]
    for updater in with_closure:
        start = f"{type(updater.optimizer).__name__} gets a closure"
        if updater.scaler is not None:
            raise place.error(f"{start}, which the gradient scaler of fp16 can't handle. Use bf16.")
        if modules.placement.is_sharded:
            raise place.error(f"{start}, and would see only this rank's shards under FSDP. Use DDP.")
        if not kinds.takes_closure(updater.optimizer):
            raise place.error(f"{start}, but its step takes none. Take `closure` out of its options.")
    if optimization.is_joint:
        has_forward = type(model).forward is not nn.Module.forward or "forward" in vars(model)
        if not has_forward and not plan.has_own_step:
            raise place.error("the model has no forward, so override train_step, and call update for each optimizer.")
        optimization.check_joint(bool(with_closure))
    trained = {parameter for updater in updaters for parameter in updater.parameters}
    if trained.isdisjoint(model.parameters()) and any(each.requires_grad for each in model.parameters()):
        raise ConfigError("The optimizer has none of this model's parameters. Build it from the model that you pass.")
    named = named_parameters(model) | {f"the loss's {name}": each for name, each in modules.named_loss_parameters()}
    idle = [name for name, each in named.items() if each.requires_grad and each not in trained]
    if idle:  # Only a rule or an optimizer that was passed can have left them out.
        logger.info(f"No optimizer has {first_few(idle)}, so that is not trained.")
