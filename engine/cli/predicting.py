"""The command `predict`. Its work is done in `predictions.py`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from ..errors import EngineError
from .arguments import CHECKPOINT_HELP, ConfigFile, Device, Force, Overrides
from .output import output_file

commands = typer.Typer()

_SPLIT_HELP = "A key of `dataset`, or val/NAME. By default test if there is one, else val."


@commands.command()
def predict(
    config: ConfigFile,
    checkpoint: Annotated[str, typer.Option(metavar="CKPT", help=f"The checkpoint: {CHECKPOINT_HELP}")],
    out: Annotated[Path, typer.Option(metavar="FILE", help=".jsonl for a line per sample, or .pt for tensors.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help=_SPLIT_HELP)] = None,
    force: Force = False,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Write the model's outputs for each sample of a dataset, in the dataset's order."""
    if out.suffix not in (".jsonl", ".pt"):
        raise EngineError(f"{out}: the name must end in .jsonl or .pt.")
    if os.path.exists(out) and os.path.exists(checkpoint) and out.samefile(checkpoint):
        raise EngineError(f"{out} is the checkpoint. Choose another name.")
    with output_file(out, replace=force) as file:
        from .predictions import Predictions, predict_split

        predictions = Predictions(file, as_lines=out.suffix == ".jsonl")
        name = predict_split(config, overrides or [], split, checkpoint, device, predictions)
    print(f"Wrote the outputs for {predictions.count} samples of dataset.{name} to {out}.")
