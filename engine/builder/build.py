"""Builds components from specs.

A spec is `{type: ..., **arguments}`, or the type alone. The type is a registered name, a dotted path, or a class or
function. Programs call the `build_...` functions that `engine.builder` exports. The engine itself calls `build`, or
`split_spec` and then `construct`, with the spec's place in the config, so that an error can name it.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..config.loading import merge_config
from ..config.paths import ConfigPath
from ..config.schema import validate
from ..config.secrets import as_found, resolve, secrets_in
from ..errors import ConfigError, nearest
from ..redaction import note_secrets
from .arguments import check_arguments, parameters
from .imports import import_custom
from .registry import (
    DATASETS,
    HOOKS,
    IMPORTABLE,
    LOSSES,
    LR_SCHEDULERS,
    METRICS,
    MODELS,
    OPTIMIZERS,
    TRAINERS,
    Registry,
)

Spec = Mapping[str, Any] | str
Arguments = Mapping[str, Any] | None


def split_spec(spec: Any, registry: Registry, place: ConfigPath) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the class or function that `spec` names, and a copy of its other keys. A bad spec is a `ConfigError`."""
    if isinstance(spec, str) or callable(spec):
        spec = {"type": spec}
    if not isinstance(spec, Mapping):
        raise place.error(f"expected a mapping with a `type`, found {as_found(spec, place)}.")
    if "type" not in spec:
        slip = next((key for key in spec if nearest(key, ["type"])), None)
        raise place.error("the key 'type' is missing." + (f" Is {slip!r} meant to be it?" if slip else ""))
    with (place / "type").errors():
        factory = registry.resolve(spec["type"])
    return factory, {key: value for key, value in spec.items() if key != "type"}


def construct(
    factory: Callable[..., Any], given: Mapping[str, Any], place: ConfigPath, *first: Any, defaults: Arguments = None
) -> Any:
    """Call `factory` with the arguments `given` in a config, once they are checked.

    Args:
        factory: A class or function.
        given: The config's arguments.
        place: Where in the config they are, for errors.
        first: Positional arguments that the engine supplies, such as an optimizer's parameters.
        defaults: Keyword arguments that the engine supplies. `given` wins over them.

    Raises:
        ConfigError: An argument is wrong, or torch refuses it. An error in the user's own code keeps its traceback.
    """
    supplied = [*(defaults or {}), *list(parameters(factory)[0])[: len(first)]]
    arguments = {**(defaults or {}), **check_arguments(factory, given, supplied, place)}
    try:
        return factory(*first, **arguments)
    except ConfigError as error:
        raise place.error(str(error)) from None
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        if str(getattr(factory, "__module__", "")).partition(".")[0] not in ("torch", "torchmetrics"):
            raise
        raise place.error(f"{factory.__name__}: {error}") from None


def build(spec: Any, registry: Registry, place: ConfigPath, *first: Any, defaults: Arguments = None) -> Any:
    """Build what `spec` names in `registry`. The other arguments are those of `construct`."""
    return construct(*split_spec(spec, registry, place), place, *first, defaults=defaults)


def build_function(spec: Any, place: ConfigPath) -> Any:
    """Build something to call, such as a collator.

    A function whose first argument the spec leaves open is the result itself, with the spec's other keys bound to it.
    So is a callable object. A class, or a function that needs no further argument, is a factory, and is called.
    """
    factory, given = split_spec(spec, IMPORTABLE, place)
    if inspect.isfunction(factory):
        first = next(iter(parameters(factory)[0].values()), None)
        if first and first.name not in given and first.default is first.empty:
            return functools.partial(factory, **check_arguments(factory, given, [first.name], place))
    elif not isinstance(factory, type) and not inspect.isroutine(factory):
        return factory
    return construct(factory, given, place)


def build_from_cfg(cfg: Spec, registry: Registry, default_args: Arguments = None) -> Any:
    """Build a component.

    Args:
        cfg: `{"type": ..., **arguments}`, or the type alone: a registered name, a dotted path or a class.
        registry: Where to look a name up.
        default_args: Further arguments. The keys of `cfg` win over them.

    Raises:
        ConfigError: The type is unknown, or an argument is unknown, missing or of the wrong type.
    """
    return build(cfg, registry, ConfigPath(), defaults=default_args)


def build_model(cfg: Spec, default_args: Arguments = None) -> Any:
    """Build a model from `MODELS`. The arguments and errors are those of `build_from_cfg`."""
    return build_from_cfg(cfg, MODELS, default_args)


def build_dataset(cfg: Spec, default_args: Arguments = None) -> Any:
    """Build a dataset from `DATASETS`. The arguments and errors are those of `build_from_cfg`."""
    return build_from_cfg(cfg, DATASETS, default_args)


def build_loss(cfg: Spec, default_args: Arguments = None) -> Any:
    """Build a loss from `LOSSES`. The arguments and errors are those of `build_from_cfg`."""
    return build_from_cfg(cfg, LOSSES, default_args)


def build_metric(cfg: Spec, default_args: Arguments = None) -> Any:
    """Build a metric from `METRICS`. The arguments and errors are those of `build_from_cfg`."""
    return build_from_cfg(cfg, METRICS, default_args)


def build_hook(cfg: Spec, default_args: Arguments = None, *, place: ConfigPath | None = None) -> Any:
    """Build a hook as `build_from_cfg` would. Besides its arguments, `cfg` may set its `priority` and `name`."""
    place = place or ConfigPath()
    factory, given = split_spec(cfg, HOOKS, place)
    known = parameters(factory)[0]
    labels = {key: given.pop(key) for key in ("priority", "name") if key in given and key not in known}
    hook = construct(factory, given, place, defaults=default_args)
    if not hasattr(hook, "PRIORITY"):
        raise place.error(f"{type(hook).__name__} is not a subclass of Hook.")
    for key, value in labels.items():
        with (place / key).errors():
            setattr(hook, key, value)
    return hook


def build_optimizer(model: Any, cfg: Spec, default_args: Arguments = None, *, place: ConfigPath | None = None) -> Any:
    """Build an optimizer for `model` as `build_from_cfg` would.

    It gets all parameters, frozen ones too, since a hook may unfreeze them. A factory whose first argument is called
    `model` gets the model itself.
    """
    place = place or ConfigPath()
    factory, given = _optimizer_and_arguments(cfg, place)
    first = model if _takes_model(factory) else list(model.parameters())
    return construct(factory, given, place, first, defaults=default_args)


def build_optimizer_over(chosen: list[Any], cfg: Spec, place: ConfigPath) -> Any:
    """Build an optimizer for the `chosen` parameters, or groups of them."""
    factory, given = _optimizer_and_arguments(cfg, place)
    if _takes_model(factory):
        raise place.error(f"{factory.__name__} takes the whole model, so the config can't choose or group parameters.")
    return construct(factory, given, place, chosen)


def _takes_model(factory: Callable[..., Any]) -> bool:
    return next(iter(parameters(factory)[0]), None) == "model"


def _optimizer_and_arguments(cfg: Spec, place: ConfigPath) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Split an optimizer's spec, and leave out its `options`, which are for `OptimizerHook`.

    SAM and its kin take the class of the optimizer that they wrap. A config can only name that, so it is looked up.
    """
    factory, given = split_spec(cfg, OPTIMIZERS, place)
    given.pop("options", None)
    base = parameters(factory)[0].get("base_optimizer")
    if base and isinstance(given.get(base.name), str) and re.search(r"[tT]ype\b|Callable", str(base.annotation)):
        given[base.name] = split_spec(given[base.name], OPTIMIZERS, place / base.name)[0]
    return factory, given


def build_lr_scheduler(
    optimizer: Any, cfg: Spec, default_args: Arguments = None, *, place: ConfigPath | None = None
) -> Any:
    """Build a scheduler for `optimizer` as `build_from_cfg` would.

    The `schedulers` of `SequentialLR` and `ChainedScheduler` are specs, and are built too.
    """
    place = place or ConfigPath()
    factory, given = split_spec(cfg, LR_SCHEDULERS, place)
    given.pop("options", None)
    if isinstance(given.get("schedulers"), list):
        given["schedulers"] = [
            build_lr_scheduler(optimizer, part, place=place / "schedulers" / index)
            for index, part in enumerate(given["schedulers"])
        ]
    if "optimizer" in parameters(factory)[0]:
        return construct(factory, given, place, defaults={**(default_args or {}), "optimizer": optimizer})
    return construct(factory, given, place, optimizer, defaults=default_args)


def build_trainer(name: str | None = None, default_args: Arguments = None) -> Any:
    """Build a trainer.

    Args:
        name: A name in `TRAINERS`, or a dotted path. By default, the class that the config names under `trainer`.
        default_args: The trainer's arguments, such as `cfg_file`.

    Raises:
        ConfigError: The config is wrong, or the class is not a trainer.
    """
    given = dict(default_args or {})
    content, root = merge_config(given.get("cfg_file"), given.get("cfg"), given.get("cfg_options"))
    note_secrets(secrets_in(content))  # The imports below may fail, and quote one.
    # The rest is the trainer's to check, once `cfg_modify_fn` has had its say.
    content = {key: content[key] for key in ("custom_imports", "trainer") if key in content}
    settings = validate(resolve(content, root, root.references), root)
    import_custom(settings.custom_imports, root / "custom_imports")
    place = ConfigPath() if name else root / "trainer"
    factory, own = split_spec(name or settings.trainer or "trainer", TRAINERS, place)
    if isinstance(factory, type) and not hasattr(factory, "train_step"):
        raise place.error(f"{factory.__name__} is not a subclass of EpochBasedTrainer.")
    return factory(**check_arguments(factory, own, given, place) | given)
