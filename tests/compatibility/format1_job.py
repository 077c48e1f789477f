"""The jobs behind `data/format1`. The folders are released checkpoints: never write them again.

They were made by `python format1_job.py FOLDER KIND`, for ddp and fsdp under `torchrun --nproc-per-node 2`.
Each run stops after iteration 7, and `expected.pth` has the weights of the unbroken run after iteration 12.
"""

import contextlib
import os
import signal
import sys
import tempfile

import numpy as np
import torch
from torch import nn

from engine import CheckpointManager, EpochBasedTrainer, Hook, set_seed

X = torch.linspace(-2, 2, 160).sin().mul(7).cos().view(40, 4)
DATA = list(zip(X, X[:, :3].argmax(1), strict=True))


def new_model(dropout):
    set_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3))


class Tally(Hook):
    def __init__(self, stop_at=None):
        self.seen, self.stop_at, self.started_at = np.zeros(1, dtype=np.int32), stop_at, None

    def before_run(self, trainer):
        self.started_at = trainer.iter

    def after_train_iter(self, trainer):
        self.seen += 1
        if trainer.iter + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def new_trainer(folder, kind, hook):
    """Without dropout, one process at batch 8 goes on as two ranks at batch 4 would."""
    warmup = {"lr_strategy": "by_step", "warmup": {"type": "LinearWarmup", "warmup_iters": 9}}
    train = {
        "work_dir": str(folder),
        "resume": True,
        "max_iters": 12,
        "parallel": "fsdp" if kind == "fsdp" else "ddp",
        "dataloader": {"batch_size_per_gpu": 8 // int(os.environ.get("WORLD_SIZE", 1))},
        "optimizer": {"type": "AdamW", "lr": 0.05},
        "lr_scheduler": {"type": "StepLR", "step_size": 4, "options": warmup},
        "checkpoint": {"period": False, "best": True},
        "hooks": [{"type": "EMAHook", "decay": 0.5}, "EarlyStopHook"],
    }
    model, cfg = new_model(0.3 if kind == "single" else 0), {"loss": "CrossEntropyLoss", "train": train}
    return EpochBasedTrainer(model, cfg=cfg, train_dataset=DATA, eval_dataset=DATA, callbacks=[hook], device="cpu")


def manager_loop(folder, end):
    model = new_model(0.3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    with CheckpointManager(folder, keep_recent=1, model=model, optimizer=optimizer, scheduler=scheduler) as manager:
        start = manager.resume()
        for iteration in range(start + 1, end + 1):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
            scheduler.step()
            manager.step(iteration)
    return start, model


if __name__ == "__main__":
    folder, kind = sys.argv[1:]
    if kind == "manager":
        manager_loop(folder, 7)
        with tempfile.TemporaryDirectory() as scratch:
            weights = manager_loop(scratch, 12)[1].state_dict()
    else:
        with contextlib.suppress(SystemExit):  # On several ranks a signal acts one iteration later.
            new_trainer(folder, kind, Tally(7 if kind == "single" else 6)).train()
        unbroken = new_trainer(f"{folder}-unbroken", kind, Tally())
        unbroken.train()
        state = unbroken.unwrap_module(unbroken.model).state_dict()
        weights = {key: value.full_tensor() if kind == "fsdp" else value for key, value in state.items()}
    if os.environ.get("RANK", "0") == "0":
        torch.save(weights, f"{folder}/expected.pth")
