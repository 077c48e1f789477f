"""The command line. No module here imports torch until a command runs, so `--help` answers at once."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Annotated, Any

import typer

from ..errors import EngineError
from ..version import __version__
from . import checking, checkpoints, comparing, describing, plotting, predicting, project, replaying, training

app = typer.Typer(
    help="Train PyTorch models so that a stopped run, when resumed, ends with the same bits.\n\n"
    "A first run: engine init demo, then in that folder: engine train config.yaml",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in (project, training, predicting, checking, replaying, checkpoints, plotting, comparing, describing):
    app.add_typer(_group.commands)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trainer-engine {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    # `python -m engine` finds the modules in the current folder, and so should `engine`.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _format_warning(message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
    is_ours = filename.startswith(os.path.dirname(os.path.dirname(__file__)))
    return f"WARNING: {message}\n" if is_ours else f"{filename}:{lineno}: {category.__name__}: {message}\n"


def main() -> None:
    """Our own errors are one message. An error in the user's code keeps its traceback."""
    warnings.formatwarning = _format_warning
    try:
        app(prog_name="engine")
    except EngineError as error:
        sys.stderr.write("\n".join([f"Error: {error}", *getattr(error, "__notes__", ()), ""]))
        sys.exit(1)
