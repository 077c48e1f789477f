"""The commands that find out why a run goes wrong: `check-resume` and `replay`. `engine.diagnosis` does the work."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ConfigError, first_few
from .arguments import AsJson, ConfigFile, Device, Overrides, trainer_arguments
from .output import as_text, output_file, print_json, print_table, say, stdout_kept_clean

if TYPE_CHECKING:
    from ..diagnosis.replay.run import Replayed

commands = typer.Typer()

_GRADIENTS = 5  # A replay shows so many of the largest gradients,
_SAMPLES = 16  # and so many samples of each micro-batch.
_ITERATIONS_HELP = "How long each run is. By default 16, or five accumulation windows."
_RANKS_HELP = "The numbers of ranks that the stopped run has in turn, as in 1,3,2."
_WORK_DIR_HELP = "The run's folder or mirror, if not the config's work_dir."
_OUT_HELP = "Write the batch and the weights before the step, for torch.load."


@commands.command("check-resume")
def check_resume(
    config: ConfigFile,
    iterations: Annotated[int | None, typer.Option(min=2, help=_ITERATIONS_HELP)] = None,
    ranks: Annotated[str, typer.Option(metavar="N,N,...", help=_RANKS_HELP)] = "1",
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
    counts = [int(count) for count in ranks.split(",")]
    options = parse_overrides(overrides or [])
    verdict = check.check_resume(config, options, device, iterations, partial(typer.echo, err=True), counts)
    print(*verdict.lines, sep="\n")
    raise typer.Exit(0 if verdict.passed else 1)


@commands.command()
def replay(
    config: ConfigFile,
    iteration: Annotated[int, typer.Option("--iter", metavar="N", help="The iteration, from 1 as in the log.")],
    work_dir: Annotated[str | None, typer.Option(metavar="DIR", help=_WORK_DIR_HELP)] = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUT_HELP)] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Stop in the debugger before the step.")] = False,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Train a past iteration again, and show its samples, losses and gradients, and where a NaN arises.

    It goes on from the nearest checkpoint before it, and writes nothing to the run's folder. The exit status
    is 1 if the rows that it logs on the way are not the run's.
    """
    if iteration < 1:
        raise ConfigError(f"--iter counts from 1, as the log does. Found {iteration}.")
    import torch

    from ..diagnosis.replay import run

    def keep(content: Any) -> None:
        assert out is not None
        with output_file(out, replace=True) as file:
            torch.save(content, file)

    with stdout_kept_clean() if as_json else contextlib.nullcontext():
        arguments = trainer_arguments(config, overrides, device=device)
        found = run.replay(arguments, work_dir, iteration, keep=keep if out else None, stops=pdb)
    if found is None:  # This is not rank 0.
        return
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        _report(found)
        if out is not None:
            say(f"Wrote {out}.")
    if found.difference:
        raise ConfigError(
            f"The replay is not the run. {found.difference} It needs the run's config, code, data, kind of device "
            "and threads, and without a global batch its number of ranks."
        )


def _report(found: Replayed) -> None:
    """Print a replay: whether it has met the run's log, its losses and gradients, and what it says of a spike."""
    if found.verified is not None:
        met = f"has met the run's {found.rows} row(s) on the way, bit for bit"
        proof = f"It {met}." if found.verified else "It has not met the run's rows."
    elif found.next_row:
        proof = f"The run has no row on the way. Its next, at iteration {found.next_row}, was met bit for bit."
    else:
        proof = "The run has no row on the way to check it by."
    start = f"iteration {found.start}" if found.start else "the start"
    say(f"Iteration {found.iter}, replayed from {start}. {proof}")
    rows = [["loss", as_text(found.loss), ""]]
    for number, each in enumerate(found.micro_batches, 1):
        samples = "from a stream" if each["samples"] is None else first_few(map(str, each["samples"]), _SAMPLES)
        rows.append([f"micro-batch {number}", as_text(each["loss"]), f"samples {samples}"])
    others = [each for each in found.window if each["iter"] != found.iter]
    rows += [[f"iteration {each['iter']}", as_text(each["loss"]), "in the same update"] for each in others]
    rows += [["logged", as_text(value), key] for key, value in found.logged.items() if key != "loss"]
    # A NaN counts as the largest norm.
    largest = sorted(found.grad_norms.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
    rows += [["gradient", as_text(norm), name] for name, norm in largest[:_GRADIENTS]]
    print_table(rows, "  ")
    if found.first_non_finite:
        say(f"The first value that is not finite is the {found.non_finite_in} of {found.first_non_finite}.")
    if found.spike_returned:
        say(f"The run had a spike here ({found.spike}), and it has come again.")
    elif found.spike:
        say(
            f"The run had a spike here ({found.spike}), which has not come again. The machine was at fault, or the "
            "config does not describe the whole job."
        )
