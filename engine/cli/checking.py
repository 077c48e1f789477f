"""check-resume."""

from __future__ import annotations

import re
import sys
from functools import partial
from typing import Annotated

import typer

from ..errors import ConfigError
from .common import ConfigFile, Device, Overrides

commands = typer.Typer()


@commands.command("check-resume")
def check_resume(
    config: ConfigFile,
    iterations: Annotated[
        int | None, typer.Option(min=2, help="How long each run is. By default 16, or five accumulation windows.")
    ] = None,
    ranks: Annotated[
        str, typer.Option(metavar="N,N,...", help="The numbers of ranks that the stopped run has in turn, as in 1,3,2.")
    ] = "1",
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Find out whether a job resumes exactly, and if not, why.

    Trains a few iterations twice unbroken, and once stopped and resumed in new processes. The work folder
    is left alone. The exit status is 0 only if the answer is "exact".
    """
    from ..config.loading import parse_overrides
    from ..diagnosis import check

    if not re.fullmatch(r" *[1-9][0-9]?( *, *[1-9][0-9]?)* *", ranks):
        raise ConfigError(f"--ranks takes numbers from 1 to 99 with commas between them, as in 1,3,2. Found {ranks!r}.")
    options, counts = parse_overrides(overrides or []), [int(count) for count in ranks.split(",")]
    verdict = check.check_resume(config, options, device, iterations, partial(print, file=sys.stderr), counts)
    print(*verdict.lines, sep="\n")
    raise typer.Exit(0 if verdict.passed else 1)
