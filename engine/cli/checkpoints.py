"""ls, inspect, verify, diff, convert and export."""

import typer

commands = typer.Typer()
