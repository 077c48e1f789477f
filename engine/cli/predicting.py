"""predict."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import EngineError
from .common import CHECKPOINT_HELP, ConfigFile, Device, Overrides, trainer_from
from .output_file import output_file

if TYPE_CHECKING:
    from ..config.loading import LoadedConfig

commands = typer.Typer()

_IN_ORDER = ["shuffle=false", "drop_last=false", "sampler=null"]


@commands.command()
def predict(
    config: ConfigFile,
    checkpoint: Annotated[str, typer.Option(metavar="CKPT", help=f"The checkpoint: {CHECKPOINT_HELP}")],
    out: Annotated[Path, typer.Option(metavar="FILE", help=".jsonl for a line per sample, or .pt for tensors.")],
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A key of `dataset`, or val/NAME. By default test if there is one, else val."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Write the model's outputs for each sample of a dataset, in the dataset's order."""
    if out.suffix not in (".jsonl", ".pt"):
        raise EngineError(f"{out}: the name must end in .jsonl or .pt.")
    if os.path.exists(out) and os.path.exists(checkpoint) and out.samefile(checkpoint):
        raise EngineError(f"{out} is the checkpoint. Choose another name.")
    with output_file(out, replace=force) as file:
        from torch.utils.data import IterableDataset

        from ..config.loading import load_config, parse_overrides
        from .predictions import Predictions

        name, dataset = _dataset(load_config(config, options=parse_overrides(overrides or [])), split)
        is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
        # Workers would interleave their shares of a stream.
        in_order = [f"evaluation.dataloader.{key}" for key in _IN_ORDER + ["workers_per_gpu=0"] * is_stream]
        trainer = trainer_from(config, [*(overrides or []), *in_order], device=device)
        if trainer.world.size > 1:
            raise EngineError("predict writes one file in order, so start it as one process, without a launcher.")
        predictions = Predictions(file, as_lines=out.suffix == ".jsonl")
        trainer.predict(dataset, predictions.add, checkpoint)
        predictions.finish(None if is_stream else len(dataset))
    print(f"Wrote the outputs for {predictions.count} samples of dataset.{name} to {out}.")


def _dataset(config: LoadedConfig, split: str | None) -> tuple[str, Any]:
    from .. import rng
    from ..builder import DATASETS
    from ..builder.build import build
    from ..builder.imports import import_custom
    from ..setup.datasets import split_named

    name = split or ("test" if config.settings.dataset.get("test") is not None else "val")
    spec, place = split_named(config, name)
    import_custom(config.settings.custom_imports, config.place / "custom_imports")
    with rng.preserved(config.settings.seed):  # As the trainer does, so that a random split is the same.
        return name, build(spec, DATASETS, place)
