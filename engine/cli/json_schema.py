"""The JSON Schema of a config, made from the settings' classes and the signatures of what is registered.

It requires no key, since a file may inherit any from its `_base_`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from ..builder import DATASETS, HOOKS, LOSSES, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, TRAINERS, Registry
from ..builder.arguments import data_type
from ..config.schema import Settings
from ..hooks import Priority
from ..optim.clipping import GradClip
from .signatures import arguments_of, is_plain, summary_of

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


def config_schema(*, knows_all_types: bool) -> Schema:
    root = Settings.model_json_schema(ref_template="#/definitions/{model}")
    sections = root.pop("$defs")
    for section in (root, *sections.values()):
        section.pop("required", None)
        section["properties"] = {key: _setting(value) for key, value in section["properties"].items()}
    sections["Settings"] = root

    def put(section: str, key: str, *choices: Schema) -> None:
        properties = sections[section]["properties"]
        described = {"description": text} if (text := properties.get(key, {}).get("description")) else {}
        properties[key] = {**described, "anyOf": [*choices, _NULL]}

    for key, registry in (("trainer", TRAINERS), ("model", MODELS), ("loss", LOSSES)):
        put("Settings", key, _ref(registry.name))
    for key in ("_base_", "custom_imports"):
        put("Settings", key, {"type": "string"}, _list_of({"type": "string"}))
    dataset = _or_null(_ref(DATASETS.name))
    splits = {"type": "object", "properties": dict.fromkeys(("train", "val", "test"), dataset)}
    put("Settings", "dataset", splits)
    for section in ("TrainSettings", "NamedOptimizer"):
        put(section, "optimizer", _ref(OPTIMIZERS.name))
        put(section, "lr_scheduler", _ref(LR_SCHEDULERS.name))
    put("TrainSettings", "hooks", _list_of(_ref(HOOKS.name)))
    put("EvaluationSettings", "metrics", _list_of(_ref(METRICS.name)), _ref(METRICS.name))
    for (section, key), hook in _SHORTHANDS.items():
        put(section, key, _ref(f"hooks.{hook}"), {"type": "boolean"}, _ref("environment"))

    del sections["Settings"]
    definitions = {**sections, "environment": {"type": "string", "pattern": r"\$\{env:[^}]*\}"}}
    for registry in (HOOKS, TRAINERS, MODELS, DATASETS, OPTIMIZERS, LR_SCHEDULERS, LOSSES, METRICS):
        definitions |= {f"{registry.name}.{name}": _arguments(registry.resolve(name), registry) for name in registry}
        definitions[registry.name] = _component(registry, knows_all_types)
    definitions["hooks.OptimizerHook"]["properties"]["grad_clip"] = _or_null(_arguments(GradClip, MODELS))
    title = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "trainer-engine config"}
    return {**root, **title, "definitions": definitions}


def _component(registry: Registry, knows_all_types: bool) -> Schema:
    """A name alone, or a mapping whose `type` decides what its other keys may be."""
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
    known, is_open = arguments_of(factory, registry)
    properties = {"type": {"type": "string"}, **_own_keys(registry)}
    for key, parameter in known.items():
        typed = TypeAdapter(data_type(factory, parameter)).json_schema()
        choices = [typed, _ref("environment"), *([_NULL] if parameter.default is None else [])]
        properties[key] = {"anyOf": [_as_draft_7(choice) for choice in choices]}
        if is_plain(parameter.default):
            properties[key]["default"] = parameter.default
    described = {"description": summary} if (summary := summary_of(factory)) else {}
    return {**described, "type": "object", "properties": properties, "additionalProperties": is_open}


def _own_keys(registry: Registry) -> dict[str, Schema]:
    """The keys that the trainer takes out before it builds a component."""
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
    """A key without a value means its default, and any value may come from the environment."""
    schema.pop("title", None)
    notes: Schema = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    choices = [choice for choice in schema.get("anyOf", [schema]) if choice != _NULL]
    return {**notes, "anyOf": [*choices, _ref("environment"), _NULL]}


def _as_draft_7(schema: Any) -> Any:
    """The draft that editors know best spells a tuple's members `items`."""
    if isinstance(schema, dict):
        return {"items" if key == "prefixItems" else key: _as_draft_7(value) for key, value in schema.items()}
    return [_as_draft_7(item) for item in schema] if isinstance(schema, list) else schema


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name.replace('~', '~0').replace('/', '~1')}"}


def _list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, _NULL]}
