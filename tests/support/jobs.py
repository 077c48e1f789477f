"""Small jobs that use every source of randomness, and what the tests compare of a run."""

import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from engine import EpochBasedTrainer, Hook, Priority
from engine.trees import dotted, leaves

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
TEST_FOLDERS = sorted({path.parent for path in TESTS.rglob("test_*.py")})
STARTED_IN = Path.cwd()  # Each test then moves to a folder of its own.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # Where a job trains unless it says otherwise.


class Net(nn.Module):
    """Takes `(x, y)` batches, and returns its loss."""

    def __init__(self, dropout=0.2, norm=True, width=8):
        super().__init__()
        norms = [nn.BatchNorm1d(width)] if norm else []
        self.body = nn.Sequential(nn.Linear(4, width), *norms, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(width, 3)

    def forward(self, x, y):
        # Batch norm refuses a batch of one, which an epoch's last may be.
        logits = self.head(self.body(x if len(x) > 1 else torch.cat([x, -x])))[: len(x)]
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


def noise():
    return 0.1 * (torch.randn(4) + random.gauss(0, 1) + float(np.random.normal()))


class Points(Dataset):
    """`reads` lists the indices that this process has fetched."""

    def __init__(self, size=40, augment=False, seed=0):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.y = self.x[:, :3].argmax(1)
        self.augment = augment
        self.reads = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.x[index] + noise() if self.augment else self.x[index], self.y[index]


class Stream(IterableDataset):
    """Shuffles with the global RNG, and gives each worker a share."""

    def __init__(self, size=40, augment=True):
        self.points = Points(size, augment)

    def share(self):
        info = get_worker_info()
        return list(range(len(self.points)))[slice(info.id, None, info.num_workers) if info else slice(None)]

    def __iter__(self):
        indices = self.share()
        random.shuffle(indices)
        return (self.points[index] for index in indices)


class SeekingStream(Stream):
    """Its state applies to the next pass alone, as in torchdata's examples."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for index in self.share()[self.position :]:
            self.position += 1
            yield self.points[index]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Crash(Exception):
    pass


def signal_now(number):
    """Signal this process, and run the handler. After `os.kill`, Python may put that off while other threads work."""
    signal.pthread_kill(threading.get_ident(), number)


class Probe(Hook):
    """Notes the iterations that ran. After `at` of them it crashes, stops or signals its own process."""

    PRIORITY = Priority.LOWEST
    _should_save = False

    def __init__(self, at=None, how="crash", rank=None):
        self.at, self.how, self.rank = at, how, rank
        self.started_at = None
        self.iterations = []

    def before_run(self, trainer):
        self.started_at = trainer.iter

    def after_train_iter(self, trainer):
        self.iterations.append(trainer.iter)
        if trainer.iter + 1 != self.at or self.rank not in (None, trainer.world.rank):
            return
        if self.how == "crash":
            raise Crash
        if self.how == "stop":
            trainer.request_stop()
        else:
            signal_now(getattr(signal, self.how))


class GoBack(Hook):
    """After `at` iterations it spoils the weights, and asks for a rollback to `target`. It does so once."""

    _should_save = False

    def __init__(self, at, target, rank=None, **options):
        self.at, self.target, self.rank, self.options = at, target, rank, options

    def after_train_iter(self, trainer):
        if trainer.iter + 1 == self.at:
            self.at = None
            for parameter in trainer.model.parameters():
                if not nn.parameter.is_lazy(parameter):
                    parameter.detach().mul_(3)
            if self.rank in (None, trainer.world.rank):
                self.ask(trainer)

    def ask(self, trainer):
        trainer.request_rollback(self.target, **self.options)


def config(work_dir, **train):
    """A whole job of 10 batches an epoch. Types are dotted paths, so it works in other processes too."""
    return {
        "model": {"type": "jobs.Net"},
        "dataset": {
            "train": {"type": "jobs.Points", "augment": True},
            "val": {"type": "jobs.Points", "size": 10, "seed": 1},
        },
        "train": {
            "work_dir": str(work_dir),
            "max_epochs": 3,
            "dataloader": {"batch_size_per_gpu": 4},
            "optimizer": {"type": "AdamW", "lr": 0.01},
            **train,
        },
        "evaluation": {"metrics": ["accuracy"]},
    }


def make(work_dir, *hooks, options=None, arguments=None, **train):
    """A trainer for `config(work_dir, **train)`. `options` are dotted overrides; `arguments` go to the trainer."""
    return EpochBasedTrainer(
        cfg=config(work_dir, **train), cfg_options=options, callbacks=hooks, **{"device": DEVICE, **(arguments or {})}
    )


def saved(folder):
    """The names of a folder's checkpoints."""
    return sorted(path.name.removesuffix(".manifest.json") for path in Path(folder).glob("*.manifest.json"))


def manifest(prefix):
    return json.loads(Path(f"{prefix}.manifest.json").read_text())


def rows(folder):
    """The rows of metrics.jsonl, times aside."""
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [{key: value for key, value in json.loads(line).items() if "time" not in key} for line in lines]


def flip_byte(path, where=0.5):
    data = bytearray(Path(path).read_bytes())
    data[int(len(data) * where)] ^= 0x01
    Path(path).write_bytes(data)


def assert_same(actual, expected):
    """Nested values are equal, and tensors bit for bit."""
    actual, expected = dict(leaves(actual)), dict(leaves(expected))
    assert actual.keys() == expected.keys(), sorted(map(dotted, actual.keys() ^ expected.keys()))
    for path, value in expected.items():
        same = torch.equal(actual[path], value) if isinstance(value, torch.Tensor) else actual[path] == value
        assert same, f"{dotted(path)}: {actual[path]} != {value}"


def state_of(trainer):
    return {
        "model": trainer.unwrap_module(trainer.model).state_dict(),
        "optimizers": {name: optimizer.state_dict() for name, optimizer in trainer.optimizers.items()},
        "counters": (trainer.epoch, trainer.iter, trainer.updates),
    }


def contents(folder):
    """What an exact resume must reproduce in a folder: the rows, and each checkpoint's weights and optimizers."""
    result = {"rows": rows(folder)}
    for name in saved(folder):
        for record in manifest(Path(folder) / name)["files"]:
            content = torch.load(Path(folder) / record["name"], weights_only=True)
            result[record["name"]] = content.get("optimizers", content) if "_state" in record["name"] else content
    return result


def numbered_draws(count, quick):
    """The parameters of a property test: `count` seeds, of which all but the first `quick` are marked `long`."""
    import pytest

    return [pytest.param(seed, marks=[pytest.mark.long] if seed >= quick else []) for seed in range(count)]


def environment(**extra):
    """The variables for a child process. It can import the test modules, and whatever the caller's `PYTHONPATH` has."""
    inherited = [STARTED_IN / each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    folders = dict.fromkeys(map(str, [SUPPORT, ROOT, *TEST_FOLDERS, *inherited]))
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "OMP_NUM_THREADS": "1", **loopback, **extra}
    return {name: value for name, value in variables.items() if value is not None}


def notes_of(error, caplog):
    """What is shown below an error's traceback. Python 3.10 has no notes, so there it is logged."""
    return "\n".join(getattr(error, "__notes__", ()) if sys.version_info >= (3, 11) else caplog.messages)


def write_config(path, content):
    Path(path).write_text(json.dumps(content))
    return Path(path)


def cli(*arguments):
    """Run the command line in this process."""
    from typer.testing import CliRunner

    from engine.cli import app

    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
