"""train, evaluate and config."""

from __future__ import annotations

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ConfigError
from .common import (
    CHECKPOINT_HELP,
    AsJson,
    ConfigFile,
    Device,
    Overrides,
    print_json,
    stdout_kept_clean,
    trainer_arguments,
    trainer_from,
)
from .terminal import as_size, as_text, print_table, say

if TYPE_CHECKING:
    from ..diagnosis.dry_run import Findings

commands = typer.Typer()

_WHOLE = ("val_iters_per_epoch=null", "dataloader.drop_last=false", "dataloader.sampler=null")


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
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Try steps, an evaluation, a save and a resume in a scratch folder, and size up the run."
        ),
    ] = False,
    overfit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Train on the first N batches alone, and save nothing.")
    ] = None,
) -> None:
    """Train the job that a config describes.

    Ctrl-C, SIGTERM and SIGUSR1 save and stop. The exit status is 0 when the run is finished, 75 when
    train.max_minutes has passed or the run has stalled, and 128 plus the number of a signal.
    """
    if weights_only and checkpoint is None:
        raise typer.BadParameter("--weights-only needs --checkpoint.")
    if dry_run and overfit:
        raise typer.BadParameter("Give either --dry-run or --overfit.")
    if dry_run:
        from ..diagnosis import dry_run as trial

        arguments = trainer_arguments(config, overrides, work_dir=work_dir, device=device)
        if found := trial.dry_run(arguments, checkpoint, not weights_only):
            _report(found)
            if found.taken_folder and not (resume or fresh or checkpoint):
                say(f"{found.taken_folder} has checkpoints already, so the run itself needs --resume or --fresh.")
    elif overfit:
        from ..diagnosis.overfit import overfit as repeat

        if outcome := repeat(
            trainer_arguments(config, overrides, work_dir=work_dir, device=device), overfit, checkpoint
        ):
            say(outcome)
    else:
        trainer = trainer_from(config, overrides, work_dir=work_dir, device=device)
        trainer.train(checkpoint, not weights_only, resume=resume or None, fresh=fresh)


def _report(found: Findings) -> None:
    memory = {key: as_size(size) for key, size in found.memory.items()}
    on_gpu = f"{memory['gpu_peak']} on the GPU, " if found.memory["gpu_peak"] else ""
    rows = [
        ["parameters", f"{found.parameters:,}, of which {found.trainable:,} are trained"],
        ["memory", ", ".join(f"{key} {memory[key]}" for key in ("weights", "gradients", "optimizer"))],
        ["peak memory", f"{on_gpu}{memory['host_peak']} in the process"],
        ["iteration", _duration(found.iteration_time)],
    ]
    if found.evaluation_time != 0:
        lasts = "of a stream, so not counted" if found.evaluation_time is None else _duration(found.evaluation_time)
        scores = " ".join(f"{key}={as_text(value)}" for key, value in found.metrics.items())
        rows.append(["evaluation", f"{lasts}; its first batches gave {scores or 'no metrics'}"])
    rows.append(["checkpoint", f"{as_size(found.checkpoint_size)}, with a pause of {_duration(found.save_pause)}"])
    if (seconds := found.total_time) is None:
        rows.append(["whole run", "unknown: the data has no length, and the run counts epochs"])
    else:
        counts = {key: getattr(found, key) for key in ("iterations", "updates", "evaluations", "saves")}
        rows.append(
            ["whole run", f"about {_duration(seconds)}; " + ", ".join(f"{key} {counts[key]:,}" for key in counts)]
        )
    if found.left_out:
        rows.append(["not tried", ", ".join(found.left_out)])
    say(f"The dry run passed: {found.trained} iterations, a save, a resume and {found.resumed} more.")
    print_table(rows, "  ")


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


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
    split: Annotated[str, typer.Option(metavar="NAME", help="A key of `dataset`, such as test, or val/NAME.")] = "val",
) -> None:
    """Score a checkpoint on the config's validation data, or on another of its datasets."""
    if untrained == (checkpoint is not None):
        raise typer.BadParameter("Give either --checkpoint CKPT or --untrained.")
    with stdout_kept_clean():
        arguments = _for_split(config, overrides or [], split)
        try:
            trainer = trainer_from(config, device=device, **arguments)
            metrics = trainer.evaluate(checkpoint)
        except ConfigError as error:  # To the trainer, the split is its validation data.
            raise ConfigError(str(error).replace("dataset.val", f"dataset.{split.replace('/', '.')}")) from None
    if trainer.world.is_main and as_json:
        print_json(metrics)
    elif trainer.world.is_main:
        for key, value in metrics.items():
            print(f"{key}: {value:.6g}" if isinstance(value, float) else f"{key}: {value}")


def _for_split(config: Path, overrides: list[str], split: str) -> dict[str, Any]:
    """The trainer's arguments that make `split` its validation data. What shortens a validation set spares another."""
    from ..config.loading import load_config, parse_overrides
    from ..setup.datasets import split_named

    if split == "val":
        return {"overrides": overrides}
    spec, _ = split_named(load_config(config, options=parse_overrides(overrides)), split)
    whole = [] if split.startswith("val/") else [f"evaluation.{key}" for key in _WHOLE]
    return {"overrides": [*whole, *overrides], "cfg_modify_fn": lambda cfg: cfg.dataset.__setitem__("val", spec)}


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
