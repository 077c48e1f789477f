"""`${env:NAME}` references, and keeping what may be secret out of everything that is stored."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from .places import Keys, Place

_REFERENCE = re.compile(r"\$\{env:([^}]*)\}")
_NUMBER_OR_BOOL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s:]*:[^@\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
_HIDDEN = "***"

References = dict[Keys, tuple[Any, str]]


def resolve(value: Any, place: Place, references: References) -> Any:
    """Read the environment into `value`. `references` receives each result with the text it came from."""
    if isinstance(value, Mapping):
        return {key: resolve(item, place / key, references) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item, place / index, references) for index, item in enumerate(value)]
    if not isinstance(value, str) or "${env:" not in value:
        return value

    def read(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise place.error(f"the environment variable {match[1]} is not set.")
        return os.environ[match[1]]

    result: Any = _REFERENCE.sub(read, value)
    if _REFERENCE.fullmatch(value) and _NUMBER_OR_BOOL.fullmatch(result):
        result = json.loads(result)
    references[place.keys] = (result, value)
    return result


def storable(value: Any, references: References, keys: Keys = ()) -> Any:
    """The config as it is stored: plain data, with references unresolved and credentials hidden."""
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, (str, int)) else str(key): storable(item, references, (*keys, key))
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [storable(item, references, (*keys, index)) for index, item in enumerate(value)]
    if keys in references and references[keys][0] == value:
        return references[keys][1]
    if isinstance(value, (str, PurePath)):
        # `cfg_modify_fn` may have moved a value that came from the environment.
        moved = (text for result, text in references.values() if result == value and len(result) >= 8)
        return next(moved, None) or (_HIDDEN if "storage_options" in keys else redact(str(value)))
    if value is None or type(value) in (bool, int, float):
        return value
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        return value.item()
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of the URLs in it."""
    return _URL_QUERY.sub(rf"\1{_HIDDEN}", _URL_PASSWORD.sub(f"{_HIDDEN}@", text))
