"""The commands that sum up runs from their folders: `plot` and `compare`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import EngineError, import_extra
from .arguments import AsJson
from .output import output_file, print_json, print_table

commands = typer.Typer()

_FORMATS = ("png", "svg", "pdf", "jpg")

Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="Work folders, or URLs of their mirrors.")]


@commands.command()
def plot(
    runs: Runs,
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


@commands.command()
def compare(runs: Runs, as_json: AsJson = False) -> None:
    """Show the settings in which runs differ, and each run's best and last metrics."""
    from .curves import compare_runs

    report = compare_runs(runs)
    if as_json:
        print_json(report)
        return
    found = report["runs"]
    metrics = dict.fromkeys(key for run in found for key in run["last"])
    columns = [(kind, key) for key in metrics for kind in ("best", "last") if any(key in run[kind] for run in found)]
    rows: list[list[Any]] = [["run", *report["settings"], "iter", *(" ".join(column) for column in columns)]]
    for run in found:
        settings = [_shown(run["settings"][key]) if key in run["settings"] else "-" for key in report["settings"]]
        rows.append([run["run"], *settings, run["iter"], *(run[kind].get(key, "-") for kind, key in columns)])
    print_table(rows)


def _shown(setting: Any) -> str:
    """A setting's value with all its digits, since the runs may differ in the last one."""
    return setting if isinstance(setting, str) else json.dumps(setting, default=str)
