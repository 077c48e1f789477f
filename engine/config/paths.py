"""Where a value came from, for error messages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..errors import ConfigError

Keys = tuple[Any, ...]


@dataclass(frozen=True)
class ConfigPath:
    """A path of keys, and which file or flag set each path of the config."""

    keys: Keys = ()
    sources: dict[Keys, str] = field(default_factory=dict)

    def __truediv__(self, key: Any) -> ConfigPath:
        return ConfigPath((*self.keys, key), self.sources)

    def __str__(self) -> str:
        prefixes = (self.keys[:length] for length in range(len(self.keys), -1, -1))
        source = next((self.sources[prefix] for prefix in prefixes if prefix in self.sources), "")
        return ": ".join(filter(None, [source, self.path]))

    @property
    def path(self) -> str:
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix(".")

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self}: {message}" if str(self) else message)
