"""From a file, its bases and the overrides to one validated config."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError, nearest
from .paths import ConfigPath, Keys
from .reader import MAX_DEPTH, parse_yaml, read_file
from .schema import Settings, validate
from .secrets import References, resolve, storable
from .tree import Config

Sources = dict[Keys, str]


@dataclass(frozen=True)
class LoadedConfig:
    """A config in its three forms: as the user reads it, validated, and as it is stored."""

    cfg: Config  # for user code
    settings: Settings  # for ours: typed, with defaults
    stored: dict[str, Any]  # for files and logs: without secrets
    place: ConfigPath


def load_config(
    file: str | os.PathLike[str] | None = None,
    mapping: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    modify: Callable[[Config], Config | None] | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> LoadedConfig:
    """Later sources win: bases, the file or mapping, `options`, `modify`, the trainer's `arguments`."""
    content, place = merge_config(file, mapping, options)
    references: References = {}
    cfg = Config(resolve(content, place, references))
    if modify is not None:
        modified = modify(cfg)
        cfg = cfg if modified is None else Config(modified)
    content = cfg.to_dict()
    for path, value in (arguments or {}).items():
        if value is not None:
            _override(content, path, value, place.sources, "argument")
    _warn_of_near_misses(content, place)
    return LoadedConfig(Config(content), validate(content, place), storable(content, references), place)


def merge_config(
    file: str | os.PathLike[str] | None, mapping: Mapping[str, Any] | None, options: Mapping[str, Any] | None
) -> tuple[dict[str, Any], ConfigPath]:
    if file is not None and mapping is not None:
        raise ConfigError("Pass either cfg_file or cfg, not both.")
    if file is not None:
        content, sources = _inherit(read_file(Path(file)), str(file), Path(file).parent, (Path(file).resolve(),), {})
    elif isinstance(mapping, Mapping) or mapping is None:
        content, sources = _inherit(_copy(mapping or {}), "cfg", Path(), (), {})
    else:
        raise ConfigError(f"cfg must be a mapping, not a {type(mapping).__name__}. Pass a file as cfg_file.")
    for path, value in (options or {}).items():
        _override(content, path, value, sources, "override")
    return content, ConfigPath((), sources)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`a.b=1` to `{"a.b": 1}`. The value is YAML."""
    options = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            raise ConfigError(f"--set {assignment}: expected KEY=VALUE, such as train.max_epochs=5.")
        # In a shell a path with `#` or `: ` is just a path, so only the start decides what is YAML.
        is_yaml = text.lstrip()[:1] in "[{'\"" or re.fullmatch(r"~|[-+]?[\w.][\w.+-]*", text.strip())
        options[path.strip()] = parse_yaml(text, f"--set {path}") if is_yaml else text
    return options


def _copy(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ConfigError(f"A config may be nested {MAX_DEPTH} levels deep at most.")
    if isinstance(value, Mapping):
        return {key: _copy(item, depth + 1) for key, item in value.items()}
    return [_copy(item, depth + 1) for item in value] if isinstance(value, list) else value


def _inherit(
    content: dict[str, Any],
    source: str,
    folder: Path,
    chain: tuple[Path, ...],
    done: dict[Path, tuple[dict[str, Any], Sources]],
) -> tuple[dict[str, Any], Sources]:
    merged: dict[str, Any] = {}
    sources: Sources = {}
    for base in _names(content, "_base_", source):
        path = folder / Path(base).expanduser()
        if path.resolve() in chain or len(chain) > MAX_DEPTH:
            raise ConfigError(f"{source}: _base_: {path} inherits from itself.")
        if not path.is_file():
            raise ConfigError(f"{source}: _base_: there is no file {path}.")
        if (key := path.resolve()) not in done:
            done[key] = _inherit(read_file(path), str(path), path.parent, (*chain, key), done)
        _merge(merged, done[key][0], (), {}, "")
        sources.update(done[key][1])
    if imports := _names(content, "custom_imports", source):
        content["custom_imports"] = [
            os.path.abspath(folder / name) if name.endswith(".py") and "${" not in name else name for name in imports
        ]
    _merge(merged, content, (), sources, source)
    sources[()] = source
    return merged, sources


def _names(content: dict[str, Any], key: str, source: str) -> list[str]:
    value = content.pop(key, None) or []
    names = list(value) if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(name, (str, os.PathLike)) for name in names):
        raise ConfigError(f"{source}: {key}: expected a name or a list of names.")
    return [os.fspath(name) for name in names]


def _merge(target: dict[Any, Any], update: Mapping[Any, Any], keys: Keys, sources: Sources, source: str) -> None:
    for key, value in update.items():
        old, path = target.get(key), (*keys, key)
        sources[path] = source
        if path == ("custom_imports",) and isinstance(old, list) and isinstance(value, list):
            target[key] = list(dict.fromkeys(old + value))
        elif isinstance(value, Mapping):
            # The arguments of one class make no sense for another.
            if not isinstance(old, dict) or ("type" in old and value.get("type", old["type"]) != old["type"]):
                target[key] = {"options": old["options"]} if isinstance(old, dict) and "options" in old else {}
            _merge(target[key], value, path, sources, source)
        else:
            target[key] = _copy(value)


def _override(content: dict[str, Any], path: str, value: Any, sources: Sources, source: str) -> None:
    node: Any = content
    keys: Keys = ()
    *parents, last = re.sub(r"\[(\d+)\]", r".\1", path).split(".")

    def key_in(container: Any, part: str) -> Any:
        if not isinstance(container, list):
            return int(part) if part.isdecimal() and int(part) in container else part
        if not part.isdecimal() or int(part) >= len(container):
            raise ConfigError(f"{source} {path}: {ConfigPath(keys).path} is a list of {len(container)}.")
        return int(part)

    for part in parents:
        key = key_in(node, part)
        keys = (*keys, key)
        child = node[key] if isinstance(node, list) else node.get(key)
        if child is None or isinstance(child, bool):
            child = node[key] = {}
            sources[keys] = source
        elif not isinstance(child, (dict, list)):
            raise ConfigError(f"{source} {path}: {ConfigPath(keys).path} is a single value, so it has no keys.")
        node = child
    key = key_in(node, last)
    holder = {key: node[key]} if isinstance(node, list) else node
    _merge(holder, {key: value}, keys, sources, source)
    node[key] = holder[key]


def _warn_of_near_misses(content: Mapping[str, Any], place: ConfigPath) -> None:
    known = Settings.model_fields
    for key in content:
        match = None if key in known else nearest(key, known)
        if match and abs(len(match) - len(str(key))) <= 3 and match[0] == str(key).lower()[0]:
            warnings.warn(f"{place / key}: the trainer ignores this key. Did you mean {match!r}?", stacklevel=4)
