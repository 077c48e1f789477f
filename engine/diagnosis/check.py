"""Runs the trials of `check-resume`, each in a new process and a scratch folder."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import ConfigError, EngineError
from . import verdict
from .verdict import Trial, Verdict

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def check_resume(
    config: Path, options: dict[str, Any], device: str | None, iterations: int | None, tell: Callable[[str], None]
) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="engine-check-") as scratch:

        def trial(folder: str, what: str, stop_at: int | None = None) -> Trial:
            tell(what)
            job = {
                "config": str(config),
                "options": options,
                "device": device,
                "iterations": iterations,
                "stop_at": stop_at,
            }
            return _run(Path(scratch, "job.json"), {**job, "work_dir": str(Path(scratch, folder))})

        first = trial("first", "Training unbroken ...")
        if (stop := verdict.choose_stop(first)) is None:
            raise ConfigError("The job ends with its first update, so there is no point at which to stop it.")
        second = trial("second", "Training unbroken again ...")
        if failed := verdict.unrepeatable(first, second):
            return failed
        trial("stopped", f"Training up to iteration {stop} ...", stop)
        return verdict.judge(first, second, trial("stopped", "Resuming in a new process ..."), stop)


def _run(job_file: Path, job: dict[str, Any]) -> Trial:
    job_file.write_text(json.dumps(job))
    (outcome_file := job_file.with_suffix(".out")).unlink(missing_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    command = [sys.executable, "-m", f"{__package__}.trial", str(job_file)]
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
