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
from .arguments import AsJson, ConfigFile, Device, Overrides, read_config, script_program, trainer_arguments
from .output import as_text, output_file, print_json, print_table, say, stdout_kept_clean

if TYPE_CHECKING:
    from ..diagnosis.replay.findings import Replayed

commands = typer.Typer()

_GRADIENTS = 5  # A replay shows so many of the largest gradients,
_SAMPLES = 16  # and so many samples of each micro-batch.
_ITERATIONS_HELP = "How long each run is. By default 16, or five accumulation windows."
_RANKS_HELP = "The numbers of ranks that the stopped run has in turn, as in 1,3,2."
_WORK_DIR_HELP = "The run's folder or mirror, if not the config's work_dir."
_OUT_HELP = "Write the batch and the weights before the step, for torch.load."
_NEEDS = (
    "It needs the run's config, code, data, first weights, kind of device and threads. Without a global batch it needs "
    "the run's number of ranks too, as in: engine launch --nproc N -m engine replay ..."
)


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
    job: Annotated[str, typer.Argument(metavar="JOB", help="The run's config, or the Python script that trains.")],
    iteration: Annotated[int, typer.Option("--iter", metavar="N", help="The iteration, from 1 as in the log.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]...", help="The script's own.")] = None,
    is_module: Annotated[bool, typer.Option("--module", "-m", help="JOB is a module, as for python -m.")] = False,
    work_dir: Annotated[str | None, typer.Option(metavar="DIR", help=_WORK_DIR_HELP)] = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUT_HELP)] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Stop in the debugger before the step.")] = False,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Train a past iteration again, and show its samples, losses and gradients, and where a NaN arises.

    It goes on from the nearest checkpoint before it, and the trainer writes nothing to the run's folder. A script
    runs up to its first call of train(). The exit status is 1 if the rows that it logs on the way are not the run's.
    """
    if iteration < 1:
        raise ConfigError(f"--iter counts from 1, as the log does. Found {iteration}.")
    is_script = is_module or job.lower().endswith(".py")
    if arguments and not is_script:
        raise ConfigError(f"Only a script takes arguments. Found {arguments[0]!r} after the config.")
    import torch

    from ..builder import build_trainer
    from ..config.loading import parse_overrides
    from ..diagnosis.replay import program, run
    from ..storage.location import Location

    # A script may change the current folder.
    folder, out_file = Location.parse(work_dir).absolute() if work_dir else None, out and out.absolute()

    def train_config() -> None:
        read_config(Path(job), overrides)  # A fault of the file itself gets no such advice.
        try:
            trainer = build_trainer(None, trainer_arguments(Path(job), overrides))
        except ConfigError as error:
            advice = "If a script has started the run, name that script in place of the config."
            raise ConfigError(f"{error} {advice}") from error
        trainer.train()

    def keep(content: Any) -> None:
        assert out_file is not None
        with output_file(out_file, replace=True) as file:
            torch.save(content, file)

    def show(found: Replayed) -> None:
        redirection.close()
        if as_json:
            print_json(dataclasses.asdict(found))
        else:
            _report(found)
            if out is not None:
                say(f"Wrote {out}.")
        if found.difference:
            raise ConfigError(f"The replay is not the run. {found.difference} {_NEEDS}")

    train = script_program(job, arguments or [], is_module=is_module) if is_script else train_config
    wanted = run.Wanted(iteration, folder, parse_overrides(overrides or []), device, keep if out else None, show, pdb)
    with contextlib.ExitStack() as redirection:
        if as_json:
            redirection.enter_context(stdout_kept_clean())
        program.replay(train, wanted, script=job if is_script else None)


def _report(found: Replayed) -> None:
    """Print a replay: whether it has met the run's log, its losses and gradients, and what it says of a spike."""
    if found.verified is not None:
        same = f"It has logged the same {found.rows} row(s) as the run, bit for bit."
        proof = same if found.verified else "It has logged other values than the run."
    elif found.next_row:
        proof = f"The run logged nothing on the way. Its next row, at iteration {found.next_row}, is the same."
    else:
        proof = "The run logged nothing on the way to compare it with."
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
    _report_non_finite(found)
    if found.spike_returned:
        say(f"The run had a fault here ({found.spike}), and it has come again.")
    elif found.spike:
        say(
            f"The run had a fault here ({found.spike}), which has not come again. The machine was at fault, or the "
            f"replay is not the run. {_NEEDS}"
        )


def _report_non_finite(found: Replayed) -> None:
    """Say where a NaN or an infinity comes from: the batch, a module, or an earlier iteration."""
    for key, value in found.non_finite_inputs.items():
        is_bad = value != "-inf"
        say(f"The batch is not finite: {key} has {value}." if is_bad else f"{key} has -inf, as a mask may.")
    if found.non_finite_samples:
        say(f"The dataset has such a value in sample {first_few(map(str, found.non_finite_samples), _SAMPLES)}.")
    for name, kind in found.non_finite_after.items():
        say(f"-inf arises in the module {name!r} ({kind}). Unless it is a mask, that is the likely cause.")
    first = f"The {'next' if found.non_finite_after else 'first computed'} value that is not finite"
    if found.first_non_finite and found.non_finite_class is None:
        say(f"{first} comes from code outside the modules, such as train_step or a loss function.")
    elif found.first_non_finite:
        module = f"the module {found.first_non_finite!r} ({found.non_finite_class})"
        operation = f", in {found.non_finite_operation}" if found.non_finite_operation else ""
        say(f"{first} is the {found.non_finite_in} of {module}{operation}.")
        rows = first_few(map(str, found.non_finite_rows), _SAMPLES)
        where = f", at index {rows} of the tensor's first axis" if rows else ""
        say(f"It is in micro-batch {found.non_finite_micro_batch}{where}.")
    if found.non_finite_iter:
        other = found.non_finite_iter
        say(f"The update is not finite because of iteration {other}. Replay that one: --iter {other}")
    if found.spoiled_at:
        earlier = found.spoiled_at
        say(f"The weights have not been finite since iteration {earlier}. Replay that one: --iter {earlier}")
