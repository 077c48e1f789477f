"""How long a checkpoint takes to the mirror, what a resume fetches, and what an upload costs a step."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil
import torch

from engine import EpochBasedTrainer, Hook

from . import store
from .estimate import Estimate
from .ranks import on_ranks
from .setting import Row, Setting
from .timing import duration, now
from .workloads import LanguageModel, Samples, Tower, trainer_for

_MACHINES = 4
_SLOW_LINK, _FAST_LINK = 4e6, 50e6  # Bytes a second.


class _Uploads(logging.Handler):
    """Hears from the log when a checkpoint is durable, and when it is in the store."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds, self._saved_at, self.is_idle = list[float](), 0.0, threading.Event()
        self.is_idle.set()
        logging.getLogger("engine").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Saved "):
            self._saved_at = now()
            self.is_idle.clear()
        elif record.getMessage().startswith("Uploaded "):
            self.seconds.append(now() - self._saved_at)
            self.is_idle.set()


class _AwaitUpload(Hook):
    def __init__(self, uploads: _Uploads) -> None:
        self._uploads = uploads

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self._uploads.is_idle.wait()
        time.sleep(1)  # For the pruning.


def _sharded(folder: Path, ports: list[int], url: str, size: tuple[int, int], saves: int) -> tuple[list[float], int]:
    """The seconds of each upload, and a checkpoint's bytes. Ranks with one port are a machine, with its own disk."""
    port = ports[int(os.environ["RANK"])]
    (home := folder.absolute() / str(port)).mkdir(exist_ok=True)
    os.environ.update(store.variables(port), GROUP_RANK=str(port))
    os.chdir(home)
    tempfile.tempdir, x, uploads = str(home), torch.randn(1024, size[1]), _Uploads()
    checkpoint = {"period": {"by_epoch": False, "max_checkpoint_num": 1}, "async_save": False, "mirror": {"url": url}}
    train = {"max_iters": saves, "resume": True, "parallel": "fsdp", "optimizer": "AdamW", "checkpoint": checkpoint}
    cfg = {"loss": "MSELoss", "train": train | {"dataloader": {"batch_size_per_gpu": 2}}}
    arguments: dict[str, Any] = {"callbacks": _AwaitUpload(uploads), "work_dir": "run", "device": "cpu"}
    EpochBasedTrainer(Tower(*size), cfg=cfg, train_dataset=Samples(1024, x, x), **arguments).train()
    return uploads.seconds, 12 * size[0] * size[1] * (size[1] + 1)


class _Alternate(Hook):
    """Times the steps that run while a checkpoint goes up, and then as many without."""

    def __init__(self, rounds: int) -> None:
        self._rounds, self._uploads, self._started = rounds, _Uploads(), 0.0
        self._during, self._after, self.pairs = list[float](), list[float](), list[tuple[float, float]]()
        self._has_asked = False
        self.shares = list[float]()  # For each step during an upload: the other threads' processor time, in steps.

    def before_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        """The training thread gets a core. The others are for the upload, and for the store, which has no machine."""
        first, *spare = sorted(os.sched_getaffinity(0))
        bench = psutil.Process(os.getppid())
        for thread in (each for process in [bench, *bench.children(recursive=True)] for each in process.threads()):
            os.sched_setaffinity(thread.id, spare or [first])
        os.sched_setaffinity(0, [first])

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self._is_uploading, self._started = not self._uploads.is_idle.is_set(), now()
        self._others = _time_of_other_threads()

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self._is_uploading:
            self.shares.append((_time_of_other_threads() - self._others) / (now() - self._started))
        if self._is_uploading or self._during:
            (self._during if self._is_uploading else self._after).append(now() - self._started)
        if self._during and len(self._after) == len(self._during) + 2:  # Two more, in which the old one is deleted.
            self.pairs.append((mean(self._during), mean(self._after[2:])))
            self._during, self._after, self._has_asked = [], [], False
        if len(self.pairs) > self._rounds:
            trainer.request_stop()
        elif not self._has_asked:
            trainer.request_checkpoint()
            self._has_asked = True


def _time_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _steps(folder: Path, port: int, width: int, ballast: int, rounds: int) -> tuple[list[tuple[float, float]], float]:
    os.environ.update(store.variables(port))
    (model := LanguageModel(width, vocabulary=256)).register_buffer("ballast", torch.randn(ballast))
    tokens, hook = torch.randint(256, (1024, LanguageModel.LENGTH)), _Alternate(rounds)
    period = {"interval": 10**6, "max_checkpoint_num": 1}
    checkpoint = {"period": period, "async_save": False, "mirror": {"url": _new_url()}}
    data = Samples(10**6, tokens, tokens.roll(-1, 1))
    trainer_for(model, data, folder, torch.device("cpu"), hooks=[hook], max_epochs=1, checkpoint=checkpoint).train()
    return hook.pairs[1:], mean(hook.shares)


def _give_cores(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _new_url() -> str:
    return f"s3://{store.BUCKET}/{uuid.uuid4().hex}"


def measure(setting: Setting) -> Iterator[Row]:
    sizes = setting.sizes
    with store.serving() as port, contextlib.ExitStack() as stack:

        def link(speed: float) -> store.Link:
            return stack.enter_context(contextlib.closing(store.Link(port, speed)))

        links, url, size = (
            [link(_SLOW_LINK) for _ in range(_MACHINES)],
            _new_url(),
            (sizes.layers // 2, sizes.width // 2),
        )
        ports, saves = [each.port for each in links], min(sizes.few_rounds, 4) + 1
        alone, _ = on_ranks(setting, _MACHINES, _sharded, ports[:1] * _MACHINES, _new_url(), size, saves)
        ours, whole = on_ranks(setting, _MACHINES, _sharded, ports, url, size, saves)
        label = f"{whole / 1e6:.0f} MB to the store at {_SLOW_LINK / 1e6:g} MB/s, by one machine"
        yield Row(label, None, duration(baseline := median(alone[1:])))
        shares = Estimate.of([each / baseline for each in ours[1:]])
        yield Row(f"by {_MACHINES} machines", shares, duration(median(ours[1:])), 0.35)

        before = sum(each.fetched for each in links)
        on_ranks(setting, _MACHINES, _sharded, ports, url, size, saves)
        fetched = sum(each.fetched for each in links) - before
        label = f"Fetched by {_MACHINES} empty machines, in checkpoints"
        yield Row(label, Estimate.once(fetched / whole), f"{fetched / 1e6:.1f} MB", 1.1)


def measure_step(setting: Setting) -> Iterator[Row]:
    if sys.platform != "linux":
        yield Row("A step during an upload is measured on Linux alone", None)
        return
    sizes, cores = setting.sizes, os.sched_getaffinity(0)
    ballast = sizes.layers * sizes.width**2 // 4
    with store.serving() as port, contextlib.closing(store.Link(port, _FAST_LINK)) as link:
        pairs, share = on_ranks(setting, 1, _steps, link.port, sizes.model_width // 2, ballast, sizes.rounds)
    _give_cores(cores)
    yield Row("A step on one thread", None, duration(median(after for _, after in pairs)))
    label, slowdown = f"while {4 * ballast / 1e6:.0f} MB go up", [during / after for during, after in pairs]
    yield Row(label, Estimate.of(slowdown), duration(median(during for during, _ in pairs)), 1.02)
    yield Row("Processor time of the trainer's other threads meanwhile, in steps", Estimate.once(share))
