"""compare."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from .common import AsJson, print_json
from .terminal import print_table

commands = typer.Typer()


@commands.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Work folders, or URLs of their mirrors.")],
    as_json: AsJson = False,
) -> None:
    """Show the settings in which runs differ, and each run's best and last metrics."""
    from .comparison import compare_runs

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
    """With all its digits, since the runs may differ in the last."""
    return setting if isinstance(setting, str) else json.dumps(setting, default=str)
