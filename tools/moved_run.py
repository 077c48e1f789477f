"""Draws the README's picture: `configs/gpt.yaml` is killed twice and moved, beside a run that is left alone.

Run it as `python -m tools.moved_run`. It fails unless both end with the same bits.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from matplotlib.figure import Figure

_ROOT = Path(__file__).parent.parent
_UPDATES = 300
_LIVES = ((3, 110), (1, 215), (2, None))  # The ranks of each start, and the update after which it is killed.
_SETTINGS = (f"train.max_updates={_UPDATES}", "train.logging.interval=5", "train.checkpoint.period.interval=20")


def _losses(folder: Path) -> dict[int, float]:
    path = folder / "metrics.jsonl"
    rows = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
    return {row["updates"]: row["loss"] for row in rows if "loss" in row}


def _train(folder: Path, ranks: int, killed_after: int | None) -> dict[int, float]:
    """Returns the losses that the folder has afterwards. SIGKILL takes the launcher and all ranks, so none saves."""
    command = [sys.executable, "-m", "engine", "train", str(_ROOT / "configs/gpt.yaml"), f"--work-dir={folder}"]
    launcher = psutil.Popen([*command, f"--nproc={ranks}", *(f"--set={each}" for each in _SETTINGS)])
    while killed_after and max(_losses(folder), default=0) < killed_after and launcher.poll() is None:
        time.sleep(0.05)
    if killed_after:
        processes = [launcher, *launcher.children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                act(process)
        launcher.wait()
    elif launcher.wait():
        raise subprocess.CalledProcessError(launcher.returncode, command)
    return _losses(folder)


def _digest(folder: Path) -> str:
    weights = torch.load(folder / "latest.pth")
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights.values())).hexdigest()[:12]


def main() -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    with tempfile.TemporaryDirectory() as scratch:
        calm = _train(Path(scratch, "calm"), 1, None)
        axes.plot(list(calm), list(calm.values()), color="0.85", linewidth=7, label="left alone, on 1 rank")
        folder, since = Path(scratch, "machine_0"), 0
        for number, (ranks, killed_after) in enumerate(_LIVES, 1):
            losses = {at: loss for at, loss in _train(folder, ranks, killed_after).items() if at >= since}
            label = f"{'goes on' if since else 'starts'} with {ranks} rank{'s' * (ranks > 1)}"
            axes.plot(list(losses), list(losses.values()), label=label)
            since = max(losses)
            if killed_after:
                arrow = {"arrowstyle": "->"}
                place = since, losses[since]
                axes.annotate("kill -9, and moved", place, (0, 30), textcoords="offset points", arrowprops=arrow)
                folder = Path(shutil.move(folder, Path(scratch, f"machine_{number}")))
        digests = _digest(Path(scratch, "calm")), _digest(folder)
    if digests[0] != digests[1]:
        sys.exit(f"The runs have ended with different weights: {digests}.")
    axes.set(
        xlabel="update", ylabel="training loss", title=f"Both runs end with the same weights: SHA-256 {digests[0]}…"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(_ROOT / "docs/images/moved.png", dpi=110)


if __name__ == "__main__":
    main()
