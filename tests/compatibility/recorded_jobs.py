"""The jobs behind `data/recorded`. Those folders were written by the released engine: never write them again.

Each was made by `python recorded_jobs.py record FOLDER JOB...`, for ddp and fsdp under `torchrun --nproc-per-node 2`.
`run/` is the job's folder after a SIGTERM inside its second epoch, and `ending.json` is how the unbroken run ended.

Every random draw here is a whole number, so an ending's `trace` is the same on any processor. Its `numbers` are not.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from engine import EpochBasedTrainer, Hook, Priority

RECORDED = Path(__file__).parents[1] / "data" / "recorded"
ALONE = ["workers", "sampler", "stream", "two_optimizers", "early_stop"]
ON_TWO_RANKS = ["ddp", "fsdp"]
STOPPED_AT = 8  # An epoch has six iterations.
X = torch.arange(192.0).mul(37).remainder(19).sub(9).div(9).view(48, 4)


def draws():
    """A number from each global stream."""
    return [random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))]


def sample(index, *own_draws):
    """Features, a label, and a note of the index, the seed and what was drawn for the augmentation."""
    drawn = [*draws(), *own_draws]
    return X[index] + sum(drawn) / 8192, X[index, :3].argmax(), torch.tensor([index, torch.initial_seed(), *drawn])


class Augmented(Dataset):
    def __init__(self, size):
        self.size, self.generator = size, np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index, int(self.generator.integers(1000)))


class Shuffling(Sampler):
    def __init__(self, size):
        self.size, self.generator = size, random.Random()

    def __len__(self):
        return self.size

    def __iter__(self):
        order = torch.randperm(self.size).tolist()
        self.generator.shuffle(order)
        return iter(order)


class Streamed(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = get_worker_info()
        order = list(range(self.size))[slice(info.id, None, info.num_workers) if info else slice(None)]
        random.shuffle(order)
        return map(sample, order)


class Halves(nn.Module):
    """Scales its input by what it draws, as dropout would."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x, y, notes):
        drawn = draws()
        logits = self.head(self.body(x * (1 + sum(drawn) / 8192)).tanh())
        return {"loss": nn.functional.cross_entropy(logits, y), "drawn": drawn}


class TwoUpdates(EpochBasedTrainer):
    def train_step(self, model, inputs):
        for name in ("head", "body"):
            self.update((outputs := model(*inputs))["loss"], name)
        return outputs


class Trace(Hook):
    """Notes each batch and the model's draws, under the iteration that they belong to."""

    PRIORITY = Priority.LOWEST

    def __init__(self, stop_at=None):
        self.stop_at, self.started_at, self.steps = stop_at, None, {}

    def before_run(self, trainer):
        self.started_at = trainer.iter

    def after_train_iter(self, trainer):
        self.note(trainer.iter + 1, trainer.data_batch, trainer.train_outputs)
        if trainer.iter + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_val_iter(self, trainer):
        self.note(trainer.iter, trainer.data_batch, trainer.eval_outputs)

    def note(self, iteration, batch, outputs):
        self.steps.setdefault(str(iteration), []).append(str([batch[2].tolist(), outputs["drawn"]]))


def new_trainer(folder, job, trace, options=None):
    ranks = 2 if job in ON_TWO_RANKS else 1
    train = {
        "work_dir": str(folder),
        "resume": True,
        "max_epochs": 6 if job == "early_stop" else 3,
        "parallel": "fsdp" if job == "fsdp" else "ddp",
        "dataloader": {"batch_size_per_gpu": 2, "workers_per_gpu": 2 if job in ("workers", "stream") else 0},
        "optimizer": {"type": "AdamW", "lr": 0.05, "options": {"cumulative_iters": 2 if job == "workers" else 1}},
        "lr_scheduler": {"type": "StepLR", "step_size": 1, "gamma": 0.5},
        "checkpoint": {"period": {"max_checkpoint_num": 1}},
        "logging": {"interval": 3},
        "hooks": [{"type": "EarlyStopHook", "patience": 2, "min_delta": 100}] if job == "early_stop" else [],
    }
    if job == "two_optimizers":
        parts = {key: train.pop(key) for key in ("optimizer", "lr_scheduler")}
        train["optimizers"] = {"body": parts, "head": {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}}}
    return (TwoUpdates if job == "two_optimizers" else EpochBasedTrainer)(
        cfg={"seed": 7, "model": {"type": Halves}, "train": train},
        cfg_options=options,
        train_dataset=Streamed(12) if job == "stream" else Augmented(12 * ranks),
        eval_dataset=Streamed(4) if job == "stream" else Augmented(4),
        samplers=Shuffling(12) if job == "sampler" else None,
        callbacks=[trace],
        device="cpu",
    )


def ending(folder, job, options=None):
    """Train `job` in `folder` to its end. On several ranks, rank 0's answer is the whole one."""
    trainer = new_trainer(folder, job, trace := Trace(), options)
    result = trainer.train()
    traces = trainer.world.gather(trace.steps)
    state = trainer.unwrap_module(trainer.model).state_dict()
    weights = {key: (value.full_tensor() if job == "fsdp" else value).tolist() for key, value in state.items()}
    lines = Path(folder, "metrics.jsonl").read_text().splitlines() if trainer.world.is_main else []
    rows = [{key: value for key, value in json.loads(line).items() if "time" not in key} for line in lines]
    return {
        "started_at": trace.started_at,
        "counters": [trainer.epoch, trainer.iter, trainer.updates],
        "stop_reason": result.stop_reason,
        "kept": sorted(path.name for path in Path(folder).glob("*.manifest.json")),
        "steps": [[row.pop(key) for key in ("mode", "epoch", "iter")] for row in rows],
        "trace": traces,
        "numbers": {"weights": weights, "rows": rows},
    }


def replay(folder, job):
    """The endings of a new run, and of the recorded run's resume."""
    if os.environ.get("RANK", "0") == "0":
        shutil.copytree(RECORDED / job / "run", folder / "resumed")
    return {start: ending(folder / start, job) for start in ("new", "resumed")}


def record(folder, job):
    with contextlib.suppress(SystemExit):  # On several ranks a signal acts one iteration later.
        new_trainer(folder / "run", job, Trace(STOPPED_AT - (job in ON_TWO_RANKS))).train()
    scratch = [Path(tempfile.mkdtemp())]
    if dist.is_initialized():
        dist.broadcast_object_list(scratch)
    # The run that an early stop has ended is kept too.
    return ending(folder / "ended" if job == "early_stop" else scratch[0], job)


if __name__ == "__main__":
    action, root, *names = sys.argv[1:]
    for name in names:
        outcome = {"record": record, "replay": replay}[action](Path(root, name), name)
        if os.environ.get("RANK", "0") == "0":
            Path(root, name, "ending.json").write_text(json.dumps(outcome, separators=(",", ":")) + "\n")
