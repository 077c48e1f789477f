"""The type of `trainer.cfg`."""

from __future__ import annotations

from typing import Any

from addict import Dict

from ..errors import suggest


class MissingKeyError(KeyError, AttributeError):
    """A key that the config lacks, whether it was asked for as an item or as an attribute."""

    def __str__(self) -> str:
        return str(self.args[0])


class Config(Dict):  # type: ignore[misc]
    """A mapping with attribute access. Unlike addict's, a missing key raises and `copy` is deep."""

    def __missing__(self, name: str) -> Any:
        raise MissingKeyError(f"The config has no key {name!r}.{suggest(name, map(str, self))}")

    def __setitem__(self, name: Any, value: Any) -> None:
        dict.__setitem__(self, name, value if isinstance(value, Config) else self._hook(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_dict(),)

    def copy(self) -> Config:
        return type(self)(self.to_dict())
