"""The `engine` command line.

The commands are in `training.py`, `launching.py`, `predicting.py`, `tokenizing.py`, `diagnosing.py`,
`checkpoints.py`, `runs.py` and `describing.py`. They read their arguments, call the package that does the work, and
print its result. A command's docstring is its help.

Those modules import the rest of the engine only inside a command, so `--help` answers without waiting for torch.
"""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from ..errors import EngineError, as_shown
from ..version import __version__
from . import checkpoints, describing, diagnosing, launching, predicting, runs, tokenizing, training
from .output import set_up_output

app = typer.Typer(
    help="Train PyTorch models so that a stopped run, when resumed, ends with the same bits.\n\n"
    "A first run: engine init demo, then in that folder: engine train config.yaml",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in (training, launching, predicting, tokenizing, diagnosing, checkpoints, runs, describing):
    app.add_typer(_group.commands)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trainer-engine {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")


@app.callback()
def _before_any_command(version: Annotated[bool, _VERSION] = False) -> None:
    # `python -m engine` finds the modules in the current folder, and so should `engine`.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def main() -> None:
    """Run the command that `sys.argv` names.

    An `EngineError` is shown as one message, with the exit status 1. An error in the user's code keeps its traceback.
    Neither shows a secret.
    """
    set_up_output()
    try:
        app(prog_name="engine")
    except EngineError as error:
        sys.stderr.write(f"{as_shown(error)}\n")
        sys.exit(1)
