"""init, predict, plot, list and schema."""

import typer

commands = typer.Typer()
