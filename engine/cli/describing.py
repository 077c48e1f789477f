"""The commands that say what a config can hold: `list` and `schema`. `components.py` finds that out."""

from __future__ import annotations

import json
import shutil
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import EngineError, suggest
from .arguments import AsJson
from .output import print_json, stdout_kept_clean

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
    from .components import describe

    chosen = [each for each in REGISTRIES if registry is None or each.name == registry.lower()]
    if not chosen:
        raise EngineError(f"There is no registry {registry!r}.{suggest(registry, (each.name for each in REGISTRIES))}")
    with stdout_kept_clean():
        _import_from(config)
        listed = {each.name: {name: describe(each, name) for name in each} for each in chosen}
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
    from .components import config_schema

    with stdout_kept_clean():
        _import_from(config)
        content = config_schema(knows_all_types=config is not None)
    print(json.dumps(content, indent=1))


def _import_from(config: Path | None) -> None:
    """Import a config's `custom_imports`. Its other keys are not checked, as people ask for help while writing them."""
    from ..builder.imports import import_custom
    from ..config.loading import merge_config
    from ..config.secrets import resolve

    if config is not None:
        content, place = merge_config(config, None, None)
        place /= "custom_imports"
        import_custom(resolve(content.get("custom_imports", []), place, {}), place)


def _show(name: str, description: dict[str, Any]) -> None:
    """Print a component's signature and summary, wrapped to the terminal. Defaults are written as in a config."""
    arguments = [
        key if each["required"] else f"{key}={json.dumps(each['default'], separators=(',', ':'))}"
        for key, each in description["arguments"].items()
    ]
    signature = f"{name}({', '.join(arguments + ['...'] * description['takes_others'])})"
    width = max(shutil.get_terminal_size((120, 0)).columns, 40)
    print(textwrap.fill(signature, width, initial_indent="  ", subsequent_indent="    ", break_long_words=False))
    for line in textwrap.wrap(description["summary"], width - 6, break_long_words=False):
        print(f"      {line}")
