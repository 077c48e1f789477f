"""How far a save or a load raises the peak of resident memory, each in a new process. It reads Linux's /proc."""

from __future__ import annotations

import ctypes
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from . import formats
from .estimate import Estimate
from .setting import Row, Setting
from .workloads import State, Tower

_M_MMAP_THRESHOLD = -3


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def forget_what_is_freed() -> None:
    """From now on it is no longer resident."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


def restart_peak() -> int:
    """The peak starts again from the present size, which this returns."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def _act(saver: formats.Format, loads: bool) -> None:
    if loads:
        saver.load()
        return
    for _ in range(3):  # A buffer that is not used again shows only from the second save on.
        saver.clear()
        saver.save()
        saver.wait()


def _in_child(setting: Setting, kind: type[formats.Format], loads: bool) -> tuple[int, int]:
    """The extra bytes, and the state's. A load reads what the same kind's save has left."""
    warnings.simplefilter("ignore")
    with (setting.folder / "console.log").open("a") as sys.stderr:
        # Code and thread pools that are loaded on first use are not a cost of the state.
        tiny = kind(State.of(Tower(1, 8), setting.device), setting.folder / f"tiny-{kind.__name__}")
        _act(tiny, loads)
        tiny.close()
        state = State.of(Tower(setting.sizes.layers, setting.sizes.width), setting.device)
        saver = kind(state, setting.folder / kind.__name__)
        if setting.device.type == "cuda":
            torch.cuda.synchronize()
        before = restart_peak()
        _act(saver, loads)
        extra = resident("VmHWM") - before
        saver.close()
    sys.stderr = sys.__stderr__
    return extra, state.nbytes


def measure(setting: Setting) -> Iterator[Row]:
    if sys.platform != "linux":
        yield Row("Extra memory is measured on Linux alone", None)
        return
    cases: list[tuple[str, type[formats.Format], bool, float | None]] = [
        ("Extra memory, in copies: engine, async_save (1 + 5%)", formats.Ours, False, 1.05),
        ("engine, with async_save off", formats.OursInForeground, False, 0.1),
        ("engine, loading", formats.Ours, True, 0.1),
    ]
    if setting.others:
        cases += [
            ("torch.save", formats.TorchSave, False, None),
            ("torch.load and load_state_dict", formats.TorchSave, True, None),
            ("DCP, async_save", formats.DcpAsync, False, None),
        ]
    for label, kind, loads, target in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            extra, whole = child.submit(_in_child, setting, kind, loads).result()
        yield Row(label, Estimate.once(extra / whole), f"{extra / 1e6:.0f} MB", target)
