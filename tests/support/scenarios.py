"""Plays many scenarios in one launch of torchrun, which takes seconds, and reads their results back."""

import gc
import os
import sys
import traceback
from pathlib import Path

import launching
import torch
from jobs import SUPPORT


def play(scenarios):
    """In a rank of `script.py FOLDER name:argument:... ...`: call each of `scenarios` by name, with a folder."""
    gc.freeze()  # Each full collection would walk all of torch again.
    for scenario in sys.argv[2:]:
        name, *arguments = scenario.split(":")
        place = Path(sys.argv[1], os.environ["WORLD_SIZE"], scenario.replace(":", "-"))
        place.parent.mkdir(exist_ok=True)
        try:
            outcome = {"result": scenarios[name](place, *arguments)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        torch.save(outcome, f"{place}.{os.environ['RANK']}.pt")


def launch(script, folder, ranks, scenarios, log, **variables):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    launching.run([*torchrun, SUPPORT / script, folder, *scenarios], folder / log, **variables)


class Played:
    def __init__(self, folder):
        self.root = folder

    def folder(self, ranks, scenario):
        return self.root / str(ranks) / scenario.replace(":", "-")

    def __call__(self, ranks, scenario):
        """The result on each rank."""
        outcomes = [torch.load(f"{self.folder(ranks, scenario)}.{rank}.pt") for rank in range(ranks)]
        for outcome in outcomes:
            assert "error" not in outcome, outcome["error"]
        return [outcome["result"] for outcome in outcomes]
