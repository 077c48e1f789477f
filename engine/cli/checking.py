"""check-resume."""

import typer

commands = typer.Typer()
