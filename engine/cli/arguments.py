"""The arguments that several commands share, and how they become a config, a trainer's arguments or a program."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ConfigError

if TYPE_CHECKING:
    from ..config.loading import LoadedConfig

CHECKPOINT_HELP = (
    "its prefix (runs/a/epoch_3), one of its files, runs/a/latest, runs/a/best, the run's folder, or a URL."
)
_SET_HELP = "Override a key, as in --set train.optimizer.lr=1e-3. May be repeated."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML or JSON config.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP)]
Force = Annotated[bool, typer.Option("--force", help="Replace an output that exists.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps. By default, the best one present.")]


def read_config(config: Path, overrides: list[str] | None) -> LoadedConfig:
    """Load and check a config with its `--set` flags, without building anything."""
    from ..config.loading import load_config, parse_overrides

    return load_config(config, options=parse_overrides(overrides or []))


def trainer_arguments(config: Path, overrides: list[str] | None, **arguments: Any) -> dict[str, Any]:
    """The trainer's keyword arguments for a config and its `--set` flags, with those `arguments` that are not None."""
    from ..config.loading import parse_overrides

    given = {"cfg_file": config, "cfg_options": parse_overrides(overrides or []), **arguments}
    return {key: value for key, value in given.items() if value is not None}


def script_program(script: str, arguments: list[str], *, is_module: bool) -> Callable[[], None]:
    """A function that runs a script or a module in this process, as `python` would."""
    if is_module and importlib.util.find_spec(script.partition(".")[0]) is None:
        raise ConfigError(f"There is no module {script!r}.")
    if not is_module and not os.path.exists(script):
        raise ConfigError(f"There is no file {script}. For a module, write: -m {script}")
    return partial(_run_script, script, arguments, is_module=is_module)  # The launcher pickles it.


def _run_script(script: str, arguments: list[str], *, is_module: bool) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
