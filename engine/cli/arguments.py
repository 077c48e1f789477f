"""The arguments and options that several commands share, and how they become a config or a trainer's arguments."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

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
