"""Parses one YAML or JSON file, as people save them."""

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


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value, 16 if node.value.startswith("0x") else 10))


def read_file(path: Path) -> dict[str, Any]:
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
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _decode(raw: bytes, path: Path) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse_yaml(text: str, source: str) -> Any:
    try:
        _check_events(text, source)
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{source}: {_explain(text, number, problem, _YAML_SLIPS)}.") from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _explain(text: str, number: int, problem: str, slips: dict[str, str]) -> str:
    """A parser notices a slip on its line or on the next, and seldom says what it was."""
    first = max(number - 1, 0)
    nearby = "\n".join(text.split("\n")[first : number + 1])
    for pattern, cause in slips.items():
        if match := re.search(pattern, nearby, re.MULTILINE):
            number, problem = first + nearby.count("\n", 0, match.start()), cause
            break
    return f"line {number + 1}: {problem}"


def _check_events(text: str, source: str) -> None:
    """Refuse duplicate keys, and measure the config with its aliases expanded before building any of it."""
    total = letters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # The values, height and letters of each.
    stack: list[dict[str, Any]] = []
    for event in yaml.parse(text, Loader=_Loader):
        where = f"{source}: line {event.start_mark.line + 1 if event.start_mark else 1}"
        height = 0
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            height = closed["height"] + 1
            anchors[closed["anchor"]] = (total - closed["before"], height, letters - closed["letters"])
        elif isinstance(event, yaml.NodeEvent):
            if stack:
                _note_child(stack[-1], event, where)
            size, length = 1, 0
            if isinstance(event, yaml.AliasEvent):
                if any(parent["anchor"] == event.anchor for parent in stack):
                    raise ConfigError(f"{where}: the alias *{event.anchor} contains itself.")
                size, height, length = anchors.get(event.anchor, (1, 0, 0))
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1, 0, length := len(event.value))
            elif isinstance(event, yaml.CollectionStartEvent):
                keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
                stack.append(
                    {"anchor": event.anchor, "before": total, "letters": letters, "height": 0, "keys": keys, "count": 0}
                )
            total, letters = total + size, letters + length
            if letters > MAX_BYTES:
                raise ConfigError(f"{where}: a config may have 8 MiB at most, with aliases expanded.")
        if stack:
            stack[-1]["height"] = max(stack[-1]["height"], height)
        _check_size(total, len(stack) + height, where)


def _note_child(parent: dict[str, Any], event: yaml.NodeEvent, where: str) -> None:
    is_key = parent["keys"] is not None and parent["count"] % 2 == 0
    parent["count"] += 1
    if is_key and isinstance(event, yaml.ScalarEvent):
        if event.value in parent["keys"]:
            raise ConfigError(f"{where}: duplicate key {event.value!r}.")
        parent["keys"].add(event.value)


def _check_size(values: int, depth: int, where: str) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"{where}: a config may be nested {MAX_DEPTH} levels deep at most.")
    if values > MAX_VALUES:
        raise ConfigError(f"{where}: a config may hold a million values at most, with aliases expanded.")


_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"?)(\s*:)?|[\[\]{},]')


def _parse_json(text: str, path: Path) -> Any:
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
