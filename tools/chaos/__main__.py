"""Trains `job.yaml`, and then a calm run with the same bad sample and skips, which must end with the same bits."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from engine.checkpoint.tools.inspection import list_run
from engine.reporting import goodput
from engine.reporting.incidents import BAD_SAMPLE, MACHINE_FAULT, SKIP, STALL, read_incidents, summary
from engine.storage.location import Location
from engine.trees import leaves

_JOB, _FOLDER = Path(__file__).with_name("job.yaml"), Path("runs/chaos")


def _train(name: str, *options: str) -> None:
    command = [sys.executable, "-m", "engine", "train", _JOB, "--nproc=2", "--work-dir", _FOLDER / name, *options]
    with (_FOLDER / f"{name}.out").open("w") as output:
        if subprocess.run(list(map(str, command)), stdout=output, stderr=output, check=False).returncode:
            sys.exit(f"The run has failed. See {output.name}.")


def _rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (_FOLDER / name / "metrics.jsonl").read_text().splitlines()]


def _state(name: str) -> dict[str, Any]:
    model = (_FOLDER / name / "latest.pth").resolve()
    return {"model": torch.load(model), **torch.load(model.with_name(f"{model.stem}_trainer_state.pth"))}


def _bits(name: str) -> dict[Any, Any]:
    state = _state(name)
    rows = [{key: value for key, value in row.items() if "time" not in key} for row in _rows(name)]
    found = leaves({"rows": rows, **{key: state[key] for key in ("model", "optimizers", "counters")}})
    return {path: leaf.numpy().tobytes() if isinstance(leaf, torch.Tensor) else leaf for path, leaf in found}


def main() -> None:
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True)
    print("Training through the faults ...", flush=True)
    _train("faults")
    incidents = read_incidents(Location(str(_FOLDER / "faults")))
    skipped = [(first, last) for first, last in _state("faults")["run"]["skips"]["done"]]
    print(*incidents, summary(incidents, skipped), "Training calmly ...", sep="\n", flush=True)
    _train("calm", "--set", "train.hooks=[]", "--set", f"train.skip_iters={json.dumps(skipped)}")
    log = (_FOLDER / "faults/train.log").read_text()
    if missing := {BAD_SAMPLE, STALL, MACHINE_FAULT, SKIP} - {each.kind for each in incidents}:
        sys.exit(f"A fault has not struck: there is no incident of the kind {', '.join(missing)}.")
    if "will be repeated" not in log:
        sys.exit("No resume has met the damaged checkpoint.")
    if _bits("faults") != _bits("calm"):
        sys.exit("The two runs differ.")
    starts = log.count("Training on ")
    print(f"The same weights, optimizer state and rows as the calm run, after {starts} starts.")
    print(goodput.in_words(list_run(str(_FOLDER / "faults"))["time_use"]))


if __name__ == "__main__":
    main()
