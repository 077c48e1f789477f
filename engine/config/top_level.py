"""Tells the user's own top-level keys, which are kept, from the trainer's in the wrong place, which are refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from ..errors import nearest
from .paths import ConfigPath, Keys
from .schema import Section, Settings

# These are keys of inner sections, but at the top level they are far more often the user's.
_COMMON_WORDS = ("type", "timeout", "processor", "build", "wrap")
_OWN = "If it is a value of your own, give it another name, or put it in a section of your own."

Homes = dict[str, Keys]  # For a top-level key, the path of the setting that it stands for.


def repeated_settings(content: Mapping[str, Any]) -> Homes:
    """The top-level keys whose value the trainer's key of that name has too, as through a YAML anchor."""
    return {
        key: (*path, key)
        for key, value in content.items()
        for path, _ in _sections_with(key)
        if value is not None and value_at(content, (*path, key)) == value
    }


def value_at(content: Any, keys: Keys) -> Any:
    """The value at a path of keys, or None."""
    for key in keys:
        content = content.get(key) if isinstance(content, Mapping) else None
    return content


def check_top_level(content: Mapping[str, Any], place: ConfigPath) -> None:
    """Refuse a top-level key that was meant for the trainer, which would not read it there.

    Raises:
        ConfigError: It belongs in a section, or it is a slip for one of the trainer's top-level keys.
    """
    repeated = repeated_settings(content)
    for key, value in content.items():
        if key in Settings.model_fields or key in repeated or value is None:
            continue
        # The keys of `train` and `evaluation` are always the trainer's. One of a deeper section must fit there.
        homes = [path for path, section in _sections_with(key) if len(path) == 1 or _fits(section, key, value)]
        if homes:
            home = ConfigPath((*homes[0], key)).path
            raise (place / key).error(f"the trainer does not read this key here. Move it to {home}. {_OWN}")
        meant = _slip_for(str(key), value, content)
        if meant:
            raise (place / key).error(f"unknown key {key!r}. Did you mean {meant!r}? {_OWN}")


def _sections_with(key: Any) -> list[tuple[Keys, type[Section]]]:
    """The sections that have `key`, with their paths, the outer ones first."""
    if key in _COMMON_WORDS or key in Settings.model_fields:
        return []
    return [(path, section) for path, section in _sections() if key in section.model_fields]


@functools.cache
def _sections() -> list[tuple[Keys, type[Section]]]:
    """The sections that a config has by default, which are all that need no `type`, `url` or name."""

    def below(section: type[Section], path: Keys) -> Iterator[tuple[Keys, type[Section]]]:
        for name, field in section.model_fields.items():
            if isinstance(field.default, Section):
                yield (*path, name), type(field.default)
                yield from below(type(field.default), (*path, name))

    return sorted(below(Settings, ()), key=lambda each: len(each[0]))


def _fits(section: type[Section], key: str, value: Any) -> bool:
    """Whether `section` would take `value` under `key`."""
    try:
        section.model_validate({key: value})
    except ValidationError:
        return False
    return True


def _slip_for(key: str, value: Any, content: Mapping[str, Any]) -> str | None:
    """The trainer's top-level key of which `key` is a misspelling, going by both the name and the value."""
    meant = nearest(key, Settings.model_fields)
    if meant is None or re.fullmatch(rf"{meant}(_\w+|\d+)|\w+_{meant}", key):  # Such as a `model_d` or a `ref_model`.
        return None
    # `trian` is as near to `trainer`, so a section is known by its keys.
    for (name, *deeper), section in _sections():
        is_section = not deeper and isinstance(value, Mapping) and value.keys() <= section.model_fields.keys()
        if is_section and value and nearest(key, [name]):
            return str(name)
    if meant in content or not _fits(Settings, meant, value):
        return None
    if isinstance(value, Mapping):
        return meant if value.keys() & ({"train", "val"} if meant == "dataset" else {"type"}) else None
    # A number or a name fits too much: `speed: 3` and `mode: fast` are the user's.
    is_list_of_imports = meant == "custom_imports" and key.startswith("custom_imp")
    return meant if is_list_of_imports or set(key.lower()) == set(meant) else None
