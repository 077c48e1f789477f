"""A config's secrets: `${env:NAME}` references, the form in which a config is stored, and the way back from that.

`redaction.py` says what a secret is, and hides it in any text. This module finds those of a config.
"""

from __future__ import annotations

import enum
import json
import numbers
import os
import re
import reprlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from ..redaction import (
    HIDDEN,
    has_hidden_login,
    hide,
    hide_in_urls,
    is_secret,
    is_secret_argument,
    note_secrets,
    secrets_in_urls,
)
from .paths import ConfigPath, Keys, References

_REFERENCE = re.compile(r"\$\{env:([^}]*)\}")
_NUMBER_OR_BOOL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_OPTIONS = "storage_options"  # Each file system has its own names for credentials, so none of these is stored.
_ADDRESS = re.compile(r"url|host|region|name|project|profile|path|dir|storage|version|protocol")
_COLLECTION = re.compile(r"(^|_)(secrets|credentials?|passwords|api_?keys)$|^auth$", re.IGNORECASE)
# Stands for a secret under an ordinary key, where `***` could be the user's own value.
_QUOTED = f"{HIDDEN}hidden{HIDDEN}"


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
        content = os.environ[match[1]]
        is_login = "://" in value[: match.start()] and value[match.end() :].startswith("@")
        if is_login or is_secret(match[1], content) or _is_secret_at(place.keys, content):
            note_secrets([content])
        return content

    result: Any = _REFERENCE.sub(read, value)
    if _REFERENCE.fullmatch(value) and _NUMBER_OR_BOOL.fullmatch(result):
        result = json.loads(result)
    references[place.keys] = (result, value)
    return result


def secrets_in(content: Any) -> list[str]:
    """The secrets in a config or a part of one, which no text may repeat."""
    found = []
    for keys, value in _values(content):
        # A word such as `anon` or `virtual` is a file system's setting, and a `token` may name a column.
        is_setting = isinstance(value, str) and re.fullmatch("[a-z]{1,11}", value) is not None
        if _is_secret_at(keys, value):
            found += [] if is_setting and keys[-1] == "token" else [str(value)]
        elif _OPTIONS in keys and _is_opaque(keys, value) and (keys[-1] == "key" or not is_setting):
            found.append(value)
        if isinstance(value, str):
            found += secrets_in_urls(value)
    return found + [str(word) for word in _secret_arguments(content)]


def _secret_arguments(content: Any) -> Iterator[Any]:
    """The values that follow a flag such as `--password` in a list."""
    if isinstance(content, (list, tuple)):
        yield from (word for index, word in enumerate(content) if is_secret_argument(content, index))
    if isinstance(content, (Mapping, list, tuple)):
        for item in content.values() if isinstance(content, Mapping) else content:
            yield from _secret_arguments(item)


def opaque_options(options: Mapping[str, Any] | None) -> list[str]:
    """The values of a file system's options that its errors must not repeat, whatever they are called."""
    return [value for keys, value in _values(options) if _is_opaque(keys, value)]


def _is_opaque(keys: Keys, value: Any) -> bool:
    """Whether an option may be a credential. An address helps to find a fault, so it is none."""
    return isinstance(value, str) and not _ADDRESS.search(str(keys[-1]))


def _values(content: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each single value in `content`, after the keys that lead to it."""
    if isinstance(content, Mapping):
        for key, item in content.items():
            yield from _values(item, (*keys, key))
    elif isinstance(content, (list, tuple)):
        for index, item in enumerate(content):
            yield from _values(item, (*keys, index))
    else:
        yield keys, content


def _is_secret_at(keys: Keys, value: Any) -> bool:
    """Whether `value` is a secret by its own key, its list's, or that of a section such as `credentials`."""
    names = [key for key in keys if isinstance(key, str)]
    if not names or names[-1] == "type":
        return False
    is_collected = any(_COLLECTION.search(name) for name in names[:-1])
    return is_secret("secret" if is_collected and isinstance(value, str) else names[-1], value)


def storable(value: Any, references: References, keys: Keys = ()) -> Any:
    """The form of a config that may be written to files and logs. Storing that again changes nothing.

    Values from the environment become their `references` again, secrets and storage options are hidden, and objects
    are replaced by the dotted names of their classes. `keys` is where in the config `value` lies.
    """
    if isinstance(value, Mapping):
        return {_plain_key(key): storable(item, references, (*keys, key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [storable(item, references, (*keys, index)) for index, item in enumerate(value)]
        return [_QUOTED if is_secret_argument(items, index) else item for index, item in enumerate(items)]
    value = _built_in(value)
    if keys in references and references[keys][0] == value:
        return _unresolved(references[keys][1], keys)
    if isinstance(value, (str, PurePath)):
        # `cfg_modify_fn` may have moved a value that came from the environment.
        moved = (text for result, text in references.values() if result == value and len(result) >= 8)
        value = next(moved, str(value))
        if _REFERENCE.search(value):
            return _unresolved(value, keys)
    if _OPTIONS in keys and not (value is None or isinstance(value, bool)):
        return HIDDEN
    if _is_secret_at(keys, value):
        return _mark_at(keys)
    if isinstance(value, str):
        shown = hide_in_urls(value)
        return shown if hide(shown) == shown else _QUOTED
    if value is None or isinstance(value, (int, float)):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    member = f".{value.name}" if isinstance(value, enum.Enum) else ""
    return f"{named.__module__}.{named.__qualname__}{member}"


def _built_in(value: Any) -> Any:
    """Text or a number of any kind, such as an enum's, NumPy's or torch's, as Python's own. YAML writes no other."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, int) else float(value)


def _plain_key(key: Any) -> str | int:
    key = _built_in(key)
    return key if isinstance(key, (str, int)) else str(key)


def _mark_at(keys: Keys) -> str:
    """What stands for a secret at `keys`, such that it can be told from a value of the user's."""
    return HIDDEN if _OPTIONS in keys or _is_secret_at(keys, "text") else _QUOTED


def _unresolved(text: str, keys: Keys) -> str:
    """Text with references is kept as it is, unless it spells out a secret beside them."""
    rest = _REFERENCE.sub("", text)
    if secrets_in_urls(rest):
        return hide(text)
    if _is_secret_at(keys, rest) and re.search(r"\w{8}", rest) and "://" not in rest:
        return _mark_at(keys)
    return text if hide(hide_in_urls(rest)) == hide_in_urls(rest) else _QUOTED


def as_found(value: Any, place: ConfigPath) -> str:
    """A value for an error about it: short, and as it would be stored, so that a variable is named and not shown."""
    if isinstance(value, (str, dict, list)) or place.keys in place.references or _is_secret_at(place.keys, value):
        value = storable(value, place.references, place.keys)
    return repr(value) if isinstance(value, str) and len(value) < 80 else reprlib.repr(value)


def hidden_keys(content: Any, keys: Keys = ()) -> list[Keys]:
    """Where `storable` has hidden something in `content`, which lies at `keys`."""

    def is_hidden(at: Keys, value: str) -> bool:
        return value in (_mark_at(at), _QUOTED) or has_hidden_login(value)

    return [at for at, value in _values(content, keys) if isinstance(value, str) and is_hidden(at, value)]


def how_to_supply(hidden: list[Keys]) -> str:
    """A sentence that tells how to give a stored config back the values at `hidden`."""
    flags = " ".join(f"--set {shlex.quote(f'{ConfigPath(keys).path}=VALUE')}" for keys in hidden)
    return f"Use the config that you wrote, or add {flags}. VALUE may be '${{env:NAME}}', which is stored as written."


def refuse_hidden(content: Mapping[str, Any], place: ConfigPath) -> None:
    """Raise if a job would get `***` in place of a secret, because its config is one that a run has stored.

    The places that the engine itself opens are refused only then. An evaluation or a replay needs none of them.
    """
    hidden = [
        keys
        for keys in hidden_keys(content)
        if keys[:3] != ("train", "checkpoint", "mirror")
        and keys != ("train", "load_from")
        and (keys[:2], keys[3:]) != (("train", "hooks"), ("tracking_uri",))
    ]
    if hidden:
        first = ConfigPath(hidden[0], place.sources)
        raise first.error(f"this secret was hidden when the config was stored. {how_to_supply(hidden)}")
