"""`engine launch`, and the launcher's flags, which `engine train` has too."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from ..errors import ConfigError
from ..launch.options import LaunchOptions, is_asked_for, is_rank, read_options
from .arguments import read_config, script_program
from .output import set_up_output

commands = typer.Typer()

_NPROC_HELP = "Start so many ranks on this node, and start them again after a failure. auto is one for each GPU."

Nproc = Annotated[str | None, typer.Option(metavar="N", help=_NPROC_HELP)]
Nnodes = Annotated[str | None, typer.Option(metavar="N", help="The nodes, or MIN:MAX if they may leave and join.")]
Endpoint = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where they meet: a free port on one of them.")]
JobId = Annotated[str | None, typer.Option(metavar="NAME", help="Tells jobs at one endpoint apart.")]
MaxRestarts = Annotated[str | None, typer.Option(metavar="N", help="Failures in a row without progress (3).")]
Grace = Annotated[str | None, typer.Option(metavar="SECONDS", help="What a save after a signal may take (600).")]


@commands.command(context_settings={"allow_interspersed_args": False})
def launch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that builds a trainer and trains.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    is_module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module, as for python -m.")] = False,
    nproc: Nproc = None,
    nnodes: Nnodes = None,
    endpoint: Endpoint = None,
    job_id: JobId = None,
    max_restarts: MaxRestarts = None,
    grace: Grace = None,
) -> None:
    """Run a script on several ranks, and start them again after a failure. A restart always resumes.

    The exit status is that of one process. Flags that are not given are read from torchrun's PET_ variables.
    """
    flags = {"nnodes": nnodes, "endpoint": endpoint, "job_id": job_id, "max_restarts": max_restarts, "grace": grace}
    options = _options(flags | {"nproc": nproc})
    _exit_with(script_program(script, arguments or [], is_module=is_module), options, None)


def wanted_launch(flags: Mapping[str, object]) -> LaunchOptions | None:
    """The launch that the flags of `engine train` or the variables ask for, if any."""
    is_given = any(value is not None for value in flags.values())
    return _options(flags) if is_given or is_asked_for(os.environ) else None


def launch_job(
    program: Callable[[], object], options: LaunchOptions, config: Path, overrides: list[str] | None, device: str | None
) -> NoReturn:
    """Run a config's job on the ranks, unless it can be known beforehand that it can't run on them."""
    _exit_with(program, options, partial(_checked_ranks, options, config, overrides, device))


def _options(flags: Mapping[str, object]) -> LaunchOptions:
    if is_rank(os.environ):
        raise ConfigError("This process is a rank already: LOCAL_RANK is set. Use torchrun or --nproc, and not both.")
    if os.name != "posix":
        raise ConfigError("The launcher forks its ranks, which this system can't. Start them with torchrun.")
    return read_options(flags, os.environ)


def _exit_with(program: Callable[[], object], options: LaunchOptions, count_ranks: Any) -> NoReturn:
    from ..launch.launcher import launch as run

    raise typer.Exit(run(partial(_as_rank, program), options, count_ranks))


def _as_rank(program: Callable[[], object]) -> None:
    set_up_output()
    program()


def _checked_ranks(
    options: LaunchOptions, config: Path, overrides: list[str] | None, device: str | None, nproc: int | None
) -> int:
    from ..launch.launcher import check_gpus, one_per_gpu

    loaded = read_config(config, overrides)
    ranks = 1 if nproc is None and device == "cpu" else one_per_gpu(nproc)
    check_gpus(ranks, device)
    from ..setup.global_batch import check_launch

    check_launch(loaded, ranks * options.max_nodes, is_elastic=options.is_elastic)
    return ranks
