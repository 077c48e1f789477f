"""list and schema."""

from __future__ import annotations

import inspect
import json
import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import EngineError, suggest
from .common import AsJson, print_json, stdout_kept_clean

if TYPE_CHECKING:
    from ..builder import Registry

commands = typer.Typer()

WithConfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Import this config's custom_imports first, to see your own too.")
]


@commands.command("list")
def list_registered(
    registry: Annotated[
        str | None, typer.Argument(metavar="[REGISTRY]", help="Only this one, such as hooks or optimizers.")
    ] = None,
    config: WithConfig = None,
    as_json: AsJson = False,
) -> None:
    """Show the names that a config's `type` can have, each with its arguments."""
    from ..builder.registry import REGISTRIES

    known = {each.name: each for each in REGISTRIES}
    if registry is not None and registry.lower() not in known:
        raise EngineError(f"There is no registry {registry!r}.{suggest(registry, known)}")
    with stdout_kept_clean():
        _import_from(config)
        listed = {
            name: {entry: _describe(each, entry) for entry in each}
            for name, each in known.items()
            if registry is None or name == registry.lower()
        }
    if as_json:
        print_json(listed)
        return
    for name, entries in listed.items():
        print(name.upper())
        if not entries:
            print("  None. To see your own, pass --config.")
        for entry, description in entries.items():
            _show(entry, description)
        print()


@commands.command()
def schema(config: WithConfig = None) -> None:
    """Print a JSON Schema of the config, with which an editor completes and checks keys.

    With --config it knows your own components too, and so refuses a `type` that is not registered.
    """
    from .json_schema import config_schema

    with stdout_kept_clean():
        _import_from(config)
        content = config_schema(knows_all_types=config is not None)
    print(json.dumps(content, indent=1))


def _import_from(config: Path | None) -> None:
    from ..builder.imports import import_custom
    from ..config.loading import merge_config
    from ..config.secrets import resolve

    if config is not None:  # The rest may be unfinished: that is when people ask what there is.
        content, place = merge_config(config, None, None)
        place /= "custom_imports"
        import_custom(resolve(content.get("custom_imports", []), place, {}), place)


def _describe(registry: Registry, name: str) -> dict[str, Any]:
    from .signatures import arguments_of, summary_of

    factory = registry.resolve(name)
    arguments, is_open = arguments_of(factory, registry)
    return {
        "path": f"{factory.__module__}.{getattr(factory, '__qualname__', name)}",
        "summary": summary_of(factory),
        "arguments": {key: _describe_argument(parameter) for key, parameter in arguments.items()},
        "takes_others": is_open,
    }


def _describe_argument(parameter: inspect.Parameter) -> dict[str, Any]:
    from .signatures import is_plain

    kind, default = parameter.annotation, parameter.default
    described: dict[str, Any] = {"required": default is parameter.empty}
    if kind is not parameter.empty:
        described["type"] = kind if isinstance(kind, str) else inspect.formatannotation(kind)
    if default is not parameter.empty:
        described["default"] = default if is_plain(default) else getattr(default, "__name__", repr(default))
    return described


def _show(name: str, description: dict[str, Any]) -> None:
    """Defaults are written as in a config."""
    arguments = [
        key if each["required"] else f"{key}={json.dumps(each['default'], separators=(',', ':'))}"
        for key, each in description["arguments"].items()
    ]
    signature = f"{name}({', '.join(arguments + ['...'] * description['takes_others'])})"
    width = max(shutil.get_terminal_size((120, 0)).columns, 40)
    for text, first, rest in ((signature, 2, 4), (description["summary"], 6, 6)):
        for line in textwrap.wrap(
            text, width, initial_indent=" " * first, subsequent_indent=" " * rest, break_long_words=False
        ):
            print(line)
