"""Arguments and output that several commands share."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

CHECKPOINT_HELP = (
    "its prefix (runs/a/epoch_3), one of its files, runs/a/latest, runs/a/best, the run's folder, or a URL."
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML or JSON config.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a key, as in --set train.optimizer.lr=1e-3. May be repeated."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps. By default, the best one present.")]


def trainer_arguments(config: Path, overrides: list[str] | None, **arguments: Any) -> dict[str, Any]:
    from ..config.loading import parse_overrides

    given = {"cfg_file": config, "cfg_options": parse_overrides(overrides or []), **arguments}
    return {key: value for key, value in given.items() if value is not None}


def trainer_from(config: Path, overrides: list[str] | None, **arguments: Any) -> EpochBasedTrainer:
    from ..builder import build_trainer

    trainer: EpochBasedTrainer = build_trainer(None, trainer_arguments(config, overrides, **arguments))
    return trainer


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send whatever user code, C libraries or workers print to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def print_json(value: Any) -> None:
    """Strict JSON, in which NaN and infinity are null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(value), default=str))
