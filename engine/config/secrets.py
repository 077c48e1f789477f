"""`${env:NAME}` references, and keeping what may be secret out of everything that is stored."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from .paths import ConfigPath, Keys

_REFERENCE = re.compile(r"\$\{env:([^}]*)\}")
_NUMBER_OR_BOOL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# A password may hold slashes and @, but `host:9000/run@2` has none. On the web, a user name alone is a token.
_URL_LOGIN = re.compile(
    r"(?<=://)[^/@\s:]*:(?!\d+/)([^@\s]*(?:@[^/@\s]*)*)@|(?:(?<=http://)|(?<=https://))([^/@\s:]+)@"
)
_URL_QUERY = re.compile(r"(://[^\s?]*\?)([^\s'\"]+)")
_HIDDEN = "***"

References = dict[Keys, tuple[Any, str]]  # For each value that was read from the environment: it, and its text.


def resolve(value: Any, place: ConfigPath, references: References) -> Any:
    """Copy `value`, with each `${env:NAME}` replaced by that variable.

    A text that is one reference alone becomes a number or a boolean if it looks like one. `references` receives each
    result with the text that it came from, so that `storable` can put the text back.

    Raises:
        ConfigError: A variable is not set.
    """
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
    """The form of a config that may be written to files and logs.

    Values from the environment become their `references` again, storage options and the credentials in URLs are hidden,
    and objects are replaced by the dotted names of their classes. `keys` is where in the config `value` lies.
    """
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, (str, int)) else str(key): storable(item, references, (*keys, key))
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [storable(item, references, (*keys, index)) for index, item in enumerate(value)]
    if keys in references and references[keys][0] == value:
        return _unresolved(references[keys][1])
    if "storage_options" in keys and not (value is None or isinstance(value, bool)):
        return _HIDDEN
    if isinstance(value, (str, PurePath)):
        # `cfg_modify_fn` may have moved a value that came from the environment.
        moved = (text for result, text in references.values() if result == value and len(result) >= 8)
        return next(map(_unresolved, moved), None) or redact(str(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        return value.item()
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _unresolved(text: str) -> str:
    """Text with references is kept as it is, unless it spells out a credential beside them."""
    return redact(text) if credentials_in(_REFERENCE.sub("", text)) else text


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of the URLs in it."""
    return _URL_QUERY.sub(rf"\1{_HIDDEN}", _URL_LOGIN.sub(f"{_HIDDEN}@", text))


def credentials_in(value: Any) -> list[str]:
    """The parts of a URL, or the values of storage options, that no message may repeat."""
    if isinstance(value, str):
        logins = [match[1] or match[2] for match in _URL_LOGIN.finditer(value)]
        fields = [field for match in _URL_QUERY.finditer(value) for field in match[2].split("&")]
        return list(filter(None, [*logins, *(field.split("=", 1)[-1] for field in fields)]))
    found: list[str] = []
    for key, item in value.items() if isinstance(value, Mapping) else ():
        # An address helps to find a fault, so only its login is held back.
        is_opaque = isinstance(item, str) and not re.search("url|host|region", str(key))
        found += [item] if is_opaque else credentials_in(item)
    return found


def hide(text: str, credentials: Iterable[str]) -> str:
    """Make a library's message fit for a log, by hiding `credentials` and those of any URL in it.

    A credential of under four characters is left, since it would match inside any word.
    """
    for credential in sorted(credentials, key=len, reverse=True):
        text = text.replace(credential, _HIDDEN) if len(credential) >= 4 else text
    return redact(text)
