"""train, evaluate and config."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .common import CHECKPOINT_HELP, AsJson, ConfigFile, Device, Overrides, print_json, stdout_kept_clean, trainer_from

commands = typer.Typer()


@commands.command()
def train(
    config: ConfigFile,
    work_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for checkpoints and logs.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="CKPT", help=f"Go on from this checkpoint: {CHECKPOINT_HELP}")
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Take only the weights of --checkpoint, and start at zero.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the folder's run if it has a checkpoint.")] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start anew, and move the folder's old run to superseded/.")
    ] = False,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Train the job that a config describes.

    Ctrl-C, SIGTERM and SIGUSR1 save and stop. The exit status is 0 when the run is finished, 75 when
    train.max_minutes has passed, and 128 plus the number of a signal.
    """
    if weights_only and checkpoint is None:
        raise typer.BadParameter("--weights-only needs --checkpoint.")
    trainer = trainer_from(config, overrides, work_dir=work_dir, device=device)
    trainer.train(checkpoint, not weights_only, resume=resume or None, fresh=fresh)


@commands.command()
def evaluate(
    config: ConfigFile,
    checkpoint: Annotated[str | None, typer.Option(metavar="CKPT", help=f"The checkpoint: {CHECKPOINT_HELP}")] = None,
    untrained: Annotated[
        bool, typer.Option("--untrained", help="Score the model as a run would start it, for a baseline.")
    ] = False,
    as_json: AsJson = False,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Score a checkpoint on the config's validation data."""
    if untrained == (checkpoint is not None):
        raise typer.BadParameter("Give either --checkpoint CKPT or --untrained.")
    with stdout_kept_clean():
        trainer = trainer_from(config, overrides, device=device)
        metrics = trainer.evaluate(checkpoint)
    if trainer.world.is_main and as_json:
        print_json(metrics)
    elif trainer.world.is_main:
        for key, value in metrics.items():
            print(f"{key}: {value:.6g}" if isinstance(value, float) else f"{key}: {value}")


@commands.command("config")
def show_config(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check a config, and print it merged, with the order of its hooks."""
    from ..builder.imports import import_custom
    from ..config.loading import load_config, parse_overrides
    from ..config.reader import to_yaml
    from ..reporting.stopwatch import Stopwatch
    from ..setup.components import check_components
    from ..setup.datasets import dataset_specs
    from ..setup.default_hooks import add_configured_hooks
    from ..training.hook_runner import HookRunner

    with stdout_kept_clean():
        loaded = load_config(config, options=parse_overrides(overrides or []))
        import_custom(loaded.settings.custom_imports, loaded.place / "custom_imports")
        check_components(loaded, passed={})
        hooks, has_scheduler = HookRunner(None, Stopwatch()), loaded.settings.train.lr_scheduler is not None
        add_configured_hooks(
            hooks, loaded, has_validation=bool(dataset_specs(loaded, "val")), has_scheduler=has_scheduler
        )
    print(to_yaml(loaded.stored))
    print("# Hooks, by stage and priority:", *(f"#{line}" for line in hooks.describe().splitlines()), sep="\n")
