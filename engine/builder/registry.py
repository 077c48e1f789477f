"""Names for the classes and functions that a config can ask for."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, TypeVar, overload

from ..config.other_names import hint_for
from ..errors import ConfigError
from .imports import import_object

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)


class Registry:
    """Finds a name among what was registered, torch's classes, and the entry points of other packages.

    The entry point group is `engine.<name>`, such as `engine.hooks`.
    """

    def __init__(self, name: str, *, home: str | None = None, adopt: tuple[str, str] | None = None) -> None:
        self.name = name
        self._home = home  # The module that registers the built-in entries.
        self._adopt = adopt  # A module of torch, and the base class of what to take from it.
        self._entries: dict[str, Factory] = {}
        self._fallbacks: dict[str, Factory] = {}

    @overload
    def register_module(self, module_name: F) -> F: ...
    @overload
    def register_module(self, module_name: str | None = None, *, force: bool = False) -> Callable[[F], F]: ...
    @overload
    def register_module(self, module_name: str | None = None, *, module_cls: F, force: bool = False) -> F: ...
    def register_module(self, module_name: Any = None, *, module_cls: Any = None, force: bool = False) -> Any:
        """Register a class or function under its own name or `module_name`. Works as a decorator."""
        if callable(module_name):
            module_name, module_cls = None, module_name

        def register(factory: F) -> F:
            if not factory.__module__.startswith(__package__.rpartition(".")[0] + "."):
                self._import_home()
            name = module_name or factory.__name__
            old = self._entries.get(name) or self._adopted().get(name)
            if old is not None and old is not factory and not force:
                raise ConfigError(
                    f"{name!r} is already in {self.name.upper()}, from {old.__module__}. "
                    "Choose another name, or pass force=True to replace it."
                )
            self._entries[name] = factory
            return factory

        return register if module_cls is None else register(module_cls)

    def get(self, name: str) -> Factory | None:
        self._import_home()
        found = self._entries.get(name) or self._adopted().get(name)
        if found is None:
            for entry_point in metadata.entry_points(group=f"engine.{self.name}", name=name):
                found = self._entries[name] = entry_point.load()
        return found or self._fallbacks.get(name)

    def resolve(self, kind: Any) -> Factory:
        """What a config's `type` means: a name here, a dotted import path, or the class itself."""
        if callable(kind):
            return kind  # type: ignore[no-any-return]
        if not isinstance(kind, str):
            raise ConfigError(f"`type` must be a name, found {kind!r}.")
        if (found := self.get(kind)) is not None:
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
        self._import_home()
        plugins = metadata.entry_points(group=f"engine.{self.name}").names
        return iter(sorted({*self._entries, *self._adopted(), *plugins, *self._fallbacks}))

    def _import_home(self) -> None:
        if self._home:
            importlib.import_module(self._home, __package__)

    def _adopted(self) -> dict[str, Factory]:
        if self._adopt is None:
            return {}
        module = importlib.import_module(self._adopt[0])
        base = getattr(module, self._adopt[1])
        return {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, base) and value is not base and name[0] != "_"
        }


def fallback_in(registry: Registry) -> Callable[[F], F]:
    """Registers a built-in under a name that users may have taken before it existed. Theirs wins, without `force`."""

    def register(factory: F) -> F:
        registry._fallbacks[factory.__name__] = factory
        return factory

    return register


HOOKS = Registry("hooks", home="..hooks")
TRAINERS = Registry("trainers", home="..trainer")
MODELS = Registry("models")
DATASETS = Registry("datasets", home="..data.builtin")
OPTIMIZERS = Registry("optimizers", adopt=("torch.optim", "Optimizer"))
LR_SCHEDULERS = Registry(
    "lr_schedulers", home="..optim.stable_decay", adopt=("torch.optim.lr_scheduler", "LRScheduler")
)
LOSSES = Registry("losses", adopt=("torch.nn.modules.loss", "_Loss"))
METRICS = Registry("metrics", home="..metrics.builtin")
# For the keys that take a dotted path only: collators, samplers, processors.
IMPORTABLE = Registry("components")

REGISTRIES = (HOOKS, TRAINERS, MODELS, DATASETS, OPTIMIZERS, LR_SCHEDULERS, LOSSES, METRICS)
