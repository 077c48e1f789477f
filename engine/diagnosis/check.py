"""Runs the trials of `check-resume`, each in a new process and a scratch folder."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..config.loading import load_config
from ..errors import ConfigError, EngineError
from . import verdict
from .verdict import Trial, Verdict

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def check_resume(
    config: Path,
    options: dict[str, Any],
    device: str | None,
    iterations: int | None,
    tell: Callable[[str], None],
    ranks: Sequence[int] = (1,),
) -> Verdict:
    """The run that is stopped has each number of `ranks` in turn."""
    ranks = [*ranks, *ranks] if len(ranks) == 1 else ranks
    is_global = load_config(config, options=options).settings.train.dataloader.global_batch_size is not None
    if len(set(ranks)) > 1 and not is_global:
        return verdict.NO_GLOBAL_BATCH
    usual = 1 if is_global else ranks[0]
    with tempfile.TemporaryDirectory(prefix="engine-check-") as scratch:

        def trial(folder: str, what: str, count: int, stop_at: int | None = None) -> Trial:
            tell(f"{what}{f' on {count} rank(s)' if max(ranks) > 1 else ''} ...")
            job = {
                "config": str(config),
                "options": options,
                "device": device,
                "iterations": iterations,
                "stop_at": stop_at,
                "most_ranks": max(ranks),
                "work_dir": str(Path(scratch, folder)),
            }
            return _run(Path(scratch, "job.json"), job, count)

        first = trial("first", "Training unbroken", usual)
        if not (stops := verdict.choose_stops(first, len(ranks) - 1)):
            raise ConfigError("The job ends with its first update, so there is no point at which to stop it.")
        if len(stops) < len(ranks) - 1:
            raise ConfigError(f"The trial has too few updates for {len(ranks)} parts. Raise --iterations.")
        second = trial("second", "Training unbroken again", usual)
        if failed := verdict.unrepeatable(first, second):
            return failed

        def resumed(stop: int) -> Verdict:
            trial("stopped", f"Training up to iteration {stop}", usual, stop)
            return verdict.judge(first, second, trial("stopped", "Resuming in a new process", usual), stop)

        if list(ranks) == [1, 1]:
            return resumed(stops[0])
        lives = [
            trial("moved", f"Training up to {f'iteration {stop}' if stop else 'the end'}", count, stop)
            for count, stop in zip(ranks, [*stops, None], strict=True)
        ]
        if (moved := verdict.judge_ranks(first, second, lives, ranks, stops)).passed:
            return moved
        # The ranks are to blame only if a plain resume is exact.
        return moved if (plain := resumed(stops[0])).passed else plain


def _run(job_file: Path, job: dict[str, Any], ranks: int) -> Trial:
    job_file.write_text(json.dumps(job))
    (outcome_file := job_file.with_suffix(".out")).unlink(missing_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", f"{__package__}.trial", str(job_file)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if not outcome_file.exists():
        output = done.stdout.decode(errors="replace")
        raise EngineError(
            f"The job failed with status {done.returncode}:\n{output[max(output.find('Traceback'), 0) :]}"
        )
    outcome: Trial = json.loads(outcome_file.read_text())
    if "error" in outcome:
        raise EngineError(outcome["error"])
    return outcome
