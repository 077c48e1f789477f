"""The registries, which give names to the classes and functions that a config's `type` can ask for."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, TypeVar, overload

from ..config.other_names import hint_for
from ..errors import ConfigError
from .imports import import_object

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)

_OUR_MODULES = __name__.partition(".")[0] + "."


class Registry:
    """Maps names to the classes or functions of one kind, such as hooks or models.

    A name is looked up in this order, so a user's name shadows any built-in one:

    1. what the user has registered,
    2. the entry points of installed packages, in the group `engine.<name>`, such as `engine.hooks`,
    3. the engine's own entries,
    4. torch's classes.

    Args:
        name: The kind of the entries, in lower case.
        home: The module that registers the engine's own entries. It is imported at the first look-up.
        adopt: A module of torch and a base class in it, whose public subclasses are then known by name.
    """

    def __init__(self, name: str, *, home: str | None = None, adopt: tuple[str, str] | None = None) -> None:
        self.name = name
        self._home = home
        self._adopt = adopt
        self._entries: dict[str, Factory] = {}  # The user's.
        self._built_in: dict[str, Factory] = {}

    @overload
    def register_module(self, module_name: F) -> F: ...
    @overload
    def register_module(self, module_name: str | None = None, *, force: bool = False) -> Callable[[F], F]: ...
    @overload
    def register_module(self, module_name: str | None = None, *, module_cls: F, force: bool = False) -> F: ...
    def register_module(self, module_name: Any = None, *, module_cls: Any = None, force: bool = False) -> Any:
        """Register a class or function, as a decorator or in a plain call.

        Args:
            module_name: The name to register it under, by default its own.
            module_cls: The class or function, if this is not used as a decorator.
            force: Replace what the user has registered under that name. A built-in name needs no `force`, and nor
                does a definition that is run again, as a notebook's cell is.

        Raises:
            ConfigError: The user has registered something else under that name, and `force` is not set.
        """
        if callable(module_name):
            module_name, module_cls = None, module_name

        def register(factory: F) -> F:
            name = module_name or factory.__name__
            # One of our classes under a name that is taken, or with `force`, is a user's choice.
            is_ours = str(getattr(factory, "__module__", "")).startswith(_OUR_MODULES)
            if is_ours and name not in self._built_in and not force:
                self._built_in[name] = factory
                return factory
            old = self._entries.get(name, factory)
            if old is not factory and not force and not _is_redefinition(old, factory):
                raise ConfigError(
                    f"{name!r} is already in {self.name.upper()}, from {old.__module__}. "
                    "Choose another name, or pass force=True to replace it."
                )
            self._entries[name] = factory
            return factory

        return register if module_cls is None else register(module_cls)

    def get(self, name: str) -> Factory | None:
        """The class or function of that name, or None if there is none."""
        if name in self._entries:
            return self._entries[name]
        ours = self._ours().get(name)
        if ours is None and "." not in name and name not in self._plugins():
            _installed_entry_points.cache_clear()  # A notebook may have installed a package since the last scan.
        plugin = self._plugins().get(name)
        return ours if plugin is None else plugin.load()

    def resolve(self, kind: Any) -> Factory:
        """The class or function that a config's `type` means: a name here, a dotted path, or the class itself.

        Raises:
            ConfigError: There is no such thing. The message suggests the nearest name.
        """
        if callable(kind):
            return kind  # type: ignore[no-any-return]
        if not isinstance(kind, str):
            raise ConfigError(f"`type` must be a name, found {kind!r}.")
        found = self.get(kind)
        if found is not None:
            return found
        if "." in kind:
            return import_object(kind)
        raise ConfigError(
            f"{kind!r} is not in {self.name.upper()}.{hint_for(kind, self)} "
            "For a class of your own, give its dotted path, or register it and list its file in custom_imports."
        )

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._ours(), *self._plugins(), *self._entries}))

    def _plugins(self) -> dict[str, metadata.EntryPoint]:
        return _installed_entry_points(tuple(sys.path)).get(f"engine.{self.name}", {})

    def _ours(self) -> dict[str, Factory]:
        """The built-in entries: the engine's own, and torch's."""
        if self._home:
            importlib.import_module(self._home, __package__)
        if self._adopt is None:
            return self._built_in
        module = importlib.import_module(self._adopt[0])
        base = getattr(module, self._adopt[1])
        adopted = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, base) and value is not base and name[0] != "_"
        }
        return {**adopted, **self._built_in}


def _is_redefinition(old: Factory, new: Factory) -> bool:
    """Whether `new` comes from running the definition of `old` again: in a cell, a reloaded module or a function.

    Lambdas and callable objects have no name to go by, and nor has a class that its module does not know by its name.
    """
    name, home = getattr(new, "__qualname__", "<lambda>"), getattr(new, "__module__", "")
    if name.endswith("<lambda>") or (name, home) != (getattr(old, "__qualname__", ""), getattr(old, "__module__", "")):
        return False
    if home == "__main__" or home not in sys.modules or "<locals>" in name:
        return True
    return hasattr(sys.modules[home], name.partition(".")[0])


@functools.lru_cache(maxsize=1)
def _installed_entry_points(search_path: tuple[str, ...]) -> dict[str, dict[str, metadata.EntryPoint]]:
    """The entry points that installed packages have for the engine, by group and name.

    A scan reads a file of each package, and every look-up of a built-in name needs its result. So the registries
    share one scan for as long as `search_path`, which is `sys.path`, stays the same.
    """
    installed = metadata.entry_points()
    groups = [group for group in installed.groups if group.startswith("engine.")]
    return {group: {each.name: each for each in installed.select(group=group)} for group in groups}


HOOKS = Registry("hooks", home="..hooks")
TRAINERS = Registry("trainers", home="..lightning")
MODELS = Registry("models", home="..integrations.builtin")
DATASETS = Registry("datasets", home="..integrations.builtin")
OPTIMIZERS = Registry("optimizers", adopt=("torch.optim", "Optimizer"))
LR_SCHEDULERS = Registry(
    "lr_schedulers", home="..optim.stable_decay", adopt=("torch.optim.lr_scheduler", "LRScheduler")
)
LOSSES = Registry("losses", adopt=("torch.nn.modules.loss", "_Loss"))
METRICS = Registry("metrics", home="..metrics.builtin")
# For the keys that take a dotted path only: collators, samplers, processors.
IMPORTABLE = Registry("components")

REGISTRIES = (HOOKS, TRAINERS, MODELS, DATASETS, OPTIMIZERS, LR_SCHEDULERS, LOSSES, METRICS)
