"""Builds a run's hooks: the defaults, as the config's shorthands set them, and the ones that it lists."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..builder import HOOKS, build_hook
from ..builder.build import split_spec
from ..config.loading import LoadedConfig
from ..config.paths import ConfigPath
from ..hooks import Hook
from ..training.hook_runner import HookRunner


@dataclass
class _Entry:
    """A default hook, before it is built."""

    kind: str
    arguments: Any  # A mapping, or the shorthand's None, True or False.
    place: ConfigPath


def add_all_hooks(
    hooks: HookRunner, config: LoadedConfig, callbacks: Any, *, has_validation: bool, has_scheduler: bool
) -> None:
    """The config's hooks, and then the `callbacks`.

    Without validation data, `evaluation.period` is for the user's hooks that show something at that interval.
    """
    add_configured_hooks(hooks, config, has_validation=has_validation, has_scheduler=has_scheduler)
    for hook in [callbacks] if isinstance(callbacks, Hook) else callbacks or ():
        hooks.add(hook)
    entry = _evaluation_entry(config)
    if not has_validation and entry.arguments not in (None, False) and hooks.shows_samples() and not hooks.evaluates():
        _add(hooks, _build(entry), entry.place, is_default=True)


def add_configured_hooks(hooks: HookRunner, config: LoadedConfig, *, has_validation: bool, has_scheduler: bool) -> None:
    """Add the default hooks, and then those of `train.hooks`.

    A listed hook of a default's class takes that one's place, with the shorthand's arguments under its own.
    """
    defaults = [entry for entry in _defaults(config, has_validation, has_scheduler) if entry.arguments is not False]
    shorthands = [(_build(entry), entry) for entry in defaults]
    for hook, entry in shorthands:
        _add(hooks, hook, entry.place, is_default=entry.kind != "BestCkptSaverHook")
    configured: set[int] = set()
    for index, spec in enumerate(config.settings.train.hooks):
        place = config.place / "train" / "hooks" / index
        factory, given = split_spec(spec, HOOKS, place)
        for position, (default, entry) in enumerate(shorthands):
            is_same_kind = isinstance(factory, type) and issubclass(factory, type(default))
            if not is_same_kind or "name" in given or entry.kind == "BestCkptSaverHook" or "name" in _arguments(entry):
                continue
            if position in configured:
                raise place.error(f"{entry.kind} is listed twice. To have two, give one a `name`.")
            configured.add(position)
            spec = {**_arguments(entry), **spec}
        hook, stored = build_hook(spec, place=place), config.stored["train"]["hooks"][index]
        listed = {key: stored[key] for key in given if key != "type"} if isinstance(stored, dict) else {}
        _add(hooks, hook, place, arguments=listed)


def _add(
    hooks: HookRunner,
    hook: Hook,
    place: ConfigPath,
    *,
    is_default: bool = False,
    arguments: Mapping[str, Any] | None = None,
) -> None:
    """Register a hook, and give a refusal its place in the config."""
    with place.errors():
        hooks.add(hook, is_default=is_default, arguments=arguments)


def _arguments(entry: _Entry) -> dict[str, Any]:
    return entry.arguments if isinstance(entry.arguments, dict) else {}


def _build(entry: _Entry) -> Hook:
    hook: Hook = build_hook({"type": entry.kind, **_arguments(entry)}, place=entry.place)
    return hook


def options_of(spec: dict[str, Any] | None, place: ConfigPath) -> dict[str, Any]:
    """The `options` of an optimizer's or a scheduler's section, which are for its hook."""
    options = (spec or {}).get("options") or {}
    if not isinstance(options, dict):
        raise (place / "options").error(f"expected a mapping, found {options!r}.")
    return options


def _scheduler_options(spec: dict[str, Any] | None, place: ConfigPath) -> dict[str, Any]:
    """A plateau scheduler does not show whether its `mode` of `min` was given, but the config does."""
    return ({"rule": "min"} if (spec or {}).get("mode") == "min" else {}) | options_of(spec, place)


def _defaults(config: LoadedConfig, has_validation: bool, has_scheduler: bool) -> Iterator[_Entry]:
    """The default hooks, each with the section of the config that is its shorthand."""
    train, at = config.settings.train, config.place / "train"
    yield _Entry("LoadCheckpointHook", None, at)
    yield _Entry("NonFiniteHook", None, at)
    yield _optimizer_entry(config)
    if has_validation:
        yield _evaluation_entry(config)
    if train.optimizers:
        for name, named in train.optimizers.items():
            if named.lr_scheduler:
                place = at / "optimizers" / name / "lr_scheduler"
                own = {"optimizer": name, "name": f"LrSchedulerHook/{name}"}
                yield _Entry("LrSchedulerHook", own | _scheduler_options(named.lr_scheduler, place), place / "options")
    elif has_scheduler:
        place = at / "lr_scheduler"
        yield _Entry("LrSchedulerHook", _scheduler_options(train.lr_scheduler, place), place / "options")
    yield _Entry("CheckpointHook", train.checkpoint.period, at / "checkpoint" / "period")
    if train.checkpoint.best is not None:
        yield _Entry("BestCkptSaverHook", train.checkpoint.best, at / "checkpoint" / "best")
    yield _Entry("IterTimerHook", None, at)
    yield _Entry("TextLoggerHook", train.logging, at / "logging")
    yield _Entry("ProgressHook", train.progress, at / "progress")


def _evaluation_entry(config: LoadedConfig) -> _Entry:
    return _Entry("EvaluationHook", config.settings.evaluation.period, config.place / "evaluation" / "period")


def _optimizer_entry(config: LoadedConfig) -> _Entry:
    """OptimizerHook has the single optimizer's options. Of several optimizers, it has the window that they share."""
    train, at = config.settings.train, config.place / "train"
    if not train.optimizers:
        return _Entry("OptimizerHook", options_of(train.optimizer, at / "optimizer"), at / "optimizer" / "options")
    factors = set()
    for name, named in train.optimizers.items():
        place = at / "optimizers" / name / "optimizer"
        factors.add(
            build_hook(
                {"type": "OptimizerHook", **options_of(named.optimizer, place)}, place=place / "options"
            ).cumulative_iters
        )
    if len(factors) > 1:
        raise (at / "optimizers").error("all optimizers share one window, so their cumulative_iters must be equal.")
    return _Entry("OptimizerHook", {"cumulative_iters": factors.pop()}, at / "optimizers")
