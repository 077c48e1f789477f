"""replay."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ConfigError, first_few
from .common import AsJson, ConfigFile, Device, Overrides, print_json, stdout_kept_clean, trainer_arguments
from .output_file import output_file
from .terminal import as_text, print_table, say

if TYPE_CHECKING:
    from ..diagnosis.replay.run import Replayed

commands = typer.Typer()

_GRADIENTS, _SAMPLES = 5, 16


@commands.command()
def replay(
    config: ConfigFile,
    iteration: Annotated[int, typer.Option("--iter", metavar="N", help="The iteration, from 1 as in the log.")],
    work_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run's folder or mirror, if not the config's work_dir.")
    ] = None,
    as_json: AsJson = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the batch and the weights before the step, for torch.load."),
    ] = None,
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
    from ..diagnosis.replay import run

    def keep(content: Any) -> None:
        import torch

        assert out is not None
        with output_file(out, replace=True) as file:
            torch.save(content, file)

    with stdout_kept_clean() if as_json else contextlib.nullcontext():
        arguments = trainer_arguments(config, overrides, device=device)
        found = run.replay(arguments, work_dir, iteration, keep=keep if out else None, stops=pdb)
    if found is None:
        return
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        _report(found)
        say(*[f"Wrote {out}."] * (out is not None))
    if found.difference:
        raise ConfigError(
            f"The replay is not the run. {found.difference} It needs the run's config, code, data, kind of device "
            "and threads, and without a global batch its number of ranks."
        )


def _report(found: Replayed) -> None:
    met = {None: "The run has no row on the way to check it by.", False: "It has not met the run's rows."}
    if found.next_row:
        met[None] = f"The run has no row on the way. Its next, at iteration {found.next_row}, was met bit for bit."
    say(
        f"Iteration {found.iter}, replayed from {f'iteration {found.start}' if found.start else 'the start'}. "
        + met.get(found.verified, f"It has met the run's {found.rows} row(s) on the way, bit for bit.")
    )
    rows = [["loss", as_text(found.loss), ""]]
    for number, each in enumerate(found.micro_batches, 1):
        samples = "from a stream" if each["samples"] is None else first_few(map(str, each["samples"]), _SAMPLES)
        rows.append([f"micro-batch {number}", as_text(each["loss"]), f"samples {samples}"])
    rows += [
        [f"iteration {each['iter']}", as_text(each["loss"]), "in the same update"]
        for each in found.window
        if each["iter"] != found.iter
    ]
    rows += [["logged", as_text(value), key] for key, value in found.logged.items() if key != "loss"]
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
