"""The command: measure the chosen rows, and print the table."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

from . import (
    chat,
    contrastive,
    exactness,
    growth,
    healing,
    large,
    loading,
    memory,
    mirroring,
    plain_state,
    ranks,
    restarts,
    resume,
    saving,
    scale,
    slowdown,
    step,
    versions,
)
from .setting import FULL, QUICK, Row, Setting

ROWS = {
    "exactness": exactness.measure,
    "step": step.measure,
    "ranks": ranks.measure,
    "rank_memory": scale.measure_memory,
    "seeking": scale.measure_seeking,
    "healing": healing.measure,
    "plain_state": plain_state.measure,
    "restart": restarts.measure_restart,
    "goodput": restarts.measure_goodput,
    "armed": restarts.measure_step,
    "chat": chat.measure_training,
    "chat_data": chat.measure_preparing,
    "batch_loss": contrastive.measure,
    "large": large.measure,
    "mirror": mirroring.measure,
    "uploading": mirroring.measure_step,
    "pause": saving.measure_pause,
    "overlap": saving.measure_overlap,
    "durable": saving.measure_durable,
    "load": loading.measure,
    "memory": memory.measure,
    "resume": resume.measure,
    "growth": growth.measure,
    "slowdown": slowdown.measure,
    "versions": versions.measure,
}
_OTHERS = ("lightning", "pytorch-ignite", "transformers", "trl", "accelerate", "safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description="Measure the trainer's costs.")
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--no-others", action="store_true", help="skip the other libraries")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the benchmark runs")
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="a folder on the disk to measure (runs)")
    parser.add_argument("--against", type=Path, metavar="DIR", help="another checkout, for the row `versions`")
    arguments = parser.parse_args()
    chosen = arguments.only or [name for name in ROWS if name != "versions" or arguments.against]
    if "versions" in chosen and not (arguments.against and (arguments.against / "engine").is_dir()):
        parser.error("The row `versions` needs --against, with the folder of another checkout.")
    try:
        names = ("torch", *(() if arguments.no_others else _OTHERS))
        installed = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed. Run pip install '.[bench]', or pass --no-others.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "no GPU"
    print(f"{_processor()}, {os.cpu_count()} cores, {torch.get_num_threads()} torch threads, {hardware}")
    print(f"Python {platform.python_version()}, {installed}")
    if arguments.quick:
        print("--quick: at these sizes the figures mean nothing.")

    arguments.dir.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.dir) as scratch:
        sizes = QUICK if arguments.quick else FULL
        setting = Setting(sizes, device, Path(scratch), not arguments.no_others, arguments.against)
        for name in chosen:
            measured = _measure(name, dataclasses.replace(setting, folder=setting.folder / name))
            print("\n".join(map(_line, measured)), flush=True)
            rows += measured
    verdicts = [row.verdict for row in rows if row.verdict]
    print(f"\nOf {len(verdicts)} targets, {verdicts.count('met')} are met and {verdicts.count('MISSED')} missed.")
    print("In brackets is the 95% interval of the median. A target that lies inside it is unclear.")


def _measure(name: str, setting: Setting) -> list[Row]:
    print(f"\n{name}", end="", flush=True)
    setting.folder.mkdir()
    started = time.perf_counter()
    # The trainer's console log is really written, as under a job scheduler, but to a file and not into the table.
    with (
        (setting.folder / "console.log").open("w") as console,
        contextlib.redirect_stderr(console),
        contextlib.redirect_stdout(console),
    ):
        rows = list(ROWS[name](setting))
    shutil.rmtree(setting.folder)
    gc.collect()
    print(f" (took {time.perf_counter() - started:.0f} s)")
    return rows


def _line(row: Row) -> str:
    figure = interval = ""
    if row.figure is not None:
        value, low, high = row.figure
        figure = f"{value:.3f}x" if row.unit == "x" else f"{value:+.2f} {row.unit}"
        interval = "" if low == high else f"[{low:.3f}, {high:.3f}]"
    verdict = f"{row.verdict:<7} target {row.target:g}{row.unit}" if row.verdict else ""
    return f"  {row.label:<56}{figure:>8} {interval:<18}{row.detail:<24}{verdict}".rstrip()


def _processor() -> str:
    if sys.platform == "linux":
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


if __name__ == "__main__":
    main()
