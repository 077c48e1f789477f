"""Imports the user's code that a config names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..config.paths import ConfigPath
from ..errors import ConfigError, suggest


def import_custom(names: Iterable[str], place: ConfigPath) -> None:
    """Import a config's `custom_imports`: modules by name, and files whose names end in `.py`.

    Raises:
        ConfigError: One does not exist. An error inside the user's code is raised as it is.
    """
    for name in names:
        if name.endswith(".py"):
            if not Path(name).is_file():
                raise place.error(f"there is no file {name}.")
            _import_file(Path(name).resolve())
        elif _import_if_present(name) is None:
            raise place.error(f"there is no module {name!r}. A file's name must end in .py.")


def import_object(path: str) -> Callable[..., Any]:
    """Import the class or function that a path such as `package.module.Class.method` names, or raise `ConfigError`."""
    parts = path.split(".")
    for length in range(len(parts) - 1, 0, -1):
        found: Any = _import_if_present(".".join(parts[:length]))
        if found is None:
            continue
        for index in range(length, len(parts)):
            if not hasattr(found, parts[index]):
                public = (name for name in dir(found) if name[0] != "_")
                raise ConfigError(f"{'.'.join(parts[:index])} has no {parts[index]!r}.{suggest(parts[index], public)}")
            found = getattr(found, parts[index])
        if not callable(found):
            raise ConfigError(f"{path} is not a class or a function.")
        return found  # type: ignore[no-any-return]
    raise ConfigError(f"can't import {path}: there is no module {parts[0]!r}.")


def _import_if_present(name: str) -> ModuleType | None:
    """Import a module, or return None if there is none of that name."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # A module that exists and fails to import another is an error in the user's code.
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _import_file(path: Path) -> None:
    """Import a Python file, unless it has been imported already under any name.

    The module is named after the file. If that name means another module, a checksum of the path is added to it.
    """
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return
    # On the path, the file can import its neighbours, and a spawned worker can import the file.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    name = path.stem
    spec = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    if spec is None or spec.origin is None or Path(spec.origin).resolve() != path:
        name = f"{name.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"
        spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
