"""plot."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..errors import EngineError, import_extra
from .output_file import output_file

commands = typer.Typer()

_FORMATS = ("png", "svg", "pdf", "jpg")


@commands.command()
def plot(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Work folders, or URLs of their mirrors.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg, .pdf or .jpg file.")] = Path("curves.png"),
    keys: Annotated[
        list[str] | None, typer.Option("--key", metavar="NAME", help="Draw only this value. May be repeated.")
    ] = None,
) -> None:
    """Draw the losses, metrics and learning rate of runs, with the best checkpoint, resumes and incidents marked."""
    kind = out.suffix[1:].lower()
    if kind not in _FORMATS:
        raise EngineError(f"{out}: the name must end in one of {', '.join(f'.{name}' for name in _FORMATS)}.")
    import_extra("matplotlib", "plot")
    from .curves import read_curves
    from .figure import draw

    figure = draw([read_curves(run) for run in runs], keys or [])
    with output_file(out, replace=True) as file:
        figure.savefig(file, format=kind)
    print(f"Wrote {out}.")
