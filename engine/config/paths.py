"""Where a value came from, for error messages."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import ConfigError

Keys = tuple[Any, ...]
References = dict[Keys, tuple[Any, str]]  # For each value that was read from the environment: it, and its text.


@dataclass(frozen=True)
class ConfigPath:
    """A place in a config, from which errors are made that name the file and the key.

    Go down with `/`, and raise what `error` returns: `raise (place / "hooks" / 1).error("...")` gives
    `run.yaml: train.hooks[1]: ...`.

    Attributes:
        keys: The keys and list indices from the root.
        sources: For the whole config, the file or flag that has set each path. The longest matching path counts.
        references: For the whole config, the values that came from the environment, which an error must not show.
    """

    keys: Keys = ()
    sources: dict[Keys, str] = field(default_factory=dict)
    references: References = field(default_factory=dict, repr=False)

    def __truediv__(self, key: Any) -> ConfigPath:
        return ConfigPath((*self.keys, key), self.sources, self.references)

    def __str__(self) -> str:
        prefixes = (self.keys[:length] for length in range(len(self.keys), -1, -1))
        source = next((self.sources[prefix] for prefix in prefixes if prefix in self.sources), "")
        return ": ".join(filter(None, [source, self.path]))

    @property
    def path(self) -> str:
        """The keys as people write them, such as `train.hooks[1].patience`."""
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix(".")

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Give any `ConfigError` of the block this place."""
        try:
            yield
        except ConfigError as error:
            raise self.error(str(error)) from None

    def error(self, message: str) -> ConfigError:
        """An error whose message begins with this place."""
        return ConfigError(f"{self}: {message}" if str(self) else message)
