"""Writes the pages of `docs/reference/` that come from the schema, the docstrings and the command line.

Run it as `make docs`. A test fails while a page is out of date.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from pydantic.fields import FieldInfo

import engine
import engine.builder
import engine.hooks
from engine.cli import app
from engine.config.schema import Section, Settings
from engine.trainer import WindowState
from engine.training.session import TrainResult

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_NOTICE = "<!-- Written by `make docs` from the source. Change the docstrings there, and not this page. -->"
_HEADINGS = ("Args", "Attributes", "Returns", "Raises")


@dataclasses.dataclass
class Docstring:
    """A docstring in Google's style: its text as Markdown, and the lines under each heading."""

    text: str
    sections: dict[str, list[str]]

    @classmethod
    def of(cls, value: Any) -> Docstring:
        text, *rest = re.split(rf"^({'|'.join(_HEADINGS)}):\n", inspect.cleandoc(value.__doc__ or ""), flags=re.M)
        sections = {
            heading: [" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body).strip())]
            for heading, body in zip(rest[::2], rest[1::2], strict=True)
        }
        return cls(re.sub(r"(?:^:|(:)):\n\n((?:(?:    .*)?\n?)+)", _fenced, text, flags=re.M).strip(), sections)

    def named(self, heading: str) -> dict[str, str]:
        pairs = (item.partition(": ") for item in self.sections.get(heading, ()))
        return {name.lstrip("*"): meaning for name, _, meaning in pairs}


def _fenced(match: re.Match[str]) -> str:
    lead = ":\n\n" if match[1] else ""
    return f"{lead}```text\n{textwrap.dedent(match[2]).strip()}\n```\n\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in [header, *rows]]
    lines.insert(1, " | ".join(["---"] * len(header)))
    return "\n".join(f"| {line} |" for line in lines) if rows else ""


def _code(default: Any, *, as_yaml: bool) -> str:
    """A default that says nothing, such as None, is left out: the meaning explains it."""
    if default is inspect.Parameter.empty:
        return "required"
    if default is None or default in ([], {}, (None, None)) or isinstance(default, Section):
        return ""
    return f"`{json.dumps(default).strip(chr(34)) if as_yaml else repr(default)}`"


def _arguments(value: Any, *, as_yaml: bool, skip: Sequence[str] = ()) -> str:
    """A table of a class's or a function's arguments. A base class may have described some."""
    meanings: dict[str, str] = {}
    for each in reversed(getattr(value, "__mro__", [value])):
        meanings |= Docstring.of(each).named("Args")
    rows = []
    for name, parameter in inspect.signature(value).parameters.items():
        is_open = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in ("self", *skip):
            default = "" if is_open else _code(parameter.default, as_yaml=as_yaml)
            rows.append([f"`{'**' * is_open}{name}`", default, meanings.get(name, "")])
    return _table(["Argument", "Default", "Meaning"], rows) if meanings else ""


def _described(heading: str, value: Any, *, as_yaml: bool = False, skip: Sequence[str] = ()) -> Iterator[str]:
    docstring = Docstring.of(value)
    yield heading
    yield docstring.text
    if not (isinstance(value, type) and issubclass(value, (Exception, int))):
        yield _arguments(value, as_yaml=as_yaml, skip=skip)
    yield _table(["Attribute", "Meaning"], [[f"`{key}`", text] for key, text in docstring.named("Attributes").items()])
    yield from (f"**Returns:** {line}" for line in docstring.sections.get("Returns", ()))
    yield from (f"**Raises** `{kind}`: {when}" for kind, when in docstring.named("Raises").items())


# The pages


def config_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "A *component* is `{type: NAME, ...arguments}`, or the name alone. [Config files](../guide/config.md) explains "
        "how to write one. [The hooks](hooks.md) and [the other components](components.md) have pages of their own."
    )
    yield from _section("", Settings)


def _section(path: str, section: type[Section]) -> Iterator[str]:
    yield f"## {f'`{path}`' if path else 'The top level'}"
    yield Docstring.of(section).text
    fields = section.model_fields
    yield _table(["Key", "Default", "Meaning"], [[f"`{key}`", *_setting(field)] for key, field in fields.items()])
    for key, field in fields.items():
        kinds = list(_types_in(field.annotation))
        inner = next((each for each in kinds if isinstance(each, type) and issubclass(each, Section)), None)
        if inner is not None:
            suffix = "[]" if list in kinds else ".NAME" if dict in kinds else ""
            yield from _section(f"{path}.{key}{suffix}".lstrip("."), inner)


def _setting(field: FieldInfo) -> list[str]:
    default = inspect.Parameter.empty if field.is_required() else field.default
    return [_code(default, as_yaml=True), field.description or ""]


def _types_in(annotation: Any) -> Iterator[Any]:
    yield typing.get_origin(annotation) or annotation
    for each in typing.get_args(annotation):
        yield from _types_in(each)


def hooks_page() -> Iterator[str]:
    yield "# Hooks"
    yield "[Write a hook](../guide/hooks.md) is the introduction. This page has each stage and each built-in hook."
    yield from _described("## Hook", engine.Hook)
    methods = {name: getattr(engine.Hook, name) for name in vars(engine.Hook) if name[0] != "_" and name != "PRIORITY"}
    rows = [[f"`{name}{_signature(each)}`", Docstring.of(each).text] for name, each in methods.items()]
    yield _table(["Method or attribute", "Meaning"], rows)
    yield from _described("## Priority", engine.Priority)
    yield ", ".join(f"`{each.name}` is {each.value}" for each in engine.Priority) + "."
    yield "## Built-in hooks"
    yield (
        "List one under `train.hooks` in the config, or import it from `engine.hooks` and pass it in `callbacks`. An "
        "entry for a hook that is on by default changes that hook. To get a second one, give the entry a `name`. Any "
        "entry may set a `priority`."
    )
    yield f"On by default are {', '.join(f'`{name}`' for name in _default_hooks())}."
    for name in sorted(set(engine.hooks.__all__) - {"Hook", "Priority"}):
        kind = getattr(engine.hooks, name)
        yield from _described(f"### {name}", kind, as_yaml=True)
        yield f"Its priority is `{engine.Priority(kind.PRIORITY).name}`."
        if kind is engine.hooks.LoggerHook:
            yield from _methods(kind, ["write", "write_image", "write_text"], "####")
        if kind is engine.hooks.LoadCheckpointHook:
            yield from _methods(kind, ["load_checkpoint"], "####")


def _default_hooks() -> list[str]:
    """Those of a job that has validation data and a scheduler."""
    cfg = {"model": "torch.nn.PReLU", "train": {"optimizer": "SGD", "lr_scheduler": "ConstantLR"}}
    return [hook.name for hook in engine.EpochBasedTrainer(cfg=cfg, eval_dataset=[0], device="cpu").hooks]


def components_page() -> Iterator[str]:
    yield "# Built-in components"
    yield "torch's optimizers, schedulers and losses are known by name too. `engine list` shows all names."
    registries = {"Models": engine.MODELS, "Datasets": engine.DATASETS, "Metrics": engine.METRICS}
    for title, registry in (registries | {"Schedulers": engine.LR_SCHEDULERS}).items():
        yield f"## {title}"
        for name in registry:
            factory = registry.get(name)
            if factory.__module__.startswith("engine."):
                yield from _described(f"### {name}", factory, as_yaml=True, skip=["optimizer"])


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "`engine` and `python -m engine` are the same. `engine COMMAND --help` prints what is below."
    statuses = [
        ["0", "Done. For `train`: the run is finished"],
        ["1", "An error, or a check that failed. An error in your own code keeps its traceback"],
        ["2", "The command line is wrong"],
        ["75", "`train.max_minutes` has passed, or the run has stalled. Run the command again"],
        ["128 + n", "Signal n stopped the run after a save: 130 is Ctrl-C, 143 SIGTERM, and on Linux 138 SIGUSR1"],
    ]
    yield _table(["Exit status", "Meaning"], statuses)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"## {name}"
        words = [each.metavar for each in command.params if each.param_type_name == "argument"]
        yield f"```text\n{' '.join(['engine', name, *words])}\n```"
        yield inspect.cleandoc(command.help)
        yield _table(["Argument or option", "Meaning"], [[_usage(each), each.help or ""] for each in command.params])


def _usage(parameter: Any) -> str:
    flags = [] if parameter.param_type_name == "argument" else [", ".join(parameter.opts)]
    return f"`{' '.join([*flags, *filter(None, [parameter.metavar])])}`"


def python_page() -> Iterator[str]:
    yield "# The Python interface"
    yield "All is imported from `engine`, unless a heading says otherwise. [Hooks](hooks.md) has a page of its own."
    trainer = engine.EpochBasedTrainer
    yield from _described("## EpochBasedTrainer", trainer)
    yield "### What a hook can read"
    properties = {name: each for name, each in vars(trainer).items() if isinstance(each, property)}
    rows = [[f"`{name}`", Docstring.of(each).text] for name, each in properties.items()]
    yield _table(["Property", "Meaning"], rows)
    yield from _methods(trainer, _own_methods(trainer), "###")
    for kind in (TrainResult, WindowState):
        yield from _described(f"## {kind.__name__}", kind)
    for kind in (engine.LightningTrainer, engine.CheckpointManager, engine.CheckpointProcessor, engine.Snapshot):
        yield from _described(f"## {kind.__name__}", kind)
        names = ["save_checkpoints", "load_checkpoints"] if kind is engine.CheckpointProcessor else _own_methods(kind)
        yield from _methods(kind, names, "###")
    yield "## Functions"
    for function in (engine.set_seed, engine.seeded, engine.build_trainer):
        yield from _described(f"### `{function.__name__}{_signature(function)}`", function)
    yield "## Errors"
    for kind in (engine.EngineError, engine.ConfigError, engine.CheckpointError):
        yield from _described(f"### {kind.__name__}", kind)
    yield "## engine.builder"
    registries = [name for name in engine.builder.__all__ if name.isupper()]
    yield f"The registries are {', '.join(f'`{name}`' for name in registries)}. `engine` has them too."
    yield from _described("### Registry", engine.builder.Registry)
    yield from _methods(engine.builder.Registry, _own_methods(engine.builder.Registry), "####")
    for name in engine.builder.__all__:
        if name.startswith("build_") and name != "build_trainer":
            function = getattr(engine.builder, name)
            yield from _described(f"### `{name}{_signature(function)}`", function)


def _own_methods(kind: type) -> list[str]:
    return [name for name in vars(kind) if name[0] != "_" and inspect.isroutine(getattr(kind, name))]


def _methods(kind: type, names: Sequence[str], level: str) -> Iterator[str]:
    for name in names:
        method = getattr(kind, name)
        yield from _described(f"{level} `{name}{_signature(method)}`", method)


def _signature(function: Any) -> str:
    """Without annotations and `self`. Nothing for what is no function."""
    if not inspect.isroutine(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def pages() -> dict[Path, str]:
    """Each page's text, by its path."""
    makers = (config_page, hooks_page, components_page, commands_page, python_page)
    return {
        FOLDER / f"{make.__name__.removesuffix('_page')}.md": "\n\n".join(filter(None, [_NOTICE, *make()])) + "\n"
        for make in makers
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
