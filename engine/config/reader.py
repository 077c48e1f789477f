"""Reads one YAML or JSON file, and writes YAML.

A syntax error names its line, and its likely cause if that is a common slip. A file that is too large or too deep is
refused before it is built, also if only its aliases make it so.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..errors import ConfigError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_Size = tuple[int, int, int]  # The values in a node, its depth, and the letters of its text.

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's scalars. PyYAML's own read `1e-3` as text, `no` as false, `010` as 8 and `1:30` as 90.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_RESOLVERS = [(_TAG + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
# Common slips, by a pattern that finds them near a syntax error.
_PASTED = {"^```": "remove the Markdown fence", "\u00a0": "a non-breaking space stands in for a space"}
_YAML_SLIPS = {r"^ *\t": "a tab is used to indent; YAML needs spaces", **_PASTED}
_JSON_SLIPS = {
    r"^\s*(//|/\*|#)": "JSON has no comments",
    r",\s*[]}]": "JSON allows no comma before a bracket",
    **_PASTED,
}
_Parser: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Parser):  # type: ignore[misc]
    """Reads YAML without the surprises of version 1.1, such as `no` for false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {None: _RESOLVERS}


class _Dumper(yaml.SafeDumper):
    """Writes YAML that reads back as it was.

    It quotes what either we or a YAML 1.1 reader would take for something else than text.
    """

    yaml_implicit_resolvers = {**yaml.SafeDumper.yaml_implicit_resolvers, None: _RESOLVERS}  # noqa: RUF012

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """U+0085 is escaped in double quotes alone. Elsewhere it reads back as a space."""
        return super().represent_scalar(tag, value, '"' if "\x85" in value else style)


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value, 16 if node.value.startswith("0x") else 10))


def read_file(path: Path) -> dict[str, Any]:
    """Read a config file, as JSON if its name ends in `.json` and otherwise as YAML.

    Raises:
        ConfigError: The file can't be read or parsed, or does not hold a mapping.
    """
    if path.suffix.lower() == ".py":
        raise ConfigError(f"{path} is a Python file, and this takes a config in YAML or JSON.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: can't read the config ({error.strerror}).") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may have 8 MiB at most.")
    text = _decode(raw, path)
    content = _parse_json(text, path) if path.suffix.lower() == ".json" else parse_yaml(text, str(path))
    if not isinstance(content, dict):
        found = "nothing" if content is None else f"a {type(content).__name__}"
        raise ConfigError(f"{path}: expected keys such as `model:` and `train:`, found {found}.")
    return content


def to_yaml(content: Any) -> str:
    """Write plain data as YAML, with its keys in their order."""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _decode(raw: bytes, path: Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML with the scalars of version 1.2. A `ConfigError` names `source`, which is a file or a flag."""
    try:
        _check_structure(text, source)
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{source}: {_explain(text, number, problem, _YAML_SLIPS)}.") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _explain(text: str, number: int, problem: str, slips: dict[str, str]) -> str:
    """Describe a syntax error at line `number`, from 0: by one of `slips` if it is found there, or else as `problem`.

    The line before is searched too, since a parser often notices a slip only on the next.
    """
    first = max(number - 1, 0)
    nearby = "\n".join(text.split("\n")[first : number + 1])
    for pattern, cause in slips.items():
        match = re.search(pattern, nearby, re.MULTILINE)
        if match:
            number, problem = first + nearby.count("\n", 0, match.start()), cause
            break
    return f"line {number + 1}: {problem}"


def _check_structure(text: str, source: str) -> None:
    """Refuse YAML that has a duplicate key, or is too large or too deep, before any of its values is built."""
    # Events come first, since the parser recurses to make nodes, and a deep enough text would crash it.
    depth = values = 0
    for event in yaml.parse(text, Loader=_Loader):
        values += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_size(values, depth, f"{source}: line {event.start_mark.line + 1 if event.start_mark else 1}")
    _measure(yaml.compose(text, Loader=_Loader), source, {})


def _measure(node: Any, source: str, sizes: dict[yaml.Node, _Size | None]) -> _Size:
    """Check a node and all below it, and return its size with the aliases expanded.

    An alias is the very node that it refers to. So `sizes` keeps each result, and None while a node is being measured.
    """
    if not isinstance(node, yaml.CollectionNode):
        return 1, 0, len(node.value) if node else 0
    where = f"{source}: line {node.start_mark.line + 1}"
    if node in sizes:
        size = sizes[node]
        if size is None:
            raise ConfigError(f"{where}: through an alias, this value contains itself.")
        return size
    sizes[node] = None
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [child for pair in node.value for child in pair]
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ConfigError(f"{source}: line {key.start_mark.line + 1}: duplicate key {key.value!r}.")
            seen.add(key.value)
    values, depths, letters = zip((1, 0, 0), *(_measure(child, source, sizes) for child in children), strict=True)
    size = sizes[node] = sum(values), max(depths) + 1, sum(letters)
    _check_size(size[0], size[1], where)
    if size[2] > MAX_BYTES:
        raise ConfigError(f"{where}: a config may have 8 MiB at most, with aliases expanded.")
    return size


def _check_size(values: int, depth: int, where: str) -> None:
    """Raise if a config has too many values, or is nested too deep."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"{where}: a config may be nested {MAX_DEPTH} levels deep at most.")
    if values > MAX_VALUES:
        raise ConfigError(f"{where}: a config may hold a million values at most, with aliases expanded.")


# A string, with its colon if it is a key, or else a bracket or a comma.
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"?)(\s*:)?|[\[\]{},]')


def _parse_json(text: str, path: Path) -> Any:
    """Parse JSON. A scan of its tokens comes first, as `json` accepts duplicate keys and recurses without a limit."""
    try:
        stack: list[set[str]] = []
        for count, token in enumerate(_JSON_TOKEN.finditer(text)):
            if token[0] in "[{":
                stack.append(set())
            elif token[0] in "]}":
                del stack[-1:]
            elif token[2] and stack:
                if token[1] in stack[-1]:
                    raise json.JSONDecodeError(f"duplicate key {token[1]}", text, token.start())
                stack[-1].add(token[1])
            _check_size(count, len(stack), str(path))
        return json.loads(text)
    except json.JSONDecodeError as error:
        slips = {} if error.msg.startswith("duplicate") else _JSON_SLIPS
        raise ConfigError(f"{path}: {_explain(text, error.lineno - 1, error.msg, slips)}.") from None
