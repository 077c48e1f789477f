"""What a config can say, for `engine list` and `engine schema`.

It is read from the classes of `config/schema.py`, and from the signatures and docstrings of what is registered.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from ..builder import DATASETS, HOOKS, LOSSES, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, TRAINERS, Registry
from ..builder.arguments import data_type, parameters
from ..builder.registry import REGISTRIES
from ..config.schema import Settings
from ..hooks import Priority
from ..optim.clipping import GradClip

Schema = dict[str, Any]

_NULL = {"type": "null"}
# The keys that are short for the arguments of a hook.
_SHORTHANDS = {
    ("CheckpointSettings", "period"): "CheckpointHook",
    ("CheckpointSettings", "best"): "BestCkptSaverHook",
    ("TrainSettings", "logging"): "TextLoggerHook",
    ("TrainSettings", "progress"): "ProgressHook",
    ("EvaluationSettings", "period"): "EvaluationHook",
}


def describe(registry: Registry, name: str) -> dict[str, Any]:
    """What `engine list --json` says of one entry: its dotted path, its summary, and the arguments that it takes."""
    factory = registry.resolve(name)
    arguments, is_open = _arguments_of(factory, registry)
    return {
        "path": f"{factory.__module__}.{getattr(factory, '__qualname__', name)}",
        "summary": _summary_of(factory),
        "arguments": {key: _describe_argument(parameter) for key, parameter in arguments.items()},
        "takes_others": is_open,
    }


def _describe_argument(parameter: inspect.Parameter) -> dict[str, Any]:
    """Whether an argument is required, with its type and its default if it has them. An object is given by name."""
    kind, default = parameter.annotation, parameter.default
    described: dict[str, Any] = {"required": default is parameter.empty}
    if kind is not parameter.empty:
        described["type"] = kind if isinstance(kind, str) else inspect.formatannotation(kind)
    if default is not parameter.empty:
        described["default"] = default if _is_plain(default) else getattr(default, "__name__", repr(default))
    return described


def _arguments_of(factory: Callable[..., Any], registry: Registry) -> tuple[dict[str, inspect.Parameter], bool]:
    """The arguments that a config can give, without the one that the trainer supplies, and whether others are taken."""
    known, is_open = parameters(factory)
    supplied = None
    if registry in (OPTIMIZERS, LR_SCHEDULERS):
        supplied = "optimizer" if registry is LR_SCHEDULERS and "optimizer" in known else next(iter(known), None)
    return {name: parameter for name, parameter in known.items() if name != supplied}, is_open


def _summary_of(factory: Callable[..., Any]) -> str:
    """The first paragraph of a docstring. The signature that a dataclass has in place of one does not count."""
    text = " ".join(inspect.cleandoc(factory.__doc__ or "").partition("\n\n")[0].split())
    return "" if text.startswith(f"{getattr(factory, '__name__', '')}(") else text


def _is_plain(value: Any) -> bool:
    """Whether strict JSON can hold `value`."""
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, (bool, int, str)) or (isinstance(value, float) and abs(value) < 1e308)


def config_schema(*, knows_all_types: bool) -> Schema:
    """The JSON Schema of a config, in draft 7.

    It requires no key, since a file may inherit any from its `_base_`. Each registry has a definition under its name,
    such as `hooks`, and each of its entries one such as `hooks.EMAHook`.

    Args:
        knows_all_types: The user's components are registered, so a `type` that is unknown and not dotted is a mistake.
    """
    root = Settings.model_json_schema(ref_template="#/definitions/{model}")
    sections = root.pop("$defs")
    for section in (root, *sections.values()):
        section.pop("required", None)
        section["properties"] = {key: _setting(value) for key, value in section["properties"].items()}

    def put(section: Schema, key: str, *choices: Schema) -> None:
        """Say more of a key than its annotation does, which is only that it holds a mapping."""
        text = section["properties"].get(key, {}).get("description")
        section["properties"][key] = _described(text) | _or_null(*choices)

    for key, registry in (("trainer", TRAINERS), ("model", MODELS), ("loss", LOSSES), ("batch_loss", LOSSES)):
        put(root, key, _ref(registry.name))
    for key in ("_base_", "custom_imports"):
        put(root, key, {"type": "string"}, _list_of({"type": "string"}))
    splits = dict.fromkeys(("train", "val", "test"), _or_null(_ref(DATASETS.name)))
    put(root, "dataset", {"type": "object", "properties": splits})
    for section in (sections["TrainSettings"], sections["NamedOptimizer"]):
        put(section, "optimizer", _ref(OPTIMIZERS.name))
        put(section, "lr_scheduler", _ref(LR_SCHEDULERS.name))
    put(sections["TrainSettings"], "hooks", _list_of(_ref(HOOKS.name)))
    put(root, "frozen_models", {"type": "object", "additionalProperties": {"type": ["object", "string"]}})
    metrics = [_list_of(_ref(METRICS.name)), _ref(METRICS.name)]
    by_set = {"type": "object", "not": {"required": ["type"]}, "additionalProperties": {"anyOf": metrics}}
    put(sections["EvaluationSettings"], "metrics", *metrics, by_set)
    put(sections["EvaluationSettings"], "loss", _ref(LOSSES.name))
    for (section, key), hook in _SHORTHANDS.items():
        put(sections[section], key, _ref(f"hooks.{hook}"), {"type": "boolean"}, _ref("environment"))

    definitions = {**sections, "environment": {"type": "string", "pattern": r"\$\{env:[^}]*\}"}}
    for registry in REGISTRIES:
        definitions |= {f"{registry.name}.{name}": _arguments(registry.resolve(name), registry) for name in registry}
        definitions[registry.name] = _component(registry, knows_all_types)
    definitions["hooks.OptimizerHook"]["properties"]["grad_clip"] = _or_null(_arguments(GradClip, MODELS))
    title = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "trainer-engine config"}
    return {**root, **title, "definitions": definitions}


def _component(registry: Registry, knows_all_types: bool) -> Schema:
    """The schema of any entry of `registry`: a name alone, or a mapping whose `type` decides its other keys."""
    names = list(registry)
    other = {"type": "string", "pattern": r"\.|\$\{env:"} if knows_all_types else {"type": "string"}
    kind = {"anyOf": [{"enum": names}, other]} if names else other
    cases = [
        {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": _ref(f"{registry.name}.{name}")}
        for name in names
    ]
    mapping = {"type": "object", "properties": {"type": kind, **_own_keys(registry)}}
    return {"anyOf": [mapping | ({"allOf": cases} if cases else {}), kind]}


def _arguments(factory: Callable[..., Any], registry: Registry) -> Schema:
    """The schema of the mapping that builds `factory`."""
    known, is_open = _arguments_of(factory, registry)
    properties = {"type": {"type": "string"}, **_own_keys(registry)}
    for key, parameter in known.items():
        typed = TypeAdapter(data_type(factory, parameter)).json_schema()
        choices = [typed, _ref("environment"), *([_NULL] if parameter.default is None else [])]
        properties[key] = {"anyOf": [_as_draft_7(choice) for choice in choices]}
        if _is_plain(parameter.default):
            properties[key]["default"] = parameter.default
    schema = {"type": "object", "properties": properties, "additionalProperties": is_open}
    return _described(_summary_of(factory)) | schema


def _own_keys(registry: Registry) -> dict[str, Schema]:
    """The keys that the trainer takes out of a component's mapping before it builds the component."""
    name = {"name": {"type": "string"}}
    level = {"type": "integer", "minimum": 0, "maximum": 100}
    priorities = [*Priority.__members__, *map(str.lower, Priority.__members__)]
    keys: dict[Registry, dict[str, Any]] = {
        HOOKS: {**name, "priority": {"anyOf": [{"enum": priorities}, level, _ref("environment")]}},
        METRICS: name,
        OPTIMIZERS: {"options": _or_null(_ref("hooks.OptimizerHook"))},
        LR_SCHEDULERS: {"options": _or_null(_ref("hooks.LrSchedulerHook"))},
    }
    return keys.get(registry, {})


def _setting(schema: Schema) -> Schema:
    """Widen a setting's schema: no value means the default, and any value may come from the environment."""
    schema.pop("title", None)
    notes: Schema = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    choices = [choice for choice in schema.get("anyOf", [schema]) if choice != _NULL]
    return {**notes, "anyOf": [*choices, _ref("environment"), _NULL]}


def _as_draft_7(schema: Any) -> Any:
    """Rename pydantic's `prefixItems` to `items`, as the draft that editors know best calls a tuple's members."""
    if isinstance(schema, dict):
        return {"items" if key == "prefixItems" else key: _as_draft_7(value) for key, value in schema.items()}
    return [_as_draft_7(item) for item in schema] if isinstance(schema, list) else schema


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name.replace('~', '~0').replace('/', '~1')}"}


def _list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _or_null(*choices: Schema) -> Schema:
    return {"anyOf": [*choices, _NULL]}


def _described(text: str | None) -> Schema:
    return {"description": text} if text else {}
