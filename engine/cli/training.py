"""The commands of a job's ordinary life: `init`, `train`, `evaluate` and `config`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from ..errors import EngineError, first_few
from .arguments import CHECKPOINT_HELP, AsJson, ConfigFile, Device, Overrides, read_config, trainer_arguments
from .launching import Endpoint, Grace, JobId, MaxRestarts, Nnodes, Nproc, launch_job, wanted_launch
from .output import as_pairs, as_text, print_json, print_table, say, stdout_kept_clean

if TYPE_CHECKING:
    from ..diagnosis.dry_run import Findings

commands = typer.Typer()

_STARTER = ("config.yaml", "model.py", "dataset.py", "hook.py", "train.sbatch")
_DRY_RUN_HELP = "Try steps, an evaluation, a save and a resume in a scratch folder, and size up the run."
_SPLIT_ADVICE = (
    "The update depends on how its samples are split. {} them. If the loss is a mean over tokens, return their count "
    "as loss_weight. If it is a sum, make it a mean. If it compares samples, as a contrastive loss does, each is "
    "compared within its own batch alone. As a `batch_loss`, it would get the whole global batch."
)


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or an existing folder.")]) -> None:
    """Write a small working project: a config, a model, a dataset, a hook, and a script for SLURM.

    If one of its files exists already, nothing is written.
    """
    taken = [name for name in _STARTER if os.path.lexists(folder / name)]
    if taken:
        raise EngineError(f"{folder} already has {', '.join(taken)}, so nothing was written. Choose another folder.")
    source = resources.files(__package__) / "starter"
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _STARTER:
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write((source / name).read_bytes())
    except OSError as error:
        for path in written:
            path.unlink()
        cause = "it is a file" if os.path.isfile(folder) else error.strerror
        raise EngineError(f"Can't write to the folder {folder}: {cause}.") from None
    print(f"Wrote {', '.join(_STARTER)} to {folder}. To train:")
    print(f"  cd {shlex.quote(str(folder))}\n  engine train config.yaml")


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
    dry_run: Annotated[bool, typer.Option("--dry-run", help=_DRY_RUN_HELP)] = False,
    overfit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Train on the first N batches alone, and save nothing.")
    ] = None,
    nproc: Nproc = None,
    nnodes: Nnodes = None,
    endpoint: Endpoint = None,
    job_id: JobId = None,
    max_restarts: MaxRestarts = None,
    grace: Grace = None,
) -> None:
    """Train the job that a config describes.

    With --nproc or --nnodes it starts the ranks, and starts them again after a failure. It then resumes unless --fresh.

    Ctrl-C, SIGTERM and SIGUSR1 save and stop. The exit status is 0 when the run is finished, 75 when
    train.max_minutes has passed or the run has stalled, and 128 plus the number of a signal.
    """
    if weights_only and checkpoint is None:
        raise typer.BadParameter("--weights-only needs --checkpoint.")
    if dry_run and overfit:
        raise typer.BadParameter("Give either --dry-run or --overfit.")
    arguments = trainer_arguments(config, overrides, work_dir=work_dir, device=device)
    flags = {"nnodes": nnodes, "endpoint": endpoint, "job_id": job_id, "max_restarts": max_restarts, "grace": grace}
    options = wanted_launch(flags | {"nproc": nproc})
    resume = resume or (options is not None and not fresh)
    if dry_run:
        program = partial(_dry_run, arguments, checkpoint, weights_only, bool(resume or fresh or checkpoint))
    elif overfit:
        program = partial(_overfit, arguments, overfit, checkpoint)
    else:
        program = partial(_train, arguments, checkpoint, weights_only, resume, fresh)
    if options is None:
        program()
    else:
        launch_job(
            program, replace(options, max_restarts=0) if dry_run or overfit else options, config, overrides, device
        )


def _train(arguments: dict[str, Any], checkpoint: str | None, weights_only: bool, resume: bool, fresh: bool) -> None:
    from ..builder import build_trainer

    build_trainer(None, arguments).train(checkpoint, not weights_only, resume=resume or None, fresh=fresh)


def _dry_run(arguments: dict[str, Any], checkpoint: str | None, weights_only: bool, may_reuse_folder: bool) -> None:
    from ..diagnosis.dry_run import dry_run

    found = dry_run(arguments, checkpoint, not weights_only)
    if found:  # On rank 0 alone.
        _report(found, may_reuse_folder)


def _overfit(arguments: dict[str, Any], batches: int, checkpoint: str | None) -> None:
    from ..diagnosis.overfit import overfit

    outcome = overfit(arguments, batches, checkpoint)
    if outcome:  # On rank 0 alone.
        say(outcome)


def _report(found: Findings, may_reuse_folder: bool) -> None:
    """Print what a dry run has measured, and what it expects of the whole run."""
    memory = {key: decimal(size) for key, size in found.memory.items()}
    on_gpu = f"{memory['gpu_peak']} on the GPU, " if found.memory["gpu_peak"] else ""
    rows = [
        ["parameters", f"{found.parameters:,}, of which {found.trainable:,} are trained"],
        ["memory", ", ".join(f"{key} {memory[key]}" for key in ("weights", "gradients", "optimizer"))],
        ["peak memory", f"{on_gpu}{memory['host_peak']} in the process"],
        ["iteration", _duration(found.iteration_time)],
    ]
    if found.evaluation_time != 0:
        lasts = "of a stream, so not counted" if found.evaluation_time is None else _duration(found.evaluation_time)
        rows.append(["evaluation", f"{lasts}; its first batches gave {as_pairs(found.metrics) or 'no metrics'}"])
    rows.append(["checkpoint", f"{decimal(found.checkpoint_size)}, with a pause of {_duration(found.save_pause)}"])
    if found.total_time is None:
        rows.append(["whole run", "unknown: the data has no length, and the run counts epochs"])
    else:
        keys = ("iterations", "updates", "evaluations", "saves")
        counts = ", ".join(f"{key} {getattr(found, key):,}" for key in keys)
        rows.append(["whole run", f"about {_duration(found.total_time)}; {counts}"])
    rows += _checks(found)
    if found.left_out:
        rows.append(["not tried", ", ".join(found.left_out)])
    say(f"The dry run passed: {found.trained} iterations, a save, a resume and {found.resumed} more.")
    print_table(rows, "  ")
    for sizes, row in found.texts:
        say(sizes, "Its first row, with the scored tokens in [[ ]]:", *(f"  {line}" for line in row.split("\n")))
    if not isinstance(found.split, str) and not found.split.is_rounding:
        say(
            _SPLIT_ADVICE.format(
                "This run splits" if found.splits_updates else "Accumulation or more ranks would split"
            )
        )
    if found.taken_folder and not may_reuse_folder:
        say(f"{found.taken_folder} has checkpoints already, so the run itself needs --resume or --fresh.")


def _checks(found: Findings) -> Iterator[list[str]]:
    """The rows on whether the job trains and scores what it is meant to."""
    for name, course in found.rates.items():
        label = "learning rate" if len(found.rates) == 1 else f"rate of {name}"
        if isinstance(course, str):
            yield [label, course]
            continue
        unit = {"epoch": "epoch", "iter": "iteration", "updates": "update"}[course.unit]
        samples = " ".join(f"{rate:.2g}" for rate in course.samples)
        yield [
            label,
            f"{samples}, over {course.steps:,} {unit}s; the peak is {course.peak:.3g} in {unit} {course.peak_step:,}",
        ]
    if found.without_gradient:
        yield ["no gradient", first_few(found.without_gradient)]
    if isinstance(found.split, str):
        yield ["split batch", f"not measured: {found.split}"]
    else:
        parts, difference, is_rounding = found.split
        verdict = "is that of one batch" if is_rounding else f"is off by {difference:.0%}"
        yield ["split batch", f"the update of {parts[0]} and {parts[1]} samples {verdict}"]
    if isinstance(found.scored, str):
        yield ["scores", f"not compared: {found.scored}"]
    elif found.scored is not None:
        sizes, differing = found.scored
        values = ", ".join(f"{key} is {one:.4g} and {other:.4g}" for key, (one, other) in differing.items())
        yield ["scores", f"in batches of {sizes[0]} and {sizes[1]}, {values or 'they are the same'}"]


def _duration(seconds: float) -> str:
    """A time in the unit that suits it: `12 ms`, `4.5 s` or `1:02:03`."""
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
    from ..builder import build_trainer
    from ..redaction import hide
    from ..trees import map_leaves

    with stdout_kept_clean():
        trainer = build_trainer(None, trainer_arguments(config, overrides, device=device))
        metrics = trainer.evaluate(checkpoint, dataset=split)
    if trainer.world.is_main and as_json:
        print_json(map_leaves(lambda leaf: hide(leaf) if isinstance(leaf, str) else leaf, metrics))
    elif trainer.world.is_main:
        for key, value in metrics.items():
            say(f"{key}: {as_text(value)}")


@commands.command("config")
def show_config(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check a config, and print it merged, with the order of its hooks."""
    from ..builder.imports import import_custom
    from ..config.reader import to_yaml
    from ..reporting.stopwatch import Stopwatch
    from ..setup.components import check_components
    from ..setup.datasets import dataset_specs
    from ..setup.default_hooks import add_configured_hooks
    from ..training.hook_runner import HookRunner

    with stdout_kept_clean():
        loaded = read_config(config, overrides)
        import_custom(loaded.settings.custom_imports, loaded.place / "custom_imports")
        check_components(loaded, passed={})
        hooks, has_scheduler = HookRunner(None, Stopwatch()), loaded.settings.train.lr_scheduler is not None
        add_configured_hooks(
            hooks, loaded, has_validation=bool(dataset_specs(loaded, "val")), has_scheduler=has_scheduler
        )
    print(to_yaml(loaded.stored))
    print("# Hooks, by stage and priority:", *(f"#{line}" for line in hooks.describe().splitlines()), sep="\n")
