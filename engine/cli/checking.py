"""check-resume."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from .common import ConfigFile, Device, Overrides

commands = typer.Typer()


@commands.command("check-resume")
def check_resume(
    config: ConfigFile,
    iterations: Annotated[
        int | None, typer.Option(min=2, help="How long each run is. By default 16, or five accumulation windows.")
    ] = None,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Find out whether a job resumes exactly, and if not, why.

    Trains a few iterations twice unbroken, and once stopped and resumed in a new process. The work folder
    is left alone. The exit status is 0 only if the answer is "exact".
    """
    from ..config.loading import load_config, parse_overrides
    from ..diagnosis import check

    options = parse_overrides(overrides or [])
    load_config(config, options=options)
    verdict = check.check_resume(config, options, device, iterations, lambda step: print(step, file=sys.stderr))
    print(*verdict.lines, sep="\n")
    raise typer.Exit(0 if verdict.passed else 1)
